//! Tensors of any library: seeing through them, and giving each back as what it was.

use std::collections::BTreeSet;

use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use tensorferry_core::{Abilities, Device, Stream, Tensor};
use tensorferry_ipc::{Flavor, lent_flavor};

use crate::classes::PyTensor;
use crate::interop::cupy;
use crate::interop::dlpack_device::foreign_stream;
use crate::interop::ndarray::NumPy;
use crate::interop::torch::Torch;
use crate::support::errors::invalid;
use crate::support::lazy::hook;

/// The flavors that `as_tensor` gives. Python code knows each by its index.
const FLAVORS: [Flavor; 4] = [Flavor::Native, Flavor::NumPy, Flavor::Torch, Flavor::CuPy];

/// The object as a tensor, if that loses nothing.
#[inline(always)]
pub fn as_tensor(object: &Bound<PyAny>) -> PyResult<Option<(Tensor, Flavor)>> {
    if let Ok(tensor) = object.cast_exact::<PyTensor>() {
        let tensor = &tensor.get().0;
        let lent = if tensor.device().is_host() { None } else { lent_flavor(tensor) };
        return Ok(Some((tensor.clone(), lent.unwrap_or(Flavor::Native))));
    }
    if let Some(tensor) = NumPy::if_imported(object.py()).and_then(|numpy| numpy.view(object)) {
        return Ok(Some((tensor, Flavor::NumPy)));
    }
    if let Some(torch) = Torch::if_imported(object.py())
        && let Some(tensor) = torch.view(object)?
    {
        return Ok(Some((tensor, Flavor::Torch)));
    }
    Ok(cupy::view(object)?.map(|tensor| (tensor, Flavor::CuPy)))
}

/// The streams that torch and CuPy have current on some devices.
pub fn framework_streams(
    py: Python,
    devices: impl IntoIterator<Item = Device>,
) -> PyResult<Vec<Stream>> {
    let devices: BTreeSet<_> =
        devices.into_iter().filter(|it| it.can(Abilities::STREAMS)).collect();
    let mut streams = Vec::new();
    for device in devices {
        let backend = device.device_type().backend();
        let question = (backend.torch_name(), backend.dlpack_device_type(), device.index());
        let answer: Vec<(_, Py<PyAny>)> =
            hook(py, "current_streams")?.call1(question)?.extract()?;
        // SAFETY: each handle comes with whatever keeps it valid.
        let wrap = |(raw, owner)| unsafe { foreign_stream(device, raw, owner) };
        streams.extend(answer.into_iter().map(wrap));
    }
    Ok(streams)
}

/// Makes a stream current for torch and CuPy too, until the result is closed.
pub fn switch_framework_streams(py: Python<'_>, stream: Stream) -> PyResult<Bound<'_, PyAny>> {
    let backend = stream.device().device_type().backend();
    let (index, handle) = (stream.device().index(), stream.raw());
    let arguments = (backend.torch_name(), backend.dlpack_device_type(), index, handle);
    hook(py, "switch_streams")?.call1(arguments)
}

/// For an array, tensor or storage that is not plain, the hook that reduces it.
pub fn reducer_name(object: &Bound<PyAny>) -> PyResult<Option<&'static str>> {
    let (py, class) = (object.py(), object.get_type());
    if let Some(numpy) = NumPy::if_imported(py)
        && class.is_subclass(numpy.array_type(py))?
    {
        return Ok(Some("array_parts"));
    }
    let Some(torch) = Torch::if_imported(py) else { return Ok(None) };
    Ok(class.is_subclass(torch.composite_types(py))?.then_some("torch_parts"))
}

/// A `__reduce__` value whose arguments are nearer to plain tensors, or `NotImplemented` for an
/// object that is plain already or is no tensor.
#[pyfunction]
#[pyo3(name = "reduce_tensor")]
pub fn reduce_unless_plain<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    match as_tensor(object) {
        Ok(None) => reduce_tensor(object),
        _ => Ok(object.py().NotImplemented().into_bound(object.py())),
    }
}

/// Like [`reduce_unless_plain`], for an object that is known not to be a plain tensor.
pub fn reduce_tensor<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    match reducer_name(object)? {
        Some(name) => hook(object.py(), name)?.call1((object,)),
        None => Ok(object.py().NotImplemented().into_bound(object.py())),
    }
}

/// The tensor as an object of the library that `flavor` names, with no copy.
pub fn to_framework(py: Python<'_>, tensor: Tensor, flavor: Flavor) -> PyResult<Bound<'_, PyAny>> {
    let native = |tensor| Bound::new(py, PyTensor(tensor));
    match flavor {
        Flavor::Native => Ok(native(tensor)?.into_any()),
        Flavor::NumPy => NumPy::import(py)?.array(native(tensor)?),
        Flavor::Torch => Torch::import(py)?.tensor(py, tensor),
        Flavor::CuPy => cupy::array(native(tensor)?),
        Flavor::Buffer => Ok(PyMemoryView::from(native(tensor)?.as_any())?.into_any()),
    }
}

/// The object as a `Tensor` and its flavor's number, if that loses nothing.
#[pyfunction]
#[pyo3(name = "as_tensor")]
pub fn py_as_tensor(object: &Bound<PyAny>) -> PyResult<Option<(PyTensor, usize)>> {
    let Some((tensor, flavor)) = as_tensor(object)? else { return Ok(None) };
    Ok(FLAVORS.iter().position(|&it| it == flavor).map(|number| (PyTensor(tensor), number)))
}

/// Undoes `as_tensor`.
#[pyfunction]
#[pyo3(name = "to_framework")]
pub fn py_to_framework<'py>(
    py: Python<'py>,
    tensor: &PyTensor,
    flavor: usize,
) -> PyResult<Bound<'py, PyAny>> {
    let flavor = FLAVORS.get(flavor).ok_or_else(|| invalid(py, "no such flavor"))?;
    to_framework(py, tensor.0.clone(), *flavor)
}
