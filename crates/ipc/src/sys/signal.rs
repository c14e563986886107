//! Telling other processes that something they wait for may have happened.
//!
//! A waiter reads the [`Signal::epoch`], tests its condition, and sleeps on that epoch.

use std::hint;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::sys::futex::{Futex, WAKE_ALL};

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
}

/// Spins before sleeping, but only while that has lately paid off: on a busy machine a spinner
/// takes the processor from the very process that it waits for.
#[derive(Default)]
pub struct Spinner {
    /// How many waits the last failure sat out. It doubles with each failure in a row.
    penalty: AtomicU32,
    sit_out: AtomicU32,
}

impl Spinner {
    /// Longer than it takes to wake a peer, or two sleepers would never start spinning again.
    const MAX_SPIN: Duration = Duration::from_micros(50);
    const LARGEST_PENALTY: u32 = 256;

    pub fn wait(&self, signal: &Signal<impl Futex>, seen: u32, timeout: Duration) {
        if let Some(left) = self.sit_out.load(Relaxed).checked_sub(1) {
            self.sit_out.store(left, Relaxed);
        } else if Self::spin(signal, seen, timeout.min(Self::MAX_SPIN)) {
            return self.penalty.store(self.penalty.load(Relaxed) / 2, Relaxed);
        } else {
            let penalty = (self.penalty.load(Relaxed) * 2 + 1).min(Self::LARGEST_PENALTY);
            self.penalty.store(penalty, Relaxed);
            self.sit_out.store(penalty, Relaxed);
        }
        signal.sleep(seen, timeout);
    }

    fn spin(signal: &Signal<impl Futex>, seen: u32, limit: Duration) -> bool {
        let mut started = None;
        loop {
            for _ in 0..32 {
                if signal.epoch() != seen {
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
