//! Telling other processes that something they wait for may have happened.
//!
//! A waiter reads the [`Signal::epoch`], tests its condition, and sleeps on that epoch.

use std::hint;
use std::time::{Duration, Instant};

use tensorferry_core::Backoff;

use super::{Futex, WAKE_ALL};

/// Longer than it takes to wake a peer, or two sleepers would never start spinning again.
const MAX_SPIN: Duration = Duration::from_micros(50);
const MAX_SKIPPED_SPINS: u32 = 256;

#[repr(C)]
pub struct Signal<F> {
    pub epoch: F,
    /// Never less than the number asleep. Sleepers only add to it, since a killed one could not
    /// subtract; a notifier that finds nobody asleep resets it.
    pub sleepers: F,
}

impl<F: Futex> Signal<F> {
    pub fn epoch(&self) -> u32 {
        self.epoch.load()
    }

    /// Sleeps unless there was a notification since `seen`.
    pub fn sleep(&self, seen: u32, timeout: Duration) {
        self.sleepers.increment();
        self.epoch.sleep(seen, timeout);
    }

    /// Wakes one sleeper. With none, it makes no system call.
    pub fn notify_one(&self) {
        self.epoch.increment();
        loop {
            match self.sleepers.load() {
                0 => return,
                count if self.sleepers.replace(count, count - 1) => break,
                _ => {}
            }
        }
        if !self.epoch.wake(1) {
            self.notify_all();
        }
    }

    pub fn notify_all(&self) {
        // The epoch moves after the reset, so that whoever was just uncounted cannot fall asleep.
        self.sleepers.swap(0);
        self.epoch.increment();
        self.epoch.wake(WAKE_ALL);
    }

    /// Like [`Self::sleep`], but spins first if that has lately paid off.
    pub fn spin_then_sleep(&self, backoff: &Backoff, seen: u32, timeout: Duration) {
        if backoff.should_spin() {
            if self.spin(seen, timeout.min(MAX_SPIN)) {
                return backoff.succeeded();
            }
            backoff.failed(1..=MAX_SKIPPED_SPINS);
        }
        self.sleep(seen, timeout);
    }

    fn spin(&self, seen: u32, limit: Duration) -> bool {
        let mut started = None;
        loop {
            for _ in 0..32 {
                if self.epoch() != seen {
                    return true;
                }
                hint::spin_loop();
            }
            if started.get_or_insert_with(Instant::now).elapsed() > limit {
                return false;
            }
        }
    }
}
