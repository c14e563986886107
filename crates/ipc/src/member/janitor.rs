//! Giving idle memory back to the system.
//!
//! Dropping a tensor takes no lock and a killed member says nothing, so an arena that nobody calls
//! would keep its memory. Once there is enough to matter, a thread looks after it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use tensorferry_core::process::spawn_quiet;
use tensorferry_core::{Result, Wait, registered};

use super::{Member, Reservation};
use crate::heap::{ArenaGuard, Heap};
use crate::layout::{Block, MemberId};
use crate::sys::{Futex, is_due};

const JANITOR_THRESHOLD: u64 = 8 << 20;
const JANITOR_INTERVAL: Duration = Duration::from_millis(500);

/// Warm memory that was not needed for this long is idle.
const IDLE_AFTER: Duration = Duration::from_secs(2);

impl Member {
    /// Reaps the dead, frees what was released, and gives back what has been idle.
    pub fn clean_up(self: &Arc<Self>, wait: Wait) -> Result<()> {
        self.lock(wait)?.reap()?;
        self.forget_dead_keeper();
        self.reclaim_loans(wait)?;
        let guard = self.lock(wait)?;
        let mut idle = Vec::new();
        if is_due(&self.region.read_mostly().trimmed_at, IDLE_AFTER) {
            guard.remove_segments(|segment| segment.used_lately.get() == 0)?;
            self.region.segments().for_each(|(_, segment)| segment.used_lately.set(0));
            idle = Heap::host(&self.region).begin_trim_idle()?;
        }
        self.trim(guard, idle, wait)?;
        self.unmap(false);
        self.unpin(false);
        Ok(())
    }

    /// Lets a keeper that was killed be replaced.
    pub fn forget_dead_keeper(&self) {
        let keeper = &self.region.read_mostly().keeper;
        let id = keeper.get();
        if id != 0 && !self.region.members().lives(MemberId(id)) {
            keeper.replace(id, 0);
        }
    }

    /// Gives back all the host's memory that is free.
    #[cold]
    pub fn trim_all(self: &Arc<Self>, wait: Wait) -> Result<()> {
        let guard = self.lock(wait)?;
        guard.reap()?;
        let claimed = Heap::host(&self.region).begin_trim_warm()?;
        self.trim(guard, claimed, wait)
    }

    /// Turns `Trimming` blocks cold. Freeing pages is slow, so it happens without the lock. A
    /// member that gives up or dies midway leaves ordinary garbage, which becomes warm again.
    pub fn trim<'a>(
        self: &'a Arc<Self>,
        guard: ArenaGuard<'a>,
        claimed: Vec<Block<'a>>,
        wait: Wait,
    ) -> Result<()> {
        if claimed.is_empty() {
            return Ok(());
        }
        claimed.iter().for_each(|block| block.hold(guard.slot));
        let mut reservation = Reservation::new(self);
        reservation.blocks.extend_from_slice(&claimed);
        drop(guard);
        wait.run(|| {
            claimed.iter().try_for_each(|block| {
                // SAFETY: the block is ours, and was free.
                block.bytes().map(|(address, len)| unsafe { self.region.decommit(address, len) })
            })
        })?;
        let guard = self.lock(wait)?;
        reservation.hand_over(&guard);
        claimed.into_iter().try_for_each(|block| Heap::host(&self.region).finish_trim(block))
    }

    /// Starts the janitor thread if the arena has grown large and this process has none.
    #[inline]
    pub fn ensure_janitor(self: &Arc<Self>) {
        if self.region.host_pool().reserved.get() >= JANITOR_THRESHOLD {
            self.start_janitor();
        }
    }

    /// Starts the janitor thread, however small the arena is.
    pub fn start_janitor(self: &Arc<Self>) {
        if !self.has_janitor.load(Relaxed) && !self.has_janitor.swap(true, Relaxed) {
            let member = Arc::downgrade(self);
            if spawn_quiet(|| janitor(member)).is_err() {
                self.has_janitor.store(false, Relaxed);
            }
        }
    }
}

/// Waits for the devices to finish with what this process has dropped, or until time runs out.
pub fn settle_devices(wait: Wait) -> Result<()> {
    let kinds = registered().filter(|kind| !kind.is_host() && kind.is_in_use());
    let mut devices = kinds.flat_map(|kind| kind.devices().unwrap_or_default());
    devices.try_for_each(|device| device.settle(wait).map(drop))
}

fn janitor(member: Weak<Member>) {
    loop {
        thread::sleep(JANITOR_INTERVAL);
        let Some(member) = member.upgrade() else { return };
        // A stalled lock is tried again next time. Callers will get any worse error.
        let _ = member.clean_up(Wait::at_most(Duration::ZERO));
    }
}
