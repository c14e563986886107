//! Statistics, and metrics for Prometheus under Triton's names and our own.
//!
//! A request only adds to its model's [`Counters`]. The rest is worked out when someone asks.

pub mod counters;
pub mod custom;
pub mod machine;
pub mod page;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tensorferry_protocol::schema::ModelStatisticsResponse;
use tensorferry_protocol::{Code, Result, invalid};

use self::custom::CustomMetrics;
use self::machine::Machine;
use self::page::Page;
use self::page::Sample::{Counter, Gauge};
use crate::model::Model;
use crate::model::share::Usage;
use crate::run::Context;

#[derive(Default)]
pub struct Metrics {
    pub custom: Arc<CustomMetrics>,
    machine: Machine,
    failed_loads: AtomicU64,
    pub open_connections: AtomicU64,
    pub dropped_connections: AtomicU64,
}

impl Metrics {
    pub fn count_failed_load(&self) {
        self.failed_loads.fetch_add(1, Relaxed);
    }
}

/// An empty `name` means every model, and an empty `version` every version.
pub fn statistics(context: &Context, name: &str, version: &str) -> Result<ModelStatisticsResponse> {
    let mut models = context.repository.models(Some(name).filter(|it| !it.is_empty()));
    if !name.is_empty() {
        if models.is_empty() {
            return Err(invalid!("requested model '{name}' is not available"));
        }
        models.retain(|model| version.is_empty() || model.version == version);
        if models.is_empty() {
            return Err(invalid!("requested model version is not available for model '{name}'"));
        }
    }
    let of = |it: &Arc<Model>| it.counters.totals().statistics(&it.signature.model, &it.version);
    Ok(ModelStatisticsResponse { model_stats: models.iter().map(of).collect() })
}

/// What `/metrics` says.
pub fn text(context: &Context) -> Result<String> {
    let (metrics, mut page) = (&context.metrics, Page::default());
    let usage = Usage::measure(context).unwrap_or_default();
    context.repository.models(None).iter().for_each(|model| report(model, &usage, &mut page));
    let arena = context.arena.stats().map_err(|error| Code::Internal.because(error))?;
    let failed_loads = metrics.failed_loads.load(Relaxed);
    let [open, dropped] =
        [&metrics.open_connections, &metrics.dropped_connections].map(|it| it.load(Relaxed) as f64);
    let buffered = context.budget.meter.total() as f64;
    for (name, help, sample) in [
        ("arena_live_bytes", "Tensors that are held or queued", Gauge(arena.live_bytes as f64)),
        ("arena_reserved_bytes", "Memory that the arena has", Gauge(arena.reserved_bytes as f64)),
        ("arena_members", "The server and its workers", Gauge(arena.members as f64)),
        ("copied_bytes_total", "Tensor bytes copied so far", Counter(arena.copied_bytes as f64)),
        ("load_failures_total", "Loads and reloads that failed", Counter(failed_loads as f64)),
        ("buffered_bytes", "Requests and responses on the server's heap", Gauge(buffered)),
        ("connections", "Open connections", Gauge(open)),
        ("dropped_connections_total", "Connections closed at the limit", Counter(dropped)),
    ] {
        page.add(&format!("tensorferry_{name}"), help, &[], sample);
    }
    if context.options.allow_cpu_metrics {
        metrics.machine.report(&mut page);
    }
    metrics.custom.report(&mut page);
    page.into_text().map_err(|error| Code::Internal.because(error))
}

fn report(model: &Model, usage: &Usage, page: &mut Page) {
    let (totals, labels) = (
        model.counters.totals(),
        [("model", &*model.signature.model), ("version", &*model.version)],
    );
    for (name, help, count) in [
        ("request_success", "Requests that succeeded", totals.successes.count),
        ("count", "Batch sizes of successful requests", totals.inferences),
        ("exec_count", "Calls of execute", totals.executions()),
        ("request_duration_us", "Time that successful requests took", totals.successes.ns / 1000),
        ("queue_duration_us", "Time that requests waited for a worker", totals.queue.ns / 1000),
        (
            "compute_infer_duration_us",
            "Time that requests spent in a worker",
            totals.compute.ns / 1000,
        ),
        ("compute_input_duration_us", "Zero: it is counted in compute_infer", 0),
        ("compute_output_duration_us", "Zero: it is counted in compute_infer", 0),
    ] {
        page.add(&format!("nv_inference_{name}"), help, &labels, Counter(count as f64));
    }
    for (reason, count) in [
        ("BACKEND", totals.failed()),
        ("CANCELED", totals.cancelled),
        ("OTHER", 0),
        ("REJECTED", totals.rejected),
    ] {
        let labels = [labels[0], ("reason", reason), labels[1]];
        page.add(
            "nv_inference_request_failure",
            "Requests that failed",
            &labels,
            Counter(count as f64),
        );
    }
    let pending = Gauge(model.scheduler.pending() as f64);
    page.add(
        "nv_inference_pending_request_count",
        "Requests that no worker has begun",
        &labels,
        pending,
    );
    let held = Gauge(usage.of(model) as f64);
    page.add("tensorferry_model_arena_bytes", "What it holds of the arena", &labels, held);
    let refusals = Counter(model.counters.memory_refusals.load(Relaxed) as f64);
    page.add("tensorferry_memory_refusals_total", "Requests past its share", &labels, refusals);
    let restarts = Counter(model.counters.restarts.load(Relaxed) as f64);
    page.add(
        "tensorferry_worker_restarts_total",
        "Tries to replace a dead worker",
        &labels,
        restarts,
    );
}
