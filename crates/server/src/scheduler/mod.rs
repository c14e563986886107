//! Every request of one model that has not ended: waiting here, or in the hands of a worker.
//!
//! | Module | Job |
//! |---|---|
//! | `queue` | Requests that any instance may take: priorities, limits and timeouts |
//! | `sequences`, `slots`, `strategy` | Requests that are bound to one instance, and their batches |
//! | `state` | The tensors that a sequence carries from one request to the next |
//! | `batching` | How many requests make the next call of `execute` |
//! | `caller` | The way to a request's client |
//! | `worker` | What one worker has been given |
//! | `stalls` | Requests that a silent model or a stopped client holds up |
//! | `ordering` | Responses that must not overtake each other |

mod batching;
pub mod caller;
mod ordering;
mod queue;
mod sequences;
mod slots;
mod stalls;
mod state;
mod strategy;
mod worker;

use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use tensorferry_protocol::config::Config;
use tensorferry_protocol::{Code, Failure, Parameter, Request, Result, Signature};
use tokio::sync::oneshot;

pub use self::caller::{Caller, CallerMessage, Event};
use self::ordering::ResponseOrder;
use self::queue::RequestQueue;
use self::sequences::Sequences;
pub use self::state::States;
use self::worker::{Execution, Worker};
use crate::base::{Charge, IDLE_INTERVAL, Level, Shared, locked};
use crate::wire::{Answer, Notice, Payload, Progress, Reply, WorkerAddress};

/// How many requests a model's only worker is given beyond the one that it is working on, so that
/// it need not wait for the server between them. With several workers, or with any choice of what
/// comes next, choosing late is worth more.
const LOOKAHEAD: usize = 32;

pub struct Scheduler {
    signature: Arc<Signature>,
    /// Whether its config names no way of scheduling.
    is_plain: bool,
    shared: Arc<Shared>,
    ordering: Option<Arc<ResponseOrder>>,
    state: Mutex<State>,
    /// Notified when `State::due` comes nearer.
    timer: Condvar,
}

struct State {
    waiting: Waiting,
    /// `None` while an instance has no worker.
    workers: Vec<Option<Worker>>,
    /// One for each of `workers`.
    roles: Vec<Role>,
    next_instance: usize,
    latest_request: u64,
    latest_batch: u64,
    /// No delay or timeout ends before this.
    due: Option<Instant>,
    /// The timer's thread must not go to sleep before it has looked around.
    is_woken: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Active,
    /// It finishes the requests and the sequences that it has, and gets no others.
    Retiring,
    /// No instance has this number.
    Vacant,
}

enum Waiting {
    Queue(RequestQueue),
    Sequences(Sequences),
}

struct Job {
    number: u64,
    request: Request<Payload>,
    /// `None` for one that only fills a place in a batch, or that is open in its worker already.
    caller: Option<Caller>,
    since: Instant,
    /// For the memory that it takes until a worker begins it.
    charges: [Charge; 2],
}

/// What there is for an instance to do.
enum Next {
    Batch(Vec<Job>),
    /// Unless more requests come first.
    WaitUntil(Instant),
    Nothing,
}

impl Job {
    fn new(number: u64, request: Request<Payload>, caller: Option<Caller>, since: Instant) -> Self {
        Self { number, request, caller, since, charges: Default::default() }
    }

    fn fail(self, failure: &Failure) {
        if let Some(caller) = self.caller {
            caller.fail(failure.clone());
        }
    }
}

/// The cap keeps the clock's arithmetic in range.
fn microseconds(count: u64) -> Duration {
    Duration::from_micros(count.min(1 << 50))
}

fn queue_full(model: &str, max: usize) -> Failure {
    Code::Unavailable.because(format_args!(
        "Exceeds maximum queue size: {max} requests are waiting for model '{model}'"
    ))
}

impl Scheduler {
    pub fn new(
        config: &Config,
        signature: Arc<Signature>,
        states: States,
        shared: Arc<Shared>,
    ) -> Self {
        let waiting = match config.sequences() {
            Some(settings) => Waiting::Sequences(Sequences::new(settings, &signature, states)),
            None => Waiting::Queue(RequestQueue::new(config, &signature)),
        };
        let state = State {
            waiting,
            workers: Vec::new(),
            roles: Vec::new(),
            next_instance: 0,
            latest_request: 0,
            latest_batch: 0,
            due: None,
            is_woken: false,
        };
        Self {
            is_plain: config.settings.scheduling_choice.is_none(),
            // A stream that is read slowly would hold up all those behind it.
            ordering: (config.preserves_ordering() && !signature.decoupled).then(Arc::default),
            state: Mutex::new(state),
            timer: Condvar::new(),
            signature,
            shared,
        }
    }

