//! CuPy arrays as tensors and back, by DLPack.

use pyo3::intern;
use pyo3::prelude::*;
use tensorferry_core::{Error, Tensor};

use crate::classes::PyTensor;
use crate::interop::dlpack;
use crate::interop::protocols::ask_for_capsule;
use crate::support::errors::to_exception;
use crate::support::lazy::{hook, imported};

/// The object as a tensor, if it is an exact `cupy.ndarray` that DLPack can describe. No stream is
/// ordered: callers take CuPy's current one into account themselves.
pub fn view(object: &Bound<PyAny>) -> PyResult<Option<Tensor>> {
    let py = object.py();
    let class =
        imported(intern!(py, "cupy")).and_then(|it| it.getattr(intern!(py, "ndarray")).ok());
    if !class.is_some_and(|class| object.get_type().is(&class))
        || !hook(py, "has_cupy")?.call0()?.is_truthy()?
    {
        return Ok(None);
    }
    match ask_for_capsule(object, Some(-1)).and_then(|capsule| dlpack::consume(&capsule, None)) {
        Ok(Err(error @ Error::Device(_))) => Err(to_exception(py, error)),
        outcome => Ok(outcome.ok().and_then(Result::ok)),
    }
}

/// A CuPy array over the tensor's own memory.
pub fn array(tensor: Bound<PyTensor>) -> PyResult<Bound<PyAny>> {
    tensor.py().import("cupy")?.call_method1("from_dlpack", (tensor,))
}
