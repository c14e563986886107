//! Staying awake for a message that is about to come.
//!
//! A small request passes four threads, and waking one on an idle processor takes longer than its
//! work. A queue's own spin does not help where those threads outnumber the processors, since it
//! keeps out the very thread that it waits for. This yields between its looks instead.

use std::thread;
use std::time::{Duration, Instant};

use tensorferry_core::Backoff;

use super::channel::Channel;

/// Longer than the round trip of a small request.
const MAX_SPIN: Duration = Duration::from_micros(200);

/// A yield that took this long gave a whole time slice to other work.
const TIME_SLICE: Duration = Duration::from_millis(1);

const MAX_PENALTY: u32 = 1024;

/// It spins only while that has lately paid off.
#[derive(Default)]
pub struct SpinWait(Backoff);

impl SpinWait {
    /// Returns once the channel has a message, or sooner if the caller had better sleep on it.
    pub fn wait(&self, channel: &Channel) {
        if !channel.is_empty() || !self.0.should_spin() {
            return;
        }
        let started = Instant::now();
        let waited = loop {
            thread::yield_now();
            let waited = started.elapsed();
            if waited > MAX_SPIN || !channel.is_empty() {
                break waited;
            }
        };
        self.learn(waited);
    }

    fn learn(&self, waited: Duration) {
        if waited <= MAX_SPIN {
            return self.0.succeeded();
        }
        // Enough that the lost slice costs each of those waits only a few microseconds.
        let least = if waited > TIME_SLICE { MAX_PENALTY / 4 } else { 1 };
        self.0.failed(least..=MAX_PENALTY);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 10,000 waits that each take so long are spent awake.
    fn kept(spin: &SpinWait, waited: Duration) -> usize {
        (0..10_000).filter(|_| spin.0.should_spin()).inspect(|_| spin.learn(waited)).count()
    }

    #[test]
    fn it_is_rare_while_messages_are_slow_and_comes_back_when_they_are_quick() {
        let spin = SpinWait::default();
        assert_eq!(kept(&spin, MAX_SPIN / 2), 10_000);
        assert!(kept(&spin, MAX_SPIN * 2) <= 20);
        assert!(kept(&spin, MAX_SPIN / 2) >= 10_000 - MAX_PENALTY as usize);
    }

    #[test]
    fn one_lost_time_slice_ends_it_for_hundreds_of_waits() {
        let spin = SpinWait::default();
        spin.learn(TIME_SLICE * 3);
        assert!((0..200).all(|_| !spin.0.should_spin()));
    }
}
