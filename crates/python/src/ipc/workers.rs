//! What the threads and the forked workers of pools cannot do in Python.

use std::collections::HashMap;
use std::sync::Arc;

use pyo3::prelude::*;
use tensorferry_ipc::Arena;

use crate::classes::PyTensor;
use crate::interop::framework::as_tensor;

/// Notes that the calling thread is ours, so that it never waits for a whole device.
#[pyfunction]
pub fn mark_background_thread() {
    tensorferry_core::process::mark_background_thread();
}

/// Whether a plain tensor of any library keeps some of an arena's memory, shared or not.
#[pyfunction]
pub fn keeps_arena_memory(object: &Bound<PyAny>) -> bool {
    as_tensor(object).ok().flatten().is_some_and(|(tensor, _)| Arena::is_kept_by(&tensor))
}

/// Gives up each block of the host that only these tensors refer to. Each tensor is listed once.
///
/// It changes no object and unmaps nothing, so a tensor that is used after all still points to
/// valid memory, though that may by then have other contents.
#[pyfunction]
pub fn abandon_blocks(tensors: Vec<Bound<PyTensor>>) {
    let mut counts = HashMap::new();
    for storage in tensors.iter().map(|tensor| tensor.get().0.storage()) {
        let count = counts.entry(Arc::as_ptr(storage)).or_insert(0);
        *count += 1;
        // The leaked reference keeps this from being true again.
        if *count == Arc::strong_count(storage) {
            tensorferry_ipc::abandon(storage.clone());
        }
    }
}
