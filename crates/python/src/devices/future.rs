//! `tensorferry.Future`.

use std::sync::Mutex;

use pyo3::exceptions::{PyBaseException, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTraceback, PyType};
use pyo3::{PyTraverseError, PyVisit, intern};
use tensorferry_core::future::{Completion, Readiness, check_devices, run_flat};
use tensorferry_core::process::locked;
use tensorferry_core::{Abilities, Device, StreamGuard, release_parked};

use crate::interop::arguments;
use crate::interop::contents::Contents;
use crate::interop::framework::{framework_streams, switch_framework_streams};
use crate::support::attach::{keep_interrupt, report};
use crate::support::blocking::blocking;
use crate::support::errors::OrRaise;
use crate::support::lazy::{hook, imported};

/// A value or an exception that comes later. You can `wait` for it or `await` it.
///
/// If the value contains device tensors, the future remembers where in each stream they are ready,
/// and makes the streams of its readers wait for that. `devices` lists the devices that the value
/// may use, which must all be of one type. By default it may use any.
///
/// >>> future = ferry.Future()
/// >>> doubled = future.then(lambda done: 2 * done.value())
/// >>> future.set_result(21)
/// >>> doubled.wait()
/// 42
#[pyclass(name = "Future", module = "tensorferry", frozen, weakref, subclass, generic)]
pub struct PyFuture {
    devices: Vec<Device>,
    completion: Completion<Outcome, Callback>,
}

enum Outcome {
    Value {
        /// Taken only by the collector: a tuple that has its own future cannot break the cycle.
        value: Mutex<Option<Py<PyAny>>>,
        readiness: Readiness,
        torch: Vec<Py<PyAny>>,
    },
    /// The traceback is put back at each raise, or it would grow with each.
    Raised { exception: Py<PyBaseException>, trace: Option<Py<PyTraceback>>, cancelled: bool },
}

struct Callback {
    function: Py<PyAny>,
    /// What `then` returned.
    child: Option<Py<PyFuture>>,
    orders_streams: bool,
}

impl Outcome {
    fn raised(py: Python, error: PyErr, cancelled: bool) -> Self {
        let trace = error.traceback(py).map(Bound::unbind);
        Self::Raised { exception: error.into_value(py), trace, cancelled }
    }

    /// A tensor on a device that is not allowed makes it an exception.
    fn returned(value: Bound<PyAny>, allowed: &[Device]) -> Self {
        let py = value.py();
        let capture = |Contents { tensors, torch }| {
            if tensors.is_empty() {
                return Ok((Readiness::default(), torch));
            }
            let theirs = framework_streams(py, tensors.iter().map(|it| it.device()))?;
            Ok((Readiness::capture(allowed, &tensors, &theirs).or_raise(py)?, torch))
        };
        match Contents::of(&value).and_then(capture) {
            Ok((readiness, torch)) => {
                Self::Value { value: Some(value.unbind()).into(), readiness, torch }
            }
            Err(error) => Self::raised(py, error, false),
        }
    }

    fn get(&self, py: Python) -> PyResult<Py<PyAny>> {
        match self {
            Self::Value { value, .. } => {
                Ok(locked(value).as_ref().map_or_else(|| py.None(), |it| it.clone_ref(py)))
            }
            Self::Raised { exception, trace, .. } => {
                Err(PyErr::from_value(exception.bind(py).call_method1("with_traceback", (trace,))?))
            }
        }
    }

    fn readiness(&self) -> Option<(&Readiness, &[Py<PyAny>])> {
        match self {
            Self::Value { readiness, torch, .. } if !readiness.devices().is_empty() => {
                Some((readiness, torch))
            }
            _ => None,
        }
    }

    /// Makes the current streams wait for the value's tensors.
    fn order(&self, py: Python) -> PyResult<()> {
        let Some((readiness, torch)) = self.readiness() else { return Ok(()) };
        let theirs = framework_streams(py, readiness.devices())?;
        hook(py, "record_torch_streams")?.call1((torch,))?;
        readiness.order(&theirs).or_raise(py)
    }

    /// Makes fresh streams current, on `allowed` or else on the devices that are used, and orders
    /// them.
    fn enter<'py>(&self, py: Python<'py>, allowed: &[Device]) -> PyResult<FreshStreams<'py>> {
        let nothing = Readiness::default();
        let readiness = self.readiness().map_or(&nothing, |it| it.0);
        let ours = readiness.enter(allowed).or_raise(py)?;
        let devices = if allowed.is_empty() { readiness.devices() } else { allowed.to_vec() };
        let mut streams = FreshStreams { theirs: Vec::new(), _ours: ours };
        let is_imported = |name| imported(name).is_some();
        if !devices.is_empty()
            && (is_imported(intern!(py, "torch")) || is_imported(intern!(py, "cupy")))
        {
            for device in devices.into_iter().filter(|it| it.can(Abilities::STREAMS)) {
                streams.theirs.push(switch_framework_streams(py, device.current_stream())?);
            }
            self.order(py)?;
        }
        Ok(streams)
    }
}

