//! Rust errors as Python exceptions.

use pyo3::prelude::*;
use tensorferry_core::Error;

use crate::support::lazy::hook;

/// An instance of the exception class that the package's Python half has under `class`.
pub fn exception(py: Python, class: &str, message: impl Into<String>) -> PyErr {
    let made = hook(py, class).and_then(|class| class.call1((message.into(),)));
    made.map_or_else(|error| error, PyErr::from_value)
}

/// For an argument that makes no sense.
pub fn invalid(py: Python, message: impl Into<String>) -> PyErr {
    exception(py, "InvalidError", message)
}

pub fn to_exception(py: Python, error: Error) -> PyErr {
    let class = match &error {
        Error::Invalid(_) => "InvalidError",
        Error::ArenaFull { backlog: true, .. } => "BacklogError",
        Error::ArenaFull { .. } => "ArenaFullError",
        Error::CopyRequired(_) => "CopyRequiredError",
        Error::Timeout(_) => "TimedOutError",
        Error::NotFound(_) => "MissingArenaError",
        Error::Denied(_) => "DeniedError",
        Error::OutOfMemory(_) => "OutOfMemoryError",
        Error::Device(_) => "DeviceError",
        Error::PeerDied(_) => "PeerDiedError",
        Error::Os { source, .. } => {
            let arguments = (source.raw_os_error(), error.to_string());
            let made = hook(py, "SystemCallError").and_then(|class| class.call1(arguments));
            return made.map_or_else(|error| error, PyErr::from_value);
        }
        _ => "Error",
    };
    exception(py, class, error.to_string())
}

pub trait OrRaise<T> {
    fn or_raise(self, py: Python) -> PyResult<T>;
}

impl<T> OrRaise<T> for Result<T, Error> {
    fn or_raise(self, py: Python) -> PyResult<T> {
        self.map_err(|error| to_exception(py, error))
    }
}
