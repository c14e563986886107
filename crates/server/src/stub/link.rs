//! A worker's end of its channels.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};
use std::{mem, thread};

use tensorferry::{Arena, Error, Result};
use tensorferry_protocol::invalid;

use super::bls_client::{BlsClient, Parents};
use super::parent::Parent;
use super::requests::OpenRequests;
use crate::base::{IDLE_INTERVAL, POLL_INTERVAL, locked};
use crate::wire::{
    Answer, BlsRequest, Channel, Handshake, HookOutput, Notice, Order, Progress, QuestionResult,
    Reply, SpinWait, lazy_input, payload,
};

/// The worker's connection to the server that started it. Any thread may use it.
pub struct Link {
    /// For calls to other models. Its lock is taken before ours.
    pub bls: BlsClient,
    orders: Channel,
    spin: SpinWait,
    replies: Channel,
    /// Set while the thread that reads these notices is in a long sleep.
    sleeper: Mutex<Option<Channel>>,
    window: usize,
    requests: Mutex<OpenRequests>,
    /// Notified when a sender may go on.
    room: Condvar,
    control: Mutex<Control>,
    /// Notified when the server asks whether the model is ready.
    probe: Condvar,
}

/// What is under way besides requests.
#[derive(Default)]
struct Control {
    /// The name of the hook that was last ordered.
    hook: &'static str,
    is_probed: bool,
    /// The threads that wait for answers, by the numbers of their questions.
    askers: HashMap<u64, mpsc::Sender<QuestionResult>>,
    latest_question: u64,
}

impl Link {
    /// Joins the server, and dies with it from now on. The caller then checks that it still lives.
    pub fn inherited() -> Result<Arc<Self>> {
        let server = Parent::watch()?;
        let orders = Channel::inherited()?;
        let Handshake { notices, replies, results, window } = loop {
            match orders.recv(POLL_INTERVAL)? {
                Some(handshake) => break handshake,
                None if server.is_alive() => {}
                None => return Err(Error::PeerDied("the server has ended".into())),
            }
        };
        let link =
            Self::new(BlsClient::new(replies.clone(), results, window), orders, replies, window);
        let listener = link.clone();
        let thread = thread::Builder::new().name("notices".into());
        thread
            .spawn(move || listener.listen(&notices, &server))
            .map_err(Error::os("start a thread"))?;
        Ok(link)
    }

