//! `ModelStreamInfer`: any number of requests, and all their responses, on one stream.
//!
//! Nothing here runs unless HTTP/2 has room for a response. So a client that stops reading stops
//! both the senders of its requests and the intake of new ones.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream, SelectAll};
use futures_util::{FutureExt, Stream, StreamExt};
use hyper::HeaderMap;
use tensorferry_protocol::schema::ModelStreamInferResponse;
use tensorferry_protocol::{Failure, Origin, grpc};
use tonic::Status;

use super::inference::{self, Received, Refusal, Started};
use super::messages::Messages;
use super::response_body::{Outgoing, copied_bytes};
use super::status;
use crate::base::Charge;
use crate::service::Service;

/// Intake waits while this many requests of models that are not decoupled are unanswered.
const MAX_IN_ORDER: usize = 256;

/// A message, and the failure that it reports, if it is a model's.
type StreamItem = (Outgoing, Option<Failure>);

pub struct InferStream {
    service: Arc<Service>,
    headers: Arc<HeaderMap>,
    /// `None` once no more requests are taken.
    requests: Option<BoxStream<'static, Result<Received, Status>>>,
    /// The request that waits for its model to load. Later ones must not overtake it.
    starting: Option<BoxFuture<'static, Result<Started, ModelStreamInferResponse>>>,
    draining: BoxFuture<'static, ()>,
    /// Requests of models that are not decoupled. As in Triton, they are answered in order.
    in_order: VecDeque<Started>,
    decoupled: SelectAll<Started>,
    /// The client sent `triton_grpc_error`: a model's error ends the stream, with its status.
    ends_on_error: bool,
    /// How the stream ends, if not well.
    ending: Option<Status>,
}

/// Starts a request, or gives the message that refuses it.
async fn start(
    service: Arc<Service>,
    headers: Arc<HeaderMap>,
    received: Received,
) -> Result<Started, ModelStreamInferResponse> {
    received.start(&service, &headers, true).await.map_err(|refusal| {
        let Refusal(failure, name, id) = *refusal;
        let origin = Origin { model: &name, version: "", request_id: &id };
        grpc::encode_streamed(origin, Some(Err(failure)), true)
    })
}

impl Stream for Started {
    type Item = StreamItem;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<StreamItem>> {
        let event = std::task::ready!(self.call.poll_next_unpin(context));
        let event = event.filter(|event| event.outcome.is_some() || self.wants_empty_final);
        Poll::Ready(event.map(|event| {
            let failure = event.outcome.as_ref().and_then(|it| it.as_ref().err()).cloned();
            let charge =
                self.call.charge_heap(event.outcome.iter().flatten().map(copied_bytes).sum());
            let message = grpc::encode_streamed(self.call.origin(), event.outcome, event.last);
            (Outgoing::Streamed(message, charge), failure)
        }))
    }
}

impl InferStream {
    pub fn new(service: Arc<Service>, messages: Messages, headers: HeaderMap) -> Self {
        let mut draining = service.shared.shutdown.draining.subscribe();
        let requests =
            stream::unfold((messages, service.clone()), |(mut messages, service)| async {
                let message = inference::receive(&service, &mut messages).await.transpose()?;
                Some((message, (messages, service)))
            });
        Self {
            service,
            requests: Some(requests.boxed()),
            starting: None,
            draining: Box::pin(async move { drop(draining.wait_for(|&it| it).await) }),
            in_order: VecDeque::new(),
            decoupled: SelectAll::new(),
            ends_on_error: headers.get("triton_grpc_error").is_some_and(|it| it == "true"),
            headers: Arc::new(headers),
            ending: None,
        }
    }

    fn take_requests(&mut self, context: &mut Context) -> Option<ModelStreamInferResponse> {
        while self.in_order.len() < MAX_IN_ORDER {
            if let Some(starting) = &mut self.starting {
                let Poll::Ready(started) = starting.poll_unpin(context) else { break };
                self.starting = None;
                match started {
                    Ok(responses) if responses.is_decoupled => self.decoupled.push(responses),
                    Ok(responses) => self.in_order.push_back(responses),
                    Err(refusal) => return Some(refusal),
                }
                continue;
            }
            match self.requests.as_mut()?.poll_next_unpin(context) {
                Poll::Ready(Some(Ok(received))) => {
                    self.starting =
                        Some(start(self.service.clone(), self.headers.clone(), received).boxed());
                }
                Poll::Ready(Some(Err(status))) => self.abandon(status),
                Poll::Ready(None) => self.requests = None,
                Poll::Pending if self.draining.poll_unpin(context).is_ready() => {
                    self.requests = None;
                    self.ending = Some(Status::unavailable("the server is stopping"));
                }
                Poll::Pending => break,
            }
        }
        None
    }

    /// Cancels every open request.
    fn abandon(&mut self, status: Status) {
        (self.requests, self.starting, self.ending) = (None, None, Some(status));
        self.in_order.clear();
        self.decoupled.clear();
    }

    fn next_item(&mut self, context: &mut Context) -> Option<StreamItem> {
        if let Some(oldest) = self.in_order.front_mut()
            && let Poll::Ready(item) = oldest.poll_next_unpin(context)
        {
            // Such a request has one event.
            self.in_order.pop_front();
            return item.or_else(|| self.next_item(context));
        }
        match self.decoupled.poll_next_unpin(context) {
            Poll::Ready(item) => item,
            Poll::Pending => None,
        }
    }
}

impl Stream for InferStream {
    type Item = Result<Outgoing, Status>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        if let Some(refusal) = self.take_requests(context) {
            return Poll::Ready(Some(Ok(Outgoing::Streamed(refusal, Charge::default()))));
        }
        match self.next_item(context) {
            Some((_, Some(failure))) if self.ends_on_error => self.abandon(status(failure)),
            Some((message, _)) => return Poll::Ready(Some(Ok(message))),
            None => {}
        }
        if self.requests.is_none() && self.in_order.is_empty() && self.decoupled.is_empty() {
            return Poll::Ready(self.ending.take().map(Err));
        }
        Poll::Pending
    }
}
