//! Freeing what was released, reaping the dead, and recovering from a kill under the lock.
//!
//! A block lives while a holder bit is set, or an entry of a living queue or of the directory
//! names it. A subscription keeps its topic.

use tensorferry_core::Result;

use super::{ArenaGuard, rebuild};
use crate::layout::{Block, Kind};
use crate::sys::{Word32, corrupt};

impl<'a> ArenaGuard<'a> {
    /// Rebuilds every cache. It can start again from any point, so its caller may be killed too.
    #[cold]
    pub(super) fn recover(&self) -> Result<()> {
        rebuild(self.region)?;
        self.evict_dead();
        self.sweep()
    }

    /// Frees whatever only dead members, or only cycles of queues, kept.
    pub fn reap(&self) -> Result<()> {
        if self.evict_dead() || self.region.read_mostly().cycles_suspected.get() != 0 {
            self.sweep()?;
        }
        self.prune_fd_store();
        self.collect()?;
        self.close_unused_files();
        if self.region.pools().any(|pool| pool.quarantined.get() != 0) {
            let waiting = self.region.blocks().filter(|it| it.kind() == Kind::Quarantined);
            waiting.filter(|it| !it.is_tainted()).try_for_each(|block| self.free(block))?;
        }
        Ok(())
    }

    fn evict_dead(&self) -> bool {
        let table = self.region.members();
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
        self.region.read_mostly().cycles_suspected.set(0);
        let live: Vec<_> = self.region.blocks().filter(|block| block.kind().is_live()).collect();
        live.iter().filter(|block| block.queued.get() != 0).for_each(|block| block.queued.set(0));
        let mut reached = vec![false; live.last().map_or(0, |last| last.id as usize + 1)];
        let mut frontier: Vec<_> = live.iter().copied().filter(Block::is_held).collect();
        for bucket in &self.region.header().directory.buckets {
            self.recount(bucket, &mut frontier)?;
        }
        let (mut topics, mut subscriptions) = (Vec::new(), Vec::new());
        while let Some(block) = frontier.pop() {
            let seen = reached.get_mut(block.id as usize);
            let seen = seen.ok_or_else(|| corrupt("a queue names a free block"))?;
            if !std::mem::replace(seen, true) && block.kind() == Kind::Queue {
                let queue = block.queue_state()?;
                let (len, tail) = self.recount(&queue.head, &mut frontier)?;
                queue.len.set(len);
                queue.tail.set(tail);
                topics.extend((queue.role.is_topic.get() != 0).then_some(block));
                if let Some(topic) = self.region.follow(&queue.role.topic)? {
                    subscriptions.push(block);
                    frontier.push(topic);
                }
            }
        }
        self.reattach(&topics, &subscriptions)?;
        let mut garbage = live.into_iter().filter(|block| !reached[block.id as usize]);
        garbage.try_for_each(|block| self.free(block))?;
        topics.iter().try_for_each(|topic| self.prune(topic.queue_state()?))
    }

    /// Returns the length of the chain, and its last entry.
    fn recount(&self, head: &Word32, named: &mut Vec<Block<'a>>) -> Result<(u64, u32)> {
        let (mut len, mut tail) = (0, 0);
        let mut next = self.region.follow(head)?;
        while let Some(entry) = next {
            if entry.queued.get() != 0 {
                return Err(corrupt("a queue that runs in a circle"));
            }
            for block in entry.with_references()? {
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
                    self.drop_oldest(queue, entry, unnamed)?;
                }
                self.unsubscribe(block, unnamed)?;
                self.free(block)
            }
            (Kind::Queue, _) => {
                self.region.read_mostly().cycles_suspected.set(1);
                Ok(())
            }
            (_, 0) => self.free(block),
            _ => Ok(()),
        }
    }
}
