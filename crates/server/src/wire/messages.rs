//! The messages between the server and one worker.
//!
//! There are four channels. The worker's main thread takes [`Order`]s, one at a time. [`Notice`]s
//! must reach it while it is busy, so they have a channel and a thread of their own. Everything
//! that it says is a [`Reply`]. The [`Answer`]s to its calls go to whichever thread waits for one.

use serde::{Deserialize, Serialize};
use tensorferry_protocol::{Failure, Request, Response};

use super::bls::{BlockedReport, BlsMessage};
use super::channel::Channel;
use super::hooks::{Hook, HookOutput};
use super::payload::Payload;
use super::questions::{Question, QuestionResult};
use crate::base::Level;

/// The number of every batch of warm-up requests. The scheduler's are higher.
pub const WARMUP_BATCH: u64 = 0;

/// Work for the worker's main thread.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// A step of the model's life. It is answered by [`Reply::Hook`].
    Hook(Hook),
    /// One call of `execute`: the batch's number, which rises, and each request with its own.
    Execute(u64, Vec<(u64, Request<Payload>)>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    /// The client has left. The batch may not have been taken yet, and then the request is left
    /// out of it, unless it `must_run`.
    Cancel { request: u64, batch: u64, must_run: bool },
    /// The caller asks for an early end, and still takes what is sent until then.
    Stop { request: u64, batch: u64 },
    /// The client has taken responses of this much [`Answer::cost`].
    Credit { request: u64, cost: usize },
    /// Asks for [`Reply::Ready`].
    Probe,
    /// Put by the worker itself, when it has made a call that needs watching.
    Wake,
    /// The answer to the [`Reply::Ask`] with this number.
    Answer { question: u64, outcome: QuestionResult },
}

/// What a worker says.
#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// The result of an [`Order::Hook`], or what went wrong.
    Hook(Result<HookOutput, String>),
    /// Responses, and the progress of a batch. Together they are one message, for one wake-up.
    Answers(Vec<Answer>, Option<Progress>),
    /// What the model's `is_ready` returned.
    Ready(bool),
    /// An entry for the server's log.
    Log(Level, String),
    /// A question, with a number if it waits for a [`Notice::Answer`].
    Ask(Option<u64>, Question),
    /// A message about the call to another model that has this number.
    Bls(u64, BlsMessage),
    /// The instance has waited long for calls, or no longer does.
    Blocked(BlockedReport),
    /// Put by the server, for its own thread to look at the model again.
    Wake,
    /// Put by the server, behind all that a worker said before it ended.
    Exited,
}

/// A response to one request, or its end, or both. With neither, it asks to run again.
#[derive(Debug, Serialize, Deserialize)]
#[expect(missing_docs)]
pub struct Answer {
    pub request: u64,
    pub outcome: Option<Result<Response<Payload>, Failure>>,
    pub last: bool,
}

/// How far a call of `execute` has come.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Progress {
    /// The oldest batch's call returned.
    Returned,
    /// The oldest batch's requests had all been cancelled, or found no memory, so there was no
    /// call.
    Skipped,
    /// The oldest batch's call goes on as a coroutine, and the next may begin.
    Detached,
    /// The coroutine of the batch with this number returned.
    Finished(u64),
}

impl Answer {
    /// Whether the model wants the request back in a later batch.
    pub fn reschedules(&self) -> bool {
        self.outcome.is_none() && !self.last
    }

    /// About the memory that it takes while it waits for the client.
    pub fn cost(&self) -> usize {
        const OVERHEAD: usize = 256;
        OVERHEAD
            + match &self.outcome {
                None => 0,
                Some(Err(failure)) => failure.message.len(),
                Some(Ok(Response { parameters, outputs })) => {
                    let size = postcard::experimental::serialized_size(parameters);
                    let outputs = outputs.iter().map(|it| OVERHEAD + it.data.nbytes());
                    size.unwrap_or(0) + outputs.sum::<usize>()
                }
            }
    }
}

/// The first message to a worker, ahead of its orders.
#[derive(Serialize, Deserialize)]
pub struct Handshake {
    pub notices: Channel,
    pub replies: Channel,
    pub results: Channel,
    /// How much [`Answer::cost`] one request may have waiting for its client.
    pub window: usize,
}

/// The server's way to one worker.
#[derive(Clone)]
pub struct WorkerAddress {
    pub pid: u32,
    pub orders: Channel,
    pub notices: Channel,
    pub replies: Channel,
}
