//! Which of an instance's sequences make its next batch.

use std::time::{Duration, Instant};

use tensorferry_protocol::Signature;
use tensorferry_protocol::schema::ModelSequenceBatching;
use tensorferry_protocol::schema::model_sequence_batching::StrategyChoice;

use super::batching::{Batching, Decision};
use super::{Job, microseconds};
use crate::base::Clock;

pub enum Strategy {
    /// A sequence is always at the index of its slot, by which the model may find its state. A
    /// batch of fewer than `enough` waits for `delay`.
    Direct { slots: usize, enough: usize, delay: Duration },
    /// The requests that have waited longest, batched dynamically.
    Oldest { slots: usize, batching: Batching },
}

pub enum Choice {
    /// For each place in the batch, the slot whose next request goes there, or `None` for padding.
    Slots(Vec<Option<usize>>),
    WaitUntil(Instant),
    Nothing,
}

impl Strategy {
    pub fn new(settings: &ModelSequenceBatching, max_batch_size: usize) -> Self {
        let max = max_batch_size.max(1);
        match &settings.strategy_choice {
            Some(StrategyChoice::Oldest(it)) => Self::Oldest {
                slots: Some(it.max_candidate_sequences as usize)
                    .filter(|&it| it > 0)
                    .unwrap_or(max),
                batching: Batching::new(
                    &it.preferred_batch_size,
                    max,
                    it.max_queue_delay_microseconds,
                ),
            },
            Some(StrategyChoice::Direct(it)) => Self::Direct {
                slots: max,
                enough: (it.minimum_slot_utilization * max as f32).ceil() as usize,
                delay: microseconds(it.max_queue_delay_microseconds),
            },
            None => Self::Direct { slots: max, enough: 0, delay: Duration::ZERO },
        }
    }

    /// How many sequences one instance has at a time.
    pub fn slots(&self) -> usize {
        match *self {
            Self::Direct { slots, .. } | Self::Oldest { slots, .. } => slots,
        }
    }

    /// `ready` has each slot that has a request, with that request, the oldest first.
    pub(super) fn choose<'a>(
        &self,
        ready: impl Iterator<Item = (usize, &'a Job)> + Clone,
        signature: &Signature,
        clock: &Clock,
    ) -> Choice {
        let Some((_, oldest)) = ready.clone().next() else { return Choice::Nothing };
        let fits = |job: &Job| signature.batchable(&oldest.request, &job.request);

        let now = clock.now();
        match self {
            Self::Direct { enough, delay, .. } => {
                let ready = Vec::from_iter(ready.filter(|(_, job)| fits(job)));
                if ready.len() < *enough && now < oldest.since + *delay {
                    return Choice::WaitUntil(oldest.since + *delay);
                }
                let mut slots = vec![None; ready.iter().map(|it| it.0 + 1).max().unwrap_or(0)];
                ready.into_iter().for_each(|(slot, _)| slots[slot] = Some(slot));
                Choice::Slots(slots)
            }
            Self::Oldest { batching, .. } => {
                let sizes = ready.clone().map(|(_, job)| fits(job).then_some(1));
                match batching.decide(sizes, oldest.since, now) {
                    Decision::Take(count) => {
                        Choice::Slots(ready.take(count).map(|it| Some(it.0)).collect())
                    }
                    Decision::WaitUntil(due) => Choice::WaitUntil(due),
                }
            }
        }
    }
}
