//! The allocator, for the host and for each device. Everything here runs under the arena's lock.
//!
//! The heap is cut into extents. A freed one stays *warm*, since copying into memory that is
//! already there is several times faster than into fresh pages. Only when no warm extent fits is
//! some *cold* address space turned warm, and that is what the limit bounds.

use std::sync::atomic::Ordering::Relaxed;

use tensorferry_core::Result;

use super::FreeList;
use crate::layout::{ALIGNMENT, Block, Kind, Pool, Region, page_size};
use crate::sys::{Word64, corrupt};

/// The least that is turned warm at a time, where the limit allows.
const GROWTH: u64 = 64 << 10;

/// Smaller warm extents are given back only under pressure.
const TRIM_THRESHOLD: u64 = 2 * GROWTH;

/// What libraries assume of a device allocation.
const DEVICE_ALIGNMENT: u64 = 256;

#[derive(Clone, Copy)]
pub struct Heap<'a> {
    region: &'a Region,
    pub pool: &'a Pool,
    is_host: bool,
}

impl<'a> Heap<'a> {
    pub fn host(region: &'a Region) -> Self {
        Self { region, pool: region.host_pool(), is_host: true }
    }

    pub fn new(region: &'a Region, number: usize) -> Result<Self> {
        let pool = region.header().pools.get(number).ok_or_else(|| corrupt("a pool's number"))?;
        Ok(Self { region, pool, is_host: number == 0 })
    }

    pub fn owning(region: &'a Region, block: Block) -> Result<Self> {
        Self::new(region, block.pool()?)
    }

