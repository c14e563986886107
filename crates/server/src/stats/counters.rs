//! What one model version has done. The statistics routes and the metrics both read this.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use tensorferry_protocol::config::Config;
use tensorferry_protocol::schema::{
    InferBatchStatistics, InferStatistics, ModelStatistics, StatisticDuration,
};

use super::latency::{Histogram, Latency};
use crate::base::{Options, locked};

/// Triton's name and buckets.
pub const FIRST_RESPONSE: &str = "nv_inference_first_response_histogram_ms";
const FIRST_RESPONSE_BOUNDS: [f64; 4] = [100.0, 500.0, 2000.0, 5000.0];

/// The buckets of our own histograms, in seconds.
const BOUNDS: [f64; 18] = [
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5,
    5.0, 10.0, 30.0, 60.0,
];

/// The counts of one version, which a reload takes over.
pub struct Counters {
    totals: Mutex<Totals>,
    pub restarts: AtomicU64,
    pub memory_refusals: AtomicU64,
}

#[derive(Default)]
pub struct Totals {
    pub successes: Latency,
    /// Failures of every kind.
    pub failures: Latency,
    pub rejected: u64,
    pub cancelled: u64,
    /// The sum of the batch sizes of the successes that were not in the cache.
    pub inferences: u64,
    /// For each request that was executed, its wait, and the whole time of its batch.
    pub queue: Latency,
    pub compute: Latency,
    /// The time spent on the cache.
    pub hits: Latency,
    pub misses: Latency,
    /// In milliseconds.
    pub first_response: Option<Histogram>,
    /// By batch size.
    pub batches: BTreeMap<usize, Latency>,
    latest: Option<Instant>,
}

/// How a request that was well formed ended.
#[derive(Clone, Copy)]
pub enum RequestOutcome {
    /// With its batch size.
    Served(usize),
    Cached,
    Failed,
    Rejected,
    Cancelled,
}

impl Counters {
    pub fn new(options: &Options) -> Self {
        let histogram = || options.histogram_latencies.then(|| Histogram::new(BOUNDS.into()));
        let has_summaries = !options.summary_quantiles.is_empty();
        let totals = Totals {
            // `tensorferry top` shows its quantiles.
            successes: Latency::new(histogram(), true),
            queue: Latency::new(histogram(), has_summaries),
            compute: Latency::new(histogram(), has_summaries),
            hits: Latency::new(None, has_summaries),
            misses: Latency::new(None, has_summaries),
            ..Totals::default()
        };
        Self { totals: totals.into(), restarts: 0.into(), memory_refusals: 0.into() }
    }

    /// Starts to time first responses. A reload may bring buckets that the old counts do not fit.
    pub fn time_first_responses(&self, config: &Config) {
        let bounds = config.buckets(FIRST_RESPONSE).unwrap_or(FIRST_RESPONSE_BOUNDS.into());
        let histogram = &mut self.totals().first_response;
        if histogram.as_ref().is_none_or(|it| it.bounds != bounds) {
            *histogram = Some(Histogram::new(bounds));
        }
    }

    /// A request that was admitted at `since` has had its first response.
    pub fn responded(&self, since: Instant) {
        if let Some(histogram) = &mut self.totals().first_response {
            histogram.add(since.elapsed().as_secs_f64() * 1e3);
        }
    }

    /// A request that was admitted at `since` has ended.
    pub fn count(&self, outcome: RequestOutcome, since: Instant) {
        let now = Instant::now();
        let totals = &mut *self.totals();
        totals.latest = Some(now);
        match outcome {
            RequestOutcome::Served(batch_size) => totals.inferences += batch_size as u64,
            RequestOutcome::Rejected => totals.rejected += 1,
            RequestOutcome::Cancelled => totals.cancelled += 1,
            RequestOutcome::Cached | RequestOutcome::Failed => {}
        }
        match outcome {
            RequestOutcome::Served(_) | RequestOutcome::Cached => {
                totals.successes.add(now - since, now)
            }
            _ => totals.failures.add(now - since, now),
        }
    }

    /// A call of `execute` that began at `since` has returned. Each of its requests had a wait.
    pub fn executed(&self, batch_size: usize, waits: &[Duration], since: Instant, now: Instant) {
        let totals = &mut *self.totals();
        for &wait in waits {
            totals.queue.add(wait, now);
            totals.compute.add(now - since, now);
        }
        totals.batches.entry(batch_size).or_default().add(now - since, now);
    }

    pub fn count_restart(&self) {
        self.restarts.fetch_add(1, Relaxed);
    }

    /// Requests wait while this is held.
    pub fn totals(&self) -> MutexGuard<'_, Totals> {
        locked(&self.totals)
    }
}

impl Totals {
    pub fn executions(&self) -> u64 {
        self.batches.values().map(|it| it.total.count).sum()
    }

    /// The failures that came from the model.
    pub fn failed(&self) -> u64 {
        self.failures.total.count - self.rejected - self.cancelled
    }

    pub fn statistics(&self, name: &str, version: &str) -> ModelStatistics {
        // Triton times its copies into and out of the worker. Here the worker's time is one figure.
        let uncounted = |it: StatisticDuration| Some(StatisticDuration { ns: 0, ..it });
        let batch =
            |(&size, &Latency { total: time, .. }): (&usize, &Latency)| InferBatchStatistics {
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
                success: Some(self.successes.total),
                fail: Some(self.failures.total),
                queue: Some(self.queue.total),
                compute_input: uncounted(self.compute.total),
                compute_infer: Some(self.compute.total),
                compute_output: uncounted(self.compute.total),
                cache_hit: Some(self.hits.total),
                cache_miss: Some(self.misses.total),
            }),
            batch_stats: self.batches.iter().map(batch).collect(),
            ..<_>::default()
        }
    }
}
