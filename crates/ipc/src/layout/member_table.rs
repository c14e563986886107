//! The member table: leasing slots, and finding those whose owner is gone.

use std::sync::atomic::Ordering::SeqCst;

use tensorferry_core::Result;

use super::{Region, SLOTS, Slot};
use crate::sys::{FileDescription, Futex, is_locked};

/// Shared by all children that were forked while the table was full. It holds what they inherited.
pub const OVERFLOW_SLOT: usize = SLOTS - 1;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Vacant,
    Member,
    /// Holds blocks for a process that is no member, or not yet.
    Proxy,
    /// A proxy whose end cannot be seen. It is never reaped.
    Immortal,
    /// A member that only keeps the arena for others.
    Keeper,
}

const REAPED_ROLES: [Role; 3] = [Role::Member, Role::Proxy, Role::Keeper];

/// A slot and its generation, in the 31 bits that the lock has for its owner. Never zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MemberId(pub u32);

impl MemberId {
    const SLOT_BITS: u32 = 11;

    /// The id of no slot, which is therefore always dead.
    pub const NOBODY: Self = Self(1 << Self::SLOT_BITS);

    fn new(slot: usize, generation: u32) -> Self {
        Self((generation << Self::SLOT_BITS | (slot as u32 + 1)) & u32::MAX >> 1)
    }

    /// `None` for a number that is no id.
    pub fn slot(self) -> Option<usize> {
        (self.0 as usize % (1 << Self::SLOT_BITS)).checked_sub(1).filter(|&slot| slot < SLOTS)
    }
}

#[derive(Clone, Copy)]
pub struct MemberTable<'a>(pub(super) &'a Region);

impl<'a> MemberTable<'a> {
    /// The slots that may be in use.
    pub fn slots(&self) -> &'a [Slot] {
        &self.0.header().slots[..self.0.holder_words() * 64]
    }

    pub fn count(&self, role: Role) -> usize {
        self.slots().iter().filter(|slot| slot.role.get() == role as u32).count()
    }

    /// Leases a slot for as long as `description` stays open. It needs no arena lock, so a stopped
    /// member cannot hold up a `fork`. `None` if the table is full.
    pub fn lease(
        &self,
        description: &FileDescription,
        role: Role,
        tenant: u32,
    ) -> Result<Option<MemberId>> {
        let slots = self.0.header().slots[..OVERFLOW_SLOT].iter().enumerate();
        for (index, slot) in slots.filter(|(_, slot)| slot.role.get() == Role::Vacant as u32) {
            // The byte first: a slot that has a role and no lock is dead.
            if !description.try_lock(index)? {
                continue;
            }
            self.widen(index);
            if slot.role.replace(Role::Vacant as u32, role as u32) {
                slot.generation.increment();
                slot.pid.set(std::process::id());
                slot.tenant.set(tenant);
                return Ok(Some(MemberId::new(index, slot.generation.get())));
            }
            description.unlock(index);
        }
        Ok(None)
    }

    /// Gives the overflow slot a role, unless it has a stronger one.
    pub fn open_overflow_slot(&self, role: Role) {
        self.widen(OVERFLOW_SLOT);
        let slot = &self.0.header().slots[OVERFLOW_SLOT];
        slot.role.atomically(|current| current.fetch_max(role as u32, SeqCst));
    }

    fn widen(&self, slot: usize) {
        let words = &self.0.read_mostly().holder_words;
        words.atomically(|words| words.fetch_max(slot as u32 / 64 + 1, SeqCst));
    }

    /// Whether the next lease would make every block's holder set longer, or fail.
    pub fn is_crowded(&self) -> bool {
        self.slots().iter().take(OVERFLOW_SLOT).all(|slot| slot.role.get() != Role::Vacant as u32)
    }

    pub fn lives(&self, id: MemberId) -> bool {
        id.slot().is_some_and(|index| {
            let generation = self.0.header().slots[index].generation.get();
            MemberId::new(index, generation) == id && is_locked(&self.0.file, index)
        })
    }

    pub fn has_living_besides(&self, slot: usize) -> bool {
        let slots = self.slots().iter().enumerate();
        let mut taken = slots.filter(|(_, slot)| slot.role.get() != Role::Vacant as u32);
        taken.any(|(index, _)| index != slot && is_locked(&self.0.file, index))
    }

    pub fn pid(&self, slot: usize) -> u32 {
        self.0.header().slots[slot].pid.get()
    }

    /// The slots whose owner is gone.
    pub fn dead(&self) -> Vec<usize> {
        let reaped = REAPED_ROLES.map(|role| role as u32);
        (self.slots().iter().enumerate())
            .filter(|(index, slot)| {
                reaped.contains(&slot.role.get()) && !is_locked(&self.0.file, *index)
            })
            .map(|(index, _)| index)
            .collect()
    }

    /// Frees a dead slot that holds nothing any more. The caller has the arena's lock.
    pub fn vacate(&self, slot: usize) {
        let role = &self.0.header().slots[slot].role;
        REAPED_ROLES.into_iter().any(|reaped| role.replace(reaped as u32, Role::Vacant as u32));
    }
}
