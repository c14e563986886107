//! A worker's end of its calls to other models.

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::ops::Range;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tensorferry::Result;
use tensorferry_protocol::Code;

use crate::base::{CreditOwed, POLL_INTERVAL, locked};
use crate::wire::{
    Answer, BlockedReport, BlsMessage, BlsRequest, Channel, PID_SHIFT, Reply, SpinWait,
};

/// The batches that a call may be made for. It is cancelled when their clients have all left.
pub type Parents = Range<u64>;

/// What cannot go on while a thread waits for a call.
#[derive(Clone, Copy, PartialEq)]
pub enum Blocked {
    /// The call of `execute` for the batch with this number, and so the instance.
    Batch(u64),
    /// The event loop in which all calls of `execute` run.
    Loop,
}

/// Any thread may use it. Those that wait take turns to read for all, so that in the usual case a
/// response wakes only the thread that wants it.
pub struct BlsClient {
    replies: Channel,
    results: Channel,
    spin: SpinWait,
    window: usize,
    state: Mutex<State>,
    /// Notified when the reader has finished its turn, or a watched call has an answer.
    changed: Condvar,
}

#[derive(Default)]
struct State {
    calls: HashMap<u64, OpenCall>,
    latest_call: u64,
    has_reader: bool,
    sleepers: usize,
    /// The watched calls that have had a response.
    ready_calls: Vec<u64>,
    reported_a_stall: bool,
    had_calls: bool,
}

struct OpenCall {
    model: String,
    parents: Parents,
    /// Each with its cost, unless the server has had that back.
    inbox: VecDeque<(Answer, usize)>,
    ended: bool,
    owed: CreditOwed,
    watched: bool,
    awaited: Option<(Instant, Option<Blocked>)>,
}

impl BlsClient {
    pub(crate) fn new(replies: Channel, results: Channel, window: usize) -> Self {
        let (spin, state, changed) = <_>::default();
        Self { replies, results, spin, window, state, changed }
    }

    /// A client for a child that the model forked, with answers of its own.
    pub(crate) fn for_child(replies: Channel, window: usize) -> Result<Self> {
        let (results, first) = (replies.sibling()?, u64::from(std::process::id()) << PID_SHIFT);
        replies.send_control(&Reply::Bls(first, BlsMessage::Connect(results.clone())))?;
        let client = Self::new(replies, results, window);
        locked(&client.state).latest_call = first;
        Ok(client)
    }

    /// Returns the call's number, which must be given to [`Self::close`] in the end.
    pub(crate) fn start(&self, call: BlsRequest, parents: Parents) -> Result<u64> {
        let number = locked(&self.state).open(call.model.clone(), parents);
        let sent = self.replies.send(&Reply::Bls(number, BlsMessage::Start(call.into())), None);
        sent.map(|()| number).inspect_err(|_| drop(locked(&self.state).calls.remove(&number)))
    }

    /// It fails only if an arena is broken, and then so does the next read.
    fn send(&self, number: u64, message: BlsMessage) {
        let _ = self.replies.send_control(&Reply::Bls(number, message));
    }

    /// Asks for the call to end. Responses that are on their way still come, and then the last.
    pub fn cancel(&self, number: u64) {
        self.send(number, BlsMessage::Cancel);
    }

    /// Asks the model that streams to stop. What it goes on to send still comes.
    pub fn stop(&self, number: u64) {
        self.send(number, BlsMessage::Stop);
    }

    /// Forgets a call, and cancels it if it has not ended.
    pub fn close(&self, number: u64) {
        let mut state = locked(&self.state);
        let open = state.calls.remove(&number);
        state.ready_calls.extend(open.as_ref().filter(|open| open.watched).map(|_| number));
        drop(state);
        if open.is_some_and(|open| !open.ended) {
            self.cancel(number);
        }
    }

