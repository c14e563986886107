//! The way from a request's scheduler to its client.

use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use bytes::Bytes;
use tensorferry_protocol::{Failure, Response, Result};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::ordering::OrderSlot;
use crate::base::Charge;
use crate::wire::Payload;

/// A response, the end of a request, or both.
pub struct Event<D = Bytes> {
    /// `None` for an end that comes with no response.
    pub outcome: Option<Result<Response<D>>>,
    /// Whether the request has ended.
    pub last: bool,
    /// What the worker is owed once the client has taken it.
    pub cost: usize,
}

pub enum CallerMessage {
    /// An event, with its model's charge for the outputs.
    Event(Box<Event<Payload>>, Charge),
    /// The end of a request that never reached its model. The metrics count it apart.
    Rejection(Box<Failure>),
}

/// The scheduler's end of a [`crate::Call`]. The channel is bounded by the worker's window.
#[derive(Clone)]
pub struct Caller {
    events: UnboundedSender<CallerMessage>,
    pub wants_all_outputs: bool,
    /// Set if its response must not overtake others.
    pub slot: Option<Arc<OrderSlot>>,
    /// For a traced request, the time at which a worker begins it.
    pub begun: Option<Arc<OnceLock<SystemTime>>>,
}

impl Caller {
    pub fn new(wants_all_outputs: bool) -> (Self, UnboundedReceiver<CallerMessage>) {
        let (events, receiver) = mpsc::unbounded_channel();
        (Self { events, wants_all_outputs, slot: None, begun: None }, receiver)
    }

    pub fn send(&self, event: Event<Payload>) {
        self.send_charged(event, Charge::default());
    }

    pub fn send_charged(&self, event: Event<Payload>, charge: Charge) {
        self.post(CallerMessage::Event(Box::new(event), charge));
    }

    pub fn reject(self, failure: Failure) {
        self.post(CallerMessage::Rejection(Box::new(failure)));
    }

    fn post(&self, message: CallerMessage) {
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
