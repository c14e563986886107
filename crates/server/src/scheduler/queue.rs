//! Requests that any instance may take, in the order of their priority and then of their arrival.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use tensorferry_protocol::config::Config;
use tensorferry_protocol::schema::model_queue_policy::TimeoutAction;
use tensorferry_protocol::schema::{ModelDynamicBatching, ModelQueuePolicy};
use tensorferry_protocol::{Code, Failure, Request, Result, Signature};

use super::batching::{Batching, Decision};
use super::{Job, Next, microseconds, queue_full};
use crate::base::Clock;
use crate::wire::Payload;

/// How many waiting requests a batch looks at for those of its own shape.
const MAX_SEARCHED: usize = 1024;

pub struct RequestQueue {
    signature: Arc<Signature>,
    settings: ModelDynamicBatching,
    batching: Option<Batching>,
    /// Whether a batch passes over requests of other shapes. A model's own code may rely on
    /// Triton's order, in which the first of those ends the batch.
    may_skip: bool,
    /// Each in the order of its jobs' numbers. Only the last to be used may be empty.
    queues: BTreeMap<QueueKey, VecDeque<Job>>,
    len: usize,
    /// The deadlines of the jobs that are not yet late.
    deadlines: BTreeSet<(Instant, u64)>,
}

/// The least is served first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct QueueKey {
    level: u64,
    /// Its jobs timed out, and the policy is to delay them.
    is_late: bool,
}

impl RequestQueue {
    pub fn new(config: &Config, signature: &Arc<Signature>) -> Self {
        let settings = config.batching();
        let batching = settings.filter(|_| signature.max_batch_size > 0).map(|it| {
            let delay = it.max_queue_delay_microseconds;
            Batching::new(&it.preferred_batch_size, signature.max_batch_size, delay)
        });
        Self {
            signature: signature.clone(),
            settings: settings.cloned().unwrap_or_default(),
            batching,
            may_skip: config.has_built_in_backend() && !config.preserves_ordering(),
            queues: BTreeMap::new(),
            len: 0,
            deadlines: BTreeSet::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn needs_timer(&self) -> bool {
        let it = &self.settings;
        let mut policies = it.default_queue_policy.iter().chain(it.priority_queue_policy.values());
        it.max_queue_delay_microseconds > 0
            || policies.any(|it| it.default_timeout_microseconds > 0 || it.allow_timeout_override)
    }

    fn level(&self, request: &Request<Payload>) -> u64 {
        let is_valid = (1..=self.settings.priority_levels).contains(&request.priority);
        if is_valid { request.priority } else { self.settings.default_priority_level }
    }

    fn policy(&self, level: u64) -> ModelQueuePolicy {
        let own = self.settings.priority_queue_policy.get(&level).copied();
        own.or(self.settings.default_queue_policy).unwrap_or_default()
    }

    /// A request may shorten its policy's timeout, but not lengthen it.
    fn deadline(&self, job: &Job) -> Option<Instant> {
        let policy = self.policy(self.level(&job.request));
        let own = if policy.allow_timeout_override { job.request.timeout_microseconds } else { 0 };
        let timeouts = [policy.default_timeout_microseconds, own];
        timeouts.into_iter().filter(|&it| it > 0).min().map(|it| job.since + microseconds(it))
    }

    /// Returns when the job times out. `room` is asked unless its level has a limit of its own.
    pub(super) fn push(
        &mut self,
        job: Job,
        room: impl Fn() -> Result<()>,
    ) -> Result<Option<Instant>> {
        let level = self.level(&job.request);
        let len = |is_late| self.queues.get(&QueueKey { level, is_late }).map_or(0, VecDeque::len);
        match self.policy(level).max_queue_size as usize {
            0 => room()?,
            max if len(false) + len(true) >= max => {
                return Err(queue_full(&self.signature.model, max));
            }
            _ => {}
        }
        let deadline = self.deadline(&job);
        self.deadlines.extend(deadline.map(|deadline| (deadline, job.number)));
        self.insert(job, false);
        Ok(deadline)
    }

    /// Takes back a job that a worker was given early. That happens only with no timeouts.
    pub(super) fn take_back(&mut self, job: Job) {
        self.insert(job, false);
    }

    fn insert(&mut self, job: Job, is_late: bool) {
        let key = QueueKey { level: self.level(&job.request), is_late };
        // Clients choose among up to 2^64 levels.
        self.queues.retain(|it, jobs| *it == key || !jobs.is_empty());
        let jobs = self.queues.entry(key).or_default();
        jobs.insert(jobs.partition_point(|it| it.number < job.number), job);
        self.len += 1;
    }

    pub(super) fn remove(&mut self, number: u64) -> Option<Job> {
        let job = self.queues.values_mut().find_map(|jobs| {
            jobs.remove(jobs.binary_search_by_key(&number, |job| job.number).ok()?)
        })?;
        self.len -= 1;
        if let Some(deadline) = self.deadline(&job) {
            self.deadlines.remove(&(deadline, number));
        }
        Some(job)
    }

    fn pop(&mut self) -> Option<Job> {
        self.remove(self.queues.values().find_map(VecDeque::front)?.number)
    }

    pub(super) fn next(&mut self, clock: &Clock) -> Next {
        if !self.deadlines.is_empty() {
            // The timer's thread may be behind.
            self.expire(clock.now());
        }
        let jobs = || self.queues.values().flatten();
        let Some(first) = jobs().next() else { return Next::Nothing };
        let Some(batching) = &self.batching else {
            return Next::Batch(self.pop().into_iter().collect());
        };
        let fits = |job: &Job| self.signature.batchable(&first.request, &job.request);
        let is_passed_over =
            |&(place, job): &(usize, &Job)| self.may_skip && place < MAX_SEARCHED && !fits(job);
        let candidates = || jobs().enumerate().filter(|it| !is_passed_over(it)).map(|it| it.1);
        let sizes =
            candidates().map(|job| fits(job).then(|| self.signature.batch_size(&job.request)));
        // As in Triton, a batch does not wait for more while a request of another shape is waiting.
        let sizes = sizes.chain(jobs().enumerate().filter(is_passed_over).map(|_| None));
        let oldest = self.queues.values().filter_map(|jobs| Some(jobs.front()?.since)).min();
        match batching.decide(sizes, oldest.unwrap_or(first.since), clock.now()) {
            Decision::Take(count) => {
                let numbers: Vec<_> = candidates().take(count).map(|job| job.number).collect();
                Next::Batch(numbers.into_iter().filter_map(|it| self.remove(it)).collect())
            }
            Decision::WaitUntil(due) => Next::WaitUntil(due),
        }
    }

    /// Rejects or delays the jobs that have timed out, and returns when the next one will.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        loop {
            let &(deadline, number) = self.deadlines.first()?;
            if deadline > now {
                return Some(deadline);
            }
            self.deadlines.pop_first();
            let Some(job) = self.remove(number) else { continue };
            match self.policy(self.level(&job.request)).timeout_action() {
                TimeoutAction::Delay => self.insert(job, true),
                TimeoutAction::Reject => {
                    let (waited, model) = (deadline - job.since, &self.signature.model);
                    let failure = Code::Unavailable.because(format_args!(
                        "Request timeout expired: it waited {waited:?} for model '{model}'"
                    ));
                    if let Some(caller) = job.caller {
                        caller.reject(failure);
                    }
                }
            }
        }
    }

    pub fn clear(&mut self, failure: &Failure) {
        while let Some(job) = self.pop() {
            job.fail(failure);
        }
    }
}