    /// Cancels the calls whose parents `have_left`.
    pub(crate) fn cancel_orphans(&self, have_left: impl Fn(&Parents) -> bool) {
        let state = locked(&self.state);
        let orphans = state.calls.iter().filter(|(_, it)| !it.ended && have_left(&it.parents));
        let orphans: Vec<_> = orphans.map(|(&number, _)| number).collect();
        drop(state);
        orphans.into_iter().for_each(|number| self.cancel(number));
    }

    /// The call's next answer, or `None` if there is none yet. After the last answer come empty
    /// ones, which are last too.
    pub fn try_recv(&self, number: u64) -> Option<Answer> {
        self.take(locked(&self.state), number).ok()
    }

    /// Like [`Self::try_recv`], but waits for about a tenth of a second. `blocked` says what cannot
    /// go on meanwhile.
    pub fn recv(&self, number: u64, blocked: Option<Blocked>) -> Option<Answer> {
        let (mut state, started) = (locked(&self.state), Instant::now());
        loop {
            state = match self.take(state, number) {
                Ok(answer) => return Some(answer),
                Err(_) if started.elapsed() >= POLL_INTERVAL => return None,
                Err(state) => state,
            };
            state.calls.get_mut(&number)?.awaited.get_or_insert((started, blocked));
            state = self.read(state, POLL_INTERVAL);
        }
    }

    /// Takes the next answer, or gives the lock back if there is none.
    fn take<'a>(
        &self,
        mut state: MutexGuard<'a, State>,
        number: u64,
    ) -> Result<Answer, MutexGuard<'a, State>> {
        let open = state.calls.get_mut(&number);
        let Some(open) = open.filter(|open| !open.ended || !open.inbox.is_empty()) else {
            return Ok(Answer { request: number, outcome: None, last: true });
        };
        let Some((answer, cost)) = open.inbox.pop_front() else { return Err(state) };
        if !open.ended
            && let Some(credit) = open.owed.add(cost, self.window, Instant::now())
        {
            drop(state);
            self.send(number, BlsMessage::Credit(credit));
        }
        Ok(answer)
    }

    /// Has [`Self::ready_calls`] tell once of the call, when it has an answer to take.
    pub fn watch(&self, number: u64, blocked: Option<Blocked>) {
        let mut state = locked(&self.state);
        match state.calls.get_mut(&number).filter(|it| it.inbox.is_empty() && !it.ended) {
            Some(open) => (open.watched, open.awaited) = (true, Some((Instant::now(), blocked))),
            None => {
                state.ready_calls.push(number);
                self.changed.notify_all();
                if state.has_reader {
                    // No call has this number. It only ends the reader's turn.
                    let _ = self.results.send_control(&Answer {
                        request: 0,
                        outcome: None,
                        last: true,
                    });
                }
            }
        }
    }

    /// The watched calls that have answers, after waiting a while for one.
    pub fn ready_calls(&self) -> Vec<u64> {
        let mut state = locked(&self.state);
        if state.ready_calls.is_empty() {
            state = self.read(state, POLL_INTERVAL);
        }
        mem::take(&mut state.ready_calls)
    }

    /// Reads one answer, or waits for the thread that does.
    fn read<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        timeout: Duration,
    ) -> MutexGuard<'a, State> {
        if mem::replace(&mut state.has_reader, true) {
            state.sleepers += 1;
            state =
                self.changed.wait_timeout(state, timeout).unwrap_or_else(PoisonError::into_inner).0;
            state.sleepers -= 1;
            return state;
        }
        drop(state);
        self.spin.wait(&self.results);
        let answer = self.results.recv(timeout);
        let mut state = locked(&self.state);
        state.has_reader = false;
        if state.sleepers > 0 {
            self.changed.notify_all();
        }
        match answer {
            Ok(Some(answer)) => state.store(answer),
            Ok(None) => {}
            // A device failed, say. There is no telling which call the answer was for.
            Err(error) => {
                let failure = Code::Internal.because(format_args!("a response was lost: {error}"));
                for request in state.calls.keys().copied().collect::<Vec<_>>() {
                    state.store(Answer {
                        request,
                        outcome: Some(Err(failure.clone())),
                        last: true,
                    });
                    self.cancel(request);
                }
            }
        }
        state
    }

    /// Whether [`Self::tick`] has had nothing to do since this was last asked, and has none now.
    pub(crate) fn is_quiet(&self) -> bool {
        let state = &mut *locked(&self.state);
        !mem::replace(&mut state.had_calls, !state.calls.is_empty()) && state.calls.is_empty()
    }

    /// The periodic work. `stall` says which requests wait if those things are held.
    pub(crate) fn tick(&self, stall: impl Fn(Blocked) -> Option<(Vec<u64>, Vec<u64>)>) {
        let mut state = locked(&self.state);
        // Answers to calls that were closed would keep their memory until the next call.
        for _ in 0..self.results.len() {
            if !state.has_reader {
                state = self.read(state, Duration::ZERO);
            }
        }
        let late = state.calls.iter().filter_map(|(&number, open)| {
            open.awaited
                .filter(|it| it.0.elapsed() >= POLL_INTERVAL)
                .map(|(_, blocked)| (number, blocked))
        });
        let late: Vec<_> = late.collect();
        let credits = state.release_earlier_streams(&late);
        let mut blocks: Vec<_> = late.iter().filter_map(|it| it.1).collect();
        blocks.dedup();
        let found = blocks.into_iter().find_map(|blocked| Some((blocked, stall(blocked)?)));
        let report = found.map(|(blocked, (held, begun))| {
            let calls = late.iter().filter(|it| it.1 == Some(blocked)).map(|it| it.0).collect();
            BlockedReport { calls, held, begun }
        });
        let was_stalled = mem::replace(&mut state.reported_a_stall, report.is_some());
        drop(state);
        credits.into_iter().for_each(|(number, cost)| self.send(number, BlsMessage::Credit(cost)));
        if report.is_some() || was_stalled {
            let _ = self.replies.send_control(&Reply::Blocked(report.unwrap_or_default()));
        }
    }
}

