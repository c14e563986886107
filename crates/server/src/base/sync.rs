//! Locking and blocking.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic in one request must not fail all the others.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs work on `bytes` bytes from an async task, without holding up other tasks if they are many.
pub fn block_if_large<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes < 256 << 10 { work() } else { tokio::task::block_in_place(work) }
}
