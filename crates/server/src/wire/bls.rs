//! The messages of calls between models, which Triton calls business logic scripting (BLS).
//!
//! A worker's `BlsClient` sends each call with its other replies. The server's `BlsServer` for that
//! worker starts it as any client would, and puts the responses in a channel of their own, which
//! the calling thread reads itself.

use serde::{Deserialize, Serialize};
use tensorferry_protocol::Request;

use super::channel::Channel;
use super::payload::Payload;

/// A request from one model to another.
#[derive(Debug, Serialize, Deserialize)]
#[expect(missing_docs)]
pub struct BlsRequest {
    pub model: String,
    /// Empty for the highest.
    pub version: String,
    /// Whether the caller takes any number of responses.
    pub stream: bool,
    pub request: Request<Payload>,
}

/// What a worker says of one of its calls.
#[derive(Debug, Serialize, Deserialize)]
pub enum BlsMessage {
    /// From a child that the model forked, whose pid is in its calls' numbers: where to answer
    /// them.
    Connect(Channel),
    Start(Box<BlsRequest>),
    /// The model has taken responses of this much [`crate::Answer::cost`].
    Credit(usize),
    /// It is answered by a last response that says so, unless the call has ended.
    Cancel,
    /// Like `Cancel`, but a model that has begun the request ends it in its own way.
    Stop,
}

/// What a worker says, again and again, while its instance waits long for calls.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct BlockedReport {
    /// The calls that it waits for. Empty once it waits no more.
    pub calls: Vec<u64>,
    /// Its own requests that wait with it.
    pub held: Vec<u64>,
    /// All of its requests that have begun and not ended.
    pub begun: Vec<u64>,
}