    /// Takes an admitted request, and returns its number.
    pub fn submit(
        &self,
        request: Request<Payload>,
        caller: Caller,
        charges: [Charge; 2],
    ) -> Result<u64> {
        let (state, model) = (&mut *locked(&self.state), &self.signature.model);
        if !state.has_worker() {
            let cause = format!("model '{model}' is not ready: its worker died and is restarting");
            return Err(Code::Unavailable.because(cause));
        }
        let Shared { options, clock, .. } = &*self.shared;
        let (max_open, max_queued) = (options.max_open_requests, options.max_queued_requests);
        if state.open() >= max_open {
            return Err(Code::Unavailable.because(format_args!(
                "model '{model}' has {max_open} open requests (--max-open-requests)"
            )));
        }
        let has_room = state.pending() < max_queued;
        let room = || if has_room { Ok(()) } else { Err(queue_full(model, max_queued)) };
        state.latest_request += 1;
        let number = state.latest_request;
        let job = Job { number, request, caller: Some(caller), since: clock.now(), charges };
        let deadline = match &mut state.waiting {
            Waiting::Queue(queue) => queue.push(job, room)?,
            Waiting::Sequences(sequences) => {
                room().and_then(|()| sequences.push(job)).map(|()| None)?
            }
        };
        self.wake_by(&mut state.due, deadline);
        self.dispatch(state);
        Ok(number)
    }

    /// Gives work to each worker that has room for it.
    fn dispatch(&self, state: &mut State) {
        let lookahead = if self.is_plain && state.instance_count() == 1 { LOOKAHEAD } else { 0 };
        let State { waiting, workers, roles, next_instance, latest_batch, due, .. } = state;
        let takes_new = |workers: &[Option<Worker>], it: usize| {
            workers[it].is_some() && roles[it] == Role::Active
        };
        if let Waiting::Sequences(sequences) = waiting {
            sequences.assign_slots(|instance| takes_new(workers, instance));
        }
        let (mut instance, mut passed) = (*next_instance, 0);
        while passed < workers.len() && waiting.len() > 0 {
            let this = instance % workers.len();
            (instance, passed) = (this + 1, passed + 1);
            let Some(worker) = workers[this].as_mut().filter(|it| it.has_room(lookahead)) else {
                continue;
            };
            let next = match waiting {
                Waiting::Queue(_) if roles[this] != Role::Active => continue,
                Waiting::Queue(queue) => queue.next(&self.shared.clock),
                Waiting::Sequences(sequences) => sequences.next(this, &self.shared.clock),
            };
            match next {
                Next::Batch(mut jobs) => {
                    if let Some(ordering) = &self.ordering {
                        let callers = jobs.iter_mut().flat_map(|job| &mut job.caller);
                        callers.for_each(|caller| caller.slot = Some(ordering.next_slot()));
                    }
                    (*next_instance, passed) = (instance, 0);
                    *latest_batch += 1;
                    if let Err(failure) = worker.send_batch(*latest_batch, jobs, &self.signature)
                        && let Waiting::Sequences(sequences) = waiting
                    {
                        sequences.finish_batch(this, Err(&failure), self.shared.clock.now());
                        sequences.assign_slots(|instance| takes_new(workers, instance));
                    }
                }
                Next::WaitUntil(time) => self.wake_by(due, Some(time)),
                Next::Nothing => {}
            }
        }
    }

    fn wake_by(&self, due: &mut Option<Instant>, time: Option<Instant>) {
        if time.is_some_and(|time| due.is_none_or(|due| time < due)) {
            *due = time;
            self.timer.notify_one();
        }
    }

    /// Whether [`Self::run_timer`] needs a thread.
    pub fn needs_timer(&self) -> bool {
        match &locked(&self.state).waiting {
            Waiting::Queue(queue) => queue.needs_timer(),
            Waiting::Sequences(_) => true,
        }
    }

    /// Sends off batches whose delay is over and ends what has timed out, and then waits until more
    /// is due. It needs a thread: delays are often far below the millisecond of tokio's timers.
    pub fn run_timer(&self) {
        let mut state = locked(&self.state);
        let now = self.shared.clock.now();
        if state.due.is_some_and(|due| due <= now) {
            state.due = match &mut state.waiting {
                Waiting::Queue(queue) => queue.expire(now),
                Waiting::Sequences(sequences) => sequences.expire(now),
            };
            self.dispatch(&mut state);
        }
        let left = state.due.map_or(Duration::MAX, |due| due.saturating_duration_since(now));
        if !std::mem::take(&mut state.is_woken) {
            drop(self.timer.wait_timeout(state, left.min(IDLE_INTERVAL)));
        }
    }

