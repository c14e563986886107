//! The page that Prometheus scrapes, under Triton's names and our own.

use std::sync::atomic::Ordering::Relaxed;

use tensorferry_protocol::{Code, Result};

use crate::model::{Model, Usage};
use crate::service::Service;
use crate::stats::Page;
use crate::stats::page::Sample::{Counter, Gauge};

/// What `/metrics` says.
pub fn text(service: &Service) -> Result<String> {
    let (shared, metrics, mut page) = (&service.shared, &service.metrics, Page::default());
    let usage = Usage::measure(shared).unwrap_or_default();
    for model in service.loaded_models() {
        report(&model, &usage, &mut page);
    }
    let arena = shared.arena.stats().map_err(|error| Code::Internal.because(error))?;
    let failed_loads = metrics.failed_loads.load(Relaxed);
    let [open, dropped] =
        [&metrics.open_connections, &metrics.dropped_connections].map(|it| it.load(Relaxed) as f64);
    let buffered = shared.budget.meter.total() as f64;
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
    if shared.options.allow_cpu_metrics {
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
    let pending = Gauge(model.scheduler().map_or(0, |it| it.pending()) as f64);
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
