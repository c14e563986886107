//! One request as its client sees it: a stream of events, of which exactly one is the last.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use tensorferry::Arena;
use tensorferry_protocol::{Code, Failure, Origin, Request, Response, Result, invalid};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::Model;
use super::delivery::Deliveries;
use super::share::host_bytes;
use crate::base::memory::Charge;
use crate::pipeline::deadlock::Location;
use crate::pipeline::ensemble::Run;
use crate::scheduler::ordering::OrderSlot;
use crate::stats::counters::RequestOutcome;
use crate::wire::payload::{INLINE_BYTES, Payload};

/// A client that reads slowly sends credit this often, which shows that it has not stopped.
pub const CREDIT_INTERVAL: Duration = Duration::from_secs(1);

/// A response, the end of a request, or both.
pub struct Event<D = Bytes> {
    /// `None` for an end that comes with no response.
    pub outcome: Option<Result<Response<D>>>,
    /// Whether the request has ended.
    pub last: bool,
    /// What the worker is owed once the client has taken it.
    pub cost: usize,
}

enum Message {
    /// With its model's charge for the outputs.
    Event(Box<Event<Payload>>, Charge),
    /// The end of a request that never reached its model. The metrics count it apart.
    Rejection(Box<Failure>),
}

/// The scheduler's end of a [`Call`]. The channel is bounded by the worker's window.
#[derive(Clone)]
pub struct Caller {
    events: UnboundedSender<Message>,
    pub wants_all_outputs: bool,
    /// If its response must not overtake others.
    pub slot: Option<Arc<OrderSlot>>,
}

impl Caller {
    pub fn send(&self, event: Event<Payload>) {
        self.send_charged(event, Charge::default());
    }

    pub fn send_charged(&self, event: Event<Payload>, charge: Charge) {
        self.post(Message::Event(Box::new(event), charge));
    }

    pub fn reject(self, failure: Failure) {
        self.post(Message::Rejection(Box::new(failure)));
    }

    fn post(&self, message: Message) {
        let Some(slot) = &self.slot else { return drop(self.events.send(message)) };
        let events = self.events.clone();
        slot.hold(move || drop(events.send(message)));
    }

    pub fn fail(self, failure: Failure) {
        self.send(Event { outcome: Some(Err(failure)), last: true, cost: 0 });
    }

    pub fn has_left(&self) -> bool {
        self.events.is_closed()
    }
}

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

/// Dropping it before its last event cancels the request.
pub struct Call<D = Bytes> {
    model: Arc<Model>,
    request_id: String,
    handler: Handler,
    deliveries: Option<Deliveries>,
    batch_size: usize,
    since: Instant,
    events: UnboundedReceiver<Message>,
    owed: usize,
    credited: Instant,
    failed: bool,
    ended: bool,
    form: PhantomData<fn() -> D>,
}

/// Who works on a request.
enum Handler {
    /// The model's, which knows it by this number.
    Scheduler(u64),
    Ensemble(Run),
}

/// What a request holds of the arena and of the heap until a worker begins it.
fn charges(model: &Model, request: &Request<Payload>) -> Result<[Charge; 2]> {
    let inline = request.inputs.iter().filter(|input| matches!(input.data, Payload::Inline(_)));
    let heap = inline.map(|input| input.data.nbytes()).sum::<usize>()
        + postcard::experimental::serialized_size(&(
            &request.id,
            &request.parameters,
            &request.correlation_id,
            &request.outputs,
        ))
        .unwrap_or(0);
    model.check_heap(heap)?;
    Ok([model.share.charge(host_bytes(&request.inputs)), model.charge_heap(heap)])
}

impl<D: OutputFormat> Call<D> {
    /// `request` has been admitted by the model's signature.
    pub(crate) fn start(model: Arc<Model>, mut request: Request<Payload>) -> Result<Self> {
        let model = model.holder_of_sequence(&request);
        let deliveries =
            request.extras.take().map(|it| Deliveries::new(it.outputs, &model.context.regions));
        let deliveries = deliveries.transpose()?;
        let (sender, events) = mpsc::unbounded_channel();
        let caller =
            Caller { events: sender, wants_all_outputs: request.outputs.is_empty(), slot: None };
        let (request_id, batch_size) = (request.id.clone(), model.signature.batch_size(&request));
        let since = Instant::now();
        let submitted = match &model.ensemble {
            Some(ensemble) => Ok(Handler::Ensemble(Run::start(&model, ensemble, request, caller))),
            None => charges(&model, &request)
                .and_then(|charges| model.scheduler.submit(request, caller, charges))
                .map(Handler::Scheduler),
        };
        let handler =
            submitted.inspect_err(|_| model.counters.count(RequestOutcome::Rejected, since))?;
        Ok(Self {
            model,
            request_id,
            handler,
            deliveries,
            batch_size,
            since,
            events,
            owed: 0,
            credited: since,
            failed: false,
            ended: false,
            form: PhantomData,
        })
    }

    pub(crate) fn location(&self) -> Arc<Location> {
        match &self.handler {
            Handler::Scheduler(number) => {
                Location::Model(Arc::downgrade(&self.model), *number).into()
            }
            Handler::Ensemble(run) => run.location.clone(),
        }
    }

    /// For a response that has been encoded on the heap, until it is written.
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
                Some(Message::Event(event, charge)) => (*event, charge, RequestOutcome::Failed),
                Some(Message::Rejection(failure)) => {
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
            D::of(response, &self.model.context.arena, charge)
        };
        let event = Event { outcome: outcome.map(|it| it.and_then(in_form)), last, cost };
        self.failed |= matches!(event.outcome, Some(Err(_)));
        self.ended = event.last;
        self.owed += event.cost;
        if event.last {
            let ending =
                if self.failed { if_failed } else { RequestOutcome::Served(self.batch_size) };
            self.model.counters.count(ending, self.since);
        } else if self.owed >= self.model.context.options.stream_buffer_size / 4
            || self.credited.elapsed() > CREDIT_INTERVAL
        {
            match &self.handler {
                Handler::Scheduler(number) => self.model.scheduler.credit(*number, self.owed),
                Handler::Ensemble(run) => run.window.credit(self.owed),
            }
            (self.owed, self.credited) = (0, Instant::now());
        }
        Poll::Ready(Some(event))
    }
}

impl<D> Drop for Call<D> {
    fn drop(&mut self) {
        if !self.ended {
            // First, so that a request taken back from a dead worker is seen to have been left.
            self.events.close();
            if let Handler::Scheduler(number) = self.handler {
                self.model.scheduler.cancel(number);
            }
            let ending =
                if self.failed { RequestOutcome::Failed } else { RequestOutcome::Cancelled };
            self.model.counters.count(ending, self.since);
        }
    }
}
