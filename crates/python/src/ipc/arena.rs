//! `tensorferry.Arena`, and the functions that put tensors in one.

use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyOverflowError, PyRuntimeWarning, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyString;
use tensorferry_core::{Device, Layout};
use tensorferry_ipc::{Arena, Copying, MessageBuilder, Sharing, can_share, lend_as, lent_flavor};

use crate::classes::{PyArena, PyQueue, PyTensor, PyTopic, connection_object};
use crate::codec::decode::decode;
use crate::codec::encode::{Allowed, encode};
use crate::interop::arguments;
use crate::interop::framework::as_tensor;
use crate::ipc::store::{PyStore, keyed};
use crate::support::blocking::blocking;
use crate::support::errors::{OrRaise, invalid};
use crate::support::lazy::hook;

fn bytes(limit: &Bound<PyAny>) -> PyResult<u64> {
    match limit.extract() {
        Err::<_, PyErr>(error) if error.is_instance_of::<PyOverflowError>(limit.py()) => {
            Err(invalid(limit.py(), format!("an arena cannot have a limit of {limit} bytes")))
        }
        bytes => bytes,
    }
}

/// What was asked to be in the arena cannot be, on some devices.
fn warn_if_private(py: Python, mut devices: impl Iterator<Item = Device>) -> PyResult<()> {
    let Some(device) = devices.find(|&it| !can_share(it)) else { return Ok(()) };
    let text = format!(
        "{device} cannot share its memory: this tensor is private, and is copied through the host when it is sent"
    );
    PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), &CString::new(text)?, 1)
}

#[pymethods]
impl PyArena {
    #[new]
    #[pyo3(signature = (limit = None))]
    fn new(py: Python, limit: Option<&Bound<PyAny>>) -> PyResult<Self> {
        let limit = limit.map(bytes).transpose()?;
        limit.map_or_else(Arena::new, Arena::with_limit).map(Self).or_raise(py)
    }

