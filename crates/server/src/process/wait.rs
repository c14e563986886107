//! A load's waits. Each is logged once it is slow, and ends when the load is called off.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::base::log::Level;
use crate::run::Context;

/// A wait this long may be a hang. The worker's watchdog logs its stack at the same time.
pub const HANG_THRESHOLD: Duration = Duration::from_secs(10);

const MAX_REPORT_INTERVAL: Duration = Duration::from_secs(600);

/// Fails, with the reason, once a load is no longer wanted.
pub type Wanted<'a> = &'a dyn Fn() -> Result<(), String>;

pub struct Wait<'a> {
    context: &'a Context,
    wanted: Wanted<'a>,
    model: &'a str,
    /// What is waited for.
    what: String,
    started: Instant,
    next_report: Cell<Duration>,
}

impl<'a> Wait<'a> {
    pub fn new(context: &'a Context, wanted: Wanted<'a>, model: &'a str, what: String) -> Self {
        Self {
            context,
            wanted,
            model,
            what,
            started: Instant::now(),
            next_report: HANG_THRESHOLD.into(),
        }
    }

    /// Fails if the wait must end. The waiter calls it several times a second.
    pub fn check(&self) -> Result<(), String> {
        if self.context.is_stopping() {
            return Err("the server is stopping".into());
        }
        let due = self.next_report.get();
        if self.started.elapsed() >= due {
            self.next_report.set(due + due.min(MAX_REPORT_INTERVAL));
            let (model, seconds, what) = (self.model, due.as_secs(), &self.what);
            let report = format_args!("loading '{model}' has waited {seconds} s for {what}");
            self.context.log.write(Level::Warning, report);
        }
        (self.wanted)()
    }
}
