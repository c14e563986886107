//! The text that Prometheus scrapes.

use std::collections::BTreeMap;

use prometheus::TextEncoder;
use prometheus::proto::{Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType};

pub enum Sample {
    Counter(f64),
    Gauge(f64),
    Histogram(Histogram),
}

#[derive(Default)]
pub struct Page(BTreeMap<String, MetricFamily>);

impl Page {
    /// The samples of one name are of one kind.
    pub fn add(&mut self, name: &str, help: &str, labels: &[(&str, &str)], sample: Sample) {
        let pair = |&(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value.into());
            pair
        };
        let mut metric = Metric::from_label(labels.iter().map(pair).collect());
        let kind = match sample {
            Sample::Counter(value) => {
                let mut counter = Counter::default();
                counter.set_value(value);
                metric.set_counter(counter);
                MetricType::COUNTER
            }
            Sample::Gauge(value) => {
                let mut gauge = Gauge::default();
                gauge.set_value(value);
                metric.set_gauge(gauge);
                MetricType::GAUGE
            }
            Sample::Histogram(histogram) => {
                metric.set_histogram(histogram);
                MetricType::HISTOGRAM
            }
        };
        let family = self.0.entry(name.into()).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(name.into());
            family.set_help(help.into());
            family.set_field_type(kind);
            family
        });
        family.mut_metric().push(metric);
    }

    pub fn into_text(self) -> prometheus::Result<String> {
        TextEncoder::new().encode_to_string(&Vec::from_iter(self.0.into_values()))
    }
}
