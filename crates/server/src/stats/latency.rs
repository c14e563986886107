//! Times of one kind: their sum, and if it is asked for, their distribution.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use tensorferry_protocol::schema::StatisticDuration;

/// Quantiles are of the last minute, which is kept in parts of this length.
const PERIOD: Duration = Duration::from_secs(10);
pub const WINDOW: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Latency {
    pub total: StatisticDuration,
    pub histogram: Option<Histogram>,
    /// When each period began, and how often each rounded time came in it.
    recent: Option<VecDeque<(Instant, BTreeMap<u16, u64>)>>,
}

impl Latency {
    pub fn new(histogram: Option<Histogram>, has_quantiles: bool) -> Self {
        Self { total: <_>::default(), histogram, recent: has_quantiles.then(VecDeque::new) }
    }

    pub fn add(&mut self, time: Duration, now: Instant) {
        self.total.count += 1;
        self.total.ns = self.total.ns.wrapping_add(time.as_nanos() as u64);
        if let Some(histogram) = &mut self.histogram {
            histogram.add(time.as_secs_f64());
        }
        let Some(periods) = &mut self.recent else { return };
        if periods.back().is_none_or(|(began, _)| now >= *began + PERIOD) {
            periods.retain(|(began, _)| now < *began + WINDOW);
            periods.push_back((now, BTreeMap::new()));
        }
        // The upper half of a float has seven bits of fraction, so it is right to within 1%.
        let rounded = (time.as_secs_f32().to_bits() >> 16) as u16;
        if let Some((_, counts)) = periods.back_mut() {
            *counts.entry(rounded).or_default() += 1;
        }
    }

    /// The times, in seconds, within which these shares of the last `window`'s events were over.
    /// They are NaN if there was none.
    pub fn quantiles(&self, shares: &[f64], window: Duration) -> Vec<f64> {
        let mut counts = BTreeMap::<u16, u64>::new();
        let periods = self.recent.iter().flatten().filter(|(began, _)| began.elapsed() < window);
        for (&rounded, count) in periods.flat_map(|(_, counts)| counts) {
            *counts.entry(rounded).or_default() += count;
        }
        let total: u64 = counts.values().sum();
        let quantile = |share: &f64| {
            let (rank, mut seen) = ((share * total as f64).ceil() as u64, 0);
            let found = counts.iter().find(|&(_, count)| (seen += count, seen >= rank).1);
            found.map_or(f64::NAN, |(&it, _)| f32::from_bits(u32::from(it) << 16 | 0x8000).into())
        };
        shares.iter().map(quantile).collect()
    }
}

/// Prometheus's kind, with fixed buckets.
#[derive(Clone)]
pub struct Histogram {
    /// Rising.
    pub bounds: Vec<f64>,
    /// How many values were at most each bound and above the one before, and then above all.
    pub counts: Vec<u64>,
    pub sum: f64,
}

impl Histogram {
    pub fn new(bounds: Vec<f64>) -> Self {
        Self { counts: vec![0; bounds.len() + 1], bounds, sum: 0.0 }
    }

    pub fn add(&mut self, value: f64) {
        self.counts[self.bounds.partition_point(|&bound| value > bound || value.is_nan())] += 1;
        self.sum += value;
    }
}

#[test]
fn quantiles_are_right_to_a_hundredth_and_forget_old_times() {
    let (mut latency, now) = (Latency::new(None, true), Instant::now());
    latency.add(Duration::from_secs(1000), now);
    for micros in 1..=1000 {
        latency.add(Duration::from_micros(micros), now + WINDOW);
    }
    let found = latency.quantiles(&[0.0, 0.5, 0.99, 1.0], WINDOW);
    for (found, exact) in found.into_iter().zip([1e-6, 500e-6, 990e-6, 1e-3]) {
        assert!((found / exact - 1.0).abs() < 0.01, "{found} is not {exact}");
    }
}
