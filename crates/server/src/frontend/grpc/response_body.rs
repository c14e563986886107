//! The body of a call's response: its messages, and then its status. tonic's would copy every
//! output to the heap.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use hyper::HeaderMap;
use hyper::body::{Body, Frame};
use tensorferry_protocol::Response;
use tensorferry_protocol::grpc::{Frames, UNCOPIED_BYTES};
use tensorferry_protocol::schema::{ModelInferResponse, ModelStreamInferResponse};
use tonic::Status;

use super::status;
use crate::base::Charge;

/// Those with tensors have a charge for their [`copied_bytes`].
pub enum Outgoing {
    Encoded(Vec<u8>),
    Inference(ModelInferResponse, Charge),
    Streamed(ModelStreamInferResponse, Charge),
}

/// What a response takes of the heap once it is encoded.
pub fn copied_bytes(response: &Response<Bytes>) -> usize {
    response.outputs.iter().map(|it| it.data.len()).filter(|&len| len <= UNCOPIED_BYTES).sum()
}

pub struct ResponseBody {
    /// `None` once the call's status is known.
    messages: Option<BoxStream<'static, Result<Outgoing, Status>>>,
    frames: Frames,
    /// For what is in `frames`.
    charge: Charge,
    status: Option<Status>,
}

impl ResponseBody {
    pub fn new(messages: BoxStream<'static, Result<Outgoing, Status>>) -> Self {
        Self {
            messages: Some(messages),
            frames: Frames::default(),
            charge: Charge::default(),
            status: None,
        }
    }

    fn push(&mut self, message: Outgoing) -> Result<(), Status> {
        // A message with a charge fills the frames, so no other follows before they are taken.
        let pushed;
        (pushed, self.charge) = match message {
            Outgoing::Encoded(bytes) => (self.frames.push(&bytes), Charge::default()),
            Outgoing::Inference(message, charge) => (self.frames.push_response(message), charge),
            Outgoing::Streamed(message, charge) => (self.frames.push_streamed(message), charge),
        };
        pushed.map_err(status)
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let this = self.get_mut();
        while !this.frames.is_full()
            && let Some(messages) = &mut this.messages
            && let Poll::Ready(message) = messages.poll_next_unpin(context)
        {
            if let Err(end) =
                message.unwrap_or_else(|| Err(Status::ok(""))).and_then(|it| this.push(it))
            {
                (this.messages, this.status) = (None, Some(end));
            }
        }
        if let Some(piece) = this.frames.pop() {
            return Poll::Ready(Some(Ok(Frame::data(
                std::mem::take(&mut this.charge).attach(piece),
            ))));
        }
        if this.messages.is_some() {
            return Poll::Pending;
        }
        let mut trailers = HeaderMap::new();
        Poll::Ready(
            this.status
                .take()
                .map(|it| it.add_header(&mut trailers).map(|()| Frame::trailers(trailers))),
        )
    }
}
