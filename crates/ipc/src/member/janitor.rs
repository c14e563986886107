//! Giving idle memory back to the system.
//!
//! Dropping a tensor takes no lock and a killed member says nothing, so an arena that nobody calls
//! would keep its memory. Once there is enough to matter, a thread looks after it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fs, thread};

use tensorferry_core::process::spawn_quiet;
use tensorferry_core::{Result, Wait, host, registered};

use super::{Loans, Member, Reservation};
use crate::heap::{ArenaGuard, Heap, IDLE_AFTER};
use crate::layout::{Block, MemberId, Pool};
use crate::sys::{Futex, MemoryGroup, is_due};

const JANITOR_THRESHOLD: u64 = 8 << 20;
const JANITOR_INTERVAL: Duration = Duration::from_millis(500);

/// While nothing changes, the janitor comes only this often, so that an idle process seldom wakes.
const QUIET_INTERVAL: Duration = Duration::from_secs(2);

impl Member {
    /// Reaps the dead, frees what was released, and gives back what has been idle.
    pub fn clean_up(self: &Arc<Self>, wait: Wait) -> Result<()> {
        self.lock(wait)?.reap()?;
        self.forget_dead_keeper();
        self.reclaim_loans(wait)?;
        let read_mostly = self.region.read_mostly();
        let keeps_longer =
            read_mostly.keep_warm_ms.get() != 0 && self.region.host_pool().trimmable.get() != 0;
        let is_memory_short = keeps_longer && is_memory_short();
        let guard = self.lock(wait)?;
        if is_due(&read_mostly.segments_trimmed_at, IDLE_AFTER) {
            guard.remove_segments(|segment| segment.used_lately.get() == 0)?;
            self.region.segments().for_each(|(_, segment)| segment.used_lately.set(0));
        }
        let idle = guard.begin_trim_if_due(is_memory_short)?;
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

/// Whether the machine, or a control group that we are in, has less than an eighth of its memory left.
fn is_memory_short() -> bool {
    let info = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let line = info.lines().find_map(|line| line.strip_prefix("MemAvailable:"));
    let kibibytes = line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok());
    kibibytes.is_none_or(|available| available * 1024 < host::total_memory() / 8)
        || MemoryGroup::all().iter().any(|group| group.room() < group.limit / 8)
}

fn janitor(member: Weak<Member>) {
    let (mut interval, mut last_sizes) = (JANITOR_INTERVAL, (0, 0));
    loop {
        thread::sleep(interval);
        let Some(member) = member.upgrade() else { return };
        // A stalled lock is tried again next time. Callers will get any worse error.
        let _ = member.clean_up(Wait::at_most(Duration::ZERO));
        let add = |(used, reserved), pool: &Pool| {
            (used + pool.used.get(), reserved + pool.reserved.get())
        };
        let sizes = member.region.pools().fold((0, 0), add);
        let is_quiet =
            sizes == std::mem::replace(&mut last_sizes, sizes) && Loans::lock().given.is_empty();
        interval = if is_quiet { QUIET_INTERVAL } else { JANITOR_INTERVAL };
    }
}
