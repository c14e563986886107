//! An open file in a message.

use std::os::fd::{BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::Mutex;

use pyo3::prelude::*;
use tensorferry_core::Error;
use tensorferry_core::process::locked;

use crate::errors::{OrRaise, invalid};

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

#[pymethods]
impl PyFile {
    #[new]
    fn new(py: Python, fd: u32) -> PyResult<Self> {
        // SAFETY: the number is not -1. If it is closed, duplicating it merely fails.
        let copy = unsafe { BorrowedFd::borrow_raw(fd as RawFd & RawFd::MAX) }.try_clone_to_owned();
        copy.map(Self::from).map_err(Error::os("send a descriptor")).or_raise(py)
    }

    /// The descriptor, which is then the caller's to close.
    fn detach(&self, py: Python) -> PyResult<RawFd> {
        self.take(py).map(IntoRawFd::into_raw_fd)
    }
}