    /// Joins the arena that has this name, so that separate programs can share it.
    ///
    /// If there is no such arena, the call creates one with `limit`, or with `create=False` raises
    /// `FileNotFoundError`. Any process with the same user and network namespace can join, and
    /// another user's arena raises `PermissionError`. A `Path`, or a name with a slash, is a socket
    /// file, which lets containers meet through a shared volume.
    ///
    /// The arena ends with its last member, or `linger` seconds later if any member passed that. By
    /// default, queued and stored data waits ten minutes for a reader, unless a second program has
    /// already read something.
    ///
    /// >>> arena = ferry.Arena.open("docstring example", linger=0)
    /// >>> ferry.Arena.open("docstring example", create=False) == arena
    /// True
    #[staticmethod]
    #[pyo3(signature = (name, limit = None, create = true, *, linger = None))]
    fn open<'py>(
        name: &Bound<'py, PyAny>,
        limit: Option<&Bound<PyAny>>,
        create: bool,
        linger: Option<f64>,
    ) -> PyResult<Bound<'py, Self>> {
        let (py, limit) = (name.py(), limit.map(bytes).transpose()?);
        // A `Path` is a path even with no slash.
        let base = Path::new(if name.is_instance_of::<PyString>() { "" } else { "." });
        let name = base.join(name.extract::<PathBuf>()?).into_os_string().into_string();
        let name = name.map_err(|_| invalid(py, "what is not UTF-8 cannot name an arena"))?;
        if linger.is_some_and(|seconds| seconds.is_nan() || seconds < 0.0) {
            return Err(invalid(py, "linger is a number of seconds, and not negative"));
        }
        let arena = blocking(py, None, |wait| Arena::open_with(&name, limit, create, wait))?;
        if let Some(seconds) = linger {
            let time = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
            py.detach(|| arena.set_linger(time)).or_raise(py)?;
        }
        Self::object(py, arena)
    }

    /// The arena's name, which is a fresh one if it had none.
    fn _listen(&self, py: Python) -> PyResult<String> {
        let fresh = py.import("uuid")?.call_method0("uuid4")?.to_string();
        self.0.listen(&fresh).or_raise(py)
    }

    /// Returns the queue that has this key, and creates it if necessary. It lasts as long as the
    /// arena.
    ///
    /// Any caller may set the queue's bound with `maxsize`, and zero accepts the bound that it has.
    /// A `maxsize` that differs from an earlier caller's raises `ValueError`.
    ///
    /// >>> arena = ferry.Arena()
    /// >>> arena.queue("frames").put(1)
    /// >>> arena.queue("frames").get(timeout=10)
    /// 1
    #[pyo3(signature = (key, maxsize = 0))]
    fn queue(&self, py: Python, key: &str, maxsize: isize) -> PyResult<PyQueue> {
        blocking(py, None, |wait| self.0.keyed_queue(key, maxsize.max(0) as usize, wait))
            .map(PyQueue::from)
    }

    /// Returns the `Topic` that has this key, and creates it if necessary. It lasts as long as the
    /// arena.
    ///
    /// Any caller may set the topic's `depth`, which until then is 1. A `depth` that differs from an
    /// earlier caller's raises `ValueError`.
    ///
    /// >>> arena = ferry.Arena()
    /// >>> frames = arena.topic("frames").subscribe()
    /// >>> arena.topic("frames").publish(1)
    /// >>> frames.get(timeout=10)
    /// 1
    #[pyo3(signature = (key, depth = None))]
    fn topic(&self, py: Python, key: &str, depth: Option<isize>) -> PyResult<PyTopic> {
        if depth.is_some_and(|depth| depth < 1) {
            return Err(invalid(py, "a topic's depth is at least 1"));
        }
        let depth = depth.unwrap_or(0) as usize;
        blocking(py, None, |wait| self.0.keyed_topic(key, depth, wait)).map(PyTopic::from)
    }

    /// Returns one end of a `Pipe`. The next caller with this key gets the other end, and the one
    /// after that begins a new pipe. What the first caller sends waits for the second.
    ///
    /// >>> arena = ferry.Arena()
    /// >>> ours, theirs = arena.pipe("control"), arena.pipe("control")
    /// >>> ours.send("stop")
    /// >>> theirs.recv()
    /// 'stop'
    fn pipe<'py>(&self, py: Python<'py>, key: &str) -> PyResult<Bound<'py, PyAny>> {
        connection_object(py, blocking(py, None, |wait| self.0.keyed_pipe(key, wait))?)
    }

    /// Returns the `Tensor` that has this key, and creates it full of zeros if necessary. Every
    /// process that has it sees the others' writes, and it lasts as long as the arena.
    ///
    /// `shape`, `dtype` and `device` are as for `empty`, and raise `ValueError` if the tensor has
    /// others. With only a key, the call returns the tensor as it is, or raises `KeyError`.
    ///
    /// >>> arena = ferry.Arena()
    /// >>> arena.tensor("rewards", 3).numpy()[0] = 5
    /// >>> arena.tensor("rewards").numpy().tolist()
    /// [5.0, 0.0, 0.0]
    #[pyo3(signature = (key, shape = None, dtype = None, device = None))]
    fn tensor(
        &self,
        py: Python,
        key: &str,
        shape: Option<&Bound<PyAny>>,
        dtype: Option<&Bound<PyAny>>,
        device: Option<&Bound<PyAny>>,
    ) -> PyResult<PyTensor> {
        let Some(shape) = shape else {
            if dtype.or(device).is_some() {
                return Err(invalid(py, "a dtype or a device needs a shape too"));
            }
            return keyed(py, |wait| self.0.known_tensor(key, wait)).map(PyTensor);
        };
        let (layout, device) = (layout_of(shape, dtype)?, arguments::device(device)?);
        blocking(py, None, |wait| self.0.keyed_tensor(key, layout, device, wait)).map(PyTensor)
    }

    /// The arena's `Store`, which keeps versioned objects under keys for all of its members.
    #[getter]
    fn store(&self) -> PyStore {
        PyStore(self.0.store())
    }

    /// This process's slot among the members, and its id.
    fn _member(&self, py: Python) -> PyResult<(usize, u32)> {
        self.0.member_id().or_raise(py)
    }

    fn _set_tenant(&self, name: Option<&str>) {
        self.0.set_tenant(name);
    }

    fn _member_lives(&self, id: u32) -> bool {
        self.0.member_lives(id)
    }

    /// The rows of `tensorferry top`: members, queues and the store's keys.
    fn _usage<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let usage = blocking(py, Some(Duration::from_secs(2)), |wait| self.0.usage(wait))?;
        (usage.members, usage.queues, usage.store).into_bound_py_any(py)
    }

    /// The most bytes that the arena takes on the host.
    #[getter]
    fn limit(&self) -> u64 {
        self.0.limit()
    }

    /// Returns the most bytes that the arena takes on `device`. An unknown device raises
    /// `DeviceError`.
    fn device_limit(&self, device: &Bound<PyAny>) -> PyResult<u64> {
        let (py, device) = (device.py(), arguments::device(Some(device))?);
        py.detach(|| self.0.device_limit(device)).or_raise(py)
    }

    /// Sets the most bytes that the arena takes on `device`, for all members. Memory that the arena
    /// already has is kept while it is in use.
    fn set_device_limit(&self, device: &Bound<PyAny>, limit: &Bound<PyAny>) -> PyResult<()> {
        let (py, device, limit) = (device.py(), arguments::device(Some(device))?, bytes(limit)?);
        py.detach(|| self.0.set_device_limit(device, limit)).or_raise(py)
    }

    /// Frees the memory of dead members, and returns the arena's `Stats`. They are for `device`, or
    /// by default for the host and all devices together.
    ///
    /// >>> arena = ferry.Arena()
    /// >>> tensor = ferry.empty(1000, "uint8", arena=arena)
    /// >>> arena.stats().live_bytes
    /// 1000
    #[pyo3(signature = (device = None))]
    fn stats<'py>(
        &self,
        py: Python<'py>,
        device: Option<&Bound<PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let device = device.map(|it| arguments::device(Some(it))).transpose()?;
        let it = blocking(py, None, |wait| self.0.count(device, wait))?;
        hook(py, "Stats")?.call1((it.live_bytes, it.reserved_bytes, it.copied_bytes, it.members))
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        hook(this.py(), "reduce_arena")?.call1((this,))
    }

    fn __hash__(&self) -> usize {
        self.0.identity()
    }

    fn __repr__(&self) -> String {
        format!("tensorferry.{:?}", self.0)
    }
}

