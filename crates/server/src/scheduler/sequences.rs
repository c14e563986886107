//! Sequences: runs of requests that go to one instance, one at a time and in order.
//!
//! The model keeps a sequence's state, so no request may run after one before it was lost. A
//! sequence that loses a request is ended, and what follows fails until it is started again.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tensorferry_protocol::schema::ModelSequenceBatching;
use tensorferry_protocol::sequence::{Controls, END, START, SequenceId};
use tensorferry_protocol::{Code, Failure, Parameter, Request, Result, Signature, invalid};

use super::slots::{Phase, Slots};
use super::state::{States, Values};
use super::strategy::{Choice, Strategy};
use super::{Job, Next, microseconds};
use crate::base::Clock;
use crate::wire::{Answer, Payload};

/// The requests that fill empty slots are numbered from here, apart from all others.
const FIRST_PADDING: u64 = 1 << 63;

pub struct Sequences {
    signature: Arc<Signature>,
    strategy: Strategy,
    controls: Controls,
    states: States,
    /// Each request is a sequence, for as long as the model reschedules it.
    is_iterative: bool,
    pub idle_limit: Duration,
    all: HashMap<SequenceId, Sequence>,
    /// For each instance. [`Self::settle`] keeps them up to date.
    slots: Vec<Slots>,
    /// The sequences with no slot, oldest first.
    backlog: VecDeque<SequenceId>,
    /// The sequence of each job that waits.
    owners: HashMap<u64, SequenceId>,
    latest_id: u64,
    latest_padding: u64,
}

struct Sequence {
    /// Its instance and slot.
    place: Option<(usize, usize)>,
    /// They run on into the next sequence, if the client uses the id again.
    jobs: VecDeque<Job>,
    running: Option<Running>,
    /// Whether a request may follow the last of `jobs` without a start.
    is_open: bool,
    last_ran: Instant,
    state: Values,
}

struct Running {
    number: u64,
    /// Kept in case it is rescheduled.
    request: Option<Request<Payload>>,
    /// The state's outputs that its client is not to see. `None` once it has been answered.
    hidden: Option<Vec<String>>,
}

impl Sequences {
    pub fn new(
        settings: &ModelSequenceBatching,
        signature: &Arc<Signature>,
        states: States,
    ) -> Self {
        Self {
            strategy: Strategy::new(settings, signature.max_batch_size),
            controls: Controls::new(settings, signature).expect("the config was checked"),
            states,
            is_iterative: settings.iterative_sequence,
            idle_limit: microseconds(settings.max_sequence_idle_microseconds),
            signature: signature.clone(),
            all: HashMap::new(),
            slots: Vec::new(),
            backlog: VecDeque::new(),
            owners: HashMap::new(),
            latest_id: 0,
            latest_padding: FIRST_PADDING,
        }
    }

    pub fn add_instance(&mut self) {
        self.slots.push(Slots::default());
    }

    pub fn has_none_on(&self, instance: usize) -> bool {
        self.slots[instance].is_empty()
    }

