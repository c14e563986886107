//! The threads of a loaded model. Each instance has one, which forwards its worker's replies, fails
//! its requests when it dies, and starts another.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use tensorferry_protocol::{Code, Result};

use super::launch::WorkerSpec;
use super::worker::Worker;
use crate::base::{Level, POLL_INTERVAL, Shared, inline_task};
use crate::model::{Model, Repository};
use crate::process::{HANG_THRESHOLD, Instance, LoadError};
use crate::scheduler::Scheduler;
use crate::wire::{Hook, Reply};

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

/// A worker that lived this long was not in a crash loop.
const STABLE_TIME: Duration = Duration::from_secs(10);

/// The limit on the interpreter's own exit, which threads of the model can hold up for ever.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// Tells a model's own threads when to end. They must not keep the model alive themselves.
#[derive(Clone)]
struct StopToken {
    shared: Arc<Shared>,
    model: Weak<Model>,
}

impl StopToken {
    /// Whether the server is stopping, or the model was unloaded and its last request has ended.
    fn is_set(&self) -> bool {
        self.shared.shutdown.is_stopping() || self.model.strong_count() == 0
    }
}

/// Gives workers that are prepared to the model's scheduler, and starts the model's threads.
pub fn start(
    model: &Arc<Model>,
    scheduler: Arc<Scheduler>,
    repository: &Arc<Repository>,
    spec: Arc<WorkerSpec>,
    workers: impl Iterator<Item = (Worker, Instance)>,
) -> Result<(), String> {
    let stop = StopToken { shared: model.shared.clone(), model: Arc::downgrade(model) };
    for (index, (worker, instance)) in workers.enumerate() {
        scheduler.add_worker(index, worker.process.address.clone());
        let (stop, scheduler) = (stop.clone(), scheduler.clone());
        let (repository, spec) = (repository.clone(), spec.clone());
        let supervisor = Supervisor { stop, scheduler, repository, spec, instance, index };
        model.shared.shutdown.spawn("supervisor", move || supervisor.run(worker))?;
    }
    if scheduler.needs_timer() {
        model.shared.shutdown.spawn("timer", move || {
            while !stop.is_set() {
                stop.model.upgrade().inspect(|model| model.release_predecessor());
                scheduler.run_timer();
            }
        })?;
    }
    Ok(())
}

struct Supervisor {
    stop: StopToken,
    scheduler: Arc<Scheduler>,
    repository: Arc<Repository>,
    spec: Arc<WorkerSpec>,
    instance: Instance,
    /// The instance's number in the scheduler.
    index: usize,
}

impl Supervisor {
    fn run(self, mut worker: Worker) {
        let (Shared { clock, log, .. }, name) = (&*self.stop.shared, &self.instance.name);
        let mut backoff = Duration::ZERO;
        loop {
            let started = clock.now();
            let Err(how) = self.forward_replies(&worker) else { return self.finalize(&worker) };
            let report =
                format!("the worker of '{name}' (pid {}) {how}", worker.process.address.pid);
            let failure = Code::Unavailable.because(&report);
            let has_worked =
                self.scheduler.remove_worker(self.index, &failure, worker.process.lost_no_reply());
            drop(worker);
            if has_worked || clock.since(started) > STABLE_TIME {
                backoff = Duration::ZERO;
            }
            let Some(next) = self.restart(report, &mut backoff) else { return };
            worker = next;
            self.scheduler.add_worker(self.index, worker.process.address.clone());
            log.write(Level::Info, format_args!("'{name}' is back"));
        }
    }

