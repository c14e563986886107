//! Finding the device tensors in any Python value.

use std::collections::HashSet;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use smallvec::SmallVec;
use tensorferry_core::{Tensor, registered};
use tensorferry_ipc::Flavor;

use crate::classes::PyTensor;
use crate::interop::framework::{as_tensor, reduce_tensor};
use crate::interop::ndarray::NumPy;
use crate::interop::torch::Torch;
use crate::support::lazy::{hook, imported};

#[derive(Default)]
pub struct Contents {
    pub tensors: Vec<Tensor>,
    /// Those of them that are torch's, as torch has them.
    pub torch: Vec<Py<PyAny>>,
}

/// Whether the object is of a type that shows at once that it has no device memory.
fn is_on_host(object: &Bound<PyAny>) -> PyResult<bool> {
    let py = object.py();
    if object.is_none()
        || object.is_exact_instance_of::<PyInt>()
        || object.is_exact_instance_of::<PyString>()
        || object.is_exact_instance_of::<PyFloat>()
        || object.is_exact_instance_of::<PyBool>()
        || object.is_exact_instance_of::<PyBytes>()
    {
        return Ok(true);
    }
    if let Ok(tensor) = object.cast_exact::<PyTensor>() {
        return Ok(tensor.get().0.device().is_host());
    }
    match Torch::if_imported(py) {
        Some(torch) if torch.is_tensor(object)? => {
            object.getattr(intern!(py, "is_cpu"))?.is_truthy()
        }
        _ => Ok(false),
    }
}

/// Like [`is_on_host`], but looks into plain containers while `budget` lasts, which ends any cycle.
fn is_all_on_host(object: &Bound<PyAny>, budget: &mut u32) -> bool {
    let Some(left) = budget.checked_sub(1) else { return false };
    *budget = left;
    let mut check = |item: Bound<PyAny>| is_all_on_host(&item, budget);
    if let Ok(list) = object.cast_exact::<PyList>() {
        list.iter().all(check)
    } else if let Ok(tuple) = object.cast_exact::<PyTuple>() {
        tuple.iter().all(check)
    } else if let Ok(dict) = object.cast_exact::<PyDict>() {
        // Taken out first, since asking torch about a tensor may let another thread change it.
        let items: SmallVec<[_; 8]> = dict.iter().take(left as usize + 1).collect();
        items.into_iter().all(|(key, value)| check(key) && check(value))
    } else {
        is_on_host(object).unwrap_or(false)
            || NumPy::if_imported(object.py()).is_some_and(|numpy| numpy.view(object).is_some())
    }
}

fn devices_are_in_use(py: Python) -> PyResult<bool> {
    Ok(registered().any(|it| !it.is_host() && it.is_in_use())
        || imported(intern!(py, "cupy")).is_some()
        || Torch::if_imported(py).is_some()
            && hook(py, "torch_has_devices")?.call0()?.is_truthy()?)
}

impl Contents {
    pub fn of(value: &Bound<PyAny>) -> PyResult<Self> {
        let (py, mut found) = (value.py(), Self::default());
        if is_all_on_host(value, &mut 32) || !devices_are_in_use(py)? {
            return Ok(found);
        }
        let parts_of = hook(py, "parts_of")?;
        // Visited objects are kept, or a temporary's address could come up again.
        let (mut seen, mut kept, mut frontier) = (HashSet::new(), Vec::new(), vec![value.clone()]);
        while let Some(object) = frontier.pop() {
            if is_on_host(&object)? || !seen.insert(object.as_ptr()) {
                continue;
            }
            if let Some((tensor, flavor)) = as_tensor(&object)? {
                found.tensors.push(tensor);
                found.torch.extend((flavor == Flavor::Torch).then(|| object.clone().unbind()));
            } else {
                let parts = parts_of.call1((&object, reduce_tensor(&object)?))?;
                frontier.extend(parts.try_iter()?.collect::<PyResult<Vec<_>>>()?);
            }
            kept.push(object);
        }
        Ok(found)
    }
}
