//! One worker process, from its start to how it ended.

pub mod environment;
pub mod instances;
pub mod wait;

use std::cell::{OnceCell, RefCell};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitStatus};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use tensorferry::Error;

use self::environment::Environment;
use crate::base::sync::locked;
use crate::lifecycle::workers::worker::{self, Asker};
use crate::pipeline::bls_server::BlsServer;
use crate::run::Context;
use crate::stats::custom::MetricHandles;
use crate::wire::channel::Channel;
use crate::wire::messages::{Handshake, Order, Reply};
use crate::wire::spin_wait::SpinWait;

/// How often a thread that waits for a worker looks at the clock and at the server.
pub const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Responses are bounded by their windows. This bounds what a model logs.
const MAX_REPLIES: usize = 16384;

/// Dropping it kills the worker.
pub struct Process {
    pub orders: Channel,
    pub notices: Channel,
    replies: Channel,
    spin: SpinWait,
    pub calls: BlsServer,
    pub pid: Pid,
    /// The instance, for the log.
    name: String,
    context: Arc<Context>,
    /// How it ended. While this is locked and `None`, the pid is still the worker's.
    ending: Arc<Mutex<Option<String>>>,
    /// Why a reply could not be read. No later one is, or a stream would go on with a gap.
    loss: OnceCell<String>,
    metrics: RefCell<MetricHandles>,
}

impl Process {
    pub fn start(
        context: &Arc<Context>,
        environment: &Environment,
        name: &str,
    ) -> Result<Self, String> {
        Self::try_start(context, environment, name)
            .map_err(|error| format!("the worker of '{name}' did not start: {error}"))
    }

    fn try_start(
        context: &Arc<Context>,
        environment: &Environment,
        name: &str,
    ) -> tensorferry::Result<Self> {
        let channel = |maxsize| Channel::new(&context.control_arena, &context.arena, maxsize);
        let (orders, notices, replies) = (channel(0)?, channel(0)?, channel(MAX_REPLIES)?);
        let results = channel(0)?;
        let calls = BlsServer::new(context.clone(), results.clone());
        let mut command = environment.command();
        command.args([std::process::id().to_string().as_str(), name]);
        let ending = Arc::<Mutex<_>>::default();
        let (started, start) = mpsc::channel();
        let theirs = (orders.clone(), replies.clone(), ending.clone());
        // The kernel signals a worker when the *thread* that started it ends, so that one waits.
        let parent = move || {
            let (orders, replies, ending) = theirs;
            match orders.spawn(command) {
                Ok(child) => {
                    let _ = started.send(Ok(Pid::from_child(&child)));
                    wait_for_exit(child, &ending, &replies);
                }
                Err(error) => drop(started.send(Err(error))),
            }
        };
        thread::Builder::new()
            .name("parent".into())
            .spawn(parent)
            .map_err(Error::os("start a thread"))?;
        let pid = start.recv().map_err(|_| Error::Interrupted)??;
        let window = context.options.stream_buffer_size;
        let handshake =
            Handshake { notices: notices.clone(), replies: replies.clone(), results, window };
        let process = Self {
            orders,
            notices,
            replies,
            spin: SpinWait::default(),
            calls,
            pid,
            name: name.into(),
            context: context.clone(),
            ending,
            loss: OnceCell::new(),
            metrics: RefCell::new(MetricHandles::new(context.metrics.custom.clone())),
        };
        process.orders.send_control(&handshake).map(|()| process)
    }

    /// The worker's next reply, other than for the log, a question or a call. `None` after about a
    /// [`POLL_INTERVAL`] without one. The error says how it ended, and comes only after all that it said.
    pub fn recv(&self) -> Result<Option<Reply>, String> {
        if let Some(loss) = self.loss.get() {
            thread::sleep(POLL_INTERVAL / 10);
            return self.ending().map_or(Ok(None), |how| Err(format!("{how}; {loss}")));
        }
        self.spin.wait(&self.replies);
        match self.replies.recv(POLL_INTERVAL) {
            Ok(Some(Reply::Log(level, message))) => {
                self.context.log.write(level, format_args!("[{}] {message}", self.name));
                Ok(None)
            }
            Ok(Some(Reply::Ask(ticket, question))) => {
                let asker = Asker::new(self.notices.clone(), ticket);
                worker::hear(&self.context, &mut self.metrics.borrow_mut(), &question, asker);
                Ok(None)
            }
            Ok(Some(Reply::Bls(number, message))) => {
                self.calls.handle(number, message);
                Ok(None)
            }
            Ok(Some(Reply::Exited)) => Err(self.ending().unwrap_or_default()),
            Ok(None) => {
                self.calls.forget_dead_children();
                // A full channel had no room for `Exited`.
                self.ending().filter(|_| self.replies.is_empty()).map_or(Ok(None), Err)
            }
            Ok(reply) => Ok(reply),
            Err(error) => {
                // Its device failed, say. There is no telling which request the reply was for.
                self.loss.get_or_init(|| error.to_string());
                self.kill();
                match error {
                    // It was dying already, so its exit status names the cause. Its driver may
                    // hold that back for any time.
                    Error::PeerDied(_) => Ok(None),
                    _ => Err(format!("was killed, as its reply was lost: {error}")),
                }
            }
        }
    }

    pub fn lost_no_reply(&self) -> bool {
        self.loss.get().is_none()
    }

    fn ending(&self) -> Option<String> {
        locked(&self.ending).clone()
    }

    /// Starts a step of the model's life. [`Self::outcome`] waits for it.
    pub fn begin(&self, hook: &str, argument: &impl ToString) -> Result<(), String> {
        let order = Order::Hook(hook.into(), argument.to_string());
        self.orders.send_control(&order).map_err(|error| error.to_string())
    }

    /// The result of the step that was begun, unless `give_up` says so first.
    pub fn outcome(&self, give_up: impl Fn() -> bool) -> Result<String, String> {
        while !give_up() {
            let reply =
                self.recv().map_err(|how| format!("the worker of '{}' {how}", self.name))?;
            if let Some(Reply::Hook(outcome)) = reply {
                return outcome;
            }
        }
        Err(format!("the server is stopping, and '{}' is still busy", self.name))
    }

    pub fn kill(&self) {
        let ending = locked(&self.ending);
        if ending.is_none() {
            let _ = kill_process_group(self.pid, Signal::KILL);
            // In case the model left the group.
            let _ = rustix::process::kill_process(self.pid, Signal::KILL);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

fn wait_for_exit(mut child: Child, ending: &Mutex<Option<String>>, replies: &Channel) {
    let pid = Pid::from_child(&child);
    let unreaped = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    while matches!(waitid(WaitId::Pid(pid), unreaped), Err(Errno::INTR)) {}
    let mut ending = locked(ending);
    // Its children would keep its memory, and perhaps its device.
    let _ = kill_process_group(pid, Signal::KILL);
    *ending = Some(child.wait().map_or_else(|error| format!("ended ({error})"), describe));
    drop(ending);
    if replies.len() < MAX_REPLIES {
        let _ = replies.send_control(&Reply::Exited);
    }
}

fn describe(status: ExitStatus) -> String {
    match status.code() {
        Some(code) => format!("exited with code {code}"),
        None => {
            let hint = (status.signal() == Some(Signal::KILL.as_raw()))
                .then_some(", perhaps for lack of memory");
            format!("was killed by {}{}", status.to_string().replace(':', ""), hint.unwrap_or(""))
        }
    }
}
