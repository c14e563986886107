//! The arena's locks, held. The other files of this folder add what may be done under them.
//!
//! The arena's lock allows everything. A *queue lock* allows only sending to and receiving from the
//! queues that have its number, so that streams on separate queues write no common cache line. It is
//! only ever tried: whoever does not get it soon takes the arena's lock, whose owner waits until
//! no queue lock is held. So only that owner ever sleeps for one, or recovers from a kill under one.

use std::ops::Deref;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{hint, thread};

use tensorferry_core::{Error, Result, Wait};

use super::Heap;
use crate::layout::{Block, MemberId, QueueState, Region};
use crate::sys::{Attempt, Futex, Word32, bits, corrupt};

/// Even a call that must not block waits this long for a queue lock, as it does for the arena's.
const MIN_TIMEOUT: Duration = Duration::from_millis(250);

/// A queue lock has no sleepers to wake. Its owner lost its processor, and is looked at this often.
const POLL_INTERVALS: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(10)];

/// One queue's lock, or the arena's, held.
pub struct QueueGuard<'a> {
    pub region: &'a Region,
    /// The slot of the member that has the lock.
    pub slot: usize,
    /// `None` for the arena's lock.
    queue_lock: Option<&'a Word32>,
}

/// The arena's lock, held.
pub struct ArenaGuard<'a>(QueueGuard<'a>);

impl<'a> Deref for ArenaGuard<'a> {
    type Target = QueueGuard<'a>;

    fn deref(&self) -> &QueueGuard<'a> {
        &self.0
    }
}

impl Drop for QueueGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        // A panic may have left anything half done, as a kill would.
        let next_owner = if thread::panicking() { MemberId::NOBODY.0 } else { 0 };
        match self.queue_lock {
            Some(lock) => lock.set(next_owner),
            None => self.region.header().lock.arena.leave_to(next_owner),
        }
    }
}

impl<'a> QueueGuard<'a> {
    /// Takes the queue's lock, or else the arena's.
    #[inline]
    pub fn acquire(
        region: &'a Region,
        queue: &QueueState,
        id: MemberId,
        wait: Wait,
    ) -> Result<Self> {
        match Self::try_acquire(region, queue, id) {
            Some(guard) => Ok(guard),
            None => ArenaGuard::acquire(region, id, wait).map(|guard| guard.0),
        }
    }

    /// Takes the queue's lock, unless that or the arena's stays busy.
    #[inline]
    pub fn try_acquire(region: &'a Region, queue: &QueueState, id: MemberId) -> Option<Self> {
        let (header, slot) = (region.header(), id.slot()?);
        let number = queue.lock_number.get() as usize % header.queue_locks.len();
        let lock = &*header.queue_locks[number];
        // Giving up at once would have all streams take turns at the arena's lock for ever.
        let is_free = || header.lock.arena.0.load() == 0;
        if !spin_until(is_free) {
            return None;
        }
        let is_ours =
            lock.replace(0, id.0) || spin_until(|| lock.load() == 0 && lock.replace(0, id.0));
        // Also on failure: the owner may have been killed before it could say so.
        header.lock.queue_locks_used.ensure_bit(number);
        let guard = is_ours.then(|| Self { region, slot, queue_lock: Some(lock) })?;
        // In this order, either we see the arena's lock taken, or its owner sees ours.
        is_free().then_some(guard)
    }
}

impl<'a> ArenaGuard<'a> {
    pub fn acquire(region: &'a Region, id: MemberId, wait: Wait) -> Result<Self> {
        let (table, locks) = (region.members(), &region.header().lock);
        let slot = id.slot().ok_or_else(|| corrupt("a member without a slot"))?;
        let mut stalled_since = None;
        loop {
            let attempt = locks.arena.acquire(id.0, wait, |owner| table.lives(MemberId(owner)))?;
            if let Attempt::Stalled(owner) = attempt {
                return Err(stalled(region, owner));
            }
            let guard = Self(QueueGuard { region, slot, queue_lock: None });
            let is_inherited = attempt == Attempt::Inherited;
            // A dead owner may have taken the marks, and not yet have looked at their locks.
            let used = locks.queue_locks_used.take() | if is_inherited { u64::MAX } else { 0 };
            let mut needs_recovery = is_inherited;
            let Some(owner) = guard.await_queue_locks(used, &mut needs_recovery) else {
                return if needs_recovery { guard.recover().map(|()| guard) } else { Ok(guard) };
            };
            // Sleeping with the lock would mean waiting for Python's lock while holding this one.
            locks.queue_locks_used.atomically(|marks| marks.fetch_or(used, SeqCst));
            std::mem::forget(guard);
            locks.arena.leave_to(if needs_recovery { MemberId::NOBODY.0 } else { 0 });
            let waited = stalled_since.get_or_insert_with(Instant::now).elapsed();
            if wait.next_sleep().is_none() && waited > MIN_TIMEOUT {
                return Err(stalled(region, owner));
            }
            let [shortest, longest] = POLL_INTERVALS;
            wait.sleep(|| thread::sleep((waited / 4).clamp(shortest, longest)))?;
        }
    }

    /// Waits briefly until some queue locks are free, and frees those of the dead. Returns the
    /// owner of one that stays held.
    #[inline]
    fn await_queue_locks(&self, numbers: u64, found_dead: &mut bool) -> Option<u32> {
        bits(numbers).find_map(|number| {
            let lock = &self.region.header().queue_locks[number];
            if spin_until(|| lock.load() == 0) {
                return None;
            }
            let owner = Some(lock.load()).filter(|&owner| owner != 0)?;
            if self.region.members().lives(MemberId(owner)) {
                return Some(owner);
            }
            // It may have let go and then died.
            *found_dead |= lock.replace(owner, 0);
            None
        })
    }

    /// A number that the arena has not given out before.
    pub fn next_serial(&self) -> u64 {
        let last = &self.region.read_mostly().last_serial;
        last.add(1);
        last.get()
    }

    pub fn free(&self, block: Block<'a>) -> Result<()> {
        Heap::owning(self.region, block)?.free(block)
    }
}

fn spin_until(condition: impl Fn() -> bool) -> bool {
    (0..Word32::SPINS).any(|_| {
        condition() || {
            hint::spin_loop();
            false
        }
    })
}

#[cold]
fn stalled(region: &Region, owner: u32) -> Error {
    let pid = MemberId(owner).slot().map_or(0, |slot| region.members().pid(slot));
    Error::Timeout(format!("timed out: pid {pid} has the arena's lock and may be stopped").into())
}
