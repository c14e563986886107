//! The clock that members share.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::Word64;

/// The time since boot, which is the same for all members.
pub fn now() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default()
}

/// Whether `interval` has passed since the time in `last`, which then becomes now.
pub fn is_due(last: &Word64, interval: Duration) -> bool {
    let now = now();
    // Members in another time namespace may have written a time in our future.
    let due = now.abs_diff(Duration::from_millis(last.get())) >= interval;
    if due {
        last.set(now.as_millis() as u64);
    }
    due
}
