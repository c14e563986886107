//! What a member may do while it has the arena's lock: allocate, queue, free, reap and recover.
//!
//! A block lives while a holder bit is set, or an entry of a living queue or of the directory
//! names it. Nothing here copies a payload, calls a driver or blocks.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use tensorferry_core::{Error, Result, Wait};

use crate::heap::extents::Heap;
use crate::heap::rebuild::rebuild;
use crate::layout::block::{Block, Kind};
use crate::layout::member_table::{MemberId, MemberTable};
use crate::layout::region::{Region, corrupt};
use crate::layout::schema::QueueState;
use crate::member::reserve::Request;
use crate::sys::lock::Attempt;
use crate::sys::word::{Word32, Word64};

/// Before the heap grows, the dead are looked for, but no more often than this.
const REAP_INTERVAL: Duration = Duration::from_millis(20);

/// How many released blocks are looked at for one that can be reused as it is.
const REUSE_TRIES: usize = 8;

/// The arena's lock, held.
pub struct ArenaGuard<'a> {
    pub region: &'a Region,
    /// The slot of the member that has the lock.
    pub slot: usize,
}

/// A new block, held by the member that asked for it.
pub struct Allocated<'a> {
    pub block: Block<'a>,
    /// Some of its pages were cold.
    pub fresh: bool,
}

impl Drop for ArenaGuard<'_> {
    fn drop(&mut self) {
        // A panic may have left anything half done, as a kill would.
        match std::thread::panicking() {
            true => self.region.header().lock.leave_to(MemberId::NOBODY.0),
            false => self.region.header().lock.release(),
        }
    }
}

impl<'a> ArenaGuard<'a> {
    pub fn acquire(region: &'a Region, id: MemberId, wait: Wait) -> Result<Self> {
        let table = MemberTable(region);
        let slot = id.slot().ok_or_else(|| corrupt("a member without a slot"))?;
        let attempt =
            region.header().lock.acquire(id.0, wait, |owner| table.lives(MemberId(owner)))?;
        if let Attempt::Stalled(owner) = attempt {
            let pid = MemberId(owner).slot().map_or(0, |slot| table.pid(slot));
            let text = format!("timed out: pid {pid} has the arena's lock and may be stopped");
            return Err(Error::Timeout(text.into()));
        }
        let guard = Self { region, slot };
        if attempt == Attempt::Inherited {
            guard.recover()?;
        }
        Ok(guard)
    }

    /// Rebuilds every cache. It changes no truth that matters, so the rescuer may die too.
    #[cold]
    fn recover(&self) -> Result<()> {
        rebuild(self.region)?;
        self.evict_dead();
        self.sweep()
    }

    /// Frees whatever only dead members, or only cycles of queues, kept.
    pub fn reap(&self) -> Result<()> {
        if self.evict_dead() || self.region.header().read_mostly.cycles_suspected.get() != 0 {
            self.sweep()?;
        }
        self.prune_fd_store();
        self.collect()?;
        self.close_unused_files();
        let mut pools = self.region.header().pools.iter().take_while(|it| it.limit.get() != 0);
        if pools.any(|pool| pool.quarantined.get() != 0) {
            let waiting = self.region.blocks().filter(|it| it.kind() == Kind::Quarantined);
            waiting.filter(|it| !it.is_tainted()).try_for_each(|block| self.free(block))?;
        }
        Ok(())
    }

    /// A number that the arena has not given out before.
    pub fn next_serial(&self) -> u64 {
        let last = &self.region.header().read_mostly.last_serial;
        last.add(1);
        last.get()
    }

    pub fn free(&self, block: Block<'a>) -> Result<()> {
        Heap::owning(self.region, block)?.free(block)
    }

    fn evict_dead(&self) -> bool {
        let table = MemberTable(self.region);
        let dead = table.dead();
        for &slot in &dead {
            for block in self.region.blocks().filter(|block| block.is_held_by(slot)) {
                if block.is_on_device() {
                    block.taint();
                }
                block.unhold(slot);
            }
            table.vacate(slot);
        }
        !dead.is_empty()
    }

    /// Recounts what the entries name, and frees every block that no holder or key can reach.
    fn sweep(&self) -> Result<()> {
        self.region.header().read_mostly.cycles_suspected.set(0);
        let live: Vec<_> = self.region.blocks().filter(|block| block.kind().is_live()).collect();
        live.iter().filter(|block| block.queued.get() != 0).for_each(|block| block.queued.set(0));
        let mut reached = vec![false; live.last().map_or(0, |last| last.id as usize + 1)];
        let mut frontier: Vec<_> = live.iter().copied().filter(Block::is_held).collect();
        for bucket in &self.region.header().directory.buckets {
            self.recount(bucket, &mut frontier)?;
        }
        while let Some(block) = frontier.pop() {
            let seen = reached.get_mut(block.id as usize);
            let seen = seen.ok_or_else(|| corrupt("a queue names a free block"))?;
            if !std::mem::replace(seen, true) && block.kind() == Kind::Queue {
                let queue = block.queue_state()?;
                let (len, tail) = self.recount(&queue.head, &mut frontier)?;
                queue.len.set(len);
                queue.tail.set(tail);
            }
        }
        let mut garbage = live.into_iter().filter(|block| !reached[block.id as usize]);
        garbage.try_for_each(|block| self.free(block))
    }

