//! The device segments that this process has mapped: each once, however many tensors are in it.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard};

use tensorferry_core::process::{PerProcess, locked};
use tensorferry_core::{Address, Device, Result, Tensor};

use super::Member;
use crate::heap::Heap;
use crate::layout::{Block, Identity, SEGMENT_SHIFT};

struct SegmentMapping {
    member: usize,
    number: usize,
    serial: u64,
    device: Device,
    address: Address,
    len: usize,
}

impl Drop for SegmentMapping {
    fn drop(&mut self) {
        if let Ok(driver) = self.device.driver() {
            // SAFETY: a mapping leaves the table only when none of its blocks can be held.
            unsafe { driver.unmap_segment(self.device.index(), self.address, self.len) }
        }
    }
}

fn mappings() -> MutexGuard<'static, Vec<SegmentMapping>> {
    static MAPPINGS: PerProcess<Mutex<Vec<SegmentMapping>>> = PerProcess::new();
    locked(MAPPINGS.get())
}

impl Member {
    /// The device and the address of a device block that we hold. It may call the driver.
    pub fn map(self: &Arc<Self>, block: Block) -> Result<(Device, Address)> {
        let serial = block.device_segment()?.serial.get();
        let offset = block.start.get() as usize % (1 << SEGMENT_SHIFT);
        let find = |all: &[SegmentMapping]| {
            let found = all.iter().find(|it| (it.member, it.serial) == (self.key(), serial));
            found.map(|it| (it.device, it.address + offset))
        };
        if let Some(found) = find(&mappings()) {
            return Ok(found);
        }
        let new = self.import(block)?;
        let location = (new.device, new.address + offset);
        let mut all = mappings();
        // Another thread may have been faster. Ours is then unmapped, after the lock is released.
        if let Some(found) = find(&all) {
            drop(all);
            return Ok(found);
        }
        all.push(new);
        Ok(location)
    }

    #[cold]
    fn import(self: &Arc<Self>, block: Block) -> Result<SegmentMapping> {
        let segment = block.device_segment()?;
        let (serial, len) = (segment.serial.get(), segment.len.get() as usize);
        let device = Identity::load(&Heap::owning(&self.region, block)?.pool.identity).find()?;
        let descriptor = self.region.fd_store.fetch(&[serial])?.remove(0);
        let address = device.driver()?.map_segment(device.index(), descriptor.as_fd(), len)?;
        self.start_janitor();
        Ok(SegmentMapping {
            member: self.key(),
            number: block.segment(),
            serial,
            device,
            address,
            len,
        })
    }

    /// The location in the heap of a device tensor's lowest element, if it is in a segment of ours.
    pub fn position_in_segment(&self, tensor: &Tensor) -> Option<u64> {
        let lowest = tensor.span().start;
        mappings().iter().find_map(|it| {
            let offset = lowest.checked_sub(it.address).filter(|&offset| offset < it.len)?;
            let is_ours = (it.member, it.device) == (self.key(), tensor.device()) && self.has(it);
            is_ours.then_some((it.number as u64) << SEGMENT_SHIFT | offset as u64)
        })
    }

    fn has(&self, mapping: &SegmentMapping) -> bool {
        let segment = &self.region.header().segments[mapping.number];
        segment.len.get() != 0 && segment.serial.get() == mapping.serial
    }

    /// Unmaps, off this thread, the segments that were given back; or all of them.
    pub fn unmap(&self, all: bool) {
        let is_unwanted =
            |it: &mut SegmentMapping| it.member == self.key() && (all || !self.has(it));
        let unwanted: Vec<_> = mappings().extract_if(.., is_unwanted).collect();
        // Each block was held until its streams had passed, so the device need not be waited for.
        unwanted.into_iter().for_each(|mapping| mapping.device.drop_in_background(mapping));
    }
}
