//! The two ends of a ticket, for `_mp/reduction.py`.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use pyo3::prelude::*;
use tensorferry_core::{DType, Device, Layout, Stream, Tensor};
use tensorferry_ipc::{Arena, RedeemedTicket, Ticket, default_arena, lent_flavor};

use crate::classes::{PyArena, PyQueue, PyTensor};
use crate::interop::framework::{as_tensor, framework_streams};
use crate::support::blocking::blocking;
use crate::support::errors::OrRaise;
use crate::support::lazy::hook;

/// The arena in which a plain tensor of any library is shared. A loan can be made in any. For a
/// process that is being started, the arena of a stored tensor counts too.
#[pyfunction]
pub fn arena_of(object: &Bound<PyAny>) -> Option<PyArena> {
    let (tensor, flavor) = as_tensor(object).ok()??;
    let for_a_loan = || lent_flavor(&tensor).and_then(|_| default_arena().ok());
    let for_a_child = || {
        let launcher = hook(object.py(), "get_spawning_popen").and_then(|it| it.call0()).ok()?;
        // pickle would give an array that has gaps another layout.
        let layout = tensor.layout();
        let keeps_layout =
            !flavor.is_by_value() || layout.is_contiguous() || layout.is_column_major();
        (!launcher.is_none() && keeps_layout).then(|| Arena::storing(&tensor))?
    };
    Arena::sharing(&tensor, flavor).or_else(for_a_loan).or_else(for_a_child).map(PyArena)
}

/// Whether some bytes of the host are shared in an arena.
#[pyfunction]
pub fn is_in_arena(address: usize, len: usize) -> bool {
    // SAFETY: the tensor is only looked up by its address, and never read.
    let bytes = |layout| unsafe { Tensor::wrap(Device::cpu(), address, layout, ()) };
    Layout::contiguous(&[len], DType::UInt8).is_ok_and(|it| Arena::containing(&bytes(it)).is_some())
}

/// A reference to a shared host tensor that keeps nothing alive.
#[pyfunction]
pub fn downgrade(py: Python, tensor: &PyTensor, arena: &PyArena) -> PyResult<Vec<u8>> {
    arena.0.downgrade(&tensor.0).or_raise(py)
}

/// The tensor that `downgrade` referred to, if it still lives in one of this process's arenas.
#[pyfunction]
pub fn upgrade(py: Python, reference: &[u8]) -> PyResult<Option<PyTensor>> {
    Ok(blocking(py, None, |wait| tensorferry_ipc::upgrade(reference, wait))?.map(PyTensor))
}

#[pyclass(name = "Ticket", module = "tensorferry._native", frozen)]
pub struct PyTicket {
    ticket: Ticket,
    arena: Arena,
    #[pyo3(get)]
    is_default: bool,
}

#[pymethods]
impl PyTicket {
    #[new]
    fn new(py: Python, arena: &PyArena) -> PyResult<Self> {
        let ticket = py.detach(|| Ticket::new(&arena.0)).or_raise(py)?;
        Ok(Self { ticket, arena: arena.0.clone(), is_default: arena.0.is_default() })
    }

    #[getter]
    fn fd(&self) -> RawFd {
        self.ticket.fd().as_raw_fd()
    }

    #[getter]
    fn number(&self) -> u32 {
        self.ticket.number()
    }

    fn carry_queue(&self, py: Python, queue: &PyQueue) -> PyResult<u32> {
        self.ticket.carry_queue(&queue.open(py)?).or_raise(py)
    }

    /// The tensor's view, and then one byte that says whether it is a stored one.
    fn carry_tensor(&self, py: Python, tensor: &PyTensor) -> PyResult<Vec<u8>> {
        let tensor = &tensor.0;
        if let Some(view) = self.ticket.carry_stored(&self.arena, tensor).or_raise(py)? {
            return Ok([view, vec![1]].concat());
        }
        let streams = tensor.device().current_streams(&framework_streams(py, [tensor.device()])?);
        py.detach(|| streams.iter().try_for_each(Stream::synchronize)).or_raise(py)?;
        py.detach(|| self.ticket.carry_tensor(tensor))
            .map(|view| [view, vec![0]].concat())
            .or_raise(py)
    }
}

#[pyclass(name = "RedeemedTicket", module = "tensorferry._native", frozen)]
pub struct PyRedeemedTicket(RedeemedTicket);

#[pymethods]
impl PyRedeemedTicket {
    /// Takes over the descriptor.
    #[new]
    fn new(py: Python, fd: u32, number: u32, is_default: bool) -> PyResult<Self> {
        // SAFETY: `multiprocessing` passed this descriptor to us alone.
        let ticket = unsafe { OwnedFd::from_raw_fd(fd as RawFd) };
        let redeemed = RedeemedTicket::new(ticket, number).or_raise(py)?;
        if is_default {
            redeemed.arena().make_default();
        }
        Ok(Self(redeemed))
    }

    fn arena<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArena>> {
        PyArena::object(py, self.0.arena())
    }

    fn queue(&self, py: Python, number: u32) -> PyResult<PyQueue> {
        self.0.queue(number).map(PyQueue::from).or_raise(py)
    }

    fn tensor(&self, py: Python, view: &[u8]) -> PyResult<PyTensor> {
        let is_stored = view.last() == Some(&1);
        py.detach(|| if is_stored { self.0.stored(view) } else { self.0.tensor(view) })
            .map(PyTensor)
            .or_raise(py)
    }
}
