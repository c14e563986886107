//! A worker's end of its channels: which requests are open, cancelled, or ahead of their clients.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};
use std::{mem, thread, vec};

use rustix::process::{
    Pid, Signal, getpid, getppid, kill_process, kill_process_group, set_parent_process_death_signal,
};
use tensorferry::{Arena, Error, Result};
use tensorferry_protocol::Failure;

use super::bls_client::{Blocked, BlsClient, Parents};
use crate::base::sync::locked;
use crate::process::POLL_INTERVAL;
use crate::wire::bls::BlsRequest;
use crate::wire::channel::Channel;
use crate::wire::messages::{Answer, Handshake, Notice, Order, Progress, Reply};
use crate::wire::spin_wait::SpinWait;
use crate::wire::{lazy_input, payload};

/// The worker's connection to the server that started it. Any thread may use it.
pub struct Link {
    /// For calls to other models. Its lock is taken before ours.
    pub bls: BlsClient,
    orders: Channel,
    spin: SpinWait,
    replies: Channel,
    window: usize,
    state: Mutex<State>,
    /// Told when a sender may go on.
    room: Condvar,
    probe: Condvar,
}

#[derive(Default)]
struct State {
    flows: HashMap<u64, Flow>,
    latest_batch: u64,
    /// Whether the main thread is still busy with that batch.
    is_executing: bool,
    probed: bool,
    /// The threads that wait for answers, by ticket.
    askers: HashMap<u64, mpsc::Sender<Result<String, Failure>>>,
    latest_ticket: u64,
}

#[derive(Default)]
struct Flow {
    batch: u64,
    cancelled: bool,
    /// Whether its caller takes responses even so.
    is_still_read: bool,
    /// Whether the model gets it even so.
    must_run: bool,
    /// Whether it was cancelled before this call of `execute`, which is then its last.
    began_cancelled: bool,
    /// Whether the model has been told that it is cancelled.
    noticed: bool,
    /// The cost of the responses that the client has yet to take.
    ahead: usize,
}

impl Flow {
    fn is_read(&self) -> bool {
        !self.cancelled || self.is_still_read
    }
}

impl Link {
    /// Joins the server, and dies with it from now on. The caller then checks that it still lives.
    pub fn inherited() -> Result<Arc<Self>> {
        // KILL would orphan the model's own processes. `listen` ends them and us, and this signal
        // lets it do so in a worker that was stopped.
        set_parent_process_death_signal(Some(Signal::CONT))
            .map_err(Error::os("ask to die with the server"))?;
        let server = getppid();
        let orders = Channel::inherited()?;
        let Handshake { notices, replies, results, window } = loop {
            match orders.recv(POLL_INTERVAL)? {
                Some(handshake) => break handshake,
                None if getppid() == server => {}
                None => return Err(Error::PeerDied("the server has ended".into())),
            }
        };
        let link =
            Self::new(BlsClient::new(replies.clone(), results, window), orders, replies, window);
        let listener = link.clone();
        let thread = thread::Builder::new().name("notices".into());
        thread
            .spawn(move || listener.listen(&notices, server))
            .map_err(Error::os("start a thread"))?;
        Ok(link)
    }

    fn new(bls: BlsClient, orders: Channel, replies: Channel, window: usize) -> Arc<Self> {
        let (spin, state, room, probe) = <_>::default();
        Arc::new(Self { bls, orders, spin, replies, window, state, room, probe })
    }

    /// A link for a child that the model forked, which has no requests and can call other models.
    /// It takes none of this one's locks, which a thread of the parent may have held.
    pub fn for_child(&self) -> Result<Arc<Self>> {
        let bls = BlsClient::for_child(self.replies.clone(), self.window)?;
        Ok(Self::new(bls, self.orders.clone(), self.replies.clone(), self.window))
    }

    /// The server's arena.
    pub fn arena(&self) -> Arena {
        self.orders.arena()
    }

    fn listen(&self, notices: &Channel, server: Option<Pid>) {
        let mut ticked = Instant::now();
        loop {
            if ticked.elapsed() >= POLL_INTERVAL {
                ticked = Instant::now();
                self.cancel_orphans();
                self.bls.tick(|holding| locked(&self.state).held_by(holding));
            }
            match notices.recv(POLL_INTERVAL) {
                Ok(Some(notice)) => self.handle(notice),
                Ok(None) if getppid() == server => {}
                Ok(None) => {
                    let _ = kill_process_group(getpid(), Signal::KILL);
                    // In case the model left the group.
                    let _ = kill_process(getpid(), Signal::KILL);
                }
                Err(error) => {
                    // Senders would wait for ever. The server will start another worker.
                    eprintln!("tensorferry: a worker lost touch with the server: {error}");
                    std::process::abort();
                }
            }
        }
    }

