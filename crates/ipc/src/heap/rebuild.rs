//! Rebuilding every cache of the heaps from the blocks, the cold extents and the segment table.

use tensorferry_core::Result;

use super::Heap;
use crate::layout::{Block, Kind, Region, SEGMENT_SHIFT};
use crate::sys::{Word64, corrupt};

pub fn rebuild(region: &Region) -> Result<()> {
    let (header, host) = (region.header(), Heap::host(region));
    for (number, pool) in region.pools().enumerate() {
        let heap = Heap::new(region, number)?;
        heap.warm().clear();
        heap.cold().clear();
        let sizes = [&*pool.reserved, &pool.used, &pool.live_bytes, &pool.quarantined];
        for size in sizes.into_iter().chain([&pool.trimmable, &pool.idle, &pool.trimming]) {
            size.set(0);
        }
    }
    header.spare.set(0);
    let (mut known, unknown): (Vec<_>, Vec<_>) =
        region.blocks().partition(|it| !matches!(it.kind(), Kind::Spare | Kind::Warm));
    unknown.into_iter().for_each(|extent| host.retire(extent));
    known.sort_unstable_by_key(|extent| extent.start.get());
    known.dedup_by(|right, left| {
        let both_cold = left.kind() == Kind::Cold && right.kind() == Kind::Cold;
        let joined = both_cold && left.end.get() >= right.start.get();
        if joined {
            left.end.set(left.end.get().max(right.end.get()));
            host.retire(*right);
        }
        joined
    });
    let devices =
        region.segments().map(|(number, it)| (number, it.pool.get() as usize, it.len.get()));
    let mut rest = &known[..];
    for (number, pool, len) in [(0, 0, region.heap_len())].into_iter().chain(devices) {
        let inside = rest.split_off(..rest.partition_point(|extent| extent.segment() <= number));
        Heap::new(region, pool)?.tile(
            (number as u64) << SEGMENT_SHIFT,
            len,
            inside.unwrap_or_default(),
        )?;
    }
    if rest.is_empty() { Ok(()) } else { Err(corrupt("a block in no segment")) }
}

impl<'a> Heap<'a> {
    /// Chains the known extents of one segment, with warm ones for what lies between them.
    fn tile(&self, start: u64, len: u64, known: &[Block<'a>]) -> Result<()> {
        self.pool.reserved.add(len);
        let mut last = None;
        for &extent in known {
            last = self.fill_gap(start, last, extent.start.get())?;
            self.chain(last, Some(extent));
            last = Some(extent);
            if extent.kind() == Kind::Cold {
                self.pool.reserved.sub(extent.len());
                self.list(extent)?;
            } else {
                self.count(extent, Word64::add);
            }
        }
        self.chain(self.fill_gap(start, last, start + len)?, None);
        Ok(())
    }

    /// Covers what lies between `last`, or else `first`, and `end`. Returns the new last.
    fn fill_gap(&self, first: u64, last: Option<Block<'a>>, end: u64) -> Result<Option<Block<'a>>> {
        let start = last.map_or(first, |last| last.end.get());
        if start == end {
            return Ok(last);
        }
        let gap = if start < end { self.new_extent(start, end)? } else { None };
        let gap = gap.ok_or_else(|| corrupt(format_args!("blocks overlap at offset {end}")))?;
        self.chain(last, Some(gap));
        self.list(gap)?;
        Ok(Some(gap))
    }
}
