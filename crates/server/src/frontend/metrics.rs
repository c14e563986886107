//! The metrics port's pages: one that Prometheus scrapes, under Triton's names and our own, and
//! one for `tensorferry top`.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde_json::{Value, json};
use tensorferry_protocol::{Code, Result};

use crate::base::cache::Cache;
use crate::model::{Model, Usage};
use crate::service::Service;
use crate::stats::counters::FIRST_RESPONSE;
use crate::stats::latency::WINDOW;
use crate::stats::machine::memory_of;
use crate::stats::page::Sample::{self, Counter, Gauge, Histogram};
use crate::stats::{Latency, Page, Totals};

/// `top` shows the quantiles of the last 10 to 20 seconds.
const TOP_WINDOW: Duration = Duration::from_secs(20);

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
    if let Some(cache) = &shared.cache {
        report_cache(cache, &mut page);
    }
    if shared.options.allow_cpu_metrics {
        metrics.machine.report_cpu(&mut page);
    }
    if shared.options.allow_gpu_metrics {
        metrics.machine.report_gpus(&mut page);
    }
    metrics.custom.report(&mut page);
    page.into_text().map_err(|error| Code::Internal.because(error))
}

fn report_cache(cache: &Cache, page: &mut Page) {
    let it = cache.counts();
    for (name, help, sample) in [
        ("num_entries", "Responses in the cache", Gauge(it.entries as f64)),
        ("num_lookups", "Requests that were looked for", Counter((it.hits + it.misses) as f64)),
        ("num_hits", "Requests that were found", Counter(it.hits as f64)),
        ("num_misses", "Requests that were not found", Counter(it.misses as f64)),
        ("num_evictions", "Responses that made room for others", Counter(it.evictions as f64)),
        ("util", "How full it is, 0 to 1", Gauge(it.bytes as f64 / cache.capacity as f64)),
    ] {
        page.add(&format!("nv_cache_{name}"), help, &[], sample);
    }
}

fn report(model: &Model, usage: &Usage, page: &mut Page) {
    let labels = [("model", &*model.signature.model), ("version", &*model.version)];
    let (counters, pending) = (&model.counters, model.scheduler().map_or(0, |it| it.pending()));
    let [refusals, restarts] =
        [&counters.memory_refusals, &counters.restarts].map(|it| Counter(it.load(Relaxed) as f64));
    let totals = counters.totals();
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
    let mut add = |name: &str, help: &str, sample: Sample| page.add(name, help, &labels, sample);
    add(
        "nv_inference_request_success",
        "Requests that succeeded",
        Counter(totals.successes.total.count as f64),
    );
    add(
        "nv_inference_count",
        "Batch sizes of successful requests",
        Counter(totals.inferences as f64),
    );
    add("nv_inference_exec_count", "Calls of execute", Counter(totals.executions() as f64));
    add(
        "nv_inference_pending_request_count",
        "Requests that no worker has begun",
        Gauge(pending as f64),
    );
    add(
        "tensorferry_model_arena_bytes",
        "What it holds of the arena",
        Gauge(usage.of(model) as f64),
    );
    add("tensorferry_memory_refusals_total", "Requests past its share", refusals);
    add("tensorferry_worker_restarts_total", "Tries to replace a dead worker", restarts);
    report_latencies(model, &totals, &mut add);
}

fn report_latencies(model: &Model, totals: &Totals, add: &mut impl FnMut(&str, &str, Sample)) {
    let (options, unused) = (&model.shared.options, Latency::default());
    let microseconds = |latency: &Latency| (latency.total.ns / 1000) as f64;
    let shares = &options.summary_quantiles;
    let summary = |latency: &Latency| {
        let times = latency.quantiles(shares, WINDOW).into_iter().map(|it| (it * 1e6).round());
        let quantiles = shares.iter().copied().zip(times).collect();
        Sample::Summary { count: latency.total.count, sum: microseconds(latency), quantiles }
    };
    for (name, help, latency) in [
        ("request", "Time that successful requests took", &totals.successes),
        ("queue", "Time that requests waited for a worker", &totals.queue),
        ("compute_infer", "Time that requests spent in a worker", &totals.compute),
        ("compute_input", "Nothing: it is counted in compute_infer", &unused),
        ("compute_output", "Nothing: it is counted in compute_infer", &unused),
    ] {
        if options.counter_latencies {
            add(&format!("nv_inference_{name}_duration_us"), help, Counter(microseconds(latency)));
        }
        if !shares.is_empty() {
            add(&format!("nv_inference_{name}_summary_us"), help, summary(latency));
        }
        if let Some(histogram) = &latency.histogram {
            let name = name.trim_end_matches("_infer");
            add(&format!("tensorferry_{name}_duration_seconds"), help, Histogram(histogram));
        }
    }
    if let Some(histogram) = &totals.first_response {
        add(FIRST_RESPONSE, "Time until a stream's first response", Histogram(histogram));
    }
    let cached = [("hit", "hits", &totals.hits), ("miss", "misses", &totals.misses)];
    for (one, many, latency) in cached.into_iter().filter(|_| model.cache.is_some()) {
        let (count, help) = (latency.total.count as f64, &format!("Microseconds that {many} took"));
        add(
            &format!("nv_cache_num_{many}_per_model"),
            &format!("The cache's {many}"),
            Counter(count),
        );
        if options.counter_latencies {
            add(
                &format!("nv_cache_{one}_duration_per_model"),
                help,
                Counter(microseconds(latency)),
            );
        }
        if !shares.is_empty() {
            add(&format!("nv_cache_{one}_summary_us"), help, summary(latency));
        }
    }
}

/// What `/top` says. Measuring the workers' memory is too slow for every scrape.
pub fn top(service: &Service) -> Result<String> {
    let row = |model: &Model| {
        let scheduler = model.scheduler();
        let pids = scheduler.map(|it| it.pids()).unwrap_or_default();
        let memory: u64 = pids.iter().copied().filter_map(memory_of).sum();
        let (queued, totals) = (scheduler.map_or(0, |it| it.pending()), model.counters.totals());
        let quantiles = totals.successes.quantiles(&[0.5, 0.99], TOP_WINDOW);
        json!({
            "name": model.signature.model,
            "version": model.version,
            "successes": totals.successes.total.count,
            "failures": totals.failures.total.count,
            "executions": totals.executions(),
            "executed_items": totals.batches.iter().map(|(&size, it)| size as u64 * it.total.count).sum::<u64>(),
            "p50_seconds": quantiles[0],
            "p99_seconds": quantiles[1],
            "queued": queued,
            "pids": pids,
            "memory_bytes": memory,
        })
    };
    let models: Value = service.loaded_models().iter().map(|it| row(it)).collect();
    Ok(json!({ "models": models }).to_string())
}
