//! What is recorded of one request: its counts, its span, and its lines in a verbose log.

use std::sync::{Arc, OnceLock};
use std::time::{Instant, SystemTime};

use opentelemetry::trace::{Span as _, Status};
use opentelemetry_sdk::trace::Span;
use tensorferry_protocol::Request;

use super::Model;
use crate::base::Level;
use crate::scheduler::Caller;
use crate::stats::RequestOutcome;
use crate::wire::Payload;

pub struct Record {
    pub request_id: String,
    pub since: Instant,
    /// With the time at which a worker began the request.
    span: Option<Box<(Span, Arc<OnceLock<SystemTime>>)>>,
}

impl Record {
    /// If the request is traced, it becomes part of a new span.
    pub fn begin(model: &Model, request: &mut Request<Payload>, caller: &mut Caller) -> Self {
        let (shared, origin) = (&model.shared, model.origin(&request.id));
        if shared.log.is_verbose() {
            let inputs = request
                .inputs
                .iter()
                .map(|it| format!("{} {} {:?}", it.name, it.datatype, it.shape));
            let (request, inputs) =
                (describe(model, &request.id), Vec::from_iter(inputs).join(", "));
            shared.log.write(Level::Verbose, format_args!("{request} has the inputs: {inputs}"));
        }
        let span = request.trace.as_mut().and_then(|context| shared.tracer.start(origin, context));
        let span = span.map(|span| Box::new((span, caller.begun.get_or_insert_default().clone())));
        Self { request_id: request.id.clone(), since: Instant::now(), span }
    }

    /// `error` is the first that the request met.
    pub fn end(&mut self, model: &Model, outcome: RequestOutcome, error: Option<&str>) {
        model.counters.count(outcome, self.since);
        if model.shared.log.is_verbose() {
            let (request, took) = (describe(model, &self.request_id), self.since.elapsed());
            let how = error.map_or("succeeded".into(), |error| format!("failed: {error}"));
            model
                .shared
                .log
                .write(Level::Verbose, format_args!("{request} took {took:.1?} and {how}"));
        }
        let Some((mut span, begun)) = self.span.take().map(|it| *it) else { return };
        if let Some(&time) = begun.get() {
            span.add_event_with_timestamp("COMPUTE_START", time, Vec::new());
        }
        if matches!(outcome, RequestOutcome::Cached) {
            span.add_event("CACHE_HIT", Vec::new());
        }
        if let Some(error) = error {
            span.set_status(Status::error(format!("{error:.1024}")));
        }
        span.end();
    }
}

fn describe(model: &Model, id: &str) -> String {
    let id = if id.is_empty() { "a request".into() } else { format!("request '{id:.256}'") };
    format!("{id} to '{}' version {}", model.signature.model, model.version)
}
