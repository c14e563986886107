//! Statistics, and metrics for Prometheus under Triton's names and our own.
//!
//! A request only adds to its model's [`Counters`]. The rest is worked out when someone asks.

pub mod counters;
pub mod custom;
pub mod latency;
pub mod machine;
pub mod page;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

pub use self::counters::{Counters, RequestOutcome, Totals};
pub use self::custom::{CustomMetrics, MetricHandles};
pub use self::latency::Latency;
use self::machine::Machine;
pub use self::page::Page;

/// The figures that belong to no one model.
#[derive(Default)]
pub struct Metrics {
    pub custom: Arc<CustomMetrics>,
    pub machine: Machine,
    pub failed_loads: AtomicU64,
    pub open_connections: AtomicU64,
    pub dropped_connections: AtomicU64,
}
