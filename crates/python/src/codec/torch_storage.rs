//! What torch's storages mean for a message: views of one storage stay so, and a storage that torch
//! has shared stays shared.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use tensorferry_core::{DType, Device, Layout, Storage, Tensor};
use tensorferry_ipc::{Flavor, MessageBuilder};

use crate::interop::framework::to_framework;
use crate::interop::torch::{Torch, storage_of};
use crate::support::attach::Reference;
use crate::support::errors::OrRaise;
use crate::support::lazy::hook;

/// A storage may be this much longer than twice its views, and still be copied whole.
const SLACK: usize = 4096;

/// Whether the message has a tensor in torch's own shared memory.
pub fn has_shared(py: Python, builder: &MessageBuilder) -> PyResult<bool> {
    for tensor in builder.outside_torch_tensors() {
        if is_in_shared_storage(py, tensor)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether an object is such a storage, or such a tensor, of which `tensor` is then the view.
pub fn is_shared(object: &Bound<PyAny>, tensor: Option<&Tensor>) -> PyResult<bool> {
    match (tensor, Torch::if_imported(object.py())) {
        (Some(tensor), _) => is_in_shared_storage(object.py(), tensor),
        (None, Some(torch)) if torch.is_storage(object) => {
            Ok(!object.getattr("is_cuda")?.is_truthy()? && torch.is_shared(object)?)
        }
        _ => Ok(false),
    }
}

fn is_in_shared_storage(py: Python, tensor: &Tensor) -> PyResult<bool> {
    let storage = storage_of(py, tensor).filter(|_| tensor.device().is_host());
    storage.map_or(Ok(false), |storage| Torch::import(py)?.is_shared(&storage))
}

/// Has each storage copied whole that several views of the message make good use of.
pub fn include_whole(py: Python, builder: &mut MessageBuilder) -> PyResult<()> {
    if builder.outside_torch_tensors().nth(1).is_none() {
        return Ok(());
    }
    // By the storage's address: the storage, its first view, and the bytes of its other views.
    let mut used = BTreeMap::new();
    for tensor in builder.outside_torch_tensors().filter(|it| it.nbytes() > 0) {
        let Some(storage) = storage_of(py, tensor) else { continue };
        let (_, first, others) = used.entry(storage.as_ptr()).or_insert((storage, tensor, 0));
        if (first.data_ptr(), first.layout()) != (tensor.data_ptr(), tensor.layout()) {
            *others += tensor.nbytes();
        }
    }
    let mut wholes = Vec::new();
    for (storage, first, others) in used.into_values().filter(|it| it.2 > 0) {
        let len: usize = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
        if len <= 2 * (first.nbytes() + others) + SLACK {
            let address = storage.call_method0(intern!(py, "data_ptr"))?.extract()?;
            let layout = Layout::contiguous(&[len], DType::UInt8).or_raise(py)?;
            // SAFETY: these are the storage's own bytes, and the owner keeps it.
            wholes.push(unsafe {
                Tensor::wrap(first.device(), address, layout, Reference::from(storage))
            });
        }
    }
    wholes.into_iter().for_each(|whole| builder.include(whole));
    Ok(())
}

/// The torch tensors of a message so far, by the block that they lie in. Those of one block must
/// have one torch storage, or `torch.save` and `deepcopy` would untie them.
#[derive(Default)]
pub struct Storages<'py>(BTreeMap<(Device, usize), Known<'py>>);

enum Known<'py> {
    /// The only tensor yet, with a storage of its own, and its offset in the block.
    Alone(Bound<'py, PyAny>, usize),
    /// The storage of the whole block.
    Whole(Bound<'py, PyAny>),
}

impl<'py> Storages<'py> {
    /// A torch tensor over the tensor's memory. `is_last` saves the bookkeeping for most messages.
    pub fn tensor(
        &mut self,
        py: Python<'py>,
        tensor: Tensor,
        is_last: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        if is_last && self.0.is_empty() || tensor.nbytes() == 0 {
            return to_framework(py, tensor, Flavor::Torch);
        }
        let block = tensor.storage().clone();
        let offset = tensor.data_ptr() as usize - block.address();
        let object = to_framework(py, tensor, Flavor::Torch)?;
        let known = match self.0.entry((block.device(), block.address())) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                place.insert(Known::Alone(object.clone(), offset));
                return Ok(object);
            }
        };
        let move_to = hook(py, "move_to_storage")?;
        if let Known::Alone(first, offset) = known {
            let whole = storage_over(py, block)?;
            move_to.call1((&*first, &whole, *offset))?;
            *known = Known::Whole(whole);
        }
        if let Known::Whole(whole) = known {
            move_to.call1((&object, &*whole, offset))?;
        }
        Ok(object)
    }
}

fn storage_over(py: Python<'_>, block: Arc<Storage>) -> PyResult<Bound<'_, PyAny>> {
    let bytes = Layout::contiguous(&[block.nbytes()], DType::UInt8)
        .and_then(|layout| Tensor::new(block, 0, layout));
    to_framework(py, bytes.or_raise(py)?, Flavor::Torch)?
        .call_method0(intern!(py, "untyped_storage"))
}
