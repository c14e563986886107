//! Python's buffer protocol, both ways.

use std::ffi::{CStr, c_int};
use std::ptr;

use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use tensorferry_core::{DType, Device, Layout, Tensor};

use crate::classes::PyTensor;
use crate::support::errors::OrRaise;

/// The bytes of a contiguous buffer, as a tensor that keeps it exported.
pub fn bytes_of(object: &Bound<PyAny>) -> PyResult<Tensor> {
    let buffer = PyUntypedBuffer::get(object)?;
    if !buffer.is_c_contiguous() {
        return Err(PyBufferError::new_err("the buffer is not contiguous"));
    }
    let layout = Layout::contiguous(&[buffer.len_bytes()], DType::UInt8).or_raise(object.py())?;
    let (address, read_only) = (buffer.buf_ptr() as usize, buffer.readonly());
    // SAFETY: an exported buffer stays where it is until it is released.
    Ok(unsafe { Tensor::wrap(Device::cpu(), address, layout, buffer) }.with_read_only(read_only))
}

fn format_of(dtype: DType) -> Option<&'static CStr> {
    Some(match dtype {
        DType::Bool => c"?",
        DType::Int8 => c"b",
        DType::Int16 => c"h",
        DType::Int32 => c"i",
        DType::Int64 => c"l",
        DType::UInt8 => c"B",
        DType::UInt16 => c"H",
        DType::UInt32 => c"I",
        DType::UInt64 => c"L",
        DType::Float16 => c"e",
        DType::Float32 => c"f",
        DType::Float64 => c"d",
        DType::Complex64 => c"Zf",
        DType::Complex128 => c"Zd",
        _ => return None,
    })
}

/// Describes a tensor as `flags` ask, or says why it cannot be.
///
/// # Safety
/// `view` is writable, and goes to [`release`] once if this succeeds.
pub unsafe fn fill(
    owner: Bound<PyTensor>,
    view: *mut ffi::Py_buffer,
    flags: c_int,
) -> PyResult<()> {
    let tensor = &owner.get().0;
    let wants = |flag| flags & flag == flag;
    let refuse = |reason: &str| Err(PyBufferError::new_err(format!("{tensor:?} {reason}")));
    let format = format_of(tensor.dtype());
    if !tensor.device().is_host() {
        return refuse("is not in host memory");
    }
    if wants(ffi::PyBUF_WRITABLE) && tensor.is_read_only() {
        return refuse("is read-only");
    }
    if wants(ffi::PyBUF_FORMAT) && format.is_none() {
        return refuse("has a dtype that the buffer protocol lacks; use DLPack");
    }
    let (ndim, item) = (tensor.shape().len(), tensor.dtype().size() as isize);
    let shape = tensor.shape().iter().map(|&len| len as isize);
    let mut dims: Box<Vec<isize>> =
        Box::new(shape.chain(tensor.strides().iter().map(|it| it * item)).collect());
    let mut filled = ffi::Py_buffer::new();
    filled.buf = tensor.data_ptr().cast();
    filled.len = tensor.nbytes() as isize;
    filled.itemsize = item;
    filled.readonly = tensor.is_read_only().into();
    filled.ndim = ndim as c_int;
    if let Some(format) = format.filter(|_| wants(ffi::PyBUF_FORMAT)) {
        filled.format = format.as_ptr().cast_mut();
    }
    if ndim > 0 {
        filled.shape = dims.as_mut_ptr();
        filled.strides = dims[ndim..].as_mut_ptr();
    }
    let orders = [
        (wants(ffi::PyBUF_C_CONTIGUOUS) || !wants(ffi::PyBUF_STRIDES), b'C'),
        (wants(ffi::PyBUF_F_CONTIGUOUS), b'F'),
        (wants(ffi::PyBUF_ANY_CONTIGUOUS), b'A'),
    ];
    // SAFETY: shape and strides point into `dims`, which is alive.
    let lies_in = |order| unsafe { ffi::PyBuffer_IsContiguous(&raw const filled, order as _) == 1 };
    if orders.into_iter().any(|(wanted, order)| wanted && !lies_in(order)) {
        return refuse("is not contiguous");
    }
    if !wants(ffi::PyBUF_STRIDES) {
        filled.strides = ptr::null_mut();
    }
    if !wants(ffi::PyBUF_ND) {
        (filled.shape, filled.ndim) = (ptr::null_mut(), 1);
    }
    filled.internal = Box::into_raw(dims).cast();
    filled.obj = owner.into_ptr();
    // SAFETY: the caller vouches for `view`.
    unsafe { view.write(filled) };
    Ok(())
}

/// # Safety
/// [`fill`] filled `view`.
pub unsafe fn release(view: *mut ffi::Py_buffer) {
    // SAFETY: `fill` left this box there.
    drop(unsafe { Box::from_raw((*view).internal.cast::<Vec<isize>>()) });
}
