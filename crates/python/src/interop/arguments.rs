//! Reading the arguments that several calls share.

use std::time::Duration;

use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyString};
use tensorferry_core::{DType, Device, Dims, backend};
use tensorferry_ipc::Copying;

use crate::classes::PyDevice;
use crate::interop::current_device::current_device;
use crate::support::errors::{OrRaise, invalid};
use crate::support::lazy::hook;

/// As many as NumPy and the buffer protocol allow.
const MAX_DIMENSIONS: usize = 64;

/// Seconds, as `multiprocessing` reads them: none or too many is for ever, negative is zero.
pub fn timeout(py: Python, seconds: Option<f64>) -> PyResult<Option<Duration>> {
    match seconds {
        Some(seconds) if seconds.is_nan() => Err(invalid(py, "timeout is not a number")),
        _ => Ok(seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok())),
    }
}

/// The `copy` of a `put`.
pub fn copying(copy: Option<bool>) -> Copying {
    match copy {
        None => Copying::IfNeeded,
        Some(true) => Copying::Always,
        Some(false) => Copying::Never,
    }
}

/// An integer, or a sequence of them, each of which must fit a `T`.
pub fn dims<'py, T>(what: &str, value: &Bound<'py, PyAny>) -> PyResult<Dims<T>>
where
    T: for<'a> FromPyObject<'a, 'py, Error = PyErr>,
{
    let py = value.py();
    // Asking an integer for an iterator would cost an exception.
    let items = (!value.is_exact_instance_of::<PyInt>()).then(|| value.try_iter().ok()).flatten();
    let dims = match items {
        Some(items) => items.take(MAX_DIMENSIONS + 1).map(|item| item?.extract()).collect(),
        None => value.extract().map(|only| Dims::from_iter([only])),
    };
    match dims {
        Ok(dims) if dims.len() <= MAX_DIMENSIONS => Ok(dims),
        Ok(_) => Err(invalid(py, format!("{what} has more than {MAX_DIMENSIONS} dimensions"))),
        Err(error) if error.is_instance_of::<PyOverflowError>(py) => {
            Err(invalid(py, format!("{what} {value} is negative or overflows the address space")))
        }
        Err(_) => Err(PyTypeError::new_err(format!("{what} must be integers, not {value:?}"))),
    }
}

/// A name, or a NumPy or torch dtype. `float32` if there is none.
pub fn dtype(value: Option<&Bound<PyAny>>) -> PyResult<DType> {
    let Some(value) = value else { return Ok(DType::Float32) };
    if let Some(dtype) = value.cast::<PyString>().ok().and_then(|it| it.to_str().ok()?.parse().ok())
    {
        return Ok(dtype);
    }
    let name = hook(value.py(), "dtype_name")?.call1((value,))?;
    name.extract::<&str>()?.parse().or_raise(value.py())
}

/// Anything that prints as a device's name, such as a `torch.device`. The host if there is none.
pub fn device(value: Option<&Bound<PyAny>>) -> PyResult<Device> {
    let Some(value) = value else { return Ok(Device::cpu()) };
    if let Ok(device) = value.cast::<PyDevice>() {
        return Ok(device.get().0);
    }
    let (py, text) = (value.py(), value.str()?);
    match text.to_str()? {
        name if name.contains(':') => name.parse().or_raise(py),
        name => current_device(py, backend(name).or_raise(py)?),
    }
}

/// A pointer or a handle.
pub fn address(value: &Bound<PyAny>) -> PyResult<usize> {
    match value.extract() {
        Err::<_, PyErr>(error) if error.is_instance_of::<PyOverflowError>(value.py()) => {
            Err(invalid(value.py(), format!("{value} is negative or overflows the address space")))
        }
        address => address,
    }
}
