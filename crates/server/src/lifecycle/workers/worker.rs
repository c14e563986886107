//! A worker process together with what the server keeps for it: its calls and its metrics.

use std::cell::RefCell;
use std::env;
use std::sync::Arc;
use std::time::Duration;

use tensorferry_protocol::Code;
use tensorferry_protocol::control::Overrides;

use crate::base::{POLL_INTERVAL, Shared};
use crate::model::{Host, host};
use crate::pipeline::{BlsServer, DeadlockDetector};
use crate::process::{Environment, Instance, Process, Spawner};
use crate::stats::{CustomMetrics, MetricHandles};
use crate::wire::{Channel, Hook, HookOutput, Notice, Order, Question, QuestionResult, Reply};

/// The sizes of thread pools. torch, MKL, OpenBLAS and our ONNX backend follow the first.
const THREAD_VARIABLES: [&str; 4] =
    ["OMP_NUM_THREADS", "OPENCV_FOR_THREADS_NUM", "RAYON_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"];

/// Starts workers, and gives each its way back into the server.
#[derive(Clone)]
pub struct WorkerFactory {
    pub shared: Arc<Shared>,
    pub host: Arc<dyn Host>,
    pub spawner: Arc<Spawner>,
    pub deadlocks: Arc<DeadlockDetector>,
    pub metrics: Arc<CustomMetrics>,
}

/// Dropping it kills the process, cancels its calls and releases its metrics.
pub struct Worker {
    pub process: Process,
    pub calls: BlsServer,
    metrics: RefCell<MetricHandles>,
    /// The instance, for the log.
    name: String,
    shared: Arc<Shared>,
    host: Arc<dyn Host>,
}

impl WorkerFactory {
    pub fn start(
        &self,
        environment: &Environment,
        model: &str,
        instance: &Instance,
    ) -> Result<Worker, String> {
        let name = &*instance.name;
        let Self { shared, host, spawner, deadlocks, metrics } = self.clone();
        let mut command = environment.command();
        command.args([std::process::id().to_string().as_str(), name]);
        if let Some(threads) =
            instance.threads.filter(|_| env::var_os(THREAD_VARIABLES[0]).is_none())
        {
            let unset = THREAD_VARIABLES.iter().filter(|name| env::var_os(name).is_none());
            command.envs(unset.map(|name| (name, threads.to_string())));
        }
        let process = Process::start(&shared, &spawner, name, command)
            .map_err(|error| format!("the worker of '{name}' did not start: {error}"))?;
        let calls =
            BlsServer::new(shared.clone(), host.clone(), deadlocks, model, process.results.clone());
        let metrics = RefCell::new(MetricHandles::new(metrics));
        Ok(Worker { process, calls, metrics, name: name.into(), shared, host })
    }
}

impl Worker {
    /// Like [`Process::recv`], but handles what a worker may send at any step of its life: log
    /// entries, questions and calls. For those it returns `None`.
    pub fn recv(&self, timeout: Duration) -> Result<Option<Reply>, String> {
        match self.process.recv(timeout)? {
            Some(Reply::Log(level, message)) => {
                self.shared.log.write(level, format_args!("[{}] {message}", self.name));
            }
            Some(Reply::Ask(number, question)) => self.answer(number, question),
            Some(Reply::Bls(number, message)) => self.calls.handle(number, message),
            None => self.calls.forget_dead_children(),
            reply => return Ok(reply),
        }
        Ok(None)
    }

    /// Starts a step of the model's life. [`Self::finish_hook`] waits for it.
    pub fn start_hook(&self, hook: Hook) -> Result<(), String> {
        self.process.address.orders.send_control(&Order::Hook(hook)).map_err(|it| it.to_string())
    }

    /// The result of the hook that was started, unless `give_up` says so first.
    pub fn finish_hook(&self, give_up: impl Fn() -> bool) -> Result<HookOutput, String> {
        while !give_up() {
            let reply = self
                .recv(POLL_INTERVAL)
                .map_err(|how| format!("the worker of '{}' {how}", self.name))?;
            if let Some(Reply::Hook(outcome)) = reply {
                return outcome;
            }
        }
        Err(format!("the server is stopping, and '{}' is still busy", self.name))
    }

    /// This thread handles all that the worker says, in order, so slow work goes to another.
    fn answer(&self, number: Option<u64>, question: Question) {
        let mut sender = AnswerSender { notices: self.process.address.notices.clone(), number };
        let (runtime, host) = (&self.shared.runtime, self.host.clone());
        let max_depth = self.shared.options.max_json_depth;
        match question {
            Question::Metric(op) => sender.send(self.metrics.borrow_mut().apply(op)),
            Question::IsReady(name, version) => drop(runtime.spawn(async move {
                sender.send(Ok(host::is_ready(host, &name, &version).await.into()));
            })),
            Question::Load(name, body, requester) => drop(runtime.spawn_blocking(move || {
                let overrides = Overrides::from_json(body.as_bytes(), max_depth);
                let loaded = overrides.and_then(|it| host.load(&name, it, requester.as_deref()));
                sender.send(loaded.map(|()| 0));
            })),
            Question::Unload(name, with_steps, requester) => {
                drop(runtime.spawn_blocking(move || {
                    sender.send(host.unload(&name, with_steps, requester.as_deref()).map(|()| 0));
                }))
            }
        }
    }
}

/// The way back to a thread that waits in [`crate::Link::ask`]. If it is dropped unused, that
/// thread gets an error.
struct AnswerSender {
    notices: Channel,
    /// `None` if nobody waits.
    number: Option<u64>,
}

impl AnswerSender {
    fn send(&mut self, outcome: QuestionResult) {
        let Some(question) = self.number.take() else { return };
        let answer = |outcome| Notice::Answer { question, outcome };
        self.notices.send_control_or(&answer(outcome), |failure| answer(Err(failure)));
    }
}

impl Drop for AnswerSender {
    fn drop(&mut self) {
        if self.number.is_some() {
            self.send(Err(Code::Unavailable.because("the server gave no answer")));
        }
    }
}
