//! What a queue's own lock allows: linking entries into it and out of it, and reusing their blocks.

use std::sync::atomic::Ordering::SeqCst;

use tensorferry_core::Result;

use super::{Heap, QueueGuard, Request};
use crate::layout::{Block, QueueState};

/// The home of the blocks that are sent only through a queue.
pub fn home_of(queue: &QueueState) -> u32 {
    queue.lock_number.get() % u64::BITS + 1
}

impl<'a> QueueGuard<'a> {
    /// Takes over a host block that was sent through the queue, if it is just what is asked for and
    /// nothing holds or names it any more.
    #[inline]
    pub fn reclaim(&self, queue: &QueueState, block: Block<'a>, request: Request) -> bool {
        let heap = Heap::host(self.region);
        let fits = block.kind() == request.kind
            && block.segment() == 0
            && block.len() == heap.footprint(request.payload);
        // The home comes last. A holder that sends the block under another lock changes it first.
        let is_free = fits
            && block.queued.get() == 0
            && !block.is_held()
            && (block.stamp.get(), block.home().get()) == (0, home_of(queue));
        if is_free {
            block.hold(self.slot);
            heap.refill(block, request.payload);
        }
        is_free
    }

    /// Appends a written entry to a queue.
    pub fn link(&self, queue: &QueueState, entry: Block<'a>) -> Result<()> {
        let tail = self.region.follow(&queue.tail)?;
        count_as_queued(entry, home_of(queue))?;
        entry.next_entry.set(0);
        // This one store sends the message.
        tail.as_ref().map_or(&queue.head, |tail| &tail.next_entry).set(entry.id);
        queue.tail.set(entry.id);
        queue.len.add(1);
        Ok(())
    }

    /// Makes an entry that was taken the oldest again, even in a queue that is full.
    pub fn link_first(&self, queue: &QueueState, entry: Block<'a>) -> Result<()> {
        count_as_queued(entry, home_of(queue))?;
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
        let blocks = entry.with_references()?;
        // This one store receives the message.
        queue.head.set(entry.next_entry.get());
        if queue.head.get() == 0 {
            queue.tail.set(0);
        }
        queue.len.sub(1);
        for block in blocks {
            block?.queued.atomically(|count| count.fetch_sub(1, SeqCst));
        }
        Ok(())
    }

    /// Removes a queue's oldest entry for nobody, and adds its blocks to `unnamed`.
    pub(super) fn drop_oldest(
        &self,
        queue: &QueueState,
        entry: Block<'a>,
        unnamed: &mut Vec<u32>,
    ) -> Result<()> {
        self.unlink(queue, entry)?;
        entry.with_references()?.try_for_each(|block| block.map(|block| unnamed.push(block.id)))
    }
}

/// Counts an entry that is about to be linked or listed, and the blocks that it names.
#[inline]
pub fn count_as_queued(entry: Block, home: u32) -> Result<()> {
    for block in entry.with_references()? {
        let block = block?;
        if ![0, home].contains(&block.home().get()) {
            block.home().set(0);
        }
        // A block may be in two queues that have separate locks.
        block.queued.atomically(|count| count.fetch_add(1, SeqCst));
    }
    Ok(())
}
