//! The classes that a message or an argument can contain, which the lower layers must recognize.
//! Their Python methods are in `devices/` and `ipc/`.

use std::os::fd::{IntoRawFd, OwnedFd};
use std::sync::{Mutex, MutexGuard};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tensorferry_core::process::locked;
use tensorferry_core::{Device, Tensor};
use tensorferry_ipc::{Arena, Connection, Queue, Topic};

use crate::support::errors::{OrRaise, exception, invalid};
use crate::support::lazy::hook;

/// A device, such as `Device("cpu")` or `Device("cuda:1")`.
///
/// A name with no number means this thread's current device of that type. A `Device` equals its
/// name, and any call that takes a device also takes the name. An unknown device raises
/// `DeviceError`.
///
/// >>> ferry.Device("cpu") == "cpu"
/// True
#[pyclass(name = "Device", module = "tensorferry", frozen)]
pub struct PyDevice(pub Device);

/// A view of memory with a shape and an element type.
///
/// Make one with `empty`, `from_dlpack` or `from_blob`. It has no arithmetic, so pass it to NumPy
/// with `numpy()` or to torch with `torch.from_dlpack`. Neither copies it.
///
/// >>> tensor = ferry.empty((2, 3), "int32")
/// >>> tensor.numpy()[:] = 7
/// >>> tensor.shape, int(tensor.numpy().sum())
/// ((2, 3), 42)
#[pyclass(name = "Tensor", module = "tensorferry", frozen, weakref)]
pub struct PyTensor(pub Tensor);

impl PyTensor {
    pub fn on_host(&self, py: Python) -> PyResult<&Tensor> {
        if !self.0.device().is_host() {
            let text = format!("{:?} is not in host memory; copy it there with to('cpu')", self.0);
            return Err(exception(py, "DeviceError", text));
        }
        Ok(&self.0)
    }
}

/// Memory that several processes share, and that outlives any one of them.
///
/// Most programs need only `default_arena()`. `limit` is the most bytes that the arena takes for
/// tensors and messages, on the host and on each device. The default is half of the machine's
/// memory or of its control group's limit, whichever is less, and half of each device's memory. A
/// limit below one page or above 8 TiB raises `ValueError`.
///
/// >>> arena = ferry.Arena(limit=64 << 20)
/// >>> queue = ferry.Queue(arena=arena)
/// >>> queue.arena == arena
/// True
#[pyclass(name = "Arena", module = "tensorferry", frozen, weakref, eq)]
#[derive(PartialEq)]
pub struct PyArena(pub Arena);

impl PyArena {
    /// A Python object for the arena. For the default arena it is always the same one.
    pub fn object(py: Python<'_>, arena: Arena) -> PyResult<Bound<'_, Self>> {
        static DEFAULT: Mutex<Option<Py<PyArena>>> = Mutex::new(None);
        let is_default = arena.is_default();
        let object = Bound::new(py, Self(arena))?;
        if !is_default {
            return Ok(object);
        }
        let mut default = locked(&DEFAULT);
        if let Some(known) = default.as_ref().filter(|known| known.get() == object.get()) {
            return Ok(known.bind(py).clone());
        }
        let replaced = default.replace(object.clone().unbind());
        // Dropping it may run a weak reference's callback, which may come back here.
        drop((default, replaced));
        Ok(object)
    }

    pub fn or_default(py: Python, arena: Option<&Self>) -> PyResult<Arena> {
        arena.map_or_else(|| tensorferry_ipc::default_arena().or_raise(py), |it| Ok(it.0.clone()))
    }
}

/// A queue between processes, with the methods and exceptions of `multiprocessing.Queue`.
///
/// It carries any picklable object. Tensors that you shared travel by reference, and `put` copies
/// other tensors once. After `put` returns, the message arrives even if the sender dies.
///
/// `maxsize` is the most messages that can be unread, and zero means no bound. `arena` is where the
/// messages are kept, by default `default_arena()`. Pass the queue to a `multiprocessing.Process`
/// as an argument.
///
/// >>> queue = ferry.Queue()
/// >>> queue.put({"label": 3, "pixels": np.ones((2, 2))})
/// >>> queue.get(timeout=10)["pixels"].shape
/// (2, 2)
#[pyclass(name = "Queue", module = "tensorferry", frozen, weakref, generic)]
pub struct PyQueue(Mutex<Option<Queue>>);

impl From<Queue> for PyQueue {
    fn from(queue: Queue) -> Self {
        Self(Mutex::new(Some(queue)))
    }
}

impl PyQueue {
    /// Locked only with the GIL held and never across Python code, so never at a `fork`.
    pub fn handle(&self) -> MutexGuard<'_, Option<Queue>> {
        locked(&self.0)
    }

