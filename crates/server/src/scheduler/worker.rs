//! What one worker has been given, and how far it has come.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant, SystemTime};

use smallvec::SmallVec;
use tensorferry_protocol::{Failure, Request, Result, Signature};
use tokio::sync::oneshot;

use super::Job;
use super::caller::Caller;
use crate::base::{Charge, Clock};
use crate::wire::{Answer, Notice, Order, Payload, Progress, WorkerAddress, payload};

type Numbered = (u64, Request<Payload>);

pub struct Worker {
    pub address: WorkerAddress,
    clock: Clock,
    /// The open requests.
    pub(super) open: HashMap<u64, OpenRequest>,
    /// The batch that it is working on.
    pub(super) current: Option<Batch>,
    /// Batches that it has been given and has not begun. They survive its death.
    ahead: VecDeque<(Batch, Vec<Numbered>, Vec<Charge>)>,
    /// Calls that go on as coroutines.
    pub(super) detached: HashMap<u64, Batch>,
    probes: Vec<oneshot::Sender<bool>>,
    pub has_worked: bool,
    /// Since when it has sent no answer. An answer only clears it, so as not to read the clock, and
    /// [`Self::find_stalls`] sets it.
    pub(super) quiet_since: Option<Instant>,
}

pub(super) struct OpenRequest {
    pub batch: u64,
    caller: Caller,
    /// The cost of the responses that the client has yet to take.
    pub unread: usize,
    /// Whether it has had an answer since [`Worker::find_stalls`] last looked.
    pub has_moved: bool,
    pub quiet_since: Option<Instant>,
    /// Since when its client has taken nothing while others wait for it.
    pub blocking_since: Option<Instant>,
}

pub(super) struct Batch {
    pub number: u64,
    pub quiet_since: Option<Instant>,
    execution: Execution,
}

/// One call of `execute`, for the statistics.
pub struct Execution {
    pub batch_size: usize,
    /// One for each request.
    pub waits: SmallVec<[Duration; 1]>,
    /// When it was begun, or until then when it was given.
    pub since: Instant,
}

impl Worker {
    pub fn new(address: WorkerAddress, clock: Clock) -> Self {
        Self {
            address,
            clock,
            open: HashMap::new(),
            current: None,
            ahead: VecDeque::new(),
            detached: HashMap::new(),
            probes: Vec::new(),
            has_worked: false,
            quiet_since: None,
        }
    }

    pub fn has_room(&self, lookahead: usize) -> bool {
        self.current.is_none() || self.ahead.len() < lookahead
    }

    pub fn is_idle(&self) -> bool {
        self.open.is_empty() && self.current.is_none() && self.detached.is_empty()
    }

    pub fn unbegun(&self) -> usize {
        self.ahead.len()
    }

    /// Requests of this batch and of later ones have not been begun.
    pub fn first_unbegun(&self) -> u64 {
        self.ahead.front().map_or(u64::MAX, |(batch, ..)| batch.number)
    }

    /// If the batch cannot be sent, its requests have been failed with the error.
    pub(super) fn send_batch(
        &mut self,
        number: u64,
        jobs: Vec<Job>,
        signature: &Signature,
    ) -> Result<()> {
        let since = self.clock.now();
        let mut execution = Execution { batch_size: 0, waits: SmallVec::new(), since };
        let open = |caller| OpenRequest {
            batch: number,
            caller,
            unread: 0,
            has_moved: false,
            quiet_since: None,
            blocking_since: None,
        };
        let mut charges = Vec::new();
        let requests = jobs.into_iter().map(|job| {
            self.open.extend(job.caller.map(|caller| (job.number, open(caller))));
            charges.extend(job.charges.into_iter().filter(|charge| !charge.is_empty()));
            if self.open.contains_key(&job.number) {
                execution.batch_size += signature.batch_size(&job.request);
                execution.waits.push(since - job.since);
            }
            (job.number, job.request)
        });
        let requests = Vec::from_iter(requests);
        if self.current.is_none() {
            self.note_begun(&requests);
        }
        let order = Order::Execute(number, requests);
        // This may be a network thread, and it has the scheduler's lock.
        let sent = self.address.orders.send(&order, Some(Duration::ZERO)).map_err(payload::failure);
        let (Order::Execute(_, requests), batch) =
            (order, Batch { number, quiet_since: Some(since), execution })
        else {
            return sent;
        };
        match &sent {
            Ok(()) if self.current.is_none() => self.current = Some(batch),
            Ok(()) => self.ahead.push_back((batch, requests, charges)),
            Err(failure) => {
                let open = requests.iter().filter_map(|(number, _)| self.open.remove(number));
                open.for_each(|open| open.caller.fail(failure.clone()));
            }
        }
        sent
    }

    pub fn batch_of(&self, request: u64) -> Option<u64> {
        self.open.get(&request).map(|open| open.batch)
    }