    /// Takes in a worker's reply. Returns who waits for each answer, and the call of `execute`
    /// that has returned, if one has.
    pub fn receive(
        &self,
        instance: usize,
        answers: &mut [Answer],
        progress: Option<Progress>,
    ) -> (Vec<Option<Caller>>, Option<(Execution, Instant)>) {
        let state = &mut *locked(&self.state);
        let Some(worker) = &mut state.workers[instance] else { return (Vec::new(), None) };
        if let Waiting::Sequences(sequences) = &mut state.waiting {
            sequences.update_states(instance, answers);
        }
        let callers = answers.iter().map(|answer| worker.caller_of(answer)).collect();
        let Some(progress) = progress else { return (callers, None) };
        let execution = worker.advance(progress);
        if let Waiting::Sequences(sequences) = &mut state.waiting {
            let now = self.shared.clock.now();
            if matches!(progress, Progress::Skipped) {
                let lost = Code::Unavailable.because("an earlier request of the sequence was lost");
                sequences.finish_batch(instance, Err(&lost), now);
            } else if !matches!(progress, Progress::Finished(_)) {
                let again = answers.iter().filter(|it| it.reschedules()).map(|it| it.request);
                sequences.finish_batch(instance, Ok(&again.collect::<Vec<_>>()), now);
            }
            self.wake_by(&mut state.due, Some(now + sequences.idle_limit));
        }
        self.dispatch(state);
        (callers, execution)
    }

    /// The client has left.
    pub fn cancel(&self, request: u64) {
        let state = &mut *locked(&self.state);
        // A gap would move other sequences from their slots. And one that was rescheduled, which is
        // both waiting and open in its worker, runs again so that the model can free its state.
        let must_run = state.sequences().is_some();
        if state.notify(request, |batch| Notice::Cancel { request, batch, must_run }) {
            return;
        }
        match &mut state.waiting {
            Waiting::Queue(queue) => drop(queue.remove(request)),
            Waiting::Sequences(sequences) => sequences.cancel(request),
        }
        self.dispatch(state);
    }

    /// The caller wants an early end, and still reads. False unless a worker has begun the request.
    pub fn ask_to_stop(&self, request: u64) -> bool {
        locked(&self.state).workers.iter_mut().flatten().any(|worker| worker.ask_to_stop(request))
    }

    /// The client has taken responses of this cost. Even with none, it shows that it is reading.
    pub fn credit(&self, request: u64, cost: usize) {
        locked(&self.state).workers.iter_mut().flatten().any(|worker| worker.credit(request, cost));
    }

    pub fn pids(&self) -> Vec<u32> {
        locked(&self.state).workers.iter().flatten().map(|worker| worker.address.pid).collect()
    }

    /// Returns the number of a new instance, which has no worker yet.
    pub fn add_instance(&self) -> usize {
        let State { waiting, workers, roles, .. } = &mut *locked(&self.state);
        let instance = roles.iter().position(|&it| it == Role::Vacant).unwrap_or(roles.len());
        if instance == roles.len() {
            roles.push(Role::Vacant);
            workers.push(None);
            if let Waiting::Sequences(sequences) = waiting {
                sequences.add_instance();
            }
        }
        roles[instance] = Role::Active;
        instance
    }

    /// Gives an instance no new requests, apart from those of its sequences.
    pub fn retire(&self, instance: usize) {
        locked(&self.state).roles[instance] = Role::Retiring;
        self.wake();
    }

    /// Has the model's threads look whether they are still needed.
    pub fn wake(&self) {
        let mut state = locked(&self.state);
        state
            .workers
            .iter()
            .flatten()
            .for_each(|it| it.address.replies.send_unless_full(&Reply::Wake));
        state.is_woken = true;
        self.timer.notify_one();
    }

    /// Whether an instance takes requests, and has none.
    pub fn is_idle(&self, instance: usize) -> bool {
        let state = locked(&self.state);
        state.roles[instance] == Role::Active
            && state.workers[instance].as_ref().is_some_and(Worker::is_idle)
    }

    /// Whether an instance is retiring, and has nothing left to do. That does not change again.
    pub fn is_retired(&self, instance: usize) -> bool {
        let state = locked(&self.state);
        state.roles[instance] == Role::Retiring
            && state.workers[instance].as_ref().is_none_or(Worker::is_idle)
            && state.sequences().is_none_or(|it| it.has_none_on(instance))
    }

    /// Frees the number of an instance that has no worker.
    pub fn remove_instance(&self, instance: usize) {
        locked(&self.state).roles[instance] = Role::Vacant;
    }

    pub fn add_worker(&self, instance: usize, address: WorkerAddress) {
        let mut state = locked(&self.state);
        state.workers[instance] = Some(Worker::new(address, self.shared.clock.clone()));
        self.dispatch(&mut state);
    }

