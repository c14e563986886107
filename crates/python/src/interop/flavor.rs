//! A tensor apart from its library's wrapping, for Python code that carries the two separately.

use pyo3::prelude::*;
use tensorferry_ipc::Flavor;

use crate::classes::PyTensor;
use crate::interop::framework;
use crate::support::errors::invalid;

const FLAVORS: [Flavor; 4] = [Flavor::Native, Flavor::NumPy, Flavor::Torch, Flavor::CuPy];

/// The object as a `Tensor` and a number for `to_framework`, if that loses nothing.
#[pyfunction]
pub fn as_tensor(object: &Bound<PyAny>) -> PyResult<Option<(PyTensor, usize)>> {
    Ok(framework::as_tensor(object)?.and_then(|(tensor, flavor)| {
        Some((PyTensor(tensor), FLAVORS.iter().position(|&it| it == flavor)?))
    }))
}

/// Undoes `as_tensor`.
#[pyfunction]
pub fn to_framework<'py>(
    tensor: &Bound<'py, PyTensor>,
    flavor: usize,
) -> PyResult<Bound<'py, PyAny>> {
    let flavor = FLAVORS.get(flavor).ok_or_else(|| invalid(tensor.py(), "no such flavor"))?;
    framework::to_framework(tensor.py(), tensor.get().0.clone(), *flavor)
}
