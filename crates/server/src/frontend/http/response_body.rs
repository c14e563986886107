//! A response's body: pieces that are written from where they lie, or server-sent events.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::vec;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use hyper::StatusCode;
use hyper::body::{Body, Frame, SizeHint};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use tensorferry_protocol::{generate, http};

use crate::base::block_if_large;
use crate::model::Call;
use crate::scheduler::Event;

pub const JSON: &str = "application/json";
pub const EVENTS: &str = "text/event-stream; charset=utf-8";

/// Events that are ready together are written together, up to about this size.
const COALESCE_BYTES: usize = 32 << 10;

pub type Response = hyper::Response<ResponseBody>;

pub enum ResponseBody {
    Pieces(vec::IntoIter<Bytes>),
    /// What is still to be written, and where more comes from.
    Events(Vec<u8>, Box<Call>),
    Stream(BoxStream<'static, Bytes>),
}

impl From<Vec<Bytes>> for ResponseBody {
    fn from(pieces: Vec<Bytes>) -> Self {
        Self::Pieces(pieces.into_iter())
    }
}

impl From<String> for ResponseBody {
    fn from(text: String) -> Self {
        vec![Bytes::from(text)].into()
    }
}

impl From<&'static str> for ResponseBody {
    fn from(text: &'static str) -> Self {
        vec![Bytes::from(text)].into()
    }
}

pub fn respond(status: u16, content_type: &'static str, body: impl Into<ResponseBody>) -> Response {
    let mut response = Response::new(body.into());
    *response.status_mut() = StatusCode::from_u16(status).expect("our statuses are valid");
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn error(status: u16, message: &str) -> Response {
    respond(status, JSON, http::encode_error(message))
}

pub fn append_event(text: &mut Vec<u8>, call: &Call, event: &Event) {
    if let Some(outcome) = &event.outcome {
        let encode = || generate::encode_event(call.origin(), outcome);
        text.extend_from_slice(&block_if_large(event.cost, encode));
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let (text, call) = match self.get_mut() {
            Self::Pieces(pieces) => return Poll::Ready(pieces.next().map(Frame::data).map(Ok)),
            Self::Stream(stream) => {
                return stream.poll_next_unpin(context).map(|it| it.map(Frame::data).map(Ok));
            }
            Self::Events(text, call) => (text, call),
        };
        while text.len() < COALESCE_BYTES {
            match call.poll_next_unpin(context) {
                Poll::Ready(Some(event)) => append_event(text, call, &event),
                Poll::Ready(None) if text.is_empty() => return Poll::Ready(None),
                Poll::Pending if text.is_empty() => return Poll::Pending,
                _ => break,
            }
        }
        let charge = call.charge_heap(text.len());
        Poll::Ready(Some(Ok(Frame::data(charge.attach(std::mem::take(text).into())))))
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Pieces(pieces) => {
                SizeHint::with_exact(pieces.as_slice().iter().map(|it| it.len() as u64).sum())
            }
            Self::Events(..) | Self::Stream(_) => SizeHint::new(),
        }
    }
}