    pub fn open(&self, py: Python) -> PyResult<Queue> {
        let queue = self.handle().clone();
        queue.ok_or_else(|| invalid(py, "the queue is closed"))
    }
}

/// Sends each message to every subscriber, in any number of processes, for one copy in all.
///
/// A publisher never waits for a subscriber. One that falls behind keeps the newest `depth`
/// messages, and one that dies keeps none. `arena` is where the messages are kept, by default
/// `default_arena()`. Pass the topic to a `multiprocessing.Process` as an argument.
///
/// >>> topic = ferry.Topic()
/// >>> first, second = topic.subscribe(), topic.subscribe()
/// >>> topic.publish({"bias": np.ones(2)})
/// >>> first.get()["bias"].tolist(), second.get()["bias"].tolist()
/// ([1.0, 1.0], [1.0, 1.0])
#[pyclass(name = "Topic", module = "tensorferry", frozen, weakref, generic)]
pub struct PyTopic(pub PyQueue);

impl From<Topic> for PyTopic {
    fn from(topic: Topic) -> Self {
        Self(topic.0.into())
    }
}

/// The messages that a `Topic` has had since `subscribe` was called. A loop over it gets each in
/// turn.
///
/// No write to a received tensor reaches another subscriber. If you pass a subscription to other
/// processes, each message goes to one of them. It ends with its last handle.
///
/// >>> topic = ferry.Topic(depth=2)
/// >>> with topic.subscribe() as slow:
/// ...     for number in range(5):
/// ...         topic.publish(number)
/// ...     slow.get(), slow.get(), slow.dropped
/// (3, 4, 3)
#[pyclass(name = "Subscription", module = "tensorferry", frozen, weakref, generic)]
pub struct PySubscription(pub PyQueue);

/// The `Queue`, `Topic` or `Subscription` that a queue is.
pub fn channel_object(py: Python<'_>, queue: Queue) -> PyResult<Bound<'_, PyAny>> {
    match (queue.is_topic(), queue.is_subscription(), PyQueue::from(queue)) {
        (true, _, queue) => PyTopic(queue).into_bound_py_any(py),
        (_, true, queue) => PySubscription(queue).into_bound_py_any(py),
        (.., queue) => queue.into_bound_py_any(py),
    }
}

/// The end of a pipe, whose class is written in Python.
pub fn connection_object(py: Python<'_>, end: Connection) -> PyResult<Bound<'_, PyAny>> {
    let (socket, incoming, outgoing) = end.into_parts().or_raise(py)?;
    hook(py, "connection")?.call1((
        socket.into_raw_fd(),
        PyQueue::from(incoming),
        PyQueue::from(outgoing),
    ))
}

/// Like `multiprocessing`'s `DupFd`, but it travels in the arena, so its sender need not live.
#[pyclass(name = "File", module = "tensorferry._native", frozen)]
pub struct PyFile(Mutex<Option<OwnedFd>>);

impl From<OwnedFd> for PyFile {
    fn from(file: OwnedFd) -> Self {
        Self(Some(file).into())
    }
}

impl PyFile {
    pub fn take(&self, py: Python) -> PyResult<OwnedFd> {
        let file = locked(&self.0).take();
        file.ok_or_else(|| invalid(py, "the descriptor was taken already"))
    }
}
