//! One request as its client sees it: a stream of events, of which exactly one is the last.

use std::marker::PhantomData;
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use tensorferry::Arena;
use tensorferry_protocol::{Code, Origin, Request, Response, Result, invalid};
use tokio::sync::mpsc::UnboundedReceiver;

use super::Model;
use super::cached::Lookup;
use super::delivery::Deliveries;
use super::executor::{Location, Submitted};
use super::record::Record;
use crate::base::cache::Key;
use crate::base::{Charge, CreditOwed, Mode, locked};
use crate::scheduler::{Caller, CallerMessage, Event};
use crate::stats::RequestOutcome;
use crate::wire::{INLINE_BYTES, Payload};

/// The form in which a client takes outputs: [`Bytes`] for the network, or [`Payload`], as the
/// model left them.
pub trait OutputFormat: Sized {
    fn of(response: Response<Payload>, arena: &Arena, charge: Charge) -> Result<Response<Self>>;
}

impl OutputFormat for Payload {
    fn of(response: Response<Payload>, _: &Arena, _: Charge) -> Result<Response<Self>> {
        Ok(response)
    }
}

impl OutputFormat for Bytes {
    fn of(response: Response<Payload>, arena: &Arena, charge: Charge) -> Result<Response<Self>> {
        let outputs = response.outputs.into_iter().map(|it| it.try_map(|it| it.into_bytes(arena)));
        let mut outputs = outputs.collect::<Result<Vec<_>>>()?;
        // Outputs are written in order, so the last large one is the last to leave the arena.
        if let Some(last) = outputs.iter_mut().rfind(|output| output.data.len() > INLINE_BYTES) {
            last.data = charge.attach(mem::take(&mut last.data));
        }
        Ok(Response { parameters: response.parameters, outputs })
    }
}

/// A request that has been started. Dropping it before its last event cancels the request.
pub struct Call<D = Bytes> {
    model: Arc<Model>,
    record: Record,
    submitted: Submitted,
    deliveries: Option<Deliveries>,
    /// How it counts if it succeeds.
    success: RequestOutcome,
    /// Where its response goes in the cache, and how long it took to look there.
    miss: Option<Box<(Key, Duration)>>,
    events: UnboundedReceiver<CallerMessage>,
    owed: CreditOwed,
    has_responded: bool,
    /// The first error among its events.
    error: Option<String>,
    ended: bool,
    form: PhantomData<fn() -> D>,
}

impl<D: OutputFormat> Call<D> {
    /// `request` has been admitted by the model's signature.
    pub(crate) fn start(model: Arc<Model>, mut request: Request<Payload>) -> Result<Self> {
        let model = model.holder_of_sequence(&request);
        let deliveries =
            request.extras.take().map(|it| Deliveries::new(it.outputs, &model.regions));
        let deliveries = deliveries.transpose()?;
        let (mut caller, events) = Caller::new(request.outputs.is_empty());
        let mut record = Record::begin(&model, &mut request, &mut caller);
        let (mut success, mut miss) =
            (RequestOutcome::Served(model.signature.batch_size(&request)), None);
        let submit = || {
            let lookup =
                model.cache.as_ref().map(|it| it.look_up(&mut request, &model.shared.arena));
            match lookup.transpose()?.flatten() {
                Some(Lookup::Hit(response, took)) => {
                    model.counters.totals().hits.add(took, record.since);
                    caller.send(Event { outcome: Some(Ok(response)), last: true, cost: 0 });
                    success = RequestOutcome::Cached;
                    return Ok(Submitted::Answered);
                }
                Some(Lookup::Miss(key, took)) => miss = Some(Box::new((key, took))),
                None => {}
            }
            model.executor.submit(&model, request, caller)
        };
        let submitted = submit().inspect_err(|failure| {
            record.end(&model, RequestOutcome::Rejected, Some(&failure.message));
        })?;
        Ok(Self {
            owed: CreditOwed::new(record.since),
            model,
            record,
            submitted,
            deliveries,
            success,
            miss,
            events,
            has_responded: false,
            error: None,
            ended: false,
            form: PhantomData,
        })
    }

    pub(crate) fn location(&self) -> Arc<Location> {
        match &self.submitted {
            Submitted::Scheduled(number) => {
                Location::Model(Arc::downgrade(&self.model), *number).into()
            }
            Submitted::Task { location, .. } => location.clone(),
            Submitted::Answered => Location::Steps(<_>::default()).into(),
        }
    }