    pub fn waiting(&self) -> usize {
        self.owners.len()
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn is_open(&self, id: &Parameter) -> bool {
        SequenceId::of(id).and_then(|id| self.all.get(&id)).is_some_and(|it| it.is_open)
    }

    pub fn close(&mut self, id: &Parameter) {
        let Some(id) = SequenceId::of(id) else { return };
        if let Some(sequence) = self.all.get_mut(&id) {
            sequence.is_open = false;
            self.settle(&id);
        }
    }

    pub fn instance_for(&self, request: u64) -> Option<usize> {
        Some(self.all.get(self.owners.get(&request)?)?.place?.0)
    }

    pub(super) fn push(&mut self, mut job: Job) -> Result<()> {
        let id = self.identify(&mut job.request)?;
        let (request, model) = (&job.request, &self.signature.model);
        self.controls.check(&id, model)?;
        if self.signature.batch_size(request) > 1 {
            return Err(invalid!(
                "inference request to model '{model}' must specify batch-size 1 due to \
                 requirements of sequence batcher"
            ));
        }
        if request.flags & START == 0 && !self.all.get(&id).is_some_and(|it| it.is_open) {
            return Err(invalid!(
                "inference request for sequence {id} to model '{model}' must specify the START \
                 flag on the first request of the sequence; if it had begun, it has ended, was \
                 idle for {:?}, or lost a request or its worker",
                self.idle_limit
            ));
        }
        let sequence = self.all.entry(id.clone()).or_insert_with(|| {
            self.backlog.push_back(id.clone());
            let (jobs, last_ran, state) = (VecDeque::new(), job.since, Values::new());
            Sequence { place: None, jobs, running: None, is_open: true, last_ran, state }
        });
        sequence.is_open = request.flags & END == 0;
        self.owners.insert(job.number, id.clone());
        sequence.jobs.push_back(job);
        self.settle(&id);
        Ok(())
    }

    fn identify(&mut self, request: &mut Request<Payload>) -> Result<SequenceId> {
        if let Some(id) = request.correlation_id.as_ref().and_then(SequenceId::of) {
            return Ok(id);
        }
        if !self.is_iterative {
            return Err(invalid!(
                "inference request to model '{}' must specify a non-zero or non-empty correlation ID",
                self.signature.model
            ));
        }
        loop {
            self.latest_id = self.latest_id % i32::MAX as u64 + 1;
            let id = self.controls.made_up_id(self.latest_id);
            if !self.all.contains_key(&id) {
                (request.correlation_id, request.flags) = (Some(id.clone().into()), START);
                return Ok(id);
            }
        }
    }

    /// Gives free slots to the backlog: the lowest first, which spreads it over the instances.
    pub fn assign_slots(&mut self, has_worker: impl Fn(usize) -> bool) {
        while !self.backlog.is_empty() {
            let free = self.slots.iter().enumerate().filter(|&(instance, _)| has_worker(instance));
            let free = free.map(|(instance, slots)| (slots.lowest_free(), instance));
            let Some((slot, instance)) = free.min().filter(|it| it.0 < self.strategy.slots())
            else {
                return;
            };
            if let Some(id) = self.backlog.pop_front()
                && let Some(sequence) = self.all.get_mut(&id)
            {
                sequence.place = Some((instance, slot));
                self.settle(&id);
            }
        }
    }

    /// The instance's worker is idle, so none of its sequences is running.
    pub(super) fn next(&mut self, instance: usize, clock: &Clock) -> Next {
        let head = |slot| self.all.get(self.slots[instance].id(slot)?)?.jobs.front();
        let ready = self.slots[instance].ready().filter_map(|slot| Some((slot, head(slot)?)));
        let slots = match self.strategy.choose(ready, &self.signature, clock) {
            Choice::Slots(slots) => slots,
            Choice::WaitUntil(due) => return Next::WaitUntil(due),
            Choice::Nothing => return Next::Nothing,
        };
        let model = slots.iter().flatten().find_map(|&slot| head(slot));
        let padding = model.filter(|_| slots.contains(&None)).map(|job| self.padding(&job.request));
        let jobs = slots.into_iter().filter_map(|slot| match slot {
            Some(slot) => self.begin(self.slots[instance].id(slot)?.clone()),
            None => {
                self.latest_padding += 1;
                let (number, request) = (self.latest_padding, padding.clone()?);
                Some(Job::new(number, request, None, clock.now()))
            }
        });
        Next::Batch(jobs.collect())
    }

    fn begin(&mut self, id: SequenceId) -> Option<Job> {
        let sequence = self.all.get_mut(&id)?;
        let mut job = sequence.jobs.pop_front()?;
        self.owners.remove(&job.number);
        let request = self.is_iterative.then(|| {
            job.request.inputs.iter_mut().for_each(|input| input.data.mark_shared());
            job.request.clone()
        });
        if job.request.flags & START != 0 {
            sequence.state = self.states.initial.clone();
        }
        let hidden = Some(self.states.attach(&sequence.state, &mut job.request, &self.signature));
        sequence.running = Some(Running { number: job.number, request, hidden });
        let controls = self.controls.inputs(Some((&id, job.request.flags)), Payload::Inline);
        job.request.inputs.extend(controls);
        self.settle(&id);
        Some(job)
    }

    fn padding(&self, like: &Request<Payload>) -> Request<Payload> {
        let zeroes = like.inputs.iter().map(|input| input.clone().with(Payload::zeroes()));
        let inputs = zeroes.chain(self.controls.inputs(None, Payload::Inline)).collect();
        let mut request = Request { inputs, ..Request::default() };
        self.states.attach(&self.states.initial, &mut request, &self.signature);
        request
    }

    /// Takes the next states out of the answers to an instance's batch.
    pub fn update_states(&mut self, instance: usize, answers: &mut [Answer]) {
        if self.states.declared.is_empty() {
            return;
        }
        let mut answers: HashMap<_, _> =
            answers.iter_mut().rev().map(|it| (it.request, it)).collect();
        for id in self.slots[instance].running() {
            let Some(Sequence { running: Some(running), state, .. }) = self.all.get_mut(id) else {
                continue;
            };
            let answer = answers.remove(&running.number);
            if let Some(outcome) = answer.and_then(|it| it.outcome.as_mut())
                && let (Some(hidden), Ok(response)) = (running.hidden.take(), &mut *outcome)
                && let Err(failure) = self.states.update(state, response, &hidden)
            {
                *outcome = Err(failure);
            }
        }
    }

    /// The instance's batch is over. It ran, and these of its requests are to run again; or it did
    /// not.
    pub fn finish_batch(
        &mut self,
        instance: usize,
        outcome: Result<&[u64], &Failure>,
        now: Instant,
    ) {
        for id in Vec::from_iter(self.slots[instance].running().cloned()) {
            let Some(sequence) = self.all.get_mut(&id) else { continue };
            let Some(Running { number, request, hidden }) = sequence.running.take() else {
                continue;
            };
            sequence.last_ran = now;
            match (outcome.map(|again| again.contains(&number)), request) {
                (Err(failure), _) => self.fail_from(&id, 0, failure),
                (Ok(true), Some(request)) => {
                    let request = Request { flags: 0, ..request };
                    sequence.jobs.push_front(Job::new(number, request, None, now));
                    self.owners.insert(number, id.clone());
                    self.settle(&id);
                }
                (Ok(false), Some(_)) => {
                    let failure = invalid!("iterative sequence {id} ended before this request");
                    self.fail_from(&id, 0, &failure);
                }
                (Ok(_), None) if hidden.is_some() && !self.states.declared.is_empty() => {
                    let cause = "the sequence's state was lost: execute returned with no response";
                    self.fail_from(&id, 0, &Code::Unavailable.because(cause));
                }
                (Ok(_), None) => self.settle(&id),
            }
        }
    }

    pub fn cancel(&mut self, number: u64) {
        let Some(id) = self.owners.remove(&number) else { return };
        let Some(Sequence { jobs, .. }) = self.all.get_mut(&id) else { return };
        let Some(index) = jobs.iter().position(|job| job.number == number) else { return };
        jobs.remove(index);
        self.fail_from(
            &id,
            index,
            &Code::Cancelled.because("an earlier request of the sequence was cancelled"),
        );
    }

    /// Fails a sequence's jobs from `index` up to the next that starts it again.
    fn fail_from(&mut self, id: &SequenceId, index: usize, failure: &Failure) {
        let Some(sequence) = self.all.get_mut(id) else { return };
        let lost = sequence.jobs.range(index..).take_while(|job| job.request.flags & START == 0);
        let end = index + lost.count();
        sequence.is_open &= end < sequence.jobs.len();
        for job in sequence.jobs.drain(index..end) {
            self.owners.remove(&job.number);
            job.fail(failure);
        }
        self.settle(id);
    }

    /// Follows every change to a sequence: it notes the phase in its slot, or ends it.
    fn settle(&mut self, id: &SequenceId) {
        let Some(sequence) = self.all.get(id) else { return };
        let phase = match (&sequence.running, sequence.jobs.front()) {
            (Some(_), _) => Some(Phase::Running),
            (None, Some(job)) => Some(Phase::Ready(job.since, job.number)),
            (None, None) => sequence.is_open.then_some(Phase::Idle(sequence.last_ran)),
        };
        match sequence.place {
            Some((instance, slot)) => {
                self.slots[instance].set(slot, phase.map(|it| (id.clone(), it)))
            }
            None if phase.is_none() => self.backlog.retain(|other| other != id),
            None => {}
        }
        if phase.is_none() {
            self.all.remove(id);
        }
    }

    /// Ends the sequences that have been idle too long, and returns when the next one will be.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        let expire = |slots: &mut Slots| loop {
            let (since, slot) = slots.longest_idle()?;
            if since + self.idle_limit > now {
                return Some(since + self.idle_limit);
            }
            slots.id(slot).map(|id| self.all.remove(id));
            slots.set(slot, None);
        };
        self.slots.iter_mut().filter_map(expire).min()
    }

    /// The instance's worker is gone, with the state of its sequences. Those that had not begun
    /// move.
    pub fn evict(&mut self, instance: usize, failure: &Failure) {
        for id in std::mem::take(&mut self.slots[instance]).into_ids().rev() {
            let Some(sequence) = self.all.get_mut(&id) else { continue };
            (sequence.place, sequence.running) = (None, None);
            self.backlog.push_front(id.clone());
            self.fail_from(&id, 0, failure);
        }
    }

    /// Fails every sequence. Every instance has been evicted by now.
    pub fn clear(&mut self, failure: &Failure) {
        self.all.drain().flat_map(|(_, sequence)| sequence.jobs).for_each(|job| job.fail(failure));
        self.backlog.clear();
        self.owners.clear();
    }
}
