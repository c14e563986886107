//! From a hold to the storage over its block, and from a tensor back to a hold.

use std::sync::Arc;

use tensorferry_core::{Address, Device, Result, Storage, Tensor};

use super::{borrow_storage, borrowed_loan};
use crate::layout::Kind;
use crate::member::{Hold, Member, Members};

/// The block's bytes, or those that it is a loan of, for use on the current stream.
pub fn into_storage(hold: Hold) -> Result<Arc<Storage>> {
    if hold.is_on_device() {
        return into_device_storage(hold);
    }
    let address = hold.member.region.heap_address(hold.start, hold.len() as u64)?;
    // SAFETY: a held block is not reused, and the member keeps it mapped.
    Ok(unsafe { Storage::wrap(Device::cpu(), address, hold.len(), hold) })
}

fn into_device_storage(hold: Hold) -> Result<Arc<Storage>> {
    let member = hold.member.clone();
    let block = hold.block()?;
    if block.kind() == Kind::Loan {
        return borrow_storage(&member, hold);
    }
    let (device, address) = member.map(block)?;
    // SAFETY: a held block is not reused, and its segment stays mapped.
    let storage = unsafe { Storage::wrap(device, address, hold.len(), hold) };
    storage.record_stream(&device.current_stream());
    Ok(storage)
}

/// Holds the block of `member`'s arena that has all of `tensor`, if there is one, and gives the
/// offset of the tensor's first element in it.
pub fn hold_of(member: &Arc<Member>, tensor: &Tensor) -> Option<(Hold, usize)> {
    let span = Some(tensor.span()).filter(|span| !span.is_empty())?;
    let position = match tensor.device().is_host() {
        true => member.region.position_in_heap(span.start)?,
        false => match member.position_in_segment(tensor) {
            Some(position) => position,
            None => return borrowed_loan(member, tensor),
        },
    };
    let hold = Hold::covering(member, position, span.len())?;
    let offset = (position - hold.start) as usize + (tensor.data_ptr() as Address - span.start);
    Some((hold, offset))
}

/// Like [`hold_of`], in any arena of this process.
pub fn find_hold(tensor: &Tensor) -> Option<(Hold, usize)> {
    let members = Members::lock().living();
    members.iter().find_map(|member| hold_of(member, tensor))
}
