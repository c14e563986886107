//! `tensorferry.Queue`.

use std::time::Duration;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use tensorferry_core::{Error, Result, Wait};
use tensorferry_ipc::{Copying, Queue, ROOM_TIMEOUT, Spill};

use crate::classes::{PyArena, PyQueue};
use crate::codec::decode::decode;
use crate::codec::encode::{Allowed, encode};
use crate::interop::arguments;
use crate::support::blocking::{Blocking, blocking};
use crate::support::errors::{OrRaise, exception};
use crate::support::lazy::hook;

/// The `block` and `timeout` of a call.
type BlockAndTimeout = (bool, Option<f64>);

impl PyQueue {
    /// Runs a call that ends if the queue is closed, and raises `expired` if time runs out.
    fn wait<T>(
        &self,
        py: Python,
        (block, timeout): BlockAndTimeout,
        expired: &str,
        call: impl FnOnce(Wait) -> Result<T>,
    ) -> PyResult<T> {
        let timeout = if block { arguments::timeout(py, timeout)? } else { Some(Duration::ZERO) };
        let still_open = || if self.handle().is_some() { Ok(()) } else { self.open(py).map(drop) };
        let blocking = Blocking::new(py, &still_open);
        call(blocking.wait(timeout)).map_err(|error| match error {
            Error::Timeout(reason) => exception(py, expired, reason),
            error => blocking.raise(error),
        })
    }

    fn send(
        &self,
        obj: &Bound<PyAny>,
        waiting: BlockAndTimeout,
        copying: Copying,
        room_timeout: Duration,
    ) -> PyResult<()> {
        let py = obj.py();
        let queue = self.open(py)?;
        let mut builder = queue.builder();
        encode(obj, &mut builder, Allowed::for_a_queue(copying))?;
        (builder.room_timeout, builder.keeps_to_share) = (room_timeout, true);
        if self.wait(py, waiting, "Full", |wait| queue.send(&builder, copying, wait))? {
            hook(py, "note_fence")?.call0()?;
        }
        Ok(())
    }

    pub fn receive<'py>(
        &self,
        py: Python<'py>,
        waiting: BlockAndTimeout,
        spill: Spill,
    ) -> PyResult<Bound<'py, PyAny>> {
        let queue = self.open(py)?;
        self.wait(py, waiting, "Empty", |wait| {
            queue.receive_or_return(spill, wait, |it| decode(py, it), |it| was_interrupted(py, it))
        })?
    }
}

#[pymethods]
impl PyQueue {
    #[new]
    #[pyo3(signature = (maxsize = 0, arena = None))]
    fn new(py: Python, maxsize: isize, arena: Option<&PyArena>) -> PyResult<Self> {
        let arena = PyArena::or_default(py, arena)?;
        blocking(py, None, |wait| Queue::create(&arena, maxsize.max(0) as usize, wait))
            .map(Self::from)
    }

    /// Returns the queue that a Rust parent passed to this program with `Queue::spawn`. It raises
    /// `ferry.Error` if the program was not started that way.
    #[staticmethod]
    fn inherited(py: Python) -> PyResult<Self> {
        Queue::inherited().map(Self::from).or_raise(py)
    }

    /// Sends `obj`. If it raises an error, it has sent nothing.
    ///
    /// It waits while the queue is full, for at most `timeout` seconds, or not at all if `block` is
    /// false. Then it raises `queue.Full`. It raises `ArenaFullError` if the arena has no room.
    ///
    /// By default it copies only the tensors that are not shared. With `copy=False` it raises
    /// `CopyRequiredError` instead. With `copy=True` it copies every tensor, so the receiver gets a
    /// snapshot. A device tensor arrives as the work on the current streams will leave it, and the
    /// call does not wait for that work.
    #[pyo3(signature = (obj, block = true, timeout = None, copy = None))]
    fn put(
        &self,
        obj: &Bound<PyAny>,
        #[pyo3(from_py_with = is_truthy)] block: bool,
        timeout: Option<f64>,
        copy: Option<bool>,
    ) -> PyResult<()> {
        let copying = arguments::copying(copy);
        self.send(obj, (block, timeout), copying, ROOM_TIMEOUT)
    }

    /// `put` for a batch: a write to what arrives reaches nothing that anybody else has.
    fn _put_unshared(&self, obj: &Bound<PyAny>) -> PyResult<()> {
        self.send(obj, (true, None), Copying::IfShared, Duration::ZERO)
    }

    /// `put` for a caller that has another way to send. If the queue has nothing to be read, it
    /// waits only this many seconds for room.
    #[pyo3(signature = (obj, room_seconds = 0))]
    fn _put_if_room(&self, obj: &Bound<PyAny>, room_seconds: u64) -> PyResult<()> {
        self.send(obj, (true, None), Copying::IfNeeded, Duration::from_secs(room_seconds))
    }

