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

/// Returns the device whose memory contains the address `ptr`. That is the host, unless a backend
/// recognizes the address.
///
/// >>> ferry.device_of(ferry.empty(4).data_ptr)
/// tensorferry.Device('cpu')
#[pyfunction]
pub fn device_of(ptr: &Bound<PyAny>) -> PyResult<PyDevice> {
    discover_once();
    tensorferry_core::device_of(arguments::address(ptr)?).map(PyDevice).or_raise(ptr.py())
}

/// Returns a `Tensor` over memory that something else allocated, with no copy.
///
/// `ptr` is the address of the first element, and `strides` count elements. With no `device`, the
/// backends are asked whose address it is. The memory must stay valid until the last view has gone
/// and the streams recorded on it have finished their work. Then `deleter(ptr)` is called once, on
/// any thread, and the reference to `owner` is dropped. An invalid shape or dtype raises
/// `ValueError`, and the deleter is then not called.
///
/// >>> array = np.arange(4, dtype="int32")
/// >>> ferry.from_blob(array.ctypes.data, (2, 2), "int32", owner=array).numpy().tolist()
/// [[0, 1], [2, 3]]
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
