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

    /// `heads` has the next request of each slot.
    pub(super) fn choose(
        &self,
        heads: &[Option<&Job>],
        signature: &Signature,
        clock: &Clock,
    ) -> Choice {
        let ready = heads.iter().enumerate().filter_map(|(slot, job)| Some((slot, (*job)?)));
        let mut ready: Vec<_> = ready.collect();
        ready.sort_by_key(|(_, job)| (job.since, job.number));
        let Some(&(_, oldest)) = ready.first() else { return Choice::Nothing };
        let fits = |job: &Job| signature.batchable(&oldest.request, &job.request);

        let now = clock.now();
        match self {
            Self::Direct { enough, delay, .. } => {
                ready.retain(|(_, job)| fits(job));
                if ready.len() < *enough && now < oldest.since + *delay {
                    return Choice::WaitUntil(oldest.since + *delay);
                }
                let mut slots = vec![None; ready.iter().map(|it| it.0 + 1).max().unwrap_or(0)];
                ready.into_iter().for_each(|(slot, _)| slots[slot] = Some(slot));
                Choice::Slots(slots)
            }
            Self::Oldest { batching, .. } => {
                let sizes = ready.iter().map(|(_, job)| fits(job).then_some(1));
                match batching.decide(sizes, oldest.since, now) {
                    Decision::Take(count) => {
                        Choice::Slots(ready[..count].iter().map(|it| Some(it.0)).collect())
                    }
                    Decision::WaitUntil(due) => Choice::WaitUntil(due),
                }
            }
        }
    }
}
