//! The server's end of one worker's calls to other models.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use async_task::Task;
use futures_util::StreamExt;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use tensorferry_protocol::{Code, Failure, Result, invalid};

use super::deadlock::{AwaitedCall, BlockedInstance, DeadlockDetector};
use crate::base::{CreditWindow, Level, Shared, inline_task, locked};
use crate::model::{Call, Demand, Host, Location, Model};
use crate::scheduler::Event;
use crate::wire::{
    Answer, BlockedReport, BlsMessage, BlsRequest, Channel, PID_SHIFT, Payload, host_bytes, payload,
};

/// Dropping it, as the worker's death does, cancels the calls.
pub struct BlsServer {
    shared: Arc<Shared>,
    host: Arc<dyn Host>,
    deadlocks: Arc<DeadlockDetector>,
    /// The worker's model, once that is loaded. What its calls return counts in its share.
    pub owner: OnceLock<Weak<Model>>,
    /// The name of that model.
    model: String,
    connection: Arc<Connection>,
    /// The connections of the processes that the model has forked, by pid.
    children: Mutex<HashMap<u64, Arc<Connection>>>,
}

struct Connection {
    results: Channel,
    open: Mutex<HashMap<u64, OpenCall>>,
    /// Calls start in order, even if one waits for its model to load.
    starting: tokio::sync::Mutex<()>,
}

struct OpenCall {
    _task: Task<()>,
    window: Arc<CreditWindow>,
    /// `None` while its model loads.
    location: Option<Arc<Location>>,
    since: Instant,
}

impl BlsServer {
    pub fn new(
        shared: Arc<Shared>,
        host: Arc<dyn Host>,
        deadlocks: Arc<DeadlockDetector>,
        model: &str,
        results: Channel,
    ) -> Self {
        let (owner, children) = Default::default();
        let (model, connection) = (model.into(), Connection::new(results));
        Self { shared, host, deadlocks, owner, model, connection, children }
    }

    pub fn handle(&self, number: u64, message: BlsMessage) {
        let pid = number >> PID_SHIFT;
        if let BlsMessage::Connect(results) = message {
            self.forget_dead_children();
            let earlier = locked(&self.children).insert(pid, Connection::new(results));
            if let Some(connection) = earlier {
                connection.close();
            }
            return;
        }
        let child = if pid == 0 { None } else { locked(&self.children).get(&pid).cloned() };
        let Some(connection) = (if pid == 0 { Some(&self.connection) } else { child.as_ref() })
        else {
            return;
        };
        inline_task::drive(|| match message {
            BlsMessage::Start(call) => self.start(connection, number, *call),
            BlsMessage::Credit(cost) => {
                locked(&connection.open).get(&number).inspect(|open| open.window.credit(cost));
            }
            BlsMessage::Stop if connection.ask_to_stop(number) => {}
            _ => connection.abort(number, Code::Cancelled.because("the call was cancelled")),
        });
    }

    /// Cancels their calls, and frees the answers that they left unread.
    pub fn forget_dead_children(&self) {
        let is_dead = |&pid: &u64, _: &mut _| {
            Pid::from_raw(pid as i32).is_none_or(|pid| test_kill_process(pid) == Err(Errno::SRCH))
        };
        let dead: Vec<_> = locked(&self.children).extract_if(is_dead).collect();
        dead.iter().for_each(|(_, connection)| connection.close());
    }

    /// This must run inside [`inline_task::drive`], so that the task is listed before it runs.
    fn start(&self, connection: &Arc<Connection>, number: u64, call: BlsRequest) {
        let window = Arc::new(CreditWindow::new(self.shared.options.stream_buffer_size));
        let (open, owner) = (&connection.open, self.owner.get().cloned());
        let demand =
            owner.as_ref().map_or_else(|| Demand::Loading(self.model.clone()), |_| Demand::Model);
        let (host, connection, task_window) =
            (self.host.clone(), connection.clone(), window.clone());
        let _task = inline_task::spawn(&self.shared.runtime, async move {
            let forwarded = async {
                let call = connection.start(host, call, demand).await?;
                if let Some(open) = locked(&connection.open).get_mut(&number) {
                    (open.location, open.since) = (Some(call.location()), Instant::now());
                }
                connection.forward(number, call, &task_window, owner.unwrap_or_default()).await
            };
            if let Err(failure) = forwarded.await {
                connection.fail(number, failure);
            }
            connection.forget(number);
        });
        locked(open)
            .insert(number, OpenCall { _task, window, location: None, since: Instant::now() });
    }