/// The current streams during a callback. Dropping it brings the earlier ones back.
struct FreshStreams<'py> {
    /// What restores the streams of torch and CuPy.
    theirs: Vec<Bound<'py, PyAny>>,
    _ours: Vec<StreamGuard>,
}

impl Drop for FreshStreams<'_> {
    fn drop(&mut self) {
        for stack in self.theirs.iter().rev() {
            if let Err(error) = stack.call_method0("close") {
                report(stack.py(), "restoring the streams after a callback", error);
            }
        }
    }
}

impl PyFuture {
    fn complete(this: &Bound<Self>, outcome: Outcome) -> tensorferry_core::Result<()> {
        let callbacks = this.get().completion.complete(outcome)?;
        if !callbacks.is_empty() {
            let this = this.clone().unbind();
            run_flat(move || {
                Python::attach(|py| {
                    let this = this.into_bound(py);
                    callbacks.into_iter().for_each(|callback| Self::call(&this, callback));
                });
            });
        }
        Ok(())
    }

    fn call(this: &Bound<Self>, Callback { function, child, orders_streams }: Callback) {
        let (py, future) = (this.py(), this.get());
        let outcome = future.completion.get().filter(|_| orders_streams);
        let streams = outcome.map(|it| it.enter(py, &future.devices)).transpose();
        let (_streams, returned) = match streams {
            Err(error) if child.is_some() => (None, Err(error)),
            streams => (streams.ok(), function.bind(py).call1((this,))),
        };
        match (child, returned) {
            (None, Ok(_)) => {}
            (None, Err(error)) => report(py, "a future's callback", error),
            (Some(child), returned) => {
                let outcome = match returned.inspect_err(|error| keep_interrupt(py, error)) {
                    Ok(value) => Outcome::returned(value, &future.devices),
                    Err(error) => Outcome::raised(py, error, false),
                };
                // Its holder may have completed or cancelled it first.
                let _ = Self::complete(child.bind(py), outcome);
            }
        }
    }

    fn subscribe(
        this: &Bound<Self>,
        function: Bound<PyAny>,
        child: Option<Py<Self>>,
        orders_streams: bool,
    ) -> PyResult<()> {
        if !function.is_callable() {
            return Err(PyTypeError::new_err(format!("{function:?} is not callable")));
        }
        let callback = Callback { function: function.unbind(), child, orders_streams };
        if let Some(callback) = this.get().completion.subscribe(callback) {
            Self::call(this, callback);
        }
        Ok(())
    }
}

#[pymethods]
impl PyFuture {
    #[new]
    #[pyo3(signature = (devices = None), text_signature = "(devices=())")]
    fn new(py: Python, devices: Option<&Bound<PyAny>>) -> PyResult<Self> {
        let named = |it: PyResult<Bound<PyAny>>| arguments::device(Some(&it?));
        let devices = match devices {
            None => Vec::new(),
            Some(name) if name.is_instance_of::<PyString>() => vec![arguments::device(devices)?],
            Some(all) => all.try_iter()?.map(named).collect::<PyResult<_>>()?,
        };
        Ok(Self { devices: check_devices(&devices).or_raise(py)?, completion: <_>::default() })
    }

    /// Completes the future with `result`, and runs its callbacks. It raises `ValueError` if the
    /// future is already done.
    ///
    /// Device tensors in `result` count as ready after the work that the current streams have now.
    /// If one is not on an allowed device, the future fails with `DeviceError`.
    fn set_result(this: &Bound<Self>, result: Bound<PyAny>) -> PyResult<()> {
        Self::complete(this, Outcome::returned(result, &this.get().devices)).or_raise(this.py())
    }

    /// Completes the future with an exception, and runs its callbacks. It raises `ValueError` if
    /// the future is already done.
    fn set_exception(this: &Bound<Self>, exception: Bound<PyAny>) -> PyResult<()> {
        let is_class = |it: &Bound<PyType>| it.is_subclass_of::<PyBaseException>().unwrap_or(false);
        if !exception.is_instance_of::<PyBaseException>() && !exception.cast().is_ok_and(is_class) {
            return Err(PyTypeError::new_err(format!("{exception:?} is not an exception")));
        }
        let outcome = Outcome::raised(this.py(), PyErr::from_value(exception), false);
        Self::complete(this, outcome).or_raise(this.py())
    }

