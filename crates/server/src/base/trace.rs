//! OpenTelemetry spans: which requests get one, under the names of Triton's trace extension.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span as _, SpanKind, TraceContextExt, Tracer as _, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, Span};
use serde::Deserialize;
use tensorferry_protocol::control::TraceValues;
use tensorferry_protocol::{Code, Origin, Result, TraceContext, invalid};

use super::log::Log;
use super::otlp::{self, Collector};
use super::sync::locked;

/// What `--trace-config` says.
#[derive(Debug, Default, Deserialize)]
pub struct Config {
    /// `None` unless the mode is `opentelemetry`.
    collector: Option<Collector>,
    settings: TraceValues,
}

pub struct Tracer {
    provider: Option<(SdkTracerProvider, SdkTracer)>,
    /// Whether any model is traced, which spares all other requests the lock.
    is_on: AtomicBool,
    /// By model. The empty name has those of the server, which a model's own override.
    settings: Mutex<HashMap<String, Settings>>,
}

#[derive(Clone, Copy, Default)]
struct Settings {
    is_on: Option<bool>,
    /// One request in so many begins a trace, or none for zero.
    rate: Option<u64>,
    /// How many more traces may begin, or -1 for any number.
    count: Option<i64>,
    seen: u64,
}

const DEFAULT_RATE: u64 = 1000;

impl Settings {
    fn or(self, other: Self) -> Self {
        let (is_on, rate) = (self.is_on.or(other.is_on), self.rate.or(other.rate));
        Self { is_on, rate, count: self.count.or(other.count), ..self }
    }

    fn set(&mut self, key: &str, values: &[String]) -> Result<()> {
        let unfit = || invalid!("setting '{key}' cannot be {values:?}");
        let is = |level: &str| values.iter().any(|it| it.eq_ignore_ascii_case(level));
        match (key, values) {
            ("trace_level", []) => self.is_on = None,
            ("trace_level", _) if is("TIMESTAMPS") && !is("OFF") => self.is_on = Some(true),
            ("trace_level", [_]) if is("OFF") => self.is_on = Some(false),
            ("trace_level", _) => return Err(invalid!("trace_level must be OFF or TIMESTAMPS")),
            ("trace_rate", []) => self.rate = None,
            ("trace_rate", [rate]) => self.rate = Some(rate.parse().map_err(|_| unfit())?),
            ("trace_count", []) => self.count = None,
            ("trace_count", [count]) => {
                self.count = Some(count.parse().ok().filter(|&it| it >= -1).ok_or_else(unfit)?);
            }
            // It says how often Triton writes its file.
            ("log_frequency", _) => {}
            ("trace_file", _) => {
                let cause = "trace file location can not be updated through network protocol";
                return Err(Code::Unsupported.because(cause));
            }
            _ => return Err(unfit()),
        }
        Ok(())
    }
}

impl Tracer {
    pub fn new(config: &Config, log: &Arc<Log>) -> Result<Self, String> {
        let provider = config.collector.as_ref().map(|it| otlp::provider(it, log.clone()));
        let provider = provider.transpose().map_err(|cause| format!("--trace-config: {cause}"))?;
        let provider = provider.map(|it| (it.clone(), it.tracer("tensorferry")));
        let tracer = Self { provider, is_on: AtomicBool::new(false), settings: Mutex::default() };
        tracer.change("", &config.settings).map_err(|cause| format!("--trace-config: {cause}"))?;
        Ok(tracer)
    }

    /// Makes all of the changes or none, for a model or with no name for the server. Returns the
    /// settings that then apply.
    pub fn change(&self, model: &str, changes: &TraceValues) -> Result<TraceValues> {
        let mut all = locked(&self.settings);
        let mut own = all.get(model).copied().unwrap_or_default();
        changes.iter().try_for_each(|(key, values)| own.set(key, values))?;
        if own.is_on == Some(true) && self.provider.is_none() {
            return Err(invalid!("tracing needs the flag --trace-config mode=opentelemetry"));
        }
        all.insert(model.into(), own);
        self.is_on.store(all.values().any(|it| it.is_on == Some(true)), Relaxed);
        let Settings { is_on, rate, count, .. } = own.or(all[""]);
        let values = [
            ("trace_level", if is_on == Some(true) { "TIMESTAMPS" } else { "OFF" }.into()),
            ("trace_rate", rate.unwrap_or(DEFAULT_RATE).to_string()),
            ("trace_count", count.unwrap_or(-1).to_string()),
            ("trace_mode", "opentelemetry".into()),
        ];
        Ok(values.map(|(key, value)| (key.into(), vec![value])).into())
    }

    /// The context for a request from outside, if it is to be traced. `header` looks in what its
    /// client sent. As in Triton, the rate and the count leave out those that bring a context.
    pub fn sample<'a>(
        &self,
        model: &str,
        header: impl Fn(&str) -> Option<&'a str>,
    ) -> Option<Box<TraceContext>> {
        if !self.is_on.load(Relaxed) {
            return None;
        }
        let all = &mut *locked(&self.settings);
        let own = all.get(model).copied().unwrap_or_default();
        let Settings { is_on, rate, .. } = own.or(all[""]);
        if is_on != Some(true) {
            return None;
        }
        if header("traceparent").is_some() {
            let given = ["traceparent", "tracestate"].into_iter();
            let given = given.filter_map(|name| Some((name.into(), header(name)?.into())));
            let given: TraceContext = given.collect();
            if extract(&given).has_active_span() {
                return Some(given.into());
            }
        }
        let seen = &mut all.get_mut(if own.rate.is_some() { model } else { "" })?.seen;
        *seen += 1;
        if seen.checked_rem(rate.unwrap_or(DEFAULT_RATE)) != Some(0) {
            return None;
        }
        match &mut all.get_mut(if own.count.is_some() { model } else { "" })?.count {
            Some(0) => return None,
            Some(left @ 1..) => *left -= 1,
            _ => {}
        }
        Some(Box::default())
    }

    /// Starts the span of one model's work on a request, and makes `context` that of the span.
    pub fn start(&self, origin: Origin, context: &mut TraceContext) -> Option<Span> {
        let (_, tracer) = self.provider.as_ref()?;
        let attributes = [
            ("model_name", origin.model),
            ("model_version", origin.version),
            ("request_id", origin.request_id),
        ];
        let span = (tracer.span_builder(origin.model.to_owned()).with_kind(SpanKind::Server))
            .with_attributes(attributes.map(|(key, value)| KeyValue::new(key, value.to_owned())))
            .start_with_context(tracer, &extract(context));
        let inner = Context::new().with_remote_span_context(span.span_context().clone());
        TraceContextPropagator::new().inject_context(&inner, context);
        context.retain(|_, value| !value.is_empty());
        Some(span)
    }

    /// Sends the spans that are waiting, unless the collector is slow.
    pub fn close(&self) {
        if let Some((provider, _)) = &self.provider {
            let _ = provider.shutdown_with_timeout(otlp::CLOSE_TIMEOUT);
        }
    }
}

fn extract(context: &TraceContext) -> Context {
    TraceContextPropagator::new().extract_with_context(&Context::new(), context)
}
