//! An open file in a message.

use std::os::fd::{BorrowedFd, IntoRawFd, RawFd};

use pyo3::prelude::*;
use tensorferry_core::Error;

use crate::classes::PyFile;
use crate::support::errors::OrRaise;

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