    /// Completes the future with `concurrent.futures.CancelledError`, unless it is done. Returns
    /// whether it is now cancelled.
    fn cancel(this: &Bound<Self>) -> PyResult<bool> {
        let error = this.py().import("concurrent.futures")?.call_method0("CancelledError")?;
        let _ = Self::complete(this, Outcome::raised(this.py(), PyErr::from_value(error), true));
        Ok(this.get().cancelled())
    }

    /// Returns whether the future was cancelled.
    fn cancelled(&self) -> bool {
        matches!(self.completion.get(), Some(Outcome::Raised { cancelled: true, .. }))
    }

    /// Returns whether the future has its value or exception. A device may still be writing its
    /// tensors.
    fn done(&self) -> bool {
        self.completion.get().is_some()
    }

    /// Returns the value of a future that is done, or raises its exception. It raises `ferry.Error`
    /// if the future is not done. Unlike `wait`, it makes no stream wait for the tensors.
    fn value(&self, py: Python) -> PyResult<Py<PyAny>> {
        self.completion.finished().or_raise(py)?.get(py)
    }

    /// Blocks until the future is done, and returns its value or raises its exception. It raises
    /// `TimeoutError` after `timeout` seconds.
    ///
    /// It makes the caller's current streams wait for the value's tensors, but does not itself wait
    /// for a device.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let outcome = blocking(py, arguments::timeout(py, timeout)?, |wait| {
            release_parked(!self.done(), wait);
            self.completion.wait(wait)
        })?;
        outcome.order(py)?;
        outcome.get(py)
    }

    /// Calls `wait`. This is the name that `concurrent.futures` uses.
    #[pyo3(signature = (timeout = None))]
    fn result<'py>(this: &Bound<'py, Self>, timeout: Option<f64>) -> PyResult<Bound<'py, PyAny>> {
        this.call_method1(intern!(this.py(), "wait"), (timeout,))
    }

    /// Calls `fn(future)` when the future is done, or now if it already is.
    ///
    /// Callbacks run in the order in which they were added, on the thread that completes the
    /// future. While one runs, the current streams, also of torch and CuPy, are fresh ones that wait
    /// for the value's tensors. An exception from `fn` is logged.
    fn add_done_callback(this: &Bound<Self>, r#fn: Bound<PyAny>) -> PyResult<()> {
        Self::subscribe(this, r#fn, None, true)
    }

    /// Returns a new future of whatever `fn(future)` returns or raises. `fn` is called as by
    /// `add_done_callback`, even if this future fails. The new future allows the same devices.
    fn then(this: &Bound<Self>, r#fn: Bound<PyAny>) -> PyResult<Py<Self>> {
        let child = Self { devices: this.get().devices.clone(), completion: <_>::default() };
        let child = Py::new(this.py(), child)?;
        Self::subscribe(this, r#fn, Some(child.clone_ref(this.py())), true).map(|()| child)
    }

    /// `add_done_callback` that leaves the streams alone.
    fn _notify(this: &Bound<Self>, r#fn: Bound<PyAny>) -> PyResult<()> {
        Self::subscribe(this, r#fn, None, false)
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        hook(this.py(), "awaiting")?.call1((this,))
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        match self.completion.get() {
            Some(Outcome::Value { value, torch, .. }) => {
                locked(value).iter().chain(torch).try_for_each(|it| visit.call(it))?;
            }
            Some(Outcome::Raised { exception, trace, .. }) => {
                visit.call(exception).and_then(|()| visit.call(trace))?;
            }
            None => {}
        }
        self.completion.with_callbacks(|callbacks| {
            callbacks
                .iter()
                .try_for_each(|it| visit.call(&it.function).and_then(|()| visit.call(&it.child)))
        })
    }

    fn __clear__(&self) {
        self.completion.with_callbacks(std::mem::take);
        if let Some(Outcome::Value { value, .. }) = self.completion.get() {
            // Dropped once the lock is free, since that may start a collection.
            let _taken = locked(value).take();
        }
    }

    fn __repr__(&self) -> String {
        let state = match self.completion.get() {
            None => "pending",
            Some(Outcome::Value { .. }) => "done",
            Some(Outcome::Raised { cancelled: true, .. }) => "cancelled",
            Some(Outcome::Raised { .. }) => "failed",
        };
        format!("<tensorferry.Future {state}>")
    }
}
