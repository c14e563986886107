//! What one model version has done. The statistics routes and the metrics both read this.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use tensorferry_protocol::schema::{
    InferBatchStatistics, InferStatistics, ModelStatistics, StatisticDuration,
};

use crate::base::locked;

/// The counts of one version, which a reload takes over.
#[derive(Default)]
pub struct Counters {
    totals: Mutex<Totals>,
    pub restarts: AtomicU64,
    pub memory_refusals: AtomicU64,
}

#[derive(Clone, Default)]
pub struct Totals {
    pub successes: StatisticDuration,
    /// Failures of every kind.
    failures: StatisticDuration,
    pub rejected: u64,
    pub cancelled: u64,
    /// The sum of the successes' batch sizes.
    pub inferences: u64,
    /// For each request that was executed, its wait, and the whole time of its batch.
    pub queue: StatisticDuration,
    pub compute: StatisticDuration,
    /// By batch size.
    batches: BTreeMap<usize, StatisticDuration>,
    latest: Option<Instant>,
}

/// How a request that was well formed ended.
pub enum RequestOutcome {
    /// With its batch size.
    Served(usize),
    Failed,
    Rejected,
    Cancelled,
}

fn add(sum: &mut StatisticDuration, count: usize, time: Duration) {
    sum.count += count as u64;
    sum.ns = sum.ns.wrapping_add(time.as_nanos() as u64);
}

impl Counters {
    /// A request that was admitted at `since` has ended.
    pub fn count(&self, outcome: RequestOutcome, since: Instant) {
        let now = Instant::now();
        let totals = &mut *locked(&self.totals);
        totals.latest = Some(now);
        match outcome {
            RequestOutcome::Served(batch_size) => {
                totals.inferences += batch_size as u64;
                return add(&mut totals.successes, 1, now - since);
            }
            RequestOutcome::Failed => {}
            RequestOutcome::Rejected => totals.rejected += 1,
            RequestOutcome::Cancelled => totals.cancelled += 1,
        }
        add(&mut totals.failures, 1, now - since);
    }

    /// A call of `execute` has returned. `queued` is the sum of its requests' waits.
    pub fn executed(&self, batch_size: usize, requests: usize, queued: Duration, took: Duration) {
        let totals = &mut *locked(&self.totals);
        add(&mut totals.queue, requests, queued);
        add(&mut totals.compute, requests, took * requests as u32);
        add(totals.batches.entry(batch_size).or_default(), 1, took);
    }

    pub fn count_restart(&self) {
        self.restarts.fetch_add(1, Relaxed);
    }

    pub fn totals(&self) -> Totals {
        locked(&self.totals).clone()
    }
}

impl Totals {
    pub fn executions(&self) -> u64 {
        self.batches.values().map(|it| it.count).sum()
    }

    /// The failures that came from the model.
    pub fn failed(&self) -> u64 {
        self.failures.count - self.rejected - self.cancelled
    }

    pub fn statistics(&self, name: &str, version: &str) -> ModelStatistics {
        // Triton times its copies into and out of the worker. Here the worker's time is one figure.
        let uncounted = |it: StatisticDuration| Some(StatisticDuration { ns: 0, ..it });
        let batch = |(&size, &time): (&usize, &StatisticDuration)| InferBatchStatistics {
            batch_size: size as u64,
            compute_input: uncounted(time),
            compute_infer: Some(time),
            compute_output: uncounted(time),
        };
        let latest = self.latest.map(|it| SystemTime::now() - it.elapsed());
        let latest = latest.and_then(|it| it.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
        ModelStatistics {
            name: name.into(),
            version: version.into(),
            last_inference: latest.as_millis() as u64,
            inference_count: self.inferences,
            execution_count: self.executions(),
            inference_stats: Some(InferStatistics {
                success: Some(self.successes),
                fail: Some(self.failures),
                queue: Some(self.queue),
                compute_input: uncounted(self.compute),
                compute_infer: Some(self.compute),
                compute_output: uncounted(self.compute),
                cache_hit: Some(<_>::default()),
                cache_miss: Some(<_>::default()),
            }),
            batch_stats: self.batches.iter().map(batch).collect(),
            ..<_>::default()
        }
    }
}
