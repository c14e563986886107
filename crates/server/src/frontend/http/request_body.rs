//! A request's body, read piece by piece and within a limit.

use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use bytes::{Buf, Bytes};
use http_body_util::BodyExt;
use hyper::HeaderMap;
use hyper::body::{Body, Incoming};
use tensorferry_protocol::{Failure, Result, invalid};
use tokio::time::{Instant, timeout, timeout_at};

use super::compression::Encoding;
use crate::base::Buffer;
use crate::frontend::connection::Busy;
use crate::frontend::upload::Upload;
use crate::service::Service;

/// Each so many bytes of a body must come in this time, or a client that stops or trickles would
/// keep its memory for ever.
const STALL_BYTES: usize = 64 << 10;
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// For how long the rest of a refused body is read and thrown away.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);

/// The time limit on one body.
#[derive(Default)]
pub struct StallTimer {
    /// How many times [`STALL_BYTES`] had come when the body last had to be waited for, and the
    /// deadline.
    waiting: Option<(usize, Instant)>,
}

impl StallTimer {
    /// Waits for the piece that follows `received` bytes.
    pub async fn limit<T>(&mut self, received: usize, piece: impl Future<Output = T>) -> Result<T> {
        let mut piece = pin!(piece);
        if let Poll::Ready(piece) =
            std::future::poll_fn(|context| Poll::Ready(piece.as_mut().poll(context))).await
        {
            return Ok(piece);
        }
        let step = received / STALL_BYTES;
        self.waiting.take_if(|waiting| waiting.0 != step);
        let (_, deadline) = *self.waiting.get_or_insert((step, Instant::now() + STALL_TIMEOUT));
        let stalled = |_| invalid!("the request body stalled for {STALL_TIMEOUT:?}");
        timeout_at(deadline, piece).await.map_err(stalled)
    }
}

pub struct RequestBody<'a> {
    pub service: &'a Service,
    pub busy: &'a Busy,
    timer: StallTimer,
    /// `None` once it has ended.
    incoming: Option<Incoming>,
    /// Received, and not yet handed out.
    chunk: Bytes,
    received: usize,
    limit: usize,
}

pub fn too_large(limit: usize) -> Failure {
    invalid!(
        "request body exceeds the maximum allowed value of {limit} bytes. Use \
         --http-max-input-size to increase the limit"
    )
}

impl<'a> RequestBody<'a> {
    pub fn new(incoming: Incoming, service: &'a Service, busy: &'a Busy) -> Self {
        let (limit, (timer, chunk)) =
            (service.shared.options.http_max_input_size, Default::default());
        Self { service, busy, timer, incoming: Some(incoming), chunk, received: 0, limit }
    }

    /// The body with its `Content-Encoding` undone. One that says it is too large is refused
    /// unread.
    pub async fn decoded(mut self, headers: &HeaderMap) -> Result<Self> {
        if self.left().is_some_and(|left| left > self.limit) {
            return Err(too_large(self.limit));
        }
        if let Some(encoding) = Encoding::of_request(headers)? {
            let packed = self.rest().await?;
            let unpacked = encoding.decompress(&packed, self.limit, &self.service.shared.budget)?;
            self.chunk = unpacked.ok_or_else(|| too_large(self.limit))?;
        }
        Ok(self)
    }

    /// How many bytes are still to be handed out, if the client has said.
    pub fn left(&self) -> Option<usize> {
        let unread = self.incoming.as_ref().map_or(Some(0), |it| it.size_hint().exact())?;
        Some(self.chunk.len().saturating_add(unread as usize))
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub async fn rest(&mut self) -> Result<Bytes> {
        self.take(usize::MAX).await
    }
}

impl Upload for RequestBody<'_> {
    async fn buffered(&mut self) -> Result<usize> {
        while self.chunk.is_empty()
            && let Some(incoming) = self.incoming.as_mut().filter(|it| !it.is_end_stream())
        {
            match self.busy.await_body(self.timer.limit(self.received, incoming.frame())).await? {
                None => self.incoming = None,
                Some(Ok(frame)) => self.chunk = frame.into_data().unwrap_or_default(),
                Some(Err(error)) => return Err(invalid!("the request body is truncated: {error}")),
            }
            self.received += self.chunk.len();
            if self.received > self.limit {
                return Err(too_large(self.limit));
            }
        }
        Ok(self.chunk.len())
    }

    async fn next(&mut self, most: usize) -> Result<Bytes> {
        let len = self.buffered().await?.min(most);
        Ok(self.chunk.split_to(len))
    }

    async fn take(&mut self, len: usize) -> Result<Bytes> {
        if len == 0 {
            return Ok(Bytes::new());
        }
        let mut piece = self.next(len).await?;
        if piece.len() == len || self.left() == Some(0) {
            return Ok(piece);
        }
        let left = self.left().map_or(self.limit, |left| left + piece.len());
        let mut all = Buffer::new(&self.service.shared.budget, len.min(left));
        while piece.has_remaining() {
            all.push(&piece)?;
            piece = if all.len() < len { self.next(len - all.len()).await? } else { Bytes::new() };
        }
        Ok(all.into_bytes())
    }
}

impl Drop for RequestBody<'_> {
    /// Most clients send all of a body before they read. If we closed now, they would see a broken
    /// pipe and not the error.
    fn drop(&mut self) {
        if let Some(mut incoming) = self.incoming.take().filter(|it| !it.is_end_stream()) {
            let busy = self.busy.clone();
            let discard =
                async move { while let Some(Ok(_)) = busy.await_body(incoming.frame()).await {} };
            tokio::spawn(timeout(DISCARD_TIMEOUT, discard));
        }
    }
}