    /// Fails the requests that a worker had begun, and the sequences whose state it had. Other
    /// requests are taken back, if it `lost_no_reply`. Returns whether it ever finished a
    /// call.
    pub fn remove_worker(&self, instance: usize, failure: &Failure, lost_no_reply: bool) -> bool {
        let state = &mut *locked(&self.state);
        let Some(worker) = state.workers[instance].take() else { return false };
        let (has_worked, unbegun) = (worker.has_worked, worker.fail_begun(failure, lost_no_reply));
        match &mut state.waiting {
            Waiting::Queue(queue) => unbegun.into_iter().for_each(|job| queue.take_back(job)),
            Waiting::Sequences(sequences) => sequences.evict(instance, failure),
        }
        self.dispatch(state);
        has_worked
    }

    /// Fails the waiting requests if no worker is left to take them.
    pub fn fail_waiting_if_no_worker(&self, failure: &Failure) {
        let mut state = locked(&self.state);
        if !state.has_worker() {
            match &mut state.waiting {
                Waiting::Queue(queue) => queue.clear(failure),
                Waiting::Sequences(sequences) => sequences.clear(failure),
            }
        }
    }

    pub fn has_worker(&self) -> bool {
        locked(&self.state).has_worker()
    }

    /// The numbers of the instances that take new requests.
    pub fn instances(&self) -> Vec<usize> {
        let roles = &locked(&self.state).roles;
        (0..roles.len()).filter(|&instance| roles[instance] == Role::Active).collect()
    }

    /// How many requests no worker has begun.
    pub fn pending(&self) -> usize {
        locked(&self.state).pending()
    }

    /// Whether any sequence is under way.
    pub fn has_sequences(&self) -> bool {
        locked(&self.state).sequences().is_some_and(|it| !it.is_empty())
    }

    /// Whether the sequence of this id is under way, and takes more requests.
    pub fn holds_sequence(&self, id: &Parameter) -> bool {
        locked(&self.state).sequences().is_some_and(|it| it.is_open(id))
    }

    /// Lets the sequence of this id, if there is one, end with the requests that it has.
    pub fn close_sequence(&self, id: &Parameter) {
        let state = &mut *locked(&self.state);
        if let Waiting::Sequences(sequences) = &mut state.waiting {
            sequences.close(id);
            self.dispatch(state);
        }
    }

    /// The only instance that can take a waiting request, if its sequence binds it to one.
    pub fn instance_for(&self, request: u64) -> Option<usize> {
        locked(&self.state).sequences()?.instance_for(request)
    }

    /// Ends the worker's requests that have stalled, and returns for how long it has been silent in
    /// a call of `execute`.
    pub fn check_stalls(&self, instance: usize) -> Duration {
        let mut state = locked(&self.state);
        let has_backlog = state.pending() > 0;
        let Some(worker) = &mut state.workers[instance] else { return Duration::ZERO };
        let (silence, stalled) =
            worker.find_stalls(&self.shared.options, has_backlog, self.shared.clock.now());
        let mut causes = Vec::new();
        for (request, cause) in stalled {
            let cause = format!("a request to model '{}' was ended: {cause}", self.signature.model);
            worker.abort(request, Code::Unavailable.because(&cause));
            causes.push(cause);
        }
        drop(state);
        causes.dedup();
        causes.iter().for_each(|cause| self.shared.log.write(Level::Warning, cause));
        silence
    }

    /// Asks each worker whether its model is ready.
    pub fn probe(&self) -> Vec<oneshot::Receiver<bool>> {
        locked(&self.state).workers.iter_mut().flatten().map(Worker::probe).collect()
    }

    pub fn probed(&self, instance: usize, ready: bool) {
        if let Some(worker) = &mut locked(&self.state).workers[instance] {
            worker.probed(ready);
        }
    }
}

impl Waiting {
    fn len(&self) -> usize {
        match self {
            Self::Queue(queue) => queue.len(),
            Self::Sequences(sequences) => sequences.waiting(),
        }
    }
}

impl State {
    fn instance_count(&self) -> usize {
        self.roles.iter().filter(|&&role| role == Role::Active).count()
    }

    fn has_worker(&self) -> bool {
        self.workers.iter().any(Option::is_some)
    }

    fn pending(&self) -> usize {
        self.waiting.len() + self.workers.iter().flatten().map(Worker::unbegun).sum::<usize>()
    }

    /// How many requests have not ended.
    fn open(&self) -> usize {
        self.waiting.len() + self.workers.iter().flatten().map(|it| it.open.len()).sum::<usize>()
    }

    fn sequences(&self) -> Option<&Sequences> {
        match &self.waiting {
            Waiting::Sequences(sequences) => Some(sequences),
            Waiting::Queue(_) => None,
        }
    }

    /// Tells the worker that has the request, if any does. `notice` is given its batch.
    fn notify(&mut self, request: u64, notice: impl Fn(u64) -> Notice) -> bool {
        self.workers.iter_mut().flatten().any(|worker| {
            worker.batch_of(request).map(|batch| worker.notify(notice(batch))).is_some()
        })
    }
}