    /// Who is to be told an answer. The request is closed if it is the last.
    pub fn caller_of(&mut self, answer: &Answer) -> Option<Caller> {
        let request = answer.request;
        let Entry::Occupied(mut entry) = self.open.entry(request) else {
            if !answer.last {
                // It only fills a place in a batch, and its sender would wait for credit.
                self.notify(Notice::Cancel { request, batch: 0, must_run: true });
            }
            return None;
        };
        let open = entry.get_mut();
        (open.has_moved, self.quiet_since) = (true, None);
        if let Some(current) = self.current.as_mut().filter(|it| it.number == open.batch) {
            current.quiet_since = None;
        }
        if answer.last {
            return Some(entry.remove().caller);
        }
        if answer.reschedules() {
            return None;
        }
        open.unread += answer.cost();
        Some(open.caller.clone())
    }

    /// Returns whether it has the request.
    pub fn credit(&mut self, request: u64, cost: usize) -> bool {
        let Some(open) = self.open.get_mut(&request) else { return false };
        (open.unread, open.blocking_since) = (open.unread.saturating_sub(cost), None);
        if cost > 0 {
            self.notify(Notice::Credit { request, cost });
        }
        true
    }

    /// Returns whether it has begun the request.
    pub fn ask_to_stop(&self, request: u64) -> bool {
        let batch = self.batch_of(request).filter(|&batch| batch < self.first_unbegun());
        batch.map(|batch| self.notify(Notice::Stop { request, batch })).is_some()
    }

    /// Ends a request for both its client and its model.
    pub fn abort(&mut self, request: u64, failure: Failure) {
        if let Some(OpenRequest { batch, caller, .. }) = self.open.remove(&request) {
            self.notify(Notice::Cancel { request, batch, must_run: true });
            caller.fail(failure);
        }
    }

    /// Returns the call that has ended, if one has, and the time.
    pub fn advance(&mut self, progress: Progress) -> Option<(Execution, Instant)> {
        let now = self.clock.now();
        let ended = match progress {
            Progress::Finished(batch) => self.detached.remove(&batch),
            Progress::Returned => self.begin_next(now),
            Progress::Skipped => self.begin_next(now).and(None),
            Progress::Detached => {
                let batch = self.begin_next(now)?;
                self.detached.insert(batch.number, batch);
                None
            }
        }?;
        self.has_worked = true;
        Some((ended.execution, now))
    }

    /// Returns the batch that it was working on.
    fn begin_next(&mut self, now: Instant) -> Option<Batch> {
        let next = self.ahead.pop_front().map(|(mut batch, requests, _)| {
            self.note_begun(&requests);
            let Execution { waits, since, .. } = &mut batch.execution;
            waits.iter_mut().for_each(|wait| *wait += now - *since);
            (*since, batch.quiet_since) = (now, Some(now));
            batch
        });
        std::mem::replace(&mut self.current, next)
    }

    fn note_begun(&self, requests: &[Numbered]) {
        for (number, _) in requests.iter().filter(|(_, request)| request.trace.is_some()) {
            let begun = self.open.get(number).and_then(|open| open.caller.begun.as_ref());
            begun.map(|begun| begun.get_or_init(SystemTime::now));
        }
    }

    /// Fails the requests that it had begun, and returns the others if it `lost_no_reply`.
    pub(super) fn fail_begun(mut self, failure: &Failure, lost_no_reply: bool) -> Vec<Job> {
        // If it still lives, its senders must not wait for credit.
        for (&request, open) in &self.open {
            self.notify(Notice::Cancel { request, batch: open.batch, must_run: false });
        }
        let mut unbegun = Vec::new();
        for (batch, requests, _) in self.ahead.into_iter().filter(|_| lost_no_reply) {
            for (number, request) in requests {
                let caller = self.open.remove(&number).map(|open| open.caller);
                if caller.as_ref().is_some_and(|caller| !caller.has_left()) {
                    unbegun.push(Job::new(number, request, caller, batch.execution.since));
                }
            }
        }
        self.open.into_values().for_each(|open| open.caller.fail(failure.clone()));
        unbegun
    }

    /// Asks whether the model is ready. Callers share a probe that is still open.
    pub fn probe(&mut self) -> oneshot::Receiver<bool> {
        if self.probes.is_empty() {
            self.notify(Notice::Probe);
        }
        let (sender, receiver) = oneshot::channel();
        self.probes.retain(|probe| !probe.is_closed());
        self.probes.push(sender);
        receiver
    }

    pub fn probed(&mut self, ready: bool) {
        for probe in self.probes.drain(..) {
            let _ = probe.send(ready);
        }
    }

    pub fn notify(&self, notice: Notice) {
        // It fails only if an arena is broken, and then the worker ends.
        let _ = self.address.notices.send_control(&notice);
    }
}
