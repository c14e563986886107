//! The metrics that models define. Workers that name the same series share it, and it lasts while
//! any of them holds it.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use tensorferry_protocol::{Code, Result, invalid};

use super::latency::Histogram;
use super::page::{Page, Sample};
use crate::base::locked;
use crate::wire::{MetricKind, MetricLabels, MetricOp, SeriesDefinition};

/// The server's own metrics start so.
const RESERVED: [&str; 6] =
    ["nv_inference_", "nv_cache_", "nv_cpu_", "nv_energy_", "nv_gpu_", "tensorferry_"];

#[derive(Default)]
pub struct CustomMetrics(Mutex<BTreeMap<String, Family>>);

struct Family {
    /// How many declarations and series of it are held.
    holders: usize,
    help: String,
    kind: MetricKind,
    series: BTreeMap<MetricLabels, Series>,
}

struct Series {
    holders: usize,
    /// The value of a counter or a gauge is its sum.
    values: Histogram,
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
    fn sample(&self, kind: MetricKind) -> Sample<'_> {
        match kind {
            MetricKind::Counter => Sample::Counter(self.values.sum),
            MetricKind::Gauge => Sample::Gauge(self.values.sum),
            MetricKind::Histogram => Sample::Histogram(&self.values),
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
            MetricOp::Add(number, it) => {
                self.with(number, |series| series.values.add(it.into()))?
            }
            MetricOp::Set(number, it) => {
                self.with(number, |series| series.values.sum = it.into())?
            }
            MetricOp::Read(number) => {
                return self.with(number, |series| series.values.sum.to_bits());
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
        let values = Histogram::new(bounds.into_iter().map(f64::from).collect());
        let new = Series { holders: 0, values: values.clone() };
        let series = family.series.entry(labels.clone()).or_insert(new);
        // A reloaded model may bring other buckets, which the old counts do not fit.
        if series.values.bounds != values.bounds {
            series.values = values;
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
