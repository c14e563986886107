//! The integers that shared metadata is made of.
//!
//! A member may be killed between any two instructions, so the order of its stores is what
//! recovery relies on. Every store here is at least `Release`, which keeps the compiler and the
//! processor from reordering it, and tests can kill the process after any one of them.

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

#[cfg(test)]
use crate::tests::crash_point;

#[cfg(not(test))]
fn crash_point() {}

/// A type that may be laid over shared memory.
///
/// # Safety
/// Any bytes are a valid value, all of it is atomics, and its alignment is at most 64.
pub unsafe trait Shared: Sync {}

macro_rules! word {
    ($name:ident, $atomic:ty, $int:ty) => {
        #[repr(transparent)]
        pub struct $name($atomic);

        // SAFETY: one atomic integer.
        unsafe impl Shared for $name {}

        impl $name {
            pub fn get(&self) -> $int {
                self.0.load(Acquire)
            }

            pub fn set(&self, value: $int) {
                self.0.store(value, Release);
                crash_point();
            }

            /// Not atomic: only for words that the arena's lock guards.
            pub fn add(&self, amount: $int) {
                self.set(self.get().wrapping_add(amount));
            }

            /// Not atomic: only for words that the arena's lock guards.
            pub fn sub(&self, amount: $int) {
                self.set(self.get().wrapping_sub(amount));
            }

            /// Runs a sequentially consistent operation, for words that no lock guards.
            pub fn atomically<T>(&self, operation: impl FnOnce(&$atomic) -> T) -> T {
                let outcome = operation(&self.0);
                crash_point();
                outcome
            }

            /// A read that is ordered with [`Self::atomically`] on other words.
            pub fn observe(&self) -> $int {
                self.0.load(SeqCst)
            }

            /// Zeroes the word and returns what it held. A word that is zero is not written.
            pub fn take(&self) -> $int {
                if self.observe() == 0 { 0 } else { self.atomically(|word| word.swap(0, SeqCst)) }
            }
        }
    };
}

word!(Word32, AtomicU32, u32);
word!(Word64, AtomicU64, u64);

impl Word32 {
    pub fn as_atomic(&self) -> &AtomicU32 {
        &self.0
    }
}

impl Word64 {
    pub fn has_bit(&self, bit: usize) -> bool {
        self.observe() & (1 << bit) != 0
    }

    pub fn set_bit(&self, bit: usize) {
        self.atomically(|word| word.fetch_or(1 << bit, SeqCst));
    }

    /// Like [`Self::set_bit`], but leaves the cache line shared if the bit is set already.
    pub fn ensure_bit(&self, bit: usize) {
        if !self.has_bit(bit) {
            self.set_bit(bit);
        }
    }

    pub fn clear_bit(&self, bit: usize) {
        self.atomically(|word| word.fetch_and(!(1 << bit), SeqCst));
    }
}

/// The positions of the bits that are set, lowest first.
pub fn bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(bit)
    })
}

/// Gives a value cache lines of its own, so that writing it disturbs no reader of its neighbours.
#[repr(C, align(64))]
pub struct CachePadded<T>(T);

impl<T> std::ops::Deref for CachePadded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}
