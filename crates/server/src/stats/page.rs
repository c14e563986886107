//! The text that Prometheus scrapes.

use std::collections::BTreeMap;

use prometheus::TextEncoder;
use prometheus::proto::{
    self, Bucket, Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType, Quantile, Summary,
};

use super::latency::Histogram;

pub enum Sample<'a> {
    Counter(f64),
    Gauge(f64),
    Histogram(&'a Histogram),
    Summary { count: u64, sum: f64, quantiles: Vec<(f64, f64)> },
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
                metric.set_histogram(cumulative(histogram));
                MetricType::HISTOGRAM
            }
            Sample::Summary { count, sum, quantiles } => {
                let quantile = |(share, value)| {
                    let mut quantile = Quantile::default();
                    quantile.set_quantile(share);
                    quantile.set_value(value);
                    quantile
                };
                let mut summary = Summary::default();
                summary.set_sample_count(count);
                summary.set_sample_sum(sum);
                summary.set_quantile(quantiles.into_iter().map(quantile).collect());
                metric.set_summary(summary);
                MetricType::SUMMARY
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

fn cumulative(Histogram { bounds, counts, sum }: &Histogram) -> proto::Histogram {
    let bucket = |so_far: &mut u64, (&bound, count): (&f64, &u64)| {
        *so_far += count;
        let mut bucket = Bucket::default();
        bucket.set_upper_bound(bound);
        bucket.set_cumulative_count(*so_far);
        Some(bucket)
    };
    let mut histogram = proto::Histogram::default();
    histogram.set_sample_sum(*sum);
    histogram.set_sample_count(counts.iter().sum());
    histogram.set_bucket(bounds.iter().zip(counts).scan(0, bucket).collect());
    histogram
}
