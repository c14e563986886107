//! How long free memory stays warm.
//!
//! Most programs that leave memory alone for two seconds have finished with it. But a trainer comes
//! back after each step, and would pay for fresh pages every time. So once a program has shown such
//! an interval, memory stays for longer than that, until the program misses its turn.

use std::time::Duration;

use tensorferry_core::Result;

use super::{ArenaGuard, Heap};
use crate::layout::Block;
use crate::sys::{is_due, now};

/// Warm memory that was not needed for this long is idle, unless the program has shown an interval.
pub const IDLE_AFTER: Duration = Duration::from_secs(2);

/// After a longer pause, fresh pages cost too little to matter.
const MAX_INTERVAL: Duration = Duration::from_secs(300);

/// So do fewer pages than this.
const MIN_BYTES: u64 = 1 << 20;

impl<'a> ArenaGuard<'a> {
    /// Notes that some bytes are needed again, which were last needed at `then_ms` of the clock.
    pub(super) fn note_reuse(&self, bytes: u64, then_ms: u64) {
        let interval = now().saturating_sub(Duration::from_millis(then_ms));
        if bytes >= MIN_BYTES && (IDLE_AFTER / 2..=MAX_INTERVAL).contains(&interval) {
            let keep = &self.region.read_mostly().keep_warm_ms;
            keep.set(keep.get().max((interval * 3 / 2).as_millis() as u64));
        }
    }

    /// Notes that the host's heap had to grow, perhaps because it gave back too soon.
    pub(super) fn note_growth(&self, bytes: u64) {
        if bytes >= MIN_BYTES
            && let idle_since @ 1.. = self.region.read_mostly().idle_since.take()
        {
            self.note_reuse(bytes, idle_since);
        }
    }

    /// Makes `Trimming` blocks of the host's memory that has been idle for long enough.
    pub fn begin_trim_if_due(&self, is_memory_short: bool) -> Result<Vec<Block<'a>>> {
        let (state, heap) = (self.region.read_mostly(), Heap::host(self.region));
        let longer = if is_memory_short { 0 } else { state.keep_warm_ms.get() };
        let period = IDLE_AFTER + Duration::from_millis(longer);
        if !is_due(&state.trimmed_at, period) {
            return Ok(Vec::new());
        }
        let trimming = heap.begin_trim_idle()?;
        let bytes: u64 = trimming.iter().map(Block::len).sum();
        if bytes >= MIN_BYTES.max(heap.pool.trimmable.get()) {
            state.keep_warm_ms.set(0);
            state.idle_since.set(now().saturating_sub(period).as_millis() as u64);
        }
        Ok(trimming)
    }
}
