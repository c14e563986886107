//! Giving a device a host tensor that it can copy from directly.

use std::sync::Arc;

use tensorferry_core::{Abilities, Address, Device, Error, Result, Storage, Tensor};

use super::find_hold;
use crate::layout::page_size;
use crate::member::{Hold, Pinned};

/// A host tensor in memory that `device` copies to and from directly, without blocking the caller.
///
/// For a tensor in an arena it is a view of the same memory; for any other, a copy. On a device
/// that needs no pinning, it is the tensor itself.
pub fn pin_memory(tensor: &Tensor, device: Device) -> Result<Tensor> {
    if !tensor.device().is_host() {
        return Err(Error::Invalid(format!(
            "only the host's memory can be pinned, not {tensor:?}"
        )));
    }
    let storage = tensor.storage();
    let pinned_for = storage.owner::<(Arc<Pinned>, Tensor)>().map(|it| it.0.device);
    if !device.can(Abilities::PINNING) || pinned_for.or(storage.pinned_for()) == Some(device) {
        return Ok(tensor.clone());
    }
    let Some((Hold { ref member, .. }, _)) = find_hold(tensor) else {
        let layout = tensor.layout().for_copy();
        let copy = Tensor::new(Storage::allocate_pinned(device, layout.nbytes())?, 0, layout)?;
        return copy.copy_from(tensor).map(|()| copy);
    };
    let (span, page) = (tensor.span(), page_size() as usize);
    let in_file = |address| member.region.offset_in_file(address);
    let pinned = member
        .pin(device, in_file(span.start) / page * page..in_file(span.end).next_multiple_of(page))?;
    let first = pinned.address + in_file(tensor.data_ptr() as Address) - pinned.pages.start;
    // SAFETY: the mapping shows the tensor's own elements, and the owner keeps both.
    let view = unsafe {
        Tensor::wrap(Device::cpu(), first, tensor.layout().clone(), (pinned, tensor.clone()))
    };
    Ok(view.with_read_only(tensor.is_read_only()))
}
