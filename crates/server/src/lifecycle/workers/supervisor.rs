//! The thread that looks after one instance: it relays the worker's answers, fails its requests
//! when it dies, and starts another.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use tensorferry_protocol::Code;

use crate::base::inline_task;
use crate::base::log::Level;
use crate::lifecycle::loader::WorkerSpec;
use crate::model::Model;
use crate::process::instances::Instance;
use crate::process::wait::HANG_THRESHOLD;
use crate::process::{POLL_INTERVAL, Process};
use crate::run::Context;
use crate::scheduler::Scheduler;
use crate::wire::messages::Reply;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(30);

/// A worker that lived this long was not in a crash loop.
const SETTLED: Duration = Duration::from_secs(10);

/// For the interpreter's own exit, which threads of the model can hold up for ever.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// Tells a model's own threads when to end. They must not keep the model alive themselves.
pub struct StopToken {
    context: Arc<Context>,
    model: Weak<Model>,
}

impl StopToken {
    pub fn of(model: &Arc<Model>) -> Self {
        Self { context: model.context.clone(), model: Arc::downgrade(model) }
    }

    /// Whether the server is stopping, or the model was unloaded and its last request has ended.
    pub fn is_set(&self) -> bool {
        self.context.is_stopping() || self.model.strong_count() == 0
    }
}

pub struct Supervisor {
    stop: StopToken,
    scheduler: Arc<Scheduler>,
    spec: Arc<WorkerSpec>,
    instance: Instance,
    /// The instance's place in the scheduler.
    index: usize,
}

impl Supervisor {
    pub fn new(
        model: &Arc<Model>,
        spec: Arc<WorkerSpec>,
        instance: Instance,
        index: usize,
    ) -> Self {
        Self {
            stop: StopToken::of(model),
            scheduler: model.scheduler.clone(),
            spec,
            instance,
            index,
        }
    }

    /// `process` is initialised and seated. Returns when the model's life is over.
    pub fn run(self, mut process: Process) {
        let (context, scheduler) = (&self.stop.context, &self.scheduler);
        let mut pause = Duration::ZERO;
        loop {
            let started = Instant::now();
            let Err(how) = self.relay(&process) else { return self.retire(&process) };
            let report =
                format!("the worker of '{}' (pid {}) {how}", self.instance.name, process.pid);
            let failure = Code::Unavailable.because(&report);
            let worked = scheduler.remove_worker(self.index, &failure, process.lost_no_reply());
            drop(process);
            if worked || started.elapsed() > SETTLED {
                pause = Duration::ZERO;
            }
            let Some(next) = self.restart(report, &mut pause) else { return };
            process = next;
            scheduler.add_worker(self.index, &process);
            context.log.write(Level::Info, format_args!("'{}' is back", self.instance.name));
        }
    }

    /// Until the model's life is over, or the worker ends as the error says.
    fn relay(&self, process: &Process) -> Result<(), String> {
        let (context, scheduler) = (&self.stop.context, &self.scheduler);
        let limit = context.options.execute_timeout_secs.map(Duration::from_secs_f64);
        process.calls.owner.get_or_init(|| self.stop.model.clone());
        let (mut looked, mut verdict) = (Instant::now(), None);
        while !self.stop.is_set() {
            match process.recv().map_err(|how| verdict.take().unwrap_or(how))? {
                Some(Reply::Answers(answers, progress)) => {
                    if let Some(model) = self.stop.model.upgrade() {
                        inline_task::drive(|| model.deliver(self.index, answers, progress));
                    }
                }
                Some(Reply::Blocked(stall)) => {
                    process.calls.on_blocked(&self.stop.model, self.index, stall)
                }
                Some(Reply::Ready(ready)) => scheduler.probed(self.index, ready),
                _ => {}
            }
            if looked.elapsed() >= POLL_INTERVAL {
                looked = Instant::now();
                let busy = scheduler.check_stalls(self.index);
                if let Some(limit) = limit.filter(|&limit| busy > limit) {
                    // Its last replies still tell which requests it had begun.
                    process.kill();
                    verdict = Some(format!(
                        "was killed: execute timed out after {limit:?} (--execute-timeout-secs)"
                    ));
                }
            }
        }
        Ok(())
    }

    /// `None` if the model's life ends first.
    fn restart(&self, mut report: String, pause: &mut Duration) -> Option<Process> {
        let context = &self.stop.context;
        loop {
            *pause = (*pause * 2).clamp(FIRST_PAUSE, MAX_PAUSE);
            context.log.write(Level::Error, format_args!("{report}; restarting in {pause:?}"));
            let until = Instant::now() + *pause;
            while Instant::now() < until && !self.stop.is_set() {
                thread::sleep(POLL_INTERVAL);
            }
            let outcome = self.respawn();
            let outcome =
                outcome.map_err(|it| format!("'{}' did not restart: {it}", self.instance.name));
            if let Some(model) = self.stop.model.upgrade() {
                context.repository.note_restart(&model, outcome.as_ref().err().map(String::as_str));
            }
            match outcome {
                Ok(process) => return Some(process),
                Err(cause) => report = cause,
            }
            self.scheduler.fail_waiting_if_no_worker(&Code::Unavailable.because(&report));
            if self.stop.is_set() {
                return None;
            }
        }
    }

    /// It must not hold the model, or a restart that hangs would outlast an unload.
    fn respawn(&self) -> Result<Process, String> {
        const OVER: &str = "the model is no longer served";
        let model = self.stop.model.upgrade().filter(|_| !self.stop.is_set()).ok_or(OVER)?;
        model.counters.count_restart();
        let (config, signature) = (model.config.clone(), model.signature.clone());
        drop(model);
        let started = Instant::now();
        let wanted = || {
            let model = self.stop.model.upgrade().ok_or(OVER)?;
            // Requests that wait for this worker hold the model too.
            if started.elapsed() > HANG_THRESHOLD
                && !self.stop.context.repository.is_current(&model)
            {
                let cause = "the model was unloaded or replaced while its worker restarted";
                self.scheduler.fail_waiting_if_no_worker(&Code::Unavailable.because(cause));
            }
            Ok(())
        };
        self.spec.respawn(&self.instance, &config, &signature, &wanted)
    }

    fn retire(&self, process: &Process) {
        let (context, scheduler) = (&self.stop.context, &self.scheduler);
        let failure = Code::Unavailable.because("the server is stopping");
        scheduler.remove_worker(self.index, &failure, false);
        scheduler.fail_waiting_if_no_worker(&failure);
        let (started, timeout) = (Instant::now(), context.exit_timeout().max(EXIT_TIMEOUT));
        let is_late = || context.is_overdue() || started.elapsed() > timeout;
        let finalized = process.begin("finalize", &"null").and_then(|()| process.outcome(is_late));
        match finalized {
            Ok(_) => {
                let started = Instant::now();
                while started.elapsed() < EXIT_TIMEOUT && process.recv().is_ok() {}
            }
            Err(cause) => {
                let name = &self.instance.name;
                context.log.write(Level::Error, format_args!("'{name}' did not finalize: {cause}"));
            }
        }
    }
}