impl State {
    fn open(&mut self, model: String, parents: Parents) -> u64 {
        (self.latest_call, self.had_calls) = (self.latest_call + 1, true);
        let (inbox, ended, watched, awaited) = <_>::default();
        let owed = CreditOwed::new(Instant::now());
        let open = OpenCall { model, parents, inbox, ended, owed, watched, awaited };
        self.calls.insert(self.latest_call, open);
        self.latest_call
    }

    fn store(&mut self, answer: Answer) {
        let number = answer.request;
        let Some(open) = self.calls.get_mut(&number).filter(|open| !open.ended) else { return };
        (open.ended, open.awaited) = (answer.last, None);
        let cost = if answer.last { 0 } else { answer.cost() };
        open.inbox.push_back((answer, cost));
        if mem::take(&mut open.watched) {
            self.ready_calls.push(number);
        }
    }

    /// A `late` call may be queued behind a stream from the same model, whose `send` waits for the
    /// very code that waits for the call. So such a stream may run ahead. Returns the credits.
    fn release_earlier_streams(&mut self, late: &[(u64, Option<Blocked>)]) -> Vec<(u64, usize)> {
        let holds_up = |earlier: u64, open: &OpenCall| {
            let later = late.iter().filter(|it| it.0 > earlier).map(|it| &self.calls[&it.0]);
            { later }.any(|later| later.model == open.model && later.parents == open.parents)
        };
        let unread = self.calls.iter().filter(|(_, open)| !open.ended && !open.inbox.is_empty());
        let held: Vec<_> = unread.filter(|it| holds_up(*it.0, it.1)).map(|it| *it.0).collect();
        let release = |number| {
            let open = self.calls.get_mut(&number)?;
            let cost = open.inbox.iter_mut().map(|(_, cost)| mem::take(cost)).sum();
            (cost > 0).then_some((number, cost))
        };
        held.into_iter().filter_map(release).collect()
    }
}