    /// Notes that this instance of `model` waits for calls, and fails one that would wait for ever.
    pub fn on_blocked(&self, model: &Weak<Model>, instance: usize, report: BlockedReport) {
        let open = locked(&self.connection.open);
        let waiting = |&number| {
            let OpenCall { location, since, .. } = open.get(&number)?;
            Some(AwaitedCall {
                number,
                location: Arc::downgrade(location.as_ref()?),
                since: *since,
            })
        };
        let calls = report.calls.iter().filter_map(waiting).collect();
        drop(open);
        let blocked = BlockedInstance::new(model.clone(), instance, calls, report);
        if let Some((number, cause)) = self.deadlocks.report(self.key(), blocked) {
            self.shared.log.write(Level::Warning, &cause);
            inline_task::drive(|| self.connection.abort(number, Code::Unavailable.because(cause)));
        }
    }

    fn key(&self) -> usize {
        Arc::as_ptr(&self.connection) as usize
    }
}

impl Connection {
    fn new(results: Channel) -> Arc<Self> {
        Arc::new(Self { results, open: Mutex::default(), starting: <_>::default() })
    }

    async fn start(
        &self,
        host: Arc<dyn Host>,
        call: BlsRequest,
        demand: Demand,
    ) -> Result<Call<Payload>> {
        let BlsRequest { model: name, version, stream, request } = call;
        let _turn = self.starting.lock().await;
        let model = match host.resolve(&name, &version) {
            Ok(model) => model,
            Err(_) => host.acquire(name.clone(), version, demand).await.map_err(|cause| {
                cause.code.because(format_args!(
                    "Failed for execute the inference request. Model '{name}' is not ready. {cause}"
                ))
            })?,
        };
        if model.signature.decoupled && !stream {
            return Err(invalid!(
                "Model {name} is using the decoupled. The current BLS request call doesn't support \
                 models using the decoupled transaction policy. Pass decoupled=True to exec"
            ));
        }
        model.call_in_arena(request)
    }

    /// Sends a call's responses to the worker. They count in the share of its model, `owner`.
    async fn forward(
        &self,
        number: u64,
        mut call: Call<Payload>,
        window: &CreditWindow,
        owner: Weak<Model>,
    ) -> Result<()> {
        while let Some(Event { outcome, last, .. }) = call.next().await {
            let bytes = outcome.iter().flatten().map(|it| host_bytes(&it.outputs)).sum();
            owner.upgrade().map_or(Ok(()), |model| model.check_share(bytes))?;
            let answer = Answer { request: number, outcome, last };
            window.charge(answer.cost());
            self.send(&answer).map_err(payload::failure)?;
            drop(answer);
            if !last {
                window.room().await;
            }
        }
        Ok(())
    }

    /// It may run on a network thread, so it does not wait for room.
    fn send(&self, answer: &Answer) -> tensorferry::Result<()> {
        match answer.outcome {
            Some(Ok(_)) => self.results.send(answer, Some(Duration::ZERO)),
            _ => self.results.send_control(answer),
        }
    }

    fn fail(&self, request: u64, failure: Failure) {
        let end = |failure| Answer { request, outcome: Some(Err(failure)), last: true };
        self.results.send_control_or(&end(failure), end);
    }

    fn abort(&self, number: u64, failure: Failure) {
        if self.forget(number).is_some() {
            self.fail(number, failure);
        }
    }

    /// False unless a worker has begun the call.
    fn ask_to_stop(&self, number: u64) -> bool {
        let location = locked(&self.open).get(&number).and_then(|open| open.location.clone());
        let Some(Location::Model(model, request)) = location.as_deref() else { return false };
        model
            .upgrade()
            .is_some_and(|model| model.scheduler().is_some_and(|it| it.ask_to_stop(*request)))
    }

    /// Cancels the calls, whose tasks hold the connection.
    fn close(&self) {
        inline_task::drive(|| mem::take(&mut *locked(&self.open)).clear());
    }

    fn forget(&self, number: u64) -> Option<OpenCall> {
        locked(&self.open).remove(&number)
    }
}

impl Drop for BlsServer {
    fn drop(&mut self) {
        self.deadlocks.forget(self.key());
        self.connection.close();
        locked(&self.children).values().for_each(|connection| connection.close());
    }
}
