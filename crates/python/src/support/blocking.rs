//! Blocking as Python expects it: without the GIL, and open to Ctrl-C.

use std::cell::Cell;
use std::time::Duration;

use pyo3::prelude::*;
use tensorferry_core::{Blocker, Error, Result, Wait};

use crate::support::errors::to_exception;

pub struct Blocking<'py, 'a> {
    py: Python<'py>,
    /// Asked after each sleep, besides the signal handlers.
    also_check: &'a dyn Fn() -> PyResult<()>,
    interruption: Cell<Option<PyErr>>,
}

impl<'py, 'a> Blocking<'py, 'a> {
    pub fn new(py: Python<'py>, also_check: &'a dyn Fn() -> PyResult<()>) -> Self {
        Self { py, also_check, interruption: Cell::new(None) }
    }

    pub fn wait(&self, timeout: Option<Duration>) -> Wait<'_> {
        Wait::new(timeout, self)
    }

    /// What a signal handler raised, if that ended the call, or else the error itself.
    pub fn raise(&self, error: Error) -> PyErr {
        self.interruption.take().unwrap_or_else(|| to_exception(self.py, error))
    }
}

impl Blocker for Blocking<'_, '_> {
    fn run(&self, work: &mut (dyn FnMut() + Send)) {
        self.py.detach(work);
    }

    fn check(&self) -> Result<()> {
        self.py.check_signals().and_then(|()| (self.also_check)()).map_err(|error| {
            self.interruption.set(Some(error));
            Error::Interrupted
        })
    }
}

/// Runs a call that may block.
pub fn blocking<T>(
    py: Python,
    timeout: Option<Duration>,
    call: impl FnOnce(Wait) -> Result<T>,
) -> PyResult<T> {
    let blocking = Blocking::new(py, &|| Ok(()));
    call(blocking.wait(timeout)).map_err(|error| blocking.raise(error))
}