    fn credit(&self, cost: usize) {
        match &self.submitted {
            Submitted::Scheduled(number) => {
                _ = self.model.scheduler().inspect(|it| it.credit(*number, cost))
            }
            Submitted::Task { window, .. } => window.credit(cost),
            Submitted::Answered => {}
        }
    }

    /// Takes note of a response as the model gave it.
    fn note_response(&mut self, response: &mut Response<Payload>) {
        let Model { shared, counters, cache, signature, .. } = &*self.model;
        if signature.decoupled && !mem::replace(&mut self.has_responded, true) {
            counters.responded(self.record.since);
        }
        if let (Some(cache), Some(miss)) = (cache, self.miss.take()) {
            let started = Instant::now();
            cache.insert(miss.0, response, &shared.arena);
            counters.totals().misses.add(miss.1 + started.elapsed(), started);
        }
    }

    /// Ends the request as a success, though the model may have more to say.
    pub(crate) fn stop(&mut self) {
        if !mem::replace(&mut self.ended, true) {
            self.cancel();
            self.record.end(&self.model, self.success, None);
        }
    }

    /// Charges a response that has been encoded on the heap, until it is written.
    pub(crate) fn charge_heap(&self, len: usize) -> Charge {
        self.model.charge_heap(len)
    }

    pub(crate) fn origin(&self) -> Origin<'_> {
        self.model.origin(&self.record.request_id)
    }

    /// The response of a request that must have exactly one.
    pub async fn only_response(&mut self) -> Result<Response<D>> {
        let miscounted = || {
            invalid!(
                "generate expects model to produce exactly 1 response, use generate stream for \
                 model that generates various number of responses"
            )
        };
        let mut only = None;
        while let Some(event) = self.next().await {
            if let Some(outcome) = event.outcome
                && only.replace(outcome?).is_some()
            {
                return Err(miscounted());
            }
        }
        only.ok_or_else(miscounted)
    }
}

impl<D: OutputFormat> Stream for Call<D> {
    type Item = Event<D>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Event<D>>> {
        if self.ended {
            return Poll::Ready(None);
        }
        let end = |failure| Event { outcome: Some(Err(failure)), last: true, cost: 0 };
        let (Event { mut outcome, last, cost }, charge, if_failed) =
            match ready!(self.events.poll_recv(context)) {
                Some(CallerMessage::Event(event, charge)) => {
                    (*event, charge, RequestOutcome::Failed)
                }
                Some(CallerMessage::Rejection(failure)) => {
                    (end(*failure), Charge::default(), RequestOutcome::Rejected)
                }
                None => (
                    end(Code::Internal.because("the server lost track of the request")),
                    Charge::default(),
                    RequestOutcome::Failed,
                ),
            };
        if let Some(Ok(response)) = &mut outcome {
            self.note_response(response);
        }
        let in_form = |mut response| {
            if let Some(deliveries) = &self.deliveries {
                response = deliveries.make(response, &self.model)?;
            }
            D::of(response, &self.model.shared.arena, charge)
        };
        let event = Event { outcome: outcome.map(|it| it.and_then(in_form)), last, cost };
        let Self { model, record, error, ended, success, .. } = &mut *self;
        if let Some(Err(failure)) = &event.outcome {
            error.get_or_insert_with(|| failure.message.clone());
        }
        *ended = event.last;

        if event.last {
            record.end(model, if error.is_some() { if_failed } else { *success }, error.as_deref());
        } else {
            let window = self.model.shared.options.stream_buffer_size;
            if let Some(cost) = self.owed.add(event.cost, window, Instant::now()) {
                self.credit(cost);
            }
        }
        Poll::Ready(Some(event))
    }
}

impl<D> Call<D> {
    fn cancel(&mut self) {
        // First, so that a request taken back from a dead worker is seen to have been left.
        self.events.close();
        let submitted = mem::replace(&mut self.submitted, Submitted::Answered);
        if let (Submitted::Scheduled(number), Some(scheduler)) = (submitted, self.model.scheduler())
        {
            scheduler.cancel(number);
        }
    }
}

impl<D> Drop for Call<D> {
    fn drop(&mut self) {
        if self.model.shared.options.model_control_mode == Mode::OnDemand {
            *locked(&self.model.last_used) = self.model.shared.clock.now();
        }
        if !self.ended {
            self.cancel();
            let (outcome, error) = match &self.error {
                Some(error) => (RequestOutcome::Failed, error.as_str()),
                None => (RequestOutcome::Cancelled, "its client left"),
            };
            self.record.end(&self.model, outcome, Some(error));
        }
    }
}
