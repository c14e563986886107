//! The thread of one instance. It forwards its worker's replies, fails its requests when it dies,
//! and starts another.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{slice, thread};

use tensorferry_protocol::{Code, Result};

use super::pool::Pool;
use super::worker::Worker;
use crate::base::{IDLE_INTERVAL, Level, POLL_INTERVAL, Shared, inline_task};
use crate::process::{HANG_THRESHOLD, Instance, LoadError};
use crate::wire::{Hook, Reply};

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

/// A worker that lived this long was not in a crash loop.
const STABLE_TIME: Duration = Duration::from_secs(10);

/// The limit on the interpreter's own exit, which threads of the model can hold up for ever.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a worker that timed out has to write its stacks.
const STACKS_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Supervisor {
    pub pool: Arc<Pool>,
    pub instance: Instance,
    /// The instance's number in the scheduler.
    pub index: usize,
}

impl Supervisor {
    pub fn run(self, worker: Worker) {
        self.supervise(worker);
        self.pool.scheduler.remove_instance(self.index);
    }

    fn is_over(&self) -> bool {
        self.pool.is_over() || self.pool.scheduler.is_retired(self.index)
    }

    fn supervise(&self, mut worker: Worker) {
        let (Shared { clock, log, .. }, name) = (self.pool.shared(), &self.instance.name);
        let (scheduler, mut backoff) = (&self.pool.scheduler, Duration::ZERO);
        loop {
            let started = clock.now();
            let Err(how) = self.forward_replies(&worker) else { return self.finalize(&worker) };
            let report =
                format!("the worker of '{name}' (pid {}) {how}", worker.process.address.pid);
            let failure = Code::Unavailable.because(&report);
            let has_worked =
                scheduler.remove_worker(self.index, &failure, worker.process.lost_no_reply());
            drop(worker);
            if has_worked || clock.since(started) > STABLE_TIME {
                backoff = Duration::ZERO;
            }
            let Some(next) = self.restart(report, &mut backoff) else { return };
            worker = next;
            scheduler.add_worker(self.index, worker.process.address.clone());
            log.write(Level::Info, format_args!("'{name}' is back"));
        }
    }