    /// Returns when the stop token is set, or fails with how the worker ended.
    fn forward_replies(&self, worker: &Worker) -> Result<(), String> {
        let (StopToken { shared, model }, scheduler) = (&self.stop, &self.scheduler);
        let limit = shared.options.execute_timeout();
        worker.calls.owner.get_or_init(|| model.clone());
        let (mut checked, mut why_killed) = (Instant::now(), None);
        while !self.stop.is_set() {
            match worker.recv().map_err(|how| why_killed.take().unwrap_or(how))? {
                Some(Reply::Answers(answers, progress)) => {
                    if let Some(model) = model.upgrade() {
                        inline_task::drive(|| {
                            model.deliver(scheduler, self.index, answers, progress)
                        });
                    }
                }
                Some(Reply::Blocked(report)) => worker.calls.on_blocked(model, self.index, report),
                Some(Reply::Ready(ready)) => scheduler.probed(self.index, ready),
                _ => {}
            }
            if checked.elapsed() >= POLL_INTERVAL {
                checked = Instant::now();
                let silence = scheduler.check_stalls(self.index);
                if let Some(limit) = limit.filter(|&limit| silence > limit) {
                    // Its last replies still tell which requests it had begun.
                    worker.process.kill();
                    why_killed = Some(format!(
                        "was killed: execute timed out after {limit:?} (--execute-timeout-secs)"
                    ));
                }
            }
        }
        Ok(())
    }

    /// Tries until a worker starts, or returns `None` once the stop token is set.
    fn restart(&self, mut report: String, backoff: &mut Duration) -> Option<Worker> {
        let Shared { clock, log, .. } = &*self.stop.shared;
        loop {
            *backoff = (*backoff * 2).clamp(FIRST_BACKOFF, MAX_BACKOFF);
            let until = clock.now() + *backoff;
            log.write(Level::Error, format_args!("{report}; restarting in {backoff:?}"));
            while clock.now() < until && !self.stop.is_set() {
                thread::sleep(POLL_INTERVAL);
            }
            let outcome = self.respawn();
            let outcome =
                outcome.map_err(|it| format!("'{}' did not restart: {it}", self.instance.name));
            if let Some(model) = self.stop.model.upgrade() {
                self.repository.note_restart(&model, outcome.as_ref().err().map(String::as_str));
            }
            match outcome {
                Ok(worker) => return Some(worker),
                Err(cause) => report = cause,
            }
            self.scheduler.fail_waiting_if_no_worker(&Code::Unavailable.because(&report));
            if self.stop.is_set() {
                return None;
            }
        }
    }

    /// It must not hold the model, or a restart that hangs would outlast an unload.
    fn respawn(&self) -> Result<Worker, LoadError> {
        let model = self.stop.model.upgrade().filter(|_| !self.stop.is_set());
        let model = model.ok_or(LoadError::NotServed)?;
        model.counters.count_restart();
        let (config, signature) = (model.config.clone(), model.signature.clone());
        drop(model);
        let clock = &self.stop.shared.clock;
        let started = clock.now();
        let wanted = || {
            let model = self.stop.model.upgrade().ok_or(LoadError::NotServed)?;
            // Requests that wait for this worker hold the model too.
            if clock.since(started) > HANG_THRESHOLD && !self.repository.is_current(&model) {
                let cause = "the model was unloaded or replaced while its worker restarted";
                self.scheduler.fail_waiting_if_no_worker(&Code::Unavailable.because(cause));
            }
            Ok(())
        };
        self.spec.respawn(&self.instance, &config, &signature, &wanted)
    }

    fn finalize(&self, worker: &Worker) {
        let Shared { clock, log, options, shutdown, .. } = &*self.stop.shared;
        let failure = Code::Unavailable.because("the server is stopping");
        self.scheduler.remove_worker(self.index, &failure, false);
        self.scheduler.fail_waiting_if_no_worker(&failure);
        let (started, timeout) = (clock.now(), options.exit_timeout().max(EXIT_TIMEOUT));
        let is_late = || shutdown.is_overdue() || clock.since(started) > timeout;
        match worker.start_hook(Hook::Finalize).and_then(|()| worker.finish_hook(is_late)) {
            Ok(_) => {
                let started = clock.now();
                while clock.since(started) < EXIT_TIMEOUT && worker.recv().is_ok() {}
            }
            Err(cause) => {
                let name = &self.instance.name;
                log.write(Level::Error, format_args!("'{name}' did not finalize: {cause}"));
            }
        }
    }
}