    fn handle(&self, notice: Notice) {
        let cancels = matches!(notice, Notice::Cancel { .. } | Notice::Stop { .. });
        let mut state = locked(&self.state);
        match notice {
            Notice::Cancel { request, batch, must_run } => {
                state.cancel(request, batch, must_run, false);
            }
            Notice::Stop { request, batch } => state.cancel(request, batch, true, true),
            Notice::Credit { request, cost } => {
                if let Some(flow) = state.flows.get_mut(&request) {
                    flow.ahead = flow.ahead.saturating_sub(cost);
                }
            }
            Notice::Probe => {
                state.probed = true;
                return self.probe.notify_one();
            }
            Notice::Answer { ticket, outcome } => {
                return drop(state.askers.remove(&ticket).map(|asker| asker.send(outcome)));
            }
        }
        drop(state);
        self.room.notify_all();
        if cancels {
            self.cancel_orphans();
        }
    }

    /// The next order, less any requests that were cancelled while they waited, or `None` if the
    /// time runs out.
    pub fn next_order(&self, timeout: Duration) -> Result<Option<Order>> {
        loop {
            locked(&self.state).is_executing = false;
            self.spin.wait(&self.orders);
            let mut order = self.orders.recv(timeout)?;
            let Some(Order::Execute(batch, requests)) = &mut order else { return Ok(order) };
            let mut state = locked(&self.state);
            (state.latest_batch, state.is_executing) = (*batch, true);
            let mut ends: Vec<_> = requests
                .extract_if(.., |(request, _)| !state.begin(*request, *batch))
                .map(|(request, _)| Answer { request, outcome: None, last: true })
                .collect();
            drop(state);
            let mut inputs = requests.iter_mut().flat_map(|(_, request)| &mut request.inputs);
            if let Err(failure) = inputs.try_for_each(lazy_input::resolve).map_err(payload::failure)
            {
                let outcome = Some(Err(failure));
                let fail = |(request, _)| Answer { request, outcome: outcome.clone(), last: true };
                ends.extend(requests.drain(..).map(fail));
            }
            let skipped = requests.is_empty();
            if !ends.is_empty() {
                self.end(ends, skipped.then_some(Progress::Skipped))?;
            }
            if !skipped {
                return Ok(order);
            }
        }
    }

    /// Whether the client of an open request has left.
    pub fn is_cancelled(&self, request: u64) -> bool {
        locked(&self.state).flows.get_mut(&request).is_some_and(|flow| {
            flow.noticed = flow.cancelled;
            flow.cancelled
        })
    }

    /// Whether an open request may run again.
    pub fn may_reschedule(&self, request: u64) -> bool {
        let state = locked(&self.state);
        state.flows.get(&request).is_some_and(|flow| !flow.began_cancelled)
    }

    /// The number of the last batch that [`Self::next_order`] gave.
    pub fn latest_batch(&self) -> u64 {
        locked(&self.state).latest_batch
    }

    /// Starts a call, and returns its number for the [`BlsClient`]. It is not made if the clients of
    /// its `parents` have left, unless the model knows that and so means it to be.
    pub fn call(&self, call: BlsRequest, mut parents: Parents) -> Result<Option<u64>> {
        let state = locked(&self.state);
        if state.have_left(&parents) {
            if !state.flows_of(&parents).any(|flow| flow.noticed) {
                return Ok(None);
            }
            parents = Parents::default();
        }
        drop(state);
        self.bls.start(call, parents).map(Some)
    }

    fn cancel_orphans(&self) {
        self.bls.cancel_orphans(|parents| locked(&self.state).have_left(parents));
    }

    /// Whether any request has not ended.
    pub fn has_open_requests(&self) -> bool {
        !locked(&self.state).flows.is_empty()
    }

    /// Whether a request has `windows` times as much waiting for its client as it should.
    pub fn is_ahead(&self, request: u64, windows: usize) -> bool {
        locked(&self.state).is_ahead(request, self.window.saturating_mul(windows))
    }

    /// Waits until [`Self::is_ahead`] is false.
    pub fn wait_for_client(&self, request: u64, windows: usize) {
        let most = self.window.saturating_mul(windows);
        drop(self.room.wait_while(locked(&self.state), |state| state.is_ahead(request, most)));
    }

    /// Sends one answer, or nothing if that fails. A response for a client that has left is dropped.
    pub fn answer(&self, mut answer: Answer) -> Result<()> {
        let (request, last) = (answer.request, answer.last);
        let charge = |change: &dyn Fn(usize) -> usize| {
            let mut state = locked(&self.state);
            let flow = state.flows.get_mut(&request).filter(|flow| flow.is_read())?;
            flow.ahead = change(flow.ahead);
            Some(())
        };
        // Before the `put`, or the credit for this answer could come first.
        let cost = answer.cost();
        if charge(&|ahead| ahead + cost).is_none() {
            if !last {
                return Ok(());
            }
            answer.outcome = None;
        }
        let sent = self.put_answers(&Reply::Answers(vec![answer], None));
        if sent.is_err() {
            charge(&|ahead| ahead.saturating_sub(cost));
        } else if last {
            locked(&self.state).flows.remove(&request);
        }
        sent
    }

