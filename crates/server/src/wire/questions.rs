//! What a worker asks of the server, from any of its threads and at any step of its life.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The last field of a load or an unload is the asking model's name, if that is being loaded.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Question {
    /// A model's name, and the body of an HTTP request to load it.
    Load(String, String, Option<String>),
    /// A model's name, and whether its steps go too.
    Unload(String, bool, Option<String>),
    /// A model's name and version.
    IsReady(String, String),
    Metric(MetricOp),
}

/// Zero where a question has no result, 0 or 1 for a truth value, and a metric's value as its bits.
pub type QuestionResult = tensorferry_protocol::Result<u64>;

pub type MetricLabels = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum MetricKind {
    Counter,
    Gauge,
    Histogram,
}

/// A float as its bits, since JSON has no infinity.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FloatBits(u64);

/// What a worker says of a metric. The first field is its own number for the family or series.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MetricOp {
    /// A family's name, description and kind. The first description stays.
    Declare(u64, String, String, MetricKind),
    Hold(u64, SeriesDefinition),
    Release(u64),
    Add(u64, FloatBits),
    Set(u64, FloatBits),
    Read(u64),
}

/// The worker has checked that Prometheus takes these names and bounds.
#[derive(Debug, Serialize, Deserialize)]
pub struct SeriesDefinition {
    /// The name of a family that the worker holds.
    pub name: String,
    pub labels: MetricLabels,
    /// The buckets' upper bounds, rising.
    pub bounds: Vec<FloatBits>,
}

impl From<FloatBits> for f64 {
    fn from(FloatBits(bits): FloatBits) -> Self {
        Self::from_bits(bits)
    }
}
