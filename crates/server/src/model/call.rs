//! One request as its client sees it: a stream of events, of which exactly one is the last.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use tensorferry::Arena;
use tensorferry_protocol::{Code, Origin, Request, Response, Result, invalid};
use tokio::sync::mpsc::UnboundedReceiver;

use super::Model;
use super::delivery::Deliveries;
use super::executor::{Location, Submitted};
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
            last.data = charge.attach(std::mem::take(&mut last.data));
        }
        Ok(Response { parameters: response.parameters, outputs })
    }
}

/// A request that has been started. Dropping it before its last event cancels the request.
pub struct Call<D = Bytes> {
    model: Arc<Model>,
    request_id: String,
    submitted: Submitted,
    deliveries: Option<Deliveries>,
    batch_size: usize,
    since: Instant,
    events: UnboundedReceiver<CallerMessage>,
    owed: CreditOwed,
    failed: bool,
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
        let (caller, events) = Caller::new(request.outputs.is_empty());
        let (request_id, batch_size) = (request.id.clone(), model.signature.batch_size(&request));
        let since = Instant::now();
        let submitted = model.executor.submit(&model, request, caller);
        let submitted =
            submitted.inspect_err(|_| model.counters.count(RequestOutcome::Rejected, since))?;
        Ok(Self {
            model,
            request_id,
            submitted,
            deliveries,
            batch_size,
            since,
            events,
            owed: CreditOwed::new(since),
            failed: false,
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
        }
    }

    fn credit(&self, cost: usize) {
        match &self.submitted {
            Submitted::Scheduled(number) => {
                _ = self.model.scheduler().inspect(|it| it.credit(*number, cost))
            }
            Submitted::Task { window, .. } => window.credit(cost),
        }
    }

    /// Charges a response that has been encoded on the heap, until it is written.
    pub(crate) fn charge_heap(&self, len: usize) -> Charge {
        self.model.charge_heap(len)
    }

    pub(crate) fn origin(&self) -> Origin<'_> {
        self.model.origin(&self.request_id)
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
        let (Event { outcome, last, cost }, charge, if_failed) =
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
        let in_form = |mut response| {
            if let Some(deliveries) = &self.deliveries {
                response = deliveries.make(response, &self.model)?;
            }
            D::of(response, &self.model.shared.arena, charge)
        };
        let event = Event { outcome: outcome.map(|it| it.and_then(in_form)), last, cost };
        self.failed |= matches!(event.outcome, Some(Err(_)));
        self.ended = event.last;

        if event.last {
            let outcome =
                if self.failed { if_failed } else { RequestOutcome::Served(self.batch_size) };
            self.model.counters.count(outcome, self.since);
        } else {
            let window = self.model.shared.options.stream_buffer_size;
            if let Some(cost) = self.owed.add(event.cost, window, Instant::now()) {
                self.credit(cost);
            }
        }
        Poll::Ready(Some(event))
    }
}

impl<D> Drop for Call<D> {
    fn drop(&mut self) {
        if self.model.shared.options.model_control_mode == Mode::OnDemand {
            *locked(&self.model.last_used) = self.model.shared.clock.now();
        }
        if !self.ended {
            // First, so that a request taken back from a dead worker is seen to have been left.
            self.events.close();
            if let (Submitted::Scheduled(number), Some(scheduler)) =
                (&self.submitted, self.model.scheduler())
            {
                scheduler.cancel(*number);
            }
            let outcome =
                if self.failed { RequestOutcome::Failed } else { RequestOutcome::Cancelled };
            self.model.counters.count(outcome, self.since);
        }
    }
}
