//! A word that threads of any process can sleep on.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};

use super::Word32;

/// What the lock and the signal need of a word. It is a trait so that loom can stand in for the
/// kernel. Every operation is sequentially consistent.
pub trait Futex: Sync {
    /// How often the lock looks again before it sleeps.
    const SPINS: u32;

    fn load(&self) -> u32;
    fn swap(&self, value: u32) -> u32;
    fn replace(&self, expected: u32, value: u32) -> bool;
    fn increment(&self);

    /// Sleeps if the word still holds `expected`. It may return early for any reason.
    fn sleep(&self, expected: u32, timeout: Duration);

    /// Wakes up to `count` sleepers and says whether there was one.
    fn wake(&self, count: u32) -> bool;
}

pub const WAKE_ALL: u32 = i32::MAX as u32;

impl Futex for Word32 {
    const SPINS: u32 = 200;

    fn load(&self) -> u32 {
        self.observe()
    }

    fn swap(&self, value: u32) -> u32 {
        self.atomically(|word| word.swap(value, SeqCst))
    }

    fn replace(&self, expected: u32, value: u32) -> bool {
        self.atomically(|word| word.compare_exchange(expected, value, SeqCst, SeqCst).is_ok())
    }

    fn increment(&self) {
        self.atomically(|word| word.fetch_add(1, SeqCst));
    }

    fn sleep(&self, expected: u32, timeout: Duration) {
        let timeout = Timespec::try_from(timeout).ok();
        // A changed word, a signal and a timeout all mean the same to callers: look again.
        let _ = futex::wait(self.as_atomic(), Flags::empty(), expected, timeout.as_ref());
    }

    fn wake(&self, count: u32) -> bool {
        futex::wake(self.as_atomic(), Flags::empty(), count).is_ok_and(|woken| woken > 0)
    }
}