    /// Removes the oldest message and returns it.
    ///
    /// It waits for a message for at most `timeout` seconds, or not at all if `block` is false.
    /// Then it raises `queue.Empty`. If the message cannot be unpickled, it raises pickle's
    /// exception.
    #[pyo3(signature = (block = true, timeout = None))]
    fn get<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = is_truthy)] block: bool,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.receive(py, (block, timeout), Spill::Private)
    }

    /// `get` for results and batches, which a program may keep more of than the arena holds.
    #[pyo3(signature = (timeout = None))]
    fn _get_result<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.receive(py, (true, timeout), Spill::Implicit)
    }

    /// Returns a `Future` of the next message, which you can also `await`.
    ///
    /// The message leaves the queue only when you wait for the future, await it, ask whether it is
    /// done or give it a callback. Cancelling the future therefore loses no message.
    ///
    /// >>> queue = ferry.Queue()
    /// >>> future = queue.get_async()
    /// >>> queue.put("hello")
    /// >>> future.wait(timeout=10)
    /// 'hello'
    fn get_async<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.get().open(this.py())?;
        hook(this.py(), "GetFuture")?.call1((this,))
    }

    /// Waits until `get` would return or raise at once. False if the time ran out.
    pub fn _await_message(&self, py: Python, timeout: f64) -> PyResult<bool> {
        let queue = self.handle().clone();
        let Some(queue) = queue else { return Ok(true) };
        blocking(py, arguments::timeout(py, Some(timeout))?, |wait| {
            match queue.await_message(wait) {
                Err(Error::Timeout(_)) => Ok(false),
                outcome => outcome.map(|()| true),
            }
        })
    }

    /// The bytes of the host that its unread messages take.
    fn _unread_bytes(&self, py: Python) -> PyResult<u64> {
        let queue = self.open(py)?;
        blocking(py, None, |wait| queue.unread_host_bytes(wait))
    }

    /// Sends `obj` without waiting, or raises `queue.Full`.
    fn put_nowait(&self, obj: &Bound<PyAny>) -> PyResult<()> {
        self.put(obj, false, None, None)
    }

    /// Returns the oldest message without waiting, or raises `queue.Empty`.
    fn get_nowait<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.get(py, false, None)
    }

    /// Returns the number of unread messages.
    fn qsize(&self, py: Python) -> PyResult<usize> {
        Ok(self.open(py)?.len())
    }

    /// Returns whether the queue has no unread message.
    fn empty(&self, py: Python) -> PyResult<bool> {
        Ok(self.open(py)?.is_empty())
    }

    /// Returns whether the queue has `maxsize` unread messages.
    fn full(&self, py: Python) -> PyResult<bool> {
        Ok(self.open(py)?.is_full())
    }

    /// Closes this handle. Later calls on it, and calls that are waiting, raise `ValueError`. Other
    /// processes can still use the queue, and still get the messages that were sent.
    pub fn close(&self) {
        let queue = self.handle().take();
        if let Some(queue) = queue {
            queue.close();
        }
    }

    /// Does nothing. It exists for code that was written for `multiprocessing.Queue`.
    fn join_thread(&self) {}

    /// Does nothing. It exists for code that was written for `multiprocessing.Queue`.
    fn cancel_join_thread(&self) {}

    /// The arena that the queue is in.
    #[getter]
    fn arena<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArena>> {
        PyArena::object(py, self.open(py)?.arena())
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        hook(this.py(), "reduce_queue")?.call1((this,))
    }

    fn __repr__(&self) -> String {
        match &*self.handle() {
            Some(queue) => format!("<tensorferry.{queue:?}>"),
            None => "<tensorferry.Queue(closed)>".into(),
        }
    }
}

/// Ctrl-C during a slow import or unpickling says nothing against the message.
pub fn was_interrupted<T>(py: Python, outcome: &PyResult<T>) -> bool {
    outcome.as_ref().is_err_and(|error| !error.is_instance_of::<PyException>(py))
}

pub fn is_truthy(value: &Bound<PyAny>) -> PyResult<bool> {
    value.is_truthy()
}

/// Waits until devices have written every message that this process has sent.
#[pyfunction]
pub fn drain_fences(py: Python) -> PyResult<()> {
    blocking(py, None, tensorferry_ipc::drain_fences)
}

/// For the end of the process: waits until nobody has what it lent.
#[pyfunction]
pub fn end_loans(py: Python) -> PyResult<()> {
    blocking(py, None, tensorferry_ipc::end_loans)
}
