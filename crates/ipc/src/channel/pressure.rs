//! Keeping room in an arena for all its users: neither one queue's unread messages nor what its
//! readers keep may take the last of it.

use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Instant;

use tensorferry_core::{Result, Wait};

use super::Queue;
use crate::heap::{ArenaGuard, PoolId, Request};
use crate::member::{Hold, Member, Shortage};

/// A queue's unread messages may take this many times what is left free.
const BACKLOG_PER_FREE_BYTE: u64 = 3;

impl Queue {
    /// The shortage, if a message must wait until this queue has been read. It needs `requests`,
    /// and names the blocks of `shared`.
    #[inline]
    pub(crate) fn check_backlog(
        &self,
        requests: &[Request],
        shared: &[Hold],
        wait: Wait,
    ) -> Result<Option<Shortage>> {
        let region = &self.member().region;
        let named = shared.iter().filter_map(|hold| {
            let block = hold.block().ok().filter(|it| it.queued.get() == 0)?;
            Some((PoolId { index: block.pool().ok()?, device: None }, block.len()))
        });
        for (pool_id, added) in requests.iter().map(|it| (it.pool_id, it.payload)).chain(named) {
            let Some(pool) = region.header().pools.get(pool_id.index) else { continue };
            let here = requests.iter().filter(|it| it.pool_id.index == pool_id.index);
            let room = pool.free_bytes();
            // Only a pool that is half full is worth adding up the message for.
            if room.saturating_sub(added) > pool.limit.get() / 2 || self.take_allowance(added) {
                continue;
            }
            let asked = here.fold(0, |sum: u64, it| sum.saturating_add(it.payload));
            if self.is_over_its_share(pool_id.index, asked, wait)? {
                return Ok(Some(Shortage { pool_id, asked }));
            }
        }
        Ok(None)
    }

    fn take_allowance(&self, bytes: u64) -> bool {
        self.0.allowance.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)).is_ok()
    }

    /// This walks the queue, so it also notes how much may be sent before the next walk.
    #[cold]
    fn is_over_its_share(&self, pool: usize, asked: u64, wait: Wait) -> Result<bool> {
        let guard = self.member().lock(wait)?;
        guard.collect()?;
        let started = Instant::now();
        let unread = self.unread_bytes(&guard, pool)?;
        let (walk, pool) = (started.elapsed(), &guard.region.header().pools[pool]);
        let free = pool.free_bytes().saturating_sub(asked);
        drop(guard);
        let spare = (BACKLOG_PER_FREE_BYTE * free).checked_sub(unread);
        self.0.allowance.store(spare.unwrap_or(0) / 16, Relaxed);
        if spare.is_none() && wait.next_sleep().is_some() {
            // Or the writers of a very long queue would keep the lock from its readers.
            wait.sleep(|| thread::sleep(walk * 8))?;
        }
        Ok(spare.is_none())
    }

    /// The bytes of the host that reading the whole queue would free.
    #[doc(hidden)]
    pub fn unread_host_bytes(&self, wait: Wait) -> Result<u64> {
        self.unread_bytes(&self.member().lock(wait)?, 0)
    }

    /// What reading the whole queue would free in a pool.
    fn unread_bytes(&self, guard: &ArenaGuard, pool: usize) -> Result<u64> {
        let mut bytes = 0;
        for step in guard.region.chain(&self.state().head) {
            let (_, entry) = step?;
            for block in entry.with_references()? {
                let block = block?;
                if block.pool()? == pool && !block.is_held() {
                    bytes += block.len() / u64::from(block.queued.get().max(1));
                }
            }
        }
        Ok(bytes)
    }
}

/// Whether a message that was just taken is better copied out of the arena: little room is left
/// there, and the message is large or this process keeps what it receives.
#[inline]
pub fn should_spill(member: &Member, holds: &[Hold], wait: Wait) -> bool {
    let pool = member.region.host_pool();
    let limit = pool.limit.get();
    // `reserved` is seldom written, so this costs a stream no cache line.
    if pool.reserved.get() <= limit / 2 {
        return false;
    }
    let on_host = holds.iter().filter(|hold| !hold.is_on_device());
    let bytes: u64 = on_host.map(|hold| hold.len() as u64).sum();
    let wanted_free = (3 * bytes).clamp(limit / 4, limit / 2);
    let is_crowded = || pool.free_bytes() < wanted_free;
    // A loop still has the message before this one, and holds its queues.
    let keeps_messages = member.held_bytes.load(Relaxed) > bytes * 5 / 2 + limit / 1024;
    (keeps_messages || bytes > limit / 4)
        && is_crowded()
        && member.lock(wait).and_then(|guard| guard.collect()).is_ok()
        && is_crowded()
}
