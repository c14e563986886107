//! Locking and blocking.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tensorferry_protocol::{Code, Result};
use tokio::runtime::Handle;

/// Ignores poisoning: a panic in one request must not fail all the others.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs work on `bytes` bytes from an async task, without holding up other tasks if they are many.
pub fn block_if_large<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes < 256 << 10 { work() } else { tokio::task::block_in_place(work) }
}

/// Runs `work` off the network's threads. It goes on even if the client leaves.
pub async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Code::Internal.because(error))?
}

/// Runs `work` on the runtime and waits for it. `None` once the runtime has stopped.
pub fn wait_for<T: Send + 'static>(
    runtime: &Handle,
    work: impl Future<Output = T> + Send + 'static,
) -> Option<T> {
    let (sender, receiver) = std::sync::mpsc::channel();
    runtime.spawn(async move { sender.send(work.await) });
    receiver.recv().ok()
}
