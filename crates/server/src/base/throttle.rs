//! Keeping a warning that clients can cause from flooding the log.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::sync::locked;

const INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Throttle(Mutex<Option<Instant>>);

impl Throttle {
    /// True the first time, and then at most once in an [`INTERVAL`].
    pub fn is_due(&self) -> bool {
        let mut last = locked(&self.0);
        let is_due = last.is_none_or(|last| last.elapsed() >= INTERVAL);
        if is_due {
            *last = Some(Instant::now());
        }
        is_due
    }
}
