//! The blocks that this process holds. Views are counted here, and only the first and the last
//! touch the holder bit.
//!
//! The table is ordered by position, because a tensor that went through NumPy or torch comes back
//! as a bare pointer.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tensorferry_core::process::{generation, locked};
use tensorferry_core::{Result, Wait};

use super::Member;
use crate::heap::QueueGuard;
use crate::layout::Block;

/// For the arena's lock, whose owner may be stopped.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
struct Held {
    block: u32,
    len: usize,
    count: usize,
    /// For a block that stands for device memory, the process that holds it. A forked child could
    /// not use that memory, so it is not made to pin it.
    only_in: Option<u32>,
}

/// By member and start. A member lives as long as a [`Hold`] of its does.
pub struct Holds(BTreeMap<(usize, u64), Held>);

static HOLDS: Mutex<Holds> = Mutex::new(Holds(BTreeMap::new()));

/// Keeps one block alive. It must not be dropped while [`Holds`] is locked.
pub struct Hold {
    pub member: Arc<Member>,
    /// The block's number.
    pub id: u32,
    pub start: u64,
    len: usize,
    only_in: Option<u32>,
}

impl Holds {
    pub fn lock() -> MutexGuard<'static, Self> {
        locked(&HOLDS)
    }

    /// The blocks that a forked child inherits.
    pub fn inheritable(&self, member: &Member) -> impl Iterator<Item = u32> {
        let ours = self.0.range((member.key(), 0)..=(member.key(), u64::MAX));
        ours.filter(|(_, held)| held.only_in.is_none()).map(|(_, held)| held.block)
    }

    /// For a forked child.
    pub fn keep_inheritable(&mut self) {
        self.0.retain(|_, held| held.only_in.is_none());
    }
}

impl Held {
    fn add(&mut self, member: &Arc<Member>, start: u64) -> Hold {
        self.count += 1;
        let Self { block, len, only_in, .. } = *self;
        Hold { member: member.clone(), id: block, start, len, only_in }
    }
}

impl Hold {
    /// Holds a block. For the first hold in this process, `set_bit` makes the member a holder.
    /// That happens with the table locked, or it could cross with the last hold's release.
    pub fn new(member: &Arc<Member>, block: Block, set_bit: impl FnOnce()) -> Self {
        let (start, len) = (block.start.get(), block.payload.get() as usize);
        let only_in = block.is_on_device().then(generation);
        let mut holds = Holds::lock();
        let held = holds.0.entry((member.key(), start)).or_insert_with(|| {
            set_bit();
            member.count_held(only_in, len as i64);
            Held { block: block.id, len, count: 0, only_in }
        });
        held.add(member, start)
    }

    /// Holds any live block, which the guard keeps from being freed meanwhile.
    #[inline]
    pub fn acquire(member: &Arc<Member>, guard: &QueueGuard, block: Block) -> Self {
        Self::new(member, block, || block.hold(guard.slot))
    }

    /// Holds once more the block that has `len` bytes from this position, if we hold it.
    pub fn covering(member: &Arc<Member>, position: u64, len: usize) -> Option<Self> {
        let mut holds = Holds::lock();
        let (&(key, start), held) = holds.0.range_mut(..=(member.key(), position)).next_back()?;
        let covers = key == member.key() && (position - start) as usize + len <= held.len;
        covers.then(|| held.add(member, start))
    }

    pub fn block(&self) -> Result<Block<'_>> {
        self.member.region.block(self.id)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn range(&self) -> Range<u64> {
        self.start..self.start.saturating_add(self.len as u64)
    }

    /// Whether this process has no other hold on the block.
    pub fn is_last_in_process(&self) -> bool {
        Holds::lock().0.get(&(self.member.key(), self.start)).is_some_and(|held| held.count == 1)
    }

    /// Whether the block is device memory or a loan, so that using it may call a driver.
    pub fn is_on_device(&self) -> bool {
        self.only_in.is_some()
    }

    /// Whether nothing else, in any process, holds or names the block.
    pub fn is_unique(&self) -> bool {
        self.is_held_only_here() && self.is_last_in_process()
    }

    /// Whether no other process holds the block, and no message or version names it.
    pub fn is_held_only_here(&self) -> bool {
        let member = &self.member;
        let Ok(block) = self.block() else { return false };
        // Under the lock, the block cannot pass from a queue to a holder between the two looks.
        let Ok(guard) = member.lock(Wait::at_most(LOCK_TIMEOUT)) else { return false };
        let grants = &member.region.read_mostly().grants;
        let before = grants.observe();
        block.queued.get() == 0 && block.holders().eq([guard.slot]) && grants.observe() == before
    }

    /// Does what dropping does. It is called once, by `drop` or for a hold that is then leaked.
    #[inline]
    pub fn uncount(&self) {
        if self.only_in.is_some_and(|process| process != generation()) {
            return;
        }
        let mut holds = Holds::lock();
        let Entry::Occupied(mut held) = holds.0.entry((self.member.key(), self.start)) else {
            return;
        };
        held.get_mut().count -= 1;
        if held.get().count == 0 {
            held.remove();
            self.member.count_held(self.only_in, -(self.len as i64));
            self.member.release(self.id);
        }
    }
}

impl Clone for Hold {
    fn clone(&self) -> Self {
        if let Some(held) = Holds::lock().0.get_mut(&(self.member.key(), self.start)) {
            held.count += 1;
        }
        Self { member: self.member.clone(), ..*self }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.uncount();
    }
}

impl Member {
    fn count_held(&self, only_in: Option<u32>, change: i64) {
        if only_in.is_none() {
            let bytes = self.held_bytes.load(Relaxed);
            self.held_bytes.store(bytes.wrapping_add_signed(change), Relaxed);
        }
    }

    /// Clears this member's holder bit. It never blocks.
    pub fn release(&self, block: u32) {
        if let (Some(slot), Ok(block)) = (self.slot(), self.region.block(block)) {
            block.release(slot);
        }
    }
}
