//! The metrics that models define. Workers that name the same series share it, and it lasts while
//! any of them holds it.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use prometheus::proto::{Bucket, Histogram};
use tensorferry_protocol::{Code, Result, invalid};

use super::page::{Page, Sample};
use crate::base::locked;
use crate::wire::{MetricKind, MetricLabels, MetricOp, SeriesDefinition};

/// The server's own metrics start so.
const RESERVED: [&str; 3] = ["nv_inference_", "nv_cpu_", "tensorferry_"];

#[derive(Default)]
pub struct CustomMetrics(Mutex<BTreeMap<String, Family>>);

struct Family {
    /// How many declarations and series of it are held.
    holders: usize,
    help: String,
    kind: MetricKind,
    series: BTreeMap<MetricLabels, Series>,
}

#[derive(Default)]
struct Series {
    holders: usize,
    /// For a histogram, the sum of what it has observed.
    value: f64,
    count: u64,
    /// Each upper bound, and how many observations were at most that.
    buckets: Vec<(f64, u64)>,
}

impl CustomMetrics {
    pub fn report(&self, page: &mut Page) {
        for (name, family) in &*locked(&self.0) {
            for (labels, series) in &family.series {
                let labels: Vec<_> = labels.iter().map(|(key, it)| (&**key, &**it)).collect();
                page.add(name, &family.help, &labels, series.sample(family.kind));
            }
        }
    }
}

impl Series {
    fn add(&mut self, value: f64) {
        self.value += value;
        self.count += 1;
        self.buckets.iter_mut().filter(|it| value <= it.0).for_each(|it| it.1 += 1);
    }

    fn sample(&self, kind: MetricKind) -> Sample {
        let bucket = |&(bound, count): &(f64, u64)| {
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(bound);
            bucket.set_cumulative_count(count);
            bucket
        };
        match kind {
            MetricKind::Counter => Sample::Counter(self.value),
            MetricKind::Gauge => Sample::Gauge(self.value),
            MetricKind::Histogram => {
                let mut histogram = Histogram::default();
                histogram.set_sample_sum(self.value);
                histogram.set_sample_count(self.count);
                histogram.set_bucket(self.buckets.iter().map(bucket).collect());
                Sample::Histogram(histogram)
            }
        }
    }
}

/// The families and series that one worker holds. Dropping it lets go of them.
pub struct MetricHandles {
    custom: Arc<CustomMetrics>,
    held: HashMap<u64, (String, Option<MetricLabels>)>,
}

impl MetricHandles {
    pub fn new(custom: Arc<CustomMetrics>) -> Self {
        Self { custom, held: HashMap::new() }
    }

    /// Returns the bits of the value that is read, or zero.
    pub fn apply(&mut self, op: MetricOp) -> Result<u64> {
        match op {
            MetricOp::Declare(number, name, help, kind) => {
                self.declare(number, name, help, kind)?
            }
            MetricOp::Hold(number, definition) => self.hold(number, definition)?,
            MetricOp::Release(number) => self.release(number),
            MetricOp::Add(number, it) => self.with(number, |series| series.add(it.into()))?,
            MetricOp::Set(number, it) => self.with(number, |series| series.value = it.into())?,
            MetricOp::Read(number) => {
                return self.with(number, |series| series.value.to_bits());
            }
        }
        Ok(0)
    }

    fn declare(&mut self, number: u64, name: String, help: String, kind: MetricKind) -> Result<()> {
        let mut families = locked(&self.custom.0);
        check(&families, &name, kind)?;
        let family = Family { holders: 0, help, kind, series: BTreeMap::new() };
        families.entry(name.clone()).or_insert(family).holders += 1;
        self.held.insert(number, (name, None));
        Ok(())
    }

    fn hold(&mut self, number: u64, definition: SeriesDefinition) -> Result<()> {
        let SeriesDefinition { name, labels, bounds } = definition;
        let mut families = locked(&self.custom.0);
        let deleted = || Code::NotFound.because("the metric family has been deleted");
        let family = families.get_mut(&name).ok_or_else(deleted)?;
        family.holders += 1;
        let series = family.series.entry(labels.clone()).or_default();
        let bounds = || bounds.iter().map(|&bound| f64::from(bound));
        // A reloaded model may bring other buckets, which the old counts do not fit.
        if !series.buckets.iter().map(|it| it.0).eq(bounds()) {
            let buckets = bounds().map(|bound| (bound, 0)).collect();
            *series = Series { holders: series.holders, buckets, ..<_>::default() };
        }
        series.holders += 1;
        self.held.insert(number, (name, Some(labels)));
        Ok(())
    }

    fn with<T>(&self, number: u64, work: impl FnOnce(&mut Series) -> T) -> Result<T> {
        let mut families = locked(&self.custom.0);
        let series = self
            .held
            .get(&number)
            .and_then(|(name, labels)| families.get_mut(name)?.series.get_mut(labels.as_ref()?));
        series.map(work).ok_or_else(|| Code::NotFound.because("the metric has been deleted"))
    }

    fn release(&mut self, number: u64) {
        let Some((name, labels)) = self.held.remove(&number) else { return };
        let mut families = locked(&self.custom.0);
        let Some(family) = families.get_mut(&name) else { return };
        if let Some(labels) = labels
            && let Some(series) = family.series.get_mut(&labels)
        {
            series.holders -= 1;
            if series.holders == 0 {
                family.series.remove(&labels);
            }
        }
        family.holders -= 1;
        if family.holders == 0 {
            families.remove(&name);
        }
    }
}

impl Drop for MetricHandles {
    fn drop(&mut self) {
        Vec::from_iter(self.held.keys().copied()).into_iter().for_each(|it| self.release(it));
    }
}

fn check(families: &BTreeMap<String, Family>, name: &str, kind: MetricKind) -> Result<()> {
    if let Some(prefix) = RESERVED.iter().find(|&&prefix| name.starts_with(prefix)) {
        return Err(invalid!("Invalid metric name '{name}': {prefix}* are the server's own"));
    }
    // A histogram's samples are named after it.
    for suffix in ["_bucket", "_sum", "_count"] {
        let is_histogram =
            |stem: &&str| families.get(*stem).is_some_and(|it| it.kind == MetricKind::Histogram);
        let is_taken =
            kind == MetricKind::Histogram && families.contains_key(&format!("{name}{suffix}"));
        if let Some(stem) =
            name.strip_suffix(suffix).filter(is_histogram).or(is_taken.then_some(name))
        {
            return Err(invalid!(
                "'{stem}{suffix}' would be both a metric and part of the histogram '{stem}'"
            ));
        }
    }
    match families.get(name) {
        Some(other) if other.kind != kind => Err(invalid!(
            "Family name already exists with different type: '{name}' is a {:?}",
            other.kind
        )),
        _ => Ok(()),
    }
}
