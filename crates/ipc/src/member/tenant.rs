//! Shares of the host's memory for the models that a server runs in one arena.
//!
//! A *tenant* is all the processes of one model. While there are several, none may hold more than
//! three times what it leaves free. Members that are no tenant have no such limit.

use std::collections::BTreeSet;

use tensorferry_core::{Error, Result, Wait, size};

use super::{Member, stored_blocks};
use crate::heap::{Key, Request, Space};
use crate::layout::{Block, Kind, Role, Slot};

const HELD_PER_FREE_BYTE: u64 = 3;

impl Member {
    /// The number of this member's tenant, or zero if it has none.
    pub fn tenant(&self) -> u32 {
        self.slot().map_or(0, |slot| self.region.header().slots[slot].tenant.get())
    }

    /// Makes this process, and the children that it starts later, part of the named tenant.
    pub fn set_tenant(&self, name: Option<&str>) {
        let number = |text| Key { space: Space::Store, text }.hash() as u32 | 1;
        if let Some(slot) = self.slot() {
            self.region.header().slots[slot].tenant.set(name.map_or(0, number));
        }
    }

    /// Fails if `requests` would take this member's tenant past its share. Nobody holds what the
    /// store has, so that counts against whoever adds to it.
    #[inline]
    pub fn check_share(&self, requests: &[Request], adds_to_store: bool, wait: Wait) -> Result<()> {
        if self.tenant() == 0 {
            return Ok(());
        }
        let tensors = requests.iter().filter(|it| it.kind == Kind::Data && it.pool_id.index == 0);
        let asked = tensors.fold(0, |sum: u64, request| sum.saturating_add(request.payload));
        let pool = self.region.host_pool();
        let fits = |held: u64| {
            held.saturating_add(asked)
                <= HELD_PER_FREE_BYTE * pool.free_bytes().saturating_sub(asked)
        };
        if asked == 0 || fits(pool.used.get()) {
            return Ok(());
        }
        match self.held_by_tenant(adds_to_store, wait)? {
            // If the arena has no room at all, a later error names all the holders.
            Some(held) if !fits(held) && asked <= pool.free_bytes() => {
                let [held, asked, free] = [held, asked, pool.free_bytes()].map(size);
                let message = format!(
                    "this model is over its share of the arena: it holds {held} and asks for \
                     {asked}, with {free} free; drop tensors, or raise --arena-size"
                );
                Err(Error::ArenaFull { message, backlog: false })
            }
            _ => Ok(()),
        }
    }

    /// The host bytes that this member's tenant holds, or `None` if the arena has no other tenant.
    #[cold]
    fn held_by_tenant(&self, with_store: bool, wait: Wait) -> Result<Option<u64>> {
        let guard = self.lock(wait)?;
        guard.reap()?;
        let (ours, slots) = (self.tenant(), &self.region.header().slots);
        let is_other = |slot: &Slot| {
            slot.role.get() == Role::Member as u32 && ![0, ours].contains(&slot.tenant.get())
        };
        if !self.region.members().slots().iter().any(is_other) {
            return Ok(None);
        }
        let stored = if with_store { stored_blocks(&self.region) } else { BTreeSet::new() };
        let counts = |block: &Block| {
            stored.contains(&block.id) || block.holders().any(|it| slots[it].tenant.get() == ours)
        };
        let live = self.region.blocks().filter(|it| it.kind().is_live() && !it.is_on_device());
        Ok(Some(live.filter(counts).map(|block| block.len()).sum()))
    }
}
