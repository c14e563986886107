//! `tensorferry.from_blob` and `tensorferry.device_of`.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use tensorferry_core::Tensor;

use crate::classes::{PyDevice, PyTensor};
use crate::devices::device_type::discover;
use crate::interop::arguments;
use crate::support::attach::{report, with_python};
use crate::support::errors::OrRaise;

/// A plug-in that is installed but not yet loaded may own the pointer.
fn discover_once() {
    static DONE: AtomicBool = AtomicBool::new(false);
    if !DONE.load(Relaxed) {
        discover();
        DONE.store(true, Relaxed);
    }
}

/// The device that has the byte at `ptr`: the host, unless a backend claims it.
#[pyfunction]
pub fn device_of(ptr: &Bound<PyAny>) -> PyResult<PyDevice> {
    discover_once();
    tensorferry_core::device_of(arguments::address(ptr)?).map(PyDevice).or_raise(ptr.py())
}

/// A `Tensor` over foreign memory whose first element is at `ptr`, with no copy.
///
/// `strides` count elements. With no `device`, the backends are asked whose pointer it is. After
/// the last view has gone and every stream recorded on it has passed, `deleter(ptr)` is called,
/// once and on any thread, and `owner` is let go. If this call raises, the deleter is not called.
#[pyfunction]
#[pyo3(signature = (ptr, shape, dtype, strides = None, device = None, deleter = None, owner = None))]
pub fn from_blob(
    ptr: &Bound<PyAny>,
    shape: &Bound<PyAny>,
    dtype: &Bound<PyAny>,
    strides: Option<&Bound<PyAny>>,
    device: Option<&Bound<PyAny>>,
    deleter: Option<Py<PyAny>>,
    owner: Option<Py<PyAny>>,
) -> PyResult<PyTensor> {
    let (py, address) = (ptr.py(), arguments::address(ptr)?);
    let (shape, dtype) = (arguments::dims("shape", shape)?, arguments::dtype(Some(dtype))?);
    let strides = strides.map(|it| arguments::dims("strides", it)).transpose()?;
    let device = device.map(|it| arguments::device(Some(it))).transpose()?;
    if let Some(deleter) = deleter.as_ref().map(|it| it.bind(py)).filter(|it| !it.is_callable()) {
        return Err(PyTypeError::new_err(format!("the deleter {deleter:?} is not callable")));
    }
    discover_once();
    let delete = move || {
        if deleter.is_some() || owner.is_some() {
            with_python(|py| {
                if let Some(Err(error)) = deleter.map(|it| it.call1(py, (address,))) {
                    report(py, "a deleter", error);
                }
                drop(owner);
            });
        }
    };
    // SAFETY: the caller vouches for the memory, as with `ctypes`.
    unsafe { Tensor::from_blob(address, &shape, dtype, strides.as_deref(), device, delete) }
        .map(PyTensor)
        .or_raise(py)
}