    fn new(bls: BlsClient, orders: Channel, replies: Channel, window: usize) -> Arc<Self> {
        let (spin, sleeper, requests, room, control, probe) = <_>::default();
        Arc::new(Self {
            bls,
            orders,
            spin,
            replies,
            sleeper,
            window,
            requests,
            room,
            control,
            probe,
        })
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

    fn listen(&self, notices: &Channel, server: &Parent) {
        let (mut ticked, mut timeout) = (Instant::now(), POLL_INTERVAL);
        loop {
            if ticked.elapsed() >= POLL_INTERVAL {
                ticked = Instant::now();
                self.cancel_orphans();
                self.bls.tick(|blocked| locked(&self.requests).held_by(blocked));
                // Only calls need ticks. The next one ends the sleep.
                let mut sleeper = locked(&self.sleeper);
                *sleeper = self.bls.is_quiet().then(|| notices.clone());
                timeout = if sleeper.is_some() { IDLE_INTERVAL / 2 } else { POLL_INTERVAL };
            }
            match notices.recv(timeout) {
                Ok(Some(Notice::Wake)) => timeout = POLL_INTERVAL,
                Ok(Some(notice)) => self.handle(notice),
                Ok(None) => server.exit_if_gone(),
                Err(error) => {
                    // Senders would wait for ever. The server will start another worker.
                    eprintln!("tensorferry: a worker lost touch with the server: {error}");
                    std::process::abort();
                }
            }
        }
    }

    fn handle(&self, notice: Notice) {
        match notice {
            Notice::Cancel { request, batch, must_run } => {
                self.cancel(request, batch, must_run, false)
            }
            Notice::Stop { request, batch } => self.cancel(request, batch, true, true),
            Notice::Credit { request, cost } => {
                if let Some(flow) = locked(&self.requests).flows.get_mut(&request) {
                    flow.ahead = flow.ahead.saturating_sub(cost);
                }
                self.room.notify_all();
            }
            Notice::Wake => {}
            Notice::Probe => {
                locked(&self.control).is_probed = true;
                self.probe.notify_one();
            }
            Notice::Answer { question, outcome } => {
                if let Some(asker) = locked(&self.control).askers.remove(&question) {
                    let _ = asker.send(outcome);
                }
            }
        }
    }

    fn cancel(&self, request: u64, batch: u64, must_run: bool, is_still_read: bool) {
        locked(&self.requests).cancel(request, batch, must_run, is_still_read);
        self.room.notify_all();
        self.cancel_orphans();
    }

    /// The next order, less any requests that were cancelled while they waited, or `None` if the
    /// time runs out.
    pub fn next_order(&self, timeout: Duration) -> Result<Option<Order>> {
        loop {
            locked(&self.requests).is_executing = false;
            self.spin.wait(&self.orders);
            let mut order = self.orders.recv(timeout)?;
            if let Some(Order::Hook(hook)) = &order {
                locked(&self.control).hook = hook.name();
            }
            let Some(Order::Execute(batch, requests)) = &mut order else { return Ok(order) };
            let mut open = locked(&self.requests);
            (open.latest_batch, open.is_executing) = (*batch, true);
            let mut ends: Vec<_> = requests
                .extract_if(.., |(request, _)| !open.begin(*request, *batch))
                .map(|(request, _)| Answer { request, outcome: None, last: true })
                .collect();
            drop(open);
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
        locked(&self.requests).flows.get_mut(&request).is_some_and(|flow| {
            flow.noticed = flow.cancelled;
            flow.cancelled
        })
    }

    /// Whether an open request may run again.
    pub fn may_reschedule(&self, request: u64) -> bool {
        let open = locked(&self.requests);
        open.flows.get(&request).is_some_and(|flow| !flow.began_cancelled)
    }

    /// The number of the last batch that [`Self::next_order`] gave.
    pub fn latest_batch(&self) -> u64 {
        locked(&self.requests).latest_batch
    }

    /// Starts a call, and returns its number for the [`BlsClient`]. It is not made if the clients
    /// of its `parents` have left, unless the model knows that and so means it to be.
    pub fn call(&self, call: BlsRequest, mut parents: Parents) -> Result<Option<u64>> {
        let open = locked(&self.requests);
        if open.have_left(&parents) {
            if !open.flows_of(&parents).any(|flow| flow.noticed) {
                return Ok(None);
            }
            parents = Parents::default();
        }
        drop(open);
        let number = self.bls.start(call, parents)?;
        if let Some(notices) = locked(&self.sleeper).take() {
            notices.send_unless_full(&Notice::Wake);
        }
        Ok(Some(number))
    }

    fn cancel_orphans(&self) {
        self.bls.cancel_orphans(|parents| locked(&self.requests).have_left(parents));
    }

    /// Whether any request has not ended.
    pub fn has_open_requests(&self) -> bool {
        !locked(&self.requests).flows.is_empty()
    }

    /// Whether a request has `windows` times as much waiting for its client as it should.
    pub fn is_ahead(&self, request: u64, windows: usize) -> bool {
        locked(&self.requests).is_ahead(request, self.window.saturating_mul(windows))
    }

    /// Waits until [`Self::is_ahead`] is false.
    pub fn wait_for_client(&self, request: u64, windows: usize) {
        let most = self.window.saturating_mul(windows);
        drop(self.room.wait_while(locked(&self.requests), |open| open.is_ahead(request, most)));
    }

    /// Sends one answer, or nothing if that fails. A response for a client that has left is
    /// dropped.
    pub fn answer(&self, mut answer: Answer) -> Result<()> {
        let (request, last) = (answer.request, answer.last);
        let charge = |change: &dyn Fn(usize) -> usize| {
            let mut open = locked(&self.requests);
            let flow = open.flows.get_mut(&request).filter(|flow| flow.is_read())?;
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
            locked(&self.requests).flows.remove(&request);
        }
        sent
    }

    /// Sends the last answers of some requests, or reschedules them. If their responses cannot be
    /// sent, as when the arena is full, the clients get that error instead.
    pub fn end(&self, answers: Vec<Answer>, progress: Option<Progress>) -> Result<()> {
        let mut open = locked(&self.requests);
        for answer in answers.iter().filter(|answer| answer.last) {
            open.flows.remove(&answer.request);
        }
        drop(open);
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
        if let Reply::Log(_, text) = reply {
            self.replies.wait_for_reader(text.len());
        }
        self.replies.send_control(reply)
    }

    /// Answers the latest hook with the JSON that it returned, or with what went wrong.
    pub fn answer_hook(&self, outcome: Result<String, String>) -> Result<()> {
        let name = locked(&self.control).hook;
        self.send(&Reply::Hook(outcome.and_then(|json| HookOutput::from_json(name, json))))
    }

    /// Asks the server a question, which is given as JSON, and waits for its answer.
    pub fn ask(&self, json: &str) -> Result<QuestionResult> {
        let question = match serde_json::from_str(json) {
            Ok(question) => question,
            Err(error) => return Ok(Err(invalid!("the server cannot read that: {error}"))),
        };
        let (asker, answer) = mpsc::channel();
        let mut control = locked(&self.control);
        control.latest_question += 1;
        let number = control.latest_question;
        control.askers.insert(number, asker);
        drop(control);
        self.replies.wait_for_reader(json.len());
        self.send(&Reply::Ask(Some(number), question))?;
        answer.recv().map_err(|_| Error::Interrupted)
    }

    /// Like [`Self::ask`], but does not wait, and so learns of no error.
    pub fn tell(&self, json: &str) -> Result<()> {
        let Ok(question) = serde_json::from_str(json) else { return Ok(()) };
        self.replies.wait_for_reader(json.len());
        self.send(&Reply::Ask(None, question))
    }

    /// Waits until the server asks whether the model is ready.
    pub fn wait_for_probe(&self) {
        let asked =
            self.probe.wait_while(locked(&self.control), |it| !mem::take(&mut it.is_probed));
        drop(asked.unwrap_or_else(PoisonError::into_inner));
    }
}
