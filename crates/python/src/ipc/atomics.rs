//! Counters that processes share, for the queues and the loader that are written in Python.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::SeqCst;

use pyo3::prelude::*;
use tensorferry_core::DType;

use crate::classes::PyTensor;
use crate::support::errors::invalid;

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
