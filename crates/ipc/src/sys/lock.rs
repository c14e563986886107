//! A lock that names its owner, so that it can be taken from one that died.

use std::hint;
use std::time::Duration;

use tensorferry_core::{Result, Wait};

use super::{Futex, WAKE_ALL};

const FREE: u32 = 0;
const SLEEPERS: u32 = 1 << 31;

/// A dead owner wakes nobody, so a sleeper looks at it this often.
const PROBE_INTERVAL: Duration = Duration::from_millis(10);

/// Even a call that must not block waits this long. Otherwise an owner that merely lost its
/// processor would make a queue with messages look empty.
const MIN_TIMEOUT: Duration = Duration::from_millis(250);

/// Zero, or the owner's id (31 bits) and a flag for sleepers.
#[repr(transparent)]
pub struct Lock<F>(pub F);

#[derive(Debug, PartialEq)]
pub enum Attempt {
    Acquired,
    /// Acquired from a dead owner, who may have left anything half done.
    Inherited,
    /// The time ran out while this owner lived.
    Stalled(u32),
}

impl<F: Futex> Lock<F> {
    #[inline]
    pub fn acquire(&self, id: u32, wait: Wait, lives: impl Fn(u32) -> bool) -> Result<Attempt> {
        if self.0.replace(FREE, id) {
            return Ok(Attempt::Acquired);
        }
        self.contend(id, wait, &lives)
    }

    #[cold]
    fn contend(&self, id: u32, wait: Wait, lives: &dyn Fn(u32) -> bool) -> Result<Attempt> {
        for _ in 0..F::SPINS {
            hint::spin_loop();
            if self.0.load() == FREE && self.0.replace(FREE, id) {
                return Ok(Attempt::Acquired);
            }
        }
        let grace = wait.with_timeout(Some(MIN_TIMEOUT));
        loop {
            let word = self.0.load();
            let owner = word & !SLEEPERS;
            if word == FREE {
                if self.0.replace(FREE, id) {
                    return Ok(Attempt::Acquired);
                }
            } else if !lives(owner) {
                if self.0.replace(word, id | word & SLEEPERS) {
                    return Ok(Attempt::Inherited);
                }
            } else if wait.next_sleep().is_none() && grace.next_sleep().is_none() {
                return Ok(Attempt::Stalled(owner));
            } else if self.0.replace(word, word | SLEEPERS) {
                // Only the sleep goes through the blocker. Taking the lock there would mean
                // waiting for Python's lock while holding this one.
                wait.sleep(|| self.0.sleep(word | SLEEPERS, PROBE_INTERVAL))?;
            }
        }
    }

    #[inline]
    pub fn release(&self) {
        self.leave_to(FREE);
    }

    /// Leaves the lock to another owner. If that is dead, the next to come inherits it.
    #[inline]
    pub fn leave_to(&self, owner: u32) {
        // Waking just one would strand the rest if that one then timed out or was killed.
        if self.0.swap(owner) & SLEEPERS != 0 {
            self.0.wake(WAKE_ALL);
        }
    }
}
