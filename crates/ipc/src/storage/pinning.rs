//! Pinning an arena's host blocks, so that a device uploads straight from them.
//!
//! What is pinned is a second mapping of the block's pages. Blocks share pages with their
//! neighbours, and a driver refuses both a page that is pinned twice and a copy that runs from one
//! pinned range into another. Pinning is slow and blocks are reused, so the mappings are kept.

use std::ops::Range;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rustix::mm::{self, MapFlags, ProtFlags};
use tensorferry_core::host::unmap_pages;
use tensorferry_core::process::{PerProcess, locked};
use tensorferry_core::{Abilities, Address, Device, Error, Result, Storage, Tensor};

use crate::Arena;
use crate::layout::region::page_size;
use crate::member::state::Member;

const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

struct Pinned {
    member: usize,
    device: Device,
    /// Offsets in the arena's file.
    pages: Range<usize>,
    address: Address,
    /// The driver keeps the pages that it was given, so any later trim may have made them stale.
    trims: u64,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: no tensor is over the mapping, and the device has finished with those that were.
        unsafe {
            if let Ok(driver) = self.device.driver() {
                driver.unpin(self.device.index(), self.address, self.pages.len());
            }
            unmap_pages(self.address, self.pages.len());
        }
    }
}

/// Each with the time of its last use.
type Kept = Vec<(Arc<Pinned>, Instant)>;

fn kept() -> MutexGuard<'static, Kept> {
    static KEPT: PerProcess<Mutex<Kept>> = PerProcess::new();
    locked(KEPT.get())
}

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
    let Some(Arena { member }) = Arena::containing(tensor) else {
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

impl Member {
    /// The caller holds a block in each of the pages, so none of them is being trimmed.
    fn pin(self: &Arc<Self>, device: Device, pages: Range<usize>) -> Result<Arc<Pinned>> {
        let (driver, trims) = (device.driver()?, self.region.header().read_mostly.trims.get());
        let serves = |it: &Pinned| {
            (it.member, it.device, it.trims) == (self.key(), device, trims)
                && (it.pages.start <= pages.start && pages.end <= it.pages.end)
        };
        if let Some((pinned, used)) = kept().iter_mut().find(|(it, _)| serves(it)) {
            *used = Instant::now();
            return Ok(pinned.clone());
        }
        let (access, len) = (ProtFlags::READ | ProtFlags::WRITE, pages.len());
        // SAFETY: the kernel picks an unused range, which stays mapped while it is pinned.
        let address = unsafe {
            let file = self.region.file.get()?;
            let address =
                mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, pages.start as u64)
                    .map_err(Error::os("map a block for pinning"))? as Address;
            driver.pin(device.index(), address, len).inspect_err(|_| unmap_pages(address, len))?;
            address
        };
        let pinned = Arc::new(Pinned { member: self.key(), device, pages, address, trims });
        kept().push((pinned.clone(), Instant::now()));
        self.start_janitor();
        Ok(pinned)
    }

    /// Unpins, off this thread, what is stale or has not been used lately; or all of it.
    pub fn unpin(&self, all: bool) {
        let trims = self.region.header().read_mostly.trims.get();
        let is_over = |(it, used): &mut (Arc<Pinned>, Instant)| {
            it.member == self.key() && (all || it.trims != trims || used.elapsed() > IDLE_TIMEOUT)
        };
        let over: Vec<_> = kept().extract_if(.., is_over).collect();
        // A view keeps its pin until its streams have passed, so the device need not be waited for.
        over.into_iter().for_each(|(pinned, _)| pinned.device.drop_in_background(pinned));
    }
}
