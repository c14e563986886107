//! A load's waits. Each is logged once it is slow, and ends when the load is called off.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::base::{Level, Shared};

/// A wait this long may be a hang. The worker's watchdog logs its stack at the same time.
pub const HANG_THRESHOLD: Duration = Duration::from_secs(10);

const MAX_REPORT_INTERVAL: Duration = Duration::from_secs(600);

/// Why a load or an unload did not happen.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum LoadError {
    #[error("the server is stopping")]
    Stopping,
    #[error("it was called off by a newer load")]
    CancelledByLoad,
    #[error("it was called off by an unload")]
    CancelledByUnload,
    /// The load was slow, and the same was asked for again.
    #[error("it starts over")]
    StartsOver,
    /// The model went while one of its workers restarted.
    #[error("the model is no longer served")]
    NotServed,
    #[error(
        "'{requester}' cannot load or unload '{name}' while it is loading itself: each would wait \
         for the other"
    )]
    Deadlock { requester: String, name: String },
    /// Something is wrong with the model's files, its code or its worker. The text names it.
    #[error("{0}")]
    Failed(String),
}

impl From<String> for LoadError {
    fn from(cause: String) -> Self {
        Self::Failed(cause)
    }
}

/// Fails, with the reason, once a load is no longer wanted.
pub type Wanted<'a> = &'a dyn Fn() -> Result<(), LoadError>;

pub struct Wait<'a> {
    shared: &'a Shared,
    wanted: Wanted<'a>,
    model: &'a str,
    /// What is waited for.
    what: String,
    started: Instant,
    next_report: Cell<Duration>,
}

impl<'a> Wait<'a> {
    pub fn new(shared: &'a Shared, wanted: Wanted<'a>, model: &'a str, what: String) -> Self {
        Self {
            shared,
            wanted,
            model,
            what,
            started: shared.clock.now(),
            next_report: HANG_THRESHOLD.into(),
        }
    }

    /// Fails if the wait must end. The waiter calls it several times a second.
    pub fn check(&self) -> Result<(), LoadError> {
        if self.shared.shutdown.is_stopping() {
            return Err(LoadError::Stopping);
        }
        let due = self.next_report.get();
        if self.shared.clock.since(self.started) >= due {
            self.next_report.set(due + due.min(MAX_REPORT_INTERVAL));
            let (model, seconds, what) = (self.model, due.as_secs(), &self.what);
            let report = format_args!("loading '{model}' has waited {seconds} s for {what}");
            self.shared.log.write(Level::Warning, report);
        }
        (self.wanted)()
    }
}
