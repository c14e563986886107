//! Linking entries into a queue, and out of it.

use tensorferry_core::Result;

use super::ArenaGuard;
use crate::layout::{Block, QueueState};

impl<'a> ArenaGuard<'a> {
    /// Appends a written entry to a queue.
    pub fn link(&self, queue: &QueueState, entry: Block<'a>) -> Result<()> {
        let tail = self.region.follow(&queue.tail)?;
        count_as_queued(entry)?;
        entry.next_entry.set(0);
        // This one store sends the message.
        tail.as_ref().map_or(&queue.head, |tail| &tail.next_entry).set(entry.id);
        queue.tail.set(entry.id);
        queue.len.add(1);
        Ok(())
    }

    /// Makes an entry that was taken the oldest again, even in a queue that is full.
    pub fn link_first(&self, queue: &QueueState, entry: Block<'a>) -> Result<()> {
        count_as_queued(entry)?;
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
            block?.queued.sub(1);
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
pub fn count_as_queued(entry: Block) -> Result<()> {
    for block in entry.with_references()? {
        block?.queued.add(1);
    }
    Ok(())
}
