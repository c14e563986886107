//! What the context, the executor and the loader cannot do in Python.

use std::ptr;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::SeqCst;

use pyo3::prelude::*;
use tensorferry_core::{DType, Device, Tensor};

use crate::classes::PyTensor;
use crate::support::errors::{OrRaise, invalid};

/// Adds to one of some counters that processes share, and returns the sum. It takes no lock that a
/// kill could leave taken.
#[pyfunction]
pub fn atomic_add(py: Python, counters: &PyTensor, index: usize, amount: i64) -> PyResult<i64> {
    Ok(word(py, counters, index)?.fetch_add(amount, SeqCst).wrapping_add(amount))
}

/// Sets such a counter if it has the value `old`, and says whether it did.
#[pyfunction]
pub fn atomic_replace(
    py: Python,
    counters: &PyTensor,
    index: usize,
    old: i64,
    new: i64,
) -> PyResult<bool> {
    Ok(word(py, counters, index)?.compare_exchange(old, new, SeqCst, SeqCst).is_ok())
}

fn word<'a>(py: Python, counters: &'a PyTensor, index: usize) -> PyResult<&'a AtomicI64> {
    let counters = counters.on_host(py)?;
    let (word, layout) = (counters.data_ptr().cast::<i64>().wrapping_add(index), counters.layout());
    let fits = layout.dtype() == DType::Int64 && layout.is_contiguous() && index < layout.numel();
    if !fits || !word.is_aligned() || counters.is_read_only() {
        return Err(invalid(py, format!("{counters:?} has no writable, aligned int64 at {index}")));
    }
    // SAFETY: the word is aligned and writable, and the tensor keeps it alive.
    Ok(unsafe { AtomicI64::from_ptr(word) })
}

/// Notes that the calling thread is ours, so that it never waits for a whole device.
#[pyfunction]
pub fn mark_background_thread() {
    tensorferry_core::process::mark_background_thread();
}

/// Makes a tensor let go of its memory, for `_inheritance.py`. No running code may be able to reach
/// the tensor, or an array over it.
#[pyfunction]
pub fn forsake(tensor: &Bound<PyTensor>) -> PyResult<()> {
    let nothing = Tensor::empty(&[0], DType::UInt8, Device::cpu()).or_raise(tensor.py())?;
    // Derived from the object's own pointer, since one from a shared reference may not be written to.
    let contents = tensor.as_ptr().with_addr(ptr::from_ref(tensor.get()).addr()).cast::<PyTensor>();
    // SAFETY: the contents lie within the object, and the caller has shown that nothing which will
    // run again borrows them.
    drop(unsafe { contents.replace(PyTensor(nothing)) });
    Ok(())
}
