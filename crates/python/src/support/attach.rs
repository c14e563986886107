//! Calling Python from places that are not Python calls: any thread, and any `drop`.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;
use std::{ptr, thread};

use pyo3::ffi;
use pyo3::prelude::*;
use tensorferry_core::process::PerProcess;

use crate::support::blocking::blocking;
use crate::support::lazy::hook;

/// How long exiting waits for deleters that are running.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

/// An interpreter that is finalizing ends any thread that wants the GIL by unwinding it, which
/// aborts the process if Rust or C++ is on its stack. So threads that are not Python's own are
/// counted while they use it, and refused once the gate is closed.
#[derive(Default)]
struct FinalizeGate {
    is_closed: AtomicBool,
    users: AtomicUsize,
}

static GATE: PerProcess<FinalizeGate> = PerProcess::new();

struct GateGuard(&'static FinalizeGate);

impl Drop for GateGuard {
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, SeqCst);
    }
}

/// Runs `call`, which may take the GIL, unless it is too late for this thread to do that.
pub fn unless_exiting<T>(call: impl FnOnce() -> T) -> Option<T> {
    // SAFETY: it may be called at any time, without the GIL.
    if !unsafe { ffi::PyGILState_GetThisThreadState() }.is_null() {
        return Some(call());
    }
    let gate = GATE.get();
    gate.users.fetch_add(1, SeqCst);
    let _guard = GateGuard(gate);
    (!gate.is_closed.load(SeqCst)).then(call)
}

/// For `atexit`.
#[pyfunction]
pub fn close_gate(py: Python) -> PyResult<()> {
    let gate = GATE.get();
    gate.is_closed.store(true, SeqCst);
    blocking(py, Some(EXIT_TIMEOUT), |wait| {
        while gate.users.load(SeqCst) != 0 && wait.next_sleep().is_some() {
            wait.sleep(|| thread::sleep(Duration::from_millis(1)))?;
        }
        Ok(())
    })
}

/// Runs `call` with the GIL, or not at all once the interpreter is going.
pub fn with_python<T>(call: impl FnOnce(Python) -> T) -> Option<T> {
    let attached = |py: Python| {
        // Objects are freed while an exception unwinds, and no call may be made with one set.
        let (mut class, mut value, mut trace) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        // SAFETY: we have the GIL, and put back the very references that we take.
        unsafe { ffi::PyErr_Fetch(&raw mut class, &raw mut value, &raw mut trace) };
        let outcome = call(py);
        // SAFETY: as above.
        unsafe { ffi::PyErr_Restore(class, value, trace) };
        outcome
    };
    unless_exiting(|| Python::try_attach(attached))?
}

/// A reference that ends when it is dropped, on any thread. Without the GIL, a bare `Py` lasts
/// until this module is next called, and with it whatever memory the object has.
pub struct Reference(Option<Py<PyAny>>);

impl From<Bound<'_, PyAny>> for Reference {
    fn from(object: Bound<PyAny>) -> Self {
        Self(Some(object.unbind()))
    }
}

impl Reference {
    pub fn get<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyAny>> {
        self.0.as_ref().map(|object| object.bind(py).clone())
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        with_python(|_| drop(self.0.take()));
    }
}

/// Logs an exception that has no caller to go to.
pub fn report(py: Python, culprit: &str, error: PyErr) {
    keep_interrupt(py, &error);
    let _ = hook(py, "log_failure").and_then(|log| log.call1((culprit, error.into_value(py))));
}

/// Raises Ctrl-C again, in the main thread, if a callback was ended by it.
pub fn keep_interrupt(py: Python, error: &PyErr) {
    if error.is_instance_of::<pyo3::exceptions::PyKeyboardInterrupt>(py) {
        // SAFETY: it may be called at any time.
        unsafe { ffi::PyErr_SetInterrupt() }
    }
}
