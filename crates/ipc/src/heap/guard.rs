//! The arena's lock, held. The other files of this folder add what may be done under it.

use tensorferry_core::{Error, Result, Wait};

use super::Heap;
use crate::layout::{Block, MemberId, Region};
use crate::sys::{Attempt, corrupt};

/// The arena's lock, held.
pub struct ArenaGuard<'a> {
    pub region: &'a Region,
    /// The slot of the member that has the lock.
    pub slot: usize,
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
        let table = region.members();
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