    /// Sends the last answers of some requests, or reschedules them. If their responses cannot be sent, as when the
    /// arena is full, the clients get that error instead.
    pub fn end(&self, answers: Vec<Answer>, progress: Option<Progress>) -> Result<()> {
        let mut state = locked(&self.state);
        for answer in answers.iter().filter(|answer| answer.last) {
            state.flows.remove(&answer.request);
        }
        drop(state);
        let mut reply = Reply::Answers(answers, progress);
        let Err(error) = self.put_answers(&reply) else { return Ok(()) };
        if let Reply::Answers(answers, _) = &mut reply {
            let failure = payload::failure(error);
            for answer in answers.iter_mut().filter(|it| it.outcome.is_some()) {
                answer.outcome = Some(Err(failure.clone()));
            }
        }
        self.send(&reply)
    }

    /// Ends that come with no response need no room in the arena.
    fn put_answers(&self, reply: &Reply) -> Result<()> {
        let is_end = |answer: &Answer| answer.last && !matches!(answer.outcome, Some(Ok(_)));
        match reply {
            Reply::Answers(answers, _) if answers.iter().all(is_end) => self.send(reply),
            _ => self.replies.send(reply, None),
        }
    }

    /// Sends a reply that is no response. A small one needs no room in the arena.
    pub fn send(&self, reply: &Reply) -> Result<()> {
        if let Reply::Log(_, text) | Reply::Ask(_, text) = reply {
            self.replies.wait_for_reader(text.len());
        }
        self.replies.send_control(reply)
    }

    /// Asks the server a question and waits for its answer. Both are JSON.
    pub fn ask(&self, question: String) -> Result<Result<String, Failure>> {
        let (asker, answer) = mpsc::channel();
        let mut state = locked(&self.state);
        state.latest_ticket += 1;
        let ticket = state.latest_ticket;
        state.askers.insert(ticket, asker);
        drop(state);
        self.send(&Reply::Ask(Some(ticket), question))?;
        answer.recv().map_err(|_| Error::Interrupted)
    }

    /// Waits until the server asks whether the model is ready.
    pub fn wait_for_probe(&self) {
        let asked = self.probe.wait_while(locked(&self.state), |it| !mem::take(&mut it.probed));
        drop(asked.unwrap_or_else(PoisonError::into_inner));
    }
}

impl State {
    fn flow(&mut self, request: u64, batch: u64) -> &mut Flow {
        self.flows.entry(request).or_insert(Flow { batch, ..Flow::default() })
    }

    fn cancel(&mut self, request: u64, batch: u64, must_run: bool, is_still_read: bool) {
        if batch > self.latest_batch || self.flows.contains_key(&request) {
            let flow = self.flow(request, batch);
            (flow.cancelled, flow.must_run, flow.is_still_read) = (true, must_run, is_still_read);
        }
    }

    /// Returns whether the model is to get the request.
    fn begin(&mut self, request: u64, batch: u64) -> bool {
        let flow = self.flow(request, batch);
        (flow.batch, flow.began_cancelled) = (batch, flow.cancelled);
        !flow.cancelled || flow.must_run
    }

    fn flows_of(&self, batches: &Parents) -> impl Iterator<Item = &Flow> {
        self.flows.values().filter(|flow| batches.contains(&flow.batch))
    }

    /// Whether some requests of these batches are open, and all of those are cancelled.
    fn have_left(&self, batches: &Parents) -> bool {
        let mut flows = self.flows_of(batches).peekable();
        flows.peek().is_some() && flows.all(|flow| flow.cancelled)
    }

    /// If that keeps the instance from other requests: those that it holds up, and all that began.
    fn held_by(&self, holding: Blocked) -> Option<(Vec<u64>, Vec<u64>)> {
        let latest = self.latest_batch;
        let since = |first| {
            let flows = self.flows.iter().filter(|(_, it)| (first..=latest).contains(&it.batch));
            flows.map(|(&request, _)| request).collect()
        };
        match holding {
            Blocked::Batch(batch) if batch != latest || !self.is_executing => None,
            Blocked::Batch(batch) => Some((since(batch), since(0))),
            Blocked::Loop => Some((since(0), since(0))),
        }
    }

    fn is_ahead(&self, request: u64, most: usize) -> bool {
        self.flows.get(&request).is_some_and(|flow| flow.is_read() && flow.ahead >= most)
    }
}