    /// Returns the length of the chain, and its last entry.
    fn recount(&self, head: &Word32, named: &mut Vec<Block<'a>>) -> Result<(u64, u32)> {
        let (mut len, mut tail) = (0, 0);
        let mut next = self.region.follow(head)?;
        while let Some(entry) = next {
            if entry.queued.get() != 0 {
                return Err(corrupt("a queue that runs in a circle"));
            }
            for block in entry.references()?.chain([Ok(entry)]) {
                let block = block?;
                block.queued.add(1);
                named.push(block);
            }
            (len, tail) = (len + 1, entry.id);
            next = self.region.follow(&entry.next_entry)?;
        }
        Ok((len, tail))
    }

    /// Frees what was released without the lock.
    pub fn collect(&self) -> Result<()> {
        let mut unnamed = Vec::new();
        self.region.drain_hints(|block| self.free_if_unused(block.id, &mut unnamed))?;
        self.free_unused(unnamed)
    }

    /// Frees those of some blocks that nothing holds or names, and what only they kept.
    #[inline]
    pub fn free_unused(&self, mut unnamed: Vec<u32>) -> Result<()> {
        // A list rather than recursion: queues may be nested to any depth.
        while let Some(id) = unnamed.pop() {
            self.free_if_unused(id, &mut unnamed)?;
        }
        Ok(())
    }

    fn free_if_unused(&self, id: u32, unnamed: &mut Vec<u32>) -> Result<()> {
        let block = self.region.block(id)?;
        if !block.kind().is_live() || block.is_held() {
            return Ok(());
        }
        match (block.kind(), block.queued.get()) {
            (Kind::Queue, 0) => {
                let queue = block.queue_state()?;
                while let Some(entry) = self.region.follow(&queue.head)? {
                    self.unlink(queue, entry)?;
                    for named in entry.references()? {
                        unnamed.push(named?.id);
                    }
                    unnamed.push(entry.id);
                }
                self.free(block)
            }
            (Kind::Queue, _) => {
                self.region.header().read_mostly.cycles_suspected.set(1);
                Ok(())
            }
            (_, 0) => self.free(block),
            _ => Ok(()),
        }
    }

    /// A released block that is just what is asked for. A steady stream lives on these, and so
    /// never writes the free lists, whose cache lines would move between cores with each message.
    fn reusable(&self, kind: Kind, pool: usize, len: u64) -> Result<Option<Block<'a>>> {
        for id in self.region.hinted().take(REUSE_TRIES) {
            let block = self.region.block(id)?;
            let fits = block.kind() == kind && block.len() == len && block.pool()? == pool;
            if fits && block.queued.get() | block.stamp.get() == 0 && !block.is_held() {
                return Ok(Some(block));
            }
        }
        Ok(None)
    }

    /// `None` if there is no room.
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
        Request { kind, payload, pool_id }: Request,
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
        self.collect()?;
        let mut extent = heap.find(payload)?;
        if extent.is_none() && is_due(&self.region.header().read_mostly.reaped_at, REAP_INTERVAL) {
            self.reap()?;
            extent = heap.find(payload)?;
        }
        let fresh = extent.is_none();
        if fresh {
            extent = heap.grow(payload)?;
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

    /// Appends a written entry to a queue.
    pub fn link(&self, queue: &QueueState, entry: Block<'a>) -> Result<()> {
        let tail = self.region.follow(&queue.tail)?;
        for block in entry.references()?.chain([Ok(entry)]) {
            block?.queued.add(1);
        }
        entry.next_entry.set(0);
        // This one store sends the message.
        tail.as_ref().map_or(&queue.head, |tail| &tail.next_entry).set(entry.id);
        queue.tail.set(entry.id);
        queue.len.add(1);
        Ok(())
    }

    /// Makes an entry that was taken the oldest again, even in a queue that is full.
    pub fn link_first(&self, queue: &QueueState, entry: Block<'a>) -> Result<()> {
        for block in entry.references()?.chain([Ok(entry)]) {
            block?.queued.add(1);
        }
        entry.next_entry.set(queue.head.get());
        queue.head.set(entry.id);
        if queue.tail.get() == 0 {
            queue.tail.set(entry.id);
        }
        queue.len.add(1);
        Ok(())
    }

    /// Removes a queue's oldest entry. Whoever wants its blocks must hold them first.
    pub fn unlink(&self, queue: &QueueState, entry: Block<'a>) -> Result<()> {
        let references = entry.references()?;
        // This one store receives the message.
        queue.head.set(entry.next_entry.get());
        if queue.head.get() == 0 {
            queue.tail.set(0);
        }
        queue.len.sub(1);
        for block in references.chain([Ok(entry)]) {
            block?.queued.sub(1);
        }
        Ok(())
    }
}

/// A clock that all members share.
pub fn now() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default()
}

/// Whether `interval` has passed since the time in `last`, which then becomes now.
pub fn is_due(last: &Word64, interval: Duration) -> bool {
    let now = now();
    // Members in another time namespace may have written a time in our future.
    let due = now.abs_diff(Duration::from_millis(last.get())) >= interval;
    if due {
        last.set(now.as_millis() as u64);
    }
    due
}