    pub fn warm(&self) -> FreeList<'a> {
        FreeList { region: self.region, lists: &self.pool.warm }
    }

    pub fn cold(&self) -> FreeList<'a> {
        FreeList { region: self.region, lists: &self.pool.cold }
    }

    /// How much more the limit lets it take from the system.
    pub fn allowance(&self) -> u64 {
        self.pool.limit.get().saturating_sub(self.pool.reserved.get())
    }

    /// Makes the whole heap of a new region one cold extent.
    pub fn format(&self) -> Result<()> {
        let all = self.new_extent(0, self.region.heap_len())?;
        let all = all.ok_or_else(|| corrupt("a new arena without records"))?;
        all.set_kind(Kind::Cold);
        self.list(all)
    }

    /// The bytes that a block for `payload` takes.
    pub fn footprint(&self, payload: u64) -> u64 {
        let alignment = if self.is_host { ALIGNMENT } else { DEVICE_ALIGNMENT };
        (payload.max(1) + alignment - 1) & !(alignment - 1)
    }

    /// A warm extent with room for `payload`.
    pub fn find(&self, payload: u64) -> Result<Option<Block<'a>>> {
        self.warm().find(self.footprint(payload))
    }

    /// Turns cold space warm, to make an extent with room for `payload`.
    pub fn grow(&self, payload: u64) -> Result<Option<Block<'a>>> {
        let (len, page) = (self.footprint(payload), page_size());
        let Some(cold) = self.cold().find(len)? else { return Ok(None) };
        let before = self.region.follow(&cold.before)?;
        let adjoining = before.filter(|it| it.kind() == Kind::Warm).map_or(0, |it| it.len());
        let needed = len.saturating_sub(adjoining).max(1).next_multiple_of(page);
        let allowed = self.allowance() / page * page;
        let amount = needed.max(GROWTH).min(allowed).min(cold.len());
        if amount < needed {
            return Ok(None);
        }
        let start = cold.start.get();
        let Some(warm) = self.new_extent(start, start + amount)? else { return Ok(None) };
        self.unlist(cold)?;
        self.chain(before, Some(warm));
        if amount == cold.len() {
            self.chain(Some(warm), self.region.follow(&cold.after)?);
            self.retire(cold);
        } else {
            cold.start.set(start + amount);
            self.chain(Some(warm), Some(cold));
            self.list(cold)?;
        }
        self.pool.reserved.add(amount);
        self.merge_and_list(warm).map(Some)
    }

    /// Makes a block of the front of a warm extent. `None` if the block table is full.
    pub fn carve(&self, extent: Block<'a>, kind: Kind, payload: u64) -> Result<Option<Block<'a>>> {
        self.unlist(extent)?;
        if !self.cut(extent, extent.start.get() + self.footprint(payload))? {
            return self.list(extent).map(|()| None);
        }
        extent.payload.set(payload);
        extent.queued.set(0);
        extent.stamp.set(0);
        extent.home().set(0);
        // Last: from here on recovery believes the fields above.
        extent.set_kind(kind);
        self.count(extent, Word64::add);
        if self.pool.trimmable.get() < self.pool.idle.get() {
            self.pool.idle.set(self.pool.trimmable.get());
        }
        Ok(Some(extent))
    }

    /// Gives a block that nothing holds or names a new payload of the same footprint.
    pub fn refill(&self, block: Block<'a>, payload: u64) {
        let change = payload.wrapping_sub(block.payload.get());
        block.payload.set(payload);
        if change != 0 && block.kind() == Kind::Data {
            // The caller may have only a queue's lock.
            self.pool.live_bytes.atomically(|bytes| bytes.fetch_add(change, Relaxed));
        }
    }

    /// Frees a block that nothing holds or names.
    pub fn free(&self, block: Block<'a>) -> Result<()> {
        self.count(block, Word64::sub);
        if !self.is_host && block.is_tainted() {
            block.set_kind(Kind::Quarantined);
            self.count(block, Word64::add);
            return Ok(());
        }
        block.set_kind(Kind::Warm);
        self.merge_and_list(block).map(drop)
    }

    /// Makes `Trimming` blocks of all whole warm pages.
    pub fn begin_trim_warm(&self) -> Result<Vec<Block<'a>>> {
        self.begin_trim(page_size(), u64::MAX)
    }

    /// Makes `Trimming` blocks of as much as nobody needed since the last call.
    pub fn begin_trim_idle(&self) -> Result<Vec<Block<'a>>> {
        let trimming = self.begin_trim(TRIM_THRESHOLD, self.pool.idle.get())?;
        self.pool.idle.set(self.pool.trimmable.get());
        Ok(trimming)
    }

    fn begin_trim(&self, smallest: u64, mut budget: u64) -> Result<Vec<Block<'a>>> {
        let page = page_size();
        let mut trimming = Vec::new();
        for extent in self.warm().at_least(smallest)? {
            // Blocks are carved from the front, so the back is what has been idle.
            let end = extent.end.get() / page * page;
            let start = end.saturating_sub(budget).max(extent.start.get()).next_multiple_of(page);
            if start >= end {
                continue;
            }
            let mut back = Some(extent);
            if start > extent.start.get() {
                self.unlist(extent)?;
                back = if self.cut(extent, start)? {
                    self.region.follow(&extent.after)?
                } else {
                    None
                };
                self.list(extent)?;
            }
            let Some(back) = back else { break };
            let Some(block) = self.carve(back, Kind::Trimming, end - start)? else {
                self.unlist(back)?;
                self.merge_and_list(back)?;
                break;
            };
            self.region.read_mostly().trims.add(1);
            budget -= end - start;
            trimming.push(block);
        }
        Ok(trimming)
    }

    /// Makes a `Trimming` block cold, once its memory has gone back to the system.
    pub fn finish_trim(&self, block: Block<'a>) -> Result<()> {
        self.count(block, Word64::sub);
        self.pool.reserved.sub(block.len());
        block.set_kind(Kind::Cold);
        self.merge_and_list(block).map(drop)
    }

    pub fn count(&self, block: Block, change: impl Fn(&Word64, u64)) {
        match block.kind() {
            Kind::Trimming => return change(&self.pool.trimming, block.len()),
            Kind::Quarantined => return change(&self.pool.quarantined, block.len()),
            Kind::Data => change(&self.pool.live_bytes, block.payload.get()),
            _ => {}
        }
        change(&self.pool.used, block.len());
    }

    /// Ends an unlisted warm extent at `at`, and lists the rest. False if no record is left.
    fn cut(&self, extent: Block<'a>, at: u64) -> Result<bool> {
        if at < extent.end.get() {
            let Some(rest) = self.new_extent(at, extent.end.get())? else { return Ok(false) };
            extent.end.set(at);
            self.chain(Some(rest), self.region.follow(&extent.after)?);
            self.chain(Some(extent), Some(rest));
            self.list(rest)?;
        }
        Ok(true)
    }

    /// Joins an unlisted free extent with neighbours of its own kind, and lists the whole.
    fn merge_and_list(&self, mut extent: Block<'a>) -> Result<Block<'a>> {
        let kind = extent.kind();
        if let Some(after) = self.region.follow(&extent.after)?.filter(|it| it.kind() == kind) {
            self.unlist(after)?;
            self.absorb(extent, after)?;
        }
        if let Some(before) = self.region.follow(&extent.before)?.filter(|it| it.kind() == kind) {
            self.unlist(before)?;
            self.absorb(before, extent)?;
            extent = before;
        }
        self.list(extent)?;
        Ok(extent)
    }

    fn absorb(&self, left: Block<'a>, right: Block<'a>) -> Result<()> {
        // Extend first. Recovery joins cold extents that overlap, but would take a gap for warm.
        left.end.set(right.end.get());
        self.chain(Some(left), self.region.follow(&right.after)?);
        self.retire(right);
        Ok(())
    }

    pub fn chain(&self, left: Option<Block>, right: Option<Block>) {
        let id = |block: Option<Block>| block.map_or(0, |block| block.id);
        if let Some(left) = left {
            left.after.set(id(right));
        }
        if let Some(right) = right {
            right.before.set(id(left));
        }
    }

    fn lists_of(&self, extent: Block) -> (FreeList<'a>, u64) {
        match extent.kind() {
            Kind::Cold => (self.cold(), 0),
            _ if extent.len() < TRIM_THRESHOLD => (self.warm(), 0),
            _ => (self.warm(), extent.len()),
        }
    }

    pub fn list(&self, extent: Block) -> Result<()> {
        let (lists, trimmable) = self.lists_of(extent);
        self.pool.trimmable.add(trimmable);
        lists.insert(extent)
    }

    pub fn unlist(&self, extent: Block) -> Result<()> {
        let (lists, trimmable) = self.lists_of(extent);
        self.pool.trimmable.sub(trimmable);
        lists.remove(extent)
    }

    /// A record for a warm extent, in no list yet. `None` if the block table is full.
    pub fn new_extent(&self, start: u64, end: u64) -> Result<Option<Block<'a>>> {
        let header = self.region.header();
        let extent = match self.region.follow(&header.spare)? {
            Some(spare) => {
                header.spare.set(spare.next_free.get());
                spare
            }
            None if header.read_mostly.blocks.get() as usize + 1 >= self.region.records().len() => {
                return Ok(None);
            }
            None => {
                header.read_mostly.blocks.add(1);
                self.region.block(header.read_mostly.blocks.get())?
            }
        };
        extent.start.set(start);
        extent.end.set(end);
        extent.set_kind(Kind::Warm);
        Ok(Some(extent))
    }

    pub fn retire(&self, extent: Block) {
        let spare = &self.region.header().spare;
        extent.set_kind(Kind::Spare);
        extent.next_free.set(spare.get());
        spare.set(extent.id);
    }
}