    /// Returns when the instance is no longer needed, or fails with how the worker ended.
    fn forward_replies(&self, worker: &Worker) -> Result<(), String> {
        let Pool { model, scheduler, .. } = &*self.pool;
        let limit = self.pool.shared().options.execute_timeout();
        worker.calls.owner.get_or_init(|| model.clone());
        let (mut checked, mut killed_at) = (Instant::now(), None);
        // A request may come at any moment, and its time limit must not be noticed late.
        let idle_timeout =
            limit.map_or(IDLE_INTERVAL, |it| (it / 8).clamp(POLL_INTERVAL, IDLE_INTERVAL));
        let mut timeout = POLL_INTERVAL;
        while !self.pool.is_over() {
            let explain = |how| match killed_at.and(limit) {
                Some(limit) => format!(
                    "was killed: execute timed out after {limit:?} (--execute-timeout-secs)"
                ),
                None => how,
            };
            match worker.recv(timeout).map_err(explain)? {
                Some(Reply::Answers(answers, progress)) => {
                    if let Some(model) = model.upgrade() {
                        inline_task::drive(|| {
                            model.deliver(scheduler, self.index, answers, progress)
                        });
                    }
                }
                Some(Reply::Blocked(report)) => worker.calls.on_blocked(model, self.index, report),
                Some(Reply::Ready(ready)) => scheduler.probed(self.index, ready),
                Some(Reply::Wake) => timeout = POLL_INTERVAL,
                _ => {}
            }
            if checked.elapsed() >= POLL_INTERVAL {
                checked = Instant::now();
                timeout = if scheduler.is_idle(self.index) { idle_timeout } else { POLL_INTERVAL };
                if scheduler.is_retired(self.index) {
                    break;
                }
                let silence = scheduler.check_stalls(self.index);
                match (killed_at, limit) {
                    // Its last replies still tell which requests it had begun.
                    (None, Some(limit)) if silence > limit => {
                        worker.process.kill_with_stacks();
                        killed_at = Some(checked);
                    }
                    (Some(at), _) if checked - at > STACKS_TIMEOUT => worker.process.kill(),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    /// Tries until a worker starts, or returns `None` once none is needed.
    fn restart(&self, mut report: String, backoff: &mut Duration) -> Option<Worker> {
        let Shared { clock, log, .. } = self.pool.shared();
        loop {
            *backoff = (*backoff * 2).clamp(FIRST_BACKOFF, MAX_BACKOFF);
            let until = clock.now() + *backoff;
            log.write(Level::Error, format_args!("{report}; restarting in {backoff:?}"));
            while clock.now() < until && !self.is_over() {
                thread::sleep(POLL_INTERVAL);
            }
            if self.pool.scheduler.is_retired(self.index) {
                self.pool.model.upgrade().inspect(|it| self.pool.repository.note_restart(it, None));
                return None;
            }
            let outcome = self.respawn();
            let outcome =
                outcome.map_err(|it| format!("'{}' did not restart: {it}", self.instance.name));
            if let Some(model) = self.pool.model.upgrade() {
                self.pool
                    .repository
                    .note_restart(&model, outcome.as_ref().err().map(String::as_str));
            }
            match outcome {
                Ok(worker) => return Some(worker),
                Err(cause) => report = cause,
            }
            self.pool.scheduler.fail_waiting_if_no_worker(&Code::Unavailable.because(&report));
            if self.is_over() {
                return None;
            }
        }
    }

    /// It must not hold the model, or a restart that hangs would outlast an unload.
    fn respawn(&self) -> Result<Worker, LoadError> {
        let model = self.pool.model.upgrade().filter(|_| !self.is_over());
        let model = model.ok_or(LoadError::NotServed)?;
        model.counters.count_restart();
        let (mut config, signature) = (model.config.clone(), model.signature.clone());
        config.settings = model.settings();
        drop(model);
        let clock = &self.pool.shared().clock;
        let started = clock.now();
        let wanted = || {
            let model = self.pool.model.upgrade().ok_or(LoadError::NotServed)?;
            // Requests that wait for this worker hold the model too.
            if clock.since(started) > HANG_THRESHOLD && !self.pool.repository.is_current(&model) {
                let cause = "the model was unloaded or replaced while its worker restarted";
                self.pool.scheduler.fail_waiting_if_no_worker(&Code::Unavailable.because(cause));
            }
            Ok(())
        };
        let workers =
            self.pool.spec.spawn(slice::from_ref(&self.instance), &config, &signature, &wanted);
        workers.map(|mut workers| workers.remove(0))
    }

    fn finalize(&self, worker: &Worker) {
        let Shared { clock, log, options, shutdown, .. } = self.pool.shared();
        let failure = Code::Unavailable.because("the server is stopping");
        self.pool.scheduler.remove_worker(self.index, &failure, false);
        if self.pool.is_over() {
            self.pool.scheduler.fail_waiting_if_no_worker(&failure);
        }
        let (started, timeout) = (clock.now(), options.exit_timeout().max(EXIT_TIMEOUT));
        let is_late = || shutdown.is_overdue() || clock.since(started) > timeout;
        match worker.start_hook(Hook::Finalize).and_then(|()| worker.finish_hook(is_late)) {
            Ok(_) => {
                let started = clock.now();
                while clock.since(started) < EXIT_TIMEOUT && worker.recv(POLL_INTERVAL).is_ok() {}
            }
            Err(cause) => {
                let name = &self.instance.name;
                log.write(Level::Error, format_args!("'{name}' did not finalize: {cause}"));
            }
        }
    }
}
