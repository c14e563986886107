//! The table of device segments. Everything here runs under the arena's lock.
//!
//! A device's heap is cut into the same extents as the host's. An extent's `start` has the number
//! of its segment in the high bits, so extents of two segments are never neighbours. A segment is
//! all warm; it goes back to the driver whole, or not at all.

use std::os::fd::BorrowedFd;

use tensorferry_core::{Error, Result};

use super::{ArenaGuard, Heap};
use crate::layout::{Block, Identity, Kind, POOLS, SEGMENT_SHIFT, SEGMENTS, Segment};

impl<'a> ArenaGuard<'a> {
    /// The number of a device's pool, made with this limit if there is none.
    pub fn open_pool(&self, identity: &Identity, limit: u64) -> Result<usize> {
        if let Some(known) = self.region.pool_of(identity) {
            return Ok(known);
        }
        let mut pools = self.region.header().pools.iter().enumerate();
        let (number, pool) = pools.find(|(_, pool)| pool.limit.get() == 0).ok_or_else(|| {
            Error::Device(format!("an arena has room for {} devices; use a second one", POOLS - 1))
        })?;
        identity.store(&pool.identity);
        pool.limit.set(limit.max(1));
        Ok(number)
    }

    /// Adds a segment to a pool. False if the limit no longer allows it, or no record is left.
    pub fn add_segment(&self, pool: usize, descriptor: BorrowedFd<'_>, len: u64) -> Result<bool> {
        let (header, heap) = (self.region.header(), Heap::new(self.region, pool)?);
        if len > heap.allowance() {
            return Ok(false);
        }
        let Some(number) = (1..SEGMENTS).find(|&it| header.segments[it].len.get() == 0) else {
            let most = SEGMENTS - 1;
            return Err(Error::Device(format!("an arena has room for {most} device segments")));
        };
        let serial = self.rewrite(Some(descriptor))?;
        let start = (number as u64) << SEGMENT_SHIFT;
        let Some(extent) = heap.new_extent(start, start + len)? else { return Ok(false) };
        let segment = &header.segments[number];
        segment.serial.set(serial);
        segment.pool.set(pool as u32);
        segment.used_lately.set(1);
        // This one store adds the segment.
        segment.len.set(len);
        header.read_mostly.fd_store_is_stale.set(0);
        extent.before.set(0);
        extent.after.set(0);
        heap.pool.reserved.add(len);
        heap.list(extent).map(|()| true)
    }

    /// Gives back the segments that have no block, for which `is_unwanted` holds. Returns whether
    /// there was one. Their memory is free once each member has unmapped them.
    pub fn remove_segments(&self, is_unwanted: impl Fn(&Segment) -> bool) -> Result<bool> {
        let header = self.region.header();
        if self.region.segments().next().is_none() {
            return Ok(false);
        }
        let is_whole =
            |it: &Block| it.kind() == Kind::Warm && it.before.get() | it.after.get() == 0;
        let mut found = false;
        for extent in self.region.blocks().filter(|it| it.segment() != 0).filter(is_whole) {
            let (segment, heap) = (extent.device_segment()?, Heap::owning(self.region, extent)?);
            if is_unwanted(segment) {
                header.read_mostly.fd_store_is_stale.set(1);
                segment.len.set(0);
                heap.pool.reserved.sub(extent.len());
                heap.unlist(extent)?;
                heap.retire(extent);
                found = true;
            }
        }
        self.prune_fd_store();
        Ok(found)
    }

    /// Lets go of descriptors that the table does not name. After a failure, the next call tries.
    pub fn prune_fd_store(&self) {
        let is_stale = &self.region.read_mostly().fd_store_is_stale;
        if is_stale.get() != 0 && self.rewrite(None).is_ok() {
            is_stale.set(0);
        }
    }

    /// Returns the revision, which is also the serial number of the new segment.
    fn rewrite(&self, new: Option<BorrowedFd<'_>>) -> Result<u64> {
        self.region.read_mostly().fd_store_is_stale.set(1);
        let revision = self.next_serial();
        let kept: Vec<_> = self.region.segments().map(|(_, it)| it.serial.get()).collect();
        self.region
            .fd_store
            .rewrite(revision, &kept, new.map(|it| (revision, it)))
            .map(|()| revision)
    }
}
