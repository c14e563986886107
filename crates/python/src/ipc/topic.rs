//! `tensorferry.Topic` and its subscriptions.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tensorferry_ipc::{Spill, Topic};

use crate::classes::{PyArena, PyQueue, PySubscription, PyTopic, channel_object};
use crate::codec::encode::{Allowed, encode};
use crate::interop::arguments;
use crate::ipc::queue::is_truthy;
use crate::support::blocking::blocking;
use crate::support::lazy::hook;

#[pymethods]
impl PyTopic {
    #[new]
    #[pyo3(signature = (depth = 1, arena = None))]
    fn new(py: Python, depth: isize, arena: Option<&PyArena>) -> PyResult<Self> {
        let arena = PyArena::or_default(py, arena)?;
        blocking(py, None, |wait| Topic::create(&arena, depth.max(0) as usize, wait))
            .map(Self::from)
    }

    /// Sends a snapshot of `obj` to every present subscriber, for one copy in all. It never waits
    /// for a subscriber, and raises `ArenaFullError` if the arena has no room.
    ///
    /// With `copy=None`, tensors that are in the arena are sent without a copy, and nobody may
    /// write to them afterwards. `copy=False` does that too, and raises `CopyRequiredError` for any
    /// other tensor. A device tensor arrives as the work on the current streams will leave it.
    #[pyo3(signature = (obj, *, copy = Some(true)), text_signature = "($self, obj, *, copy=True)")]
    fn publish(&self, obj: &Bound<PyAny>, copy: Option<bool>) -> PyResult<()> {
        let (py, copying) = (obj.py(), arguments::copying(copy));
        let topic = self.0.open(py)?;
        let mut builder = topic.builder();
        encode(obj, &mut builder, Allowed::no_files(copying))?;
        if blocking(py, None, |wait| topic.publish(&builder, copying, wait))? {
            hook(py, "note_fence")?.call0()?;
        }
        Ok(())
    }

    /// Returns a `Subscription` to what is published from now on.
    fn subscribe(&self, py: Python) -> PyResult<PySubscription> {
        let topic = Topic(self.0.open(py)?);
        blocking(py, None, |wait| topic.subscribe_within(wait))
            .map(|it| PySubscription(it.0.into()))
    }

    /// The number of subscriptions that living processes have.
    #[getter]
    fn subscribers(&self, py: Python) -> PyResult<usize> {
        let topic = self.0.open(py)?;
        blocking(py, None, |wait| topic.count_subscriptions(wait))
    }

    /// The most unread messages that a subscriber keeps.
    #[getter]
    fn depth(&self, py: Python) -> PyResult<usize> {
        Ok(Topic(self.0.open(py)?).depth())
    }

    /// The arena that the topic is in.
    #[getter]
    fn arena<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArena>> {
        PyArena::object(py, self.0.open(py)?.arena())
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        reduce(py, &self.0)
    }

    fn __repr__(&self, py: Python) -> PyResult<String> {
        Ok(format!("<tensorferry.{:?}>", Topic(self.0.open(py)?)))
    }
}

#[pymethods]
impl PySubscription {
    /// Removes the oldest unread message and returns it.
    ///
    /// It waits for a message for at most `timeout` seconds, or not at all if `block` is false.
    /// Then it raises `queue.Empty`.
    #[pyo3(signature = (block = true, timeout = None))]
    fn get<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = is_truthy)] block: bool,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.0.receive(py, (block, timeout), Spill::Private)
    }

    /// Returns the oldest unread message without waiting, or raises `queue.Empty`.
    fn get_nowait<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.get(py, false, None)
    }

    /// Returns a `Future` of the next message, as `Queue.get_async` does.
    fn get_async<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.get().0.open(this.py())?;
        hook(this.py(), "GetFuture")?.call1((this,))
    }

    fn _await_message(&self, py: Python, timeout: f64) -> PyResult<bool> {
        self.0._await_message(py, timeout)
    }

    /// How many messages were replaced by newer ones before this subscription took them.
    #[getter]
    fn dropped(&self, py: Python) -> PyResult<u64> {
        let subscription = self.0.open(py)?;
        blocking(py, None, |wait| subscription.count_dropped(wait))
    }

    /// Closes this handle, which ends a loop over it. `get` then raises `ValueError`.
    fn close(&self) {
        self.0.close();
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<PyAny>) {
        self.close();
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        match self.get(py, true, None) {
            Err(error)
                if self.0.handle().is_none()
                    && error.is_instance(py, &hook(py, "InvalidError")?) =>
            {
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        reduce(py, &self.0)
    }

    fn __repr__(&self) -> String {
        match self.0.handle().clone() {
            Some(queue) => format!("<tensorferry.{:?}>", tensorferry_ipc::Subscription(queue)),
            None => "<tensorferry.Subscription(closed)>".into(),
        }
    }
}

/// A topic or a subscription goes to a new process as the queue that it is made of.
fn reduce<'py>(py: Python<'py>, queue: &PyQueue) -> PyResult<Bound<'py, PyAny>> {
    (hook(py, "restore_channel")?, (PyQueue::from(queue.open(py)?),)).into_bound_py_any(py)
}

/// The topic or the subscription that a queue stands for.
#[pyfunction]
pub fn restore_channel<'py>(py: Python<'py>, queue: &PyQueue) -> PyResult<Bound<'py, PyAny>> {
    channel_object(py, queue.open(py)?)
}