/// Returns the arena that calls use when you give them none. It is created on first use.
///
/// The environment variable `TENSORFERRY_ARENA_LIMIT` sets its limit, such as `4GiB`.
///
/// >>> ferry.Queue().arena is ferry.default_arena()
/// True
#[pyfunction]
pub fn default_arena(py: Python<'_>) -> PyResult<Bound<'_, PyArena>> {
    PyArena::object(py, PyArena::or_default(py, None)?)
}

/// Allocates a tensor in the arena, without initializing its elements. Sending it copies nothing,
/// and every process that has it sees the others' writes.
///
/// `shape` is an integer or a sequence of integers. `dtype` is a name, or a NumPy or torch dtype.
/// An invalid shape or dtype raises `ValueError`, an unknown device raises `DeviceError`, and a
/// tensor that does not fit raises `ArenaFullError`.
///
/// >>> frame = ferry.empty((1080, 1920, 3), "uint8").numpy()
/// >>> frame[:] = 255
/// >>> ferry.Queue().put(frame, copy=False)
#[pyfunction]
#[pyo3(
    signature = (shape, dtype = None, device = None, arena = None),
    text_signature = "(shape, dtype='float32', device='cpu', arena=None)"
)]
pub fn empty(
    shape: &Bound<PyAny>,
    dtype: Option<&Bound<PyAny>>,
    device: Option<&Bound<PyAny>>,
    arena: Option<&PyArena>,
) -> PyResult<PyTensor> {
    allocate(shape, dtype, device, arena, Sharing::Explicit)
}

