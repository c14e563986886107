//! The server's end of one worker's calls.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use tensorferry_protocol::{Code, Failure, Result, invalid};

use super::deadlock::{Place, Stalled, Waiting};
use crate::base::inline_task::{self, Task, Window};
use crate::base::log::Level;
use crate::base::sync::locked;
use crate::model::Model;
use crate::model::call::{Call, Event};
use crate::model::share::host_bytes;
use crate::run::Context;
use crate::wire::bls::{BlsRequest, CallNews, Stall};
use crate::wire::channel::{Channel, PID_SHIFT};
use crate::wire::messages::Answer;
use crate::wire::payload::{self, Payload};

/// Dropping it, as the worker's death does, cancels the calls.
pub struct BlsServer {
    context: Arc<Context>,
    /// The worker's model, once that is loaded. What its calls return counts in its share.
    pub owner: OnceLock<Weak<Model>>,
    line: Arc<Line>,
    /// Those of the processes that the model has forked, by pid.
    children: Mutex<HashMap<u64, Arc<Line>>>,
}

struct Line {
    results: Channel,
    open: Mutex<HashMap<u64, Open>>,
}

struct Open {
    _task: Task<()>,
    window: Arc<Window>,
    place: Arc<Place>,
    since: Instant,
}

impl BlsServer {
    pub fn new(context: Arc<Context>, results: Channel) -> Self {
        let (owner, children) = Default::default();
        Self { context, owner, line: Line::new(results), children }
    }

    pub fn hear(&self, number: u64, news: CallNews) {
        let pid = number >> PID_SHIFT;
        if let CallNews::Connect(results) = news {
            self.forget_dead_children();
            let earlier = locked(&self.children).insert(pid, Line::new(results));
            return earlier.into_iter().for_each(|line| line.close());
        }
        let child = if pid == 0 { None } else { locked(&self.children).get(&pid).cloned() };
        let Some(line) = (if pid == 0 { Some(&self.line) } else { child.as_ref() }) else { return };
        inline_task::drive(|| match news {
            CallNews::Start(call) => match self.start(*call) {
                Ok(call) => self.connect(line, number, call),
                Err(failure) => line.fail(number, failure),
            },
            CallNews::Credit(cost) => {
                locked(&line.open).get(&number).inspect(|open| open.window.credit(cost));
            }
            CallNews::Stop if line.ask_to_stop(number) => {}
            _ => line.cut(number, Code::Cancelled.because("the call was cancelled")),
        });
    }

    /// Cancels their calls, and frees the answers that they left unread.
    pub fn forget_dead_children(&self) {
        let is_dead = |&pid: &u64, _: &mut _| {
            Pid::from_raw(pid as i32).is_none_or(|pid| test_kill_process(pid) == Err(Errno::SRCH))
        };
        let dead: Vec<_> = locked(&self.children).extract_if(is_dead).collect();
        dead.iter().for_each(|(_, line)| line.close());
    }

    fn start(&self, call: BlsRequest) -> Result<Call<Payload>> {
        let BlsRequest { model: name, version, stream, request } = call;
        let model = self.context.repository.model(&name, &version).map_err(|cause| {
            cause.code.because(format_args!(
                "Failed for execute the inference request. Model '{name}' is not ready. {cause}"
            ))
        })?;
        if model.signature.decoupled && !stream {
            return Err(invalid!(
                "Model {name} is using the decoupled. The current BLS request call doesn't support \
                 models using the decoupled transaction policy. Pass decoupled=True to exec"
            ));
        }
        model.pass(request)
    }

    /// Inside [`inline_task::drive`], so that the task is listed before it runs.
    fn connect(&self, line: &Arc<Line>, number: u64, mut call: Call<Payload>) {
        let window = Arc::new(Window::new(self.context.options.stream_buffer_size));
        let (open, owner) = (&line.open, self.owner.get().cloned().unwrap_or_default());
        let (line, theirs, place) = (line.clone(), window.clone(), call.place());
        let _task = inline_task::spawn(&self.context.runtime, async move {
            while let Some(Event { outcome, last, .. }) = call.next().await {
                let bytes = outcome.iter().flatten().map(|it| host_bytes(&it.outputs)).sum();
                let fits = owner.upgrade().map_or(Ok(()), |model| model.check_share(bytes));
                let answer = Answer { request: number, outcome, last };
                theirs.charge(answer.cost());
                let sent = fits.and_then(|()| line.send(&answer).map_err(payload::failure));
                if let Err(failure) = sent {
                    drop(answer);
                    line.fail(number, failure);
                    break;
                }
                drop(answer);
                if !last {
                    theirs.room().await;
                }
            }
            line.forget(number);
        });
        locked(open).insert(number, Open { _task, window, place, since: Instant::now() });
    }

    /// The worker, which has that seat of `model`, waits for calls. Fails one if it would wait for ever.
    pub fn stalled(&self, model: &Weak<Model>, seat: usize, stall: Stall) {
        let open = locked(&self.line.open);
        let waiting = |&number| {
            let Open { place, since, .. } = open.get(&number)?;
            Some(Waiting { number, place: Arc::downgrade(place), since: *since })
        };
        let calls = stall.calls.iter().filter_map(waiting).collect();
        drop(open);
        let stalled = Stalled::new(model.clone(), seat, calls, stall);
        if let Some((number, cause)) = self.context.stalls.report(self.key(), stalled) {
            self.context.log.write(Level::Warning, &cause);
            inline_task::drive(|| self.line.cut(number, Code::Unavailable.because(cause)));
        }
    }

    fn key(&self) -> usize {
        Arc::as_ptr(&self.line) as usize
    }
}

impl Line {
    fn new(results: Channel) -> Arc<Self> {
        Arc::new(Self { results, open: Mutex::default() })
    }

    /// It may run on a network thread, so it does not wait for room.
    fn send(&self, answer: &Answer) -> tensorferry::Result<()> {
        match answer.outcome {
            Some(Ok(_)) => self.results.send(answer, Some(Duration::ZERO)),
            _ => self.results.send_control(answer),
        }
    }

    fn fail(&self, request: u64, failure: Failure) {
        let end = |failure| self.send(&Answer { request, outcome: Some(Err(failure)), last: true });
        // Its text was large, and the arena is full.
        let _ = end(failure).or_else(|error| end(payload::failure(error)));
    }

    fn cut(&self, number: u64, failure: Failure) {
        if self.forget(number).is_some() {
            self.fail(number, failure);
        }
    }

    /// False unless a worker has begun the call.
    fn ask_to_stop(&self, number: u64) -> bool {
        let place = locked(&self.open).get(&number).map(|open| open.place.clone());
        let Some(Place::Model(model, request)) = place.as_deref() else { return false };
        model.upgrade().is_some_and(|model| model.scheduler.ask_to_stop(*request))
    }

    /// Cancels the calls, whose tasks hold the line.
    fn close(&self) {
        inline_task::drive(|| mem::take(&mut *locked(&self.open)).clear());
    }

    fn forget(&self, number: u64) -> Option<Open> {
        locked(&self.open).remove(&number)
    }
}

impl Drop for BlsServer {
    fn drop(&mut self) {
        self.context.stalls.forget(self.key());
        self.line.close();
        locked(&self.children).values().for_each(|line| line.close());
    }
}
