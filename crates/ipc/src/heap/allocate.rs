//! Finding room for one block. `docs/design.md` gives the order in which sources are tried.

use std::time::Duration;

use tensorferry_core::{Device, Result};

use super::{ArenaGuard, Heap};
use crate::layout::{Block, Kind};
use crate::sys::{Word64, is_due};

/// Dead members are reaped before the heap grows, but no more often than this.
const REAP_INTERVAL: Duration = Duration::from_millis(20);

/// How many released blocks are looked at for one that can be reused as it is.
const REUSE_TRIES: usize = 8;

/// A pool, and for any but the host's, its device.
#[derive(Clone, Copy, PartialEq)]
pub struct PoolId {
    pub index: usize,
    pub device: Option<Device>,
}

impl PoolId {
    pub const HOST: Self = Self { index: 0, device: None };
}

#[derive(Clone, Copy)]
pub struct Request {
    pub kind: Kind,
    pub payload: u64,
    pub pool_id: PoolId,
    /// Free memory is tried before released blocks are freed, which their queues would reuse.
    pub spares_others: bool,
}

impl Request {
    pub fn new(kind: Kind, payload: usize, pool_id: PoolId) -> Self {
        Self { kind, payload: payload as u64, pool_id, spares_others: false }
    }

    pub fn host(kind: Kind, payload: usize) -> Self {
        Self::new(kind, payload, PoolId::HOST)
    }
}

/// A new block, held by the member that asked for it.
pub struct Allocated<'a> {
    pub block: Block<'a>,
    /// Some of its pages were cold.
    pub fresh: bool,
}

impl<'a> ArenaGuard<'a> {
    /// A released block that is just what is asked for. Reusing it spares the free lists, whose
    /// cache lines would move between cores. One that has a home is left for its queue.
    fn reusable(&self, kind: Kind, pool: usize, len: u64) -> Result<Option<Block<'a>>> {
        for id in self.region.hinted().take(REUSE_TRIES) {
            let block = self.region.block(id)?;
            let fits = block.kind() == kind && block.len() == len && block.pool()? == pool;
            let is_left = block.home().get() != 0 && pool == 0;
            if fits && !is_left && block.queued.get() | block.stamp.get() == 0 && !block.is_held() {
                return Ok(Some(block));
            }
        }
        Ok(None)
    }

    /// Allocates one block, or returns `None` if there is no room.
    pub fn allocate(&self, request: Request) -> Result<Option<Allocated<'a>>> {
        let allocated = self.find_room(request)?;
        if let Some(Allocated { block, .. }) = allocated {
            if request.pool_id.index != 0 {
                block.device_segment()?.used_lately.set(1);
            }
            block.hold(self.slot);
        }
        Ok(allocated)
    }

    fn find_room(
        &self,
        Request { kind, payload, pool_id, spares_others }: Request,
    ) -> Result<Option<Allocated<'a>>> {
        let heap = Heap::new(self.region, pool_id.index)?;
        // A released queue may still have entries, which only `collect` lets go of.
        // A released file's block must not come back as another file's.
        if !matches!(kind, Kind::Queue | Kind::File)
            && let Some(block) = self.reusable(kind, pool_id.index, heap.footprint(payload))?
        {
            heap.refill(block, payload);
            return Ok(Some(Allocated { block, fresh: false }));
        }
        let mut extent = if spares_others { heap.find(payload)? } else { None };
        if extent.is_none() {
            self.collect()?;
            extent = heap.find(payload)?;
        }
        if extent.is_none() && is_due(&self.region.read_mostly().reaped_at, REAP_INTERVAL) {
            self.reap()?;
            extent = heap.find(payload)?;
        }
        let fresh = extent.is_none();
        if fresh {
            extent = heap.grow(payload)?;
            if extent.is_some() {
                self.note_growth(payload);
            }
        }
        let Some(extent) = extent else { return Ok(None) };
        let Some(block) = heap.carve(extent, kind, payload)? else { return Ok(None) };
        if kind == Kind::File {
            block.next_entry.set(0);
        }
        if kind == Kind::Queue {
            // Before the holder bit, from when on a sweep walks the queue.
            let state =
                self.region.heap_slice::<Word64>(block.start.get(), payload as usize / 8)?;
            state.iter().for_each(|word| word.set(0));
        }
        Ok(Some(Allocated { block, fresh }))
    }
}
