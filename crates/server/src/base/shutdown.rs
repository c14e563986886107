//! How far the server is in stopping: it drains, finalizes its models, and may give that up.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::sync::locked;

#[derive(Default)]
pub struct Shutdown {
    /// Set first, while requests are still served, so that proxies turn to other servers.
    is_leaving: AtomicBool,
    /// True once no new request is wanted.
    pub draining: watch::Sender<bool>,
    /// Set when the models are to finalize, to the time by which they must have.
    deadline: OnceLock<Instant>,
    /// Set when they are not to finalize after all.
    is_abandoned: AtomicBool,
    /// The threads that end once the server is stopping.
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Shutdown {
    pub fn leave(&self) {
        self.is_leaving.store(true, Relaxed);
    }

    pub fn is_leaving(&self) -> bool {
        self.is_leaving.load(Relaxed)
    }

    pub fn is_stopping(&self) -> bool {
        self.deadline.get().is_some()
    }

    pub fn is_overdue(&self) -> bool {
        self.is_abandoned.load(Relaxed)
            || self.deadline.get().is_some_and(|it| Instant::now() > *it)
    }

    /// Starts a thread that the server waits for when it stops.
    pub fn spawn(&self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<(), String> {
        let thread = thread::Builder::new().name(name.into()).spawn(work);
        let thread = thread.map_err(|error| format!("cannot start a thread: {error}"))?;
        let mut threads = locked(&self.threads);
        threads.retain(|thread| !thread.is_finished());
        threads.push(thread);
        Ok(())
    }

    /// Tells the models to finalize within `grace`, and returns the threads to wait for.
    pub fn stop(&self, grace: Duration) -> Vec<JoinHandle<()>> {
        self.deadline.get_or_init(|| Instant::now() + grace);
        std::mem::take(&mut *locked(&self.threads))
    }

    pub fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }
}