/// A host tensor for a batch, which the program did not ask to share. One that `is_private` is this
/// process's own, as any other of its tensors is.
#[pyfunction]
pub fn empty_implicit(
    shape: &Bound<PyAny>,
    dtype: &Bound<PyAny>,
    arena: Option<&PyArena>,
    is_private: bool,
) -> PyResult<PyTensor> {
    let sharing = if is_private { Sharing::Owned } else { Sharing::Implicit };
    allocate(shape, Some(dtype), None, arena, sharing)
}

fn layout_of(shape: &Bound<PyAny>, dtype: Option<&Bound<PyAny>>) -> PyResult<Layout> {
    Layout::contiguous(&arguments::dims("shape", shape)?, arguments::dtype(dtype)?)
        .or_raise(shape.py())
}

fn allocate(
    shape: &Bound<PyAny>,
    dtype: Option<&Bound<PyAny>>,
    device: Option<&Bound<PyAny>>,
    arena: Option<&PyArena>,
    sharing: Sharing,
) -> PyResult<PyTensor> {
    let py = shape.py();
    let (layout, device) = (layout_of(shape, dtype)?, arguments::device(device)?);
    let arena = PyArena::or_default(py, arena)?;
    warn_if_private(py, [device].into_iter())?;
    blocking(py, None, |wait| arena.allocate(layout, device, sharing, wait)).map(PyTensor)
}

/// Makes this process the keeper of a named arena. It does not return.
#[pyfunction]
pub fn run_keeper() {
    tensorferry_ipc::run_keeper()
}

/// Returns an object with the structure and types of `obj`, whose tensors are in the arena.
///
/// Sending the result copies no tensor, and every process that has it sees the others' writes.
/// Tensors that are already in the arena are not copied, and `obj` does not change. It raises
/// `ArenaFullError` if the tensors do not fit.
///
/// >>> batch = ferry.share({"pixels": np.zeros(3)})
/// >>> queue = ferry.Queue()
/// >>> queue.put(batch)
/// >>> queue.get()["pixels"][0] = 5
/// >>> batch["pixels"].tolist()
/// [5.0, 0.0, 0.0]
#[pyfunction]
#[pyo3(signature = (obj, arena = None))]
pub fn share<'py>(obj: &Bound<'py, PyAny>, arena: Option<&PyArena>) -> PyResult<Bound<'py, PyAny>> {
    let py = obj.py();
    let arena = PyArena::or_default(py, arena)?;
    let mut builder = MessageBuilder::new(&arena);
    encode(obj, &mut builder, Allowed::no_files(Copying::IfNeeded))?;
    warn_if_private(py, builder.devices())?;
    blocking(py, None, |wait| arena.share_message(&builder, wait, |it| decode(py, it)))?
}

/// Returns a `Tensor` over a device tensor's own memory, which a queue sends with no copy although
/// it is not in the arena. It arrives as the same type as `tensor`, and can be sent on.
///
/// This process keeps the memory until every receiver has dropped it or died, and a normal exit
/// waits for that. A tensor that is already in an arena is returned as it is. Memory that cannot be
/// lent raises `DeviceError`, and anything but one plain tensor raises `TypeError`.
#[pyfunction]
pub fn lend(tensor: Bound<PyAny>) -> PyResult<Bound<PyAny>> {
    let py = tensor.py();
    let Some((view, flavor)) = as_tensor(&tensor)? else {
        let class = tensor.get_type().name()?;
        return Err(PyTypeError::new_err(format!(
            "lend takes one plain tensor, not this {class}; detach() a parameter, and lend the tensors of a container one by one"
        )));
    };
    let lent = py.detach(|| lend_as(&view, flavor)).or_raise(py)?;
    if lent_flavor(&lent).is_none() {
        return Ok(tensor);
    }
    hook(py, "note_loan")?.call0()?;
    PyTensor(lent).into_bound_py_any(py)
}
