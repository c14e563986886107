//! The messages of one request's body. tonic's reader would allocate by the length that a client
//! claims, and unpack outside any budget.

use bytes::{Buf, Bytes};
use futures_util::{FutureExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::HeaderMap;
use hyper::body::{Body, Frame, Incoming};
use tensorferry_protocol::{Failure, invalid};
use tonic::Status;

use super::status;
use crate::base::{Budget, Buffer};
use crate::frontend::http::compression::Encoding;
use crate::frontend::http::request_body::StallTimer;
use crate::frontend::upload::Upload;

/// A flag for compression, and the length.
const PREFIX_BYTES: usize = 5;

pub struct Messages<B = Incoming> {
    body: B,
    /// Received, and not yet handed out.
    chunk: Bytes,
    encoding: Option<Encoding>,
}

impl<B: Body<Data = Bytes, Error = hyper::Error> + Unpin> Messages<B> {
    pub fn new(headers: &HeaderMap, body: B) -> Result<Self, Status> {
        let name = headers.get("grpc-encoding").filter(|name| *name != "identity");
        let name = name.map(|name| String::from_utf8_lossy(name.as_bytes()));
        let encoding = name.map(|name| {
            let cause = || format!("grpc-encoding '{name}' is not supported; use gzip or deflate");
            Encoding::named(&name).ok_or_else(|| Status::unimplemented(cause()))
        });
        Ok(Self { encoding: encoding.transpose()?, body, chunk: Bytes::new() })
    }

    /// Reads the message of a call that has exactly one.
    pub async fn only<T>(
        mut self,
        read: impl AsyncFnOnce(&mut Self) -> Result<Option<T>, Status>,
    ) -> Result<T, Status> {
        let mut timer = StallTimer::default();
        timer.limit(0, self.has_more()).await.map_err(status)??;
        let message = read(&mut self).await?;
        if timer.limit(0, self.has_more()).await.map_err(status)?? {
            return Err(Status::internal("the call has more than one request message"));
        }
        message.ok_or_else(|| Status::internal("the call has no request message"))
    }

    pub async fn next(&mut self, limit: usize, budget: &Budget) -> Result<Option<Bytes>, Status> {
        let Some(prefix) = self.prefix(budget).await? else { return Ok(None) };
        self.message(prefix, limit, budget).await.map(Some)
    }

    /// The next message's flag and length. A stream may be silent for any time between messages,
    /// but not within one.
    pub async fn prefix(&mut self, budget: &Budget) -> Result<Option<(u8, usize)>, Status> {
        if !self.has_more().await? {
            return Ok(None);
        }
        let mut prefix = self.take(PREFIX_BYTES, budget).await?;
        Ok(Some((prefix.get_u8(), prefix.get_u32() as usize)))
    }

    /// The message that follows a prefix, piece by piece.
    pub fn pieces<'a>(&'a mut self, len: usize, budget: &'a Budget) -> Pieces<'a, B> {
        Pieces { messages: self, budget, timer: StallTimer::default(), left: len }
    }

    /// The whole of the message that follows a prefix.
    pub async fn message(
        &mut self,
        (flag, len): (u8, usize),
        limit: usize,
        budget: &Budget,
    ) -> Result<Bytes, Status> {
        let too_large = |what| {
            format!("the {what} is larger than the limit of {limit} bytes (--grpc-max-input-size)")
        };
        if len > limit {
            return Err(Status::out_of_range(too_large("message")));
        }
        let message = self.take(len, budget).await?;
        match (flag, self.encoding) {
            (0, _) => Ok(message),
            (1, Some(encoding)) => {
                let unpacked = encoding.decompress(&message, limit, budget);
                let too_large = || Status::resource_exhausted(too_large("decompressed message"));
                unpacked.map_err(status)?.ok_or_else(too_large)
            }
            _ => Err(Status::internal("a message's compression flag fits no grpc-encoding")),
        }
    }

    /// Waits until `chunk` has bytes, or the body has ended.
    async fn has_more(&mut self) -> Result<bool, Status> {
        while self.chunk.is_empty() {
            let Some(frame) = self.body.frame().await else { return Ok(false) };
            let frame = frame.map_err(|error| Status::from_error(error.into()))?;
            self.chunk = frame.into_data().unwrap_or_default();
        }
        Ok(true)
    }

    async fn take(&mut self, len: usize, budget: &Budget) -> Result<Bytes, Status> {
        if self.chunk.len() >= len {
            return Ok(self.chunk.split_to(len));
        }
        let (mut buffer, mut timer) = (Buffer::new(budget, len), StallTimer::default());
        while buffer.len() < len {
            if !timer.limit(buffer.len(), self.has_more()).await.map_err(status)?? {
                return Err(Status::internal("the request ends in the middle of a message"));
            }
            let piece = self.chunk.split_to(self.chunk.len().min(len - buffer.len()));
            buffer.push(&piece).map_err(status)?;
        }
        Ok(buffer.into_bytes())
    }
}

/// The rest of one message.
pub struct Pieces<'a, B = Incoming> {
    messages: &'a mut Messages<B>,
    budget: &'a Budget,
    timer: StallTimer,
    pub left: usize,
}

impl Pieces<'_> {
    /// Those that have come, which stay to be taken.
    pub async fn peek(&mut self) -> Result<Bytes, Failure> {
        let len = self.buffered().await?;
        Ok(self.messages.chunk.slice(..len))
    }
}

impl Upload for Pieces<'_> {
    async fn buffered(&mut self) -> Result<usize, Failure> {
        let has_more = self.timer.limit(self.left, self.messages.has_more()).await?;
        has_more.map_err(|status| invalid!("{}", status.message()))?;
        Ok(self.messages.chunk.len().min(self.left))
    }

    async fn next(&mut self, most: usize) -> Result<Bytes, Failure> {
        let len = self.buffered().await?.min(most);
        self.left -= len;
        Ok(self.messages.chunk.split_to(len))
    }

    async fn take(&mut self, len: usize) -> Result<Bytes, Failure> {
        let mut buffer = Buffer::new(self.budget, len);
        while buffer.len() < len {
            match self.next(len - buffer.len()).await? {
                piece if piece.len() == len => return Ok(piece),
                piece if piece.is_empty() => break,
                piece => buffer.push(&piece)?,
            }
        }
        Ok(buffer.into_bytes())
    }
}

/// For the fuzzer: the messages of a body that comes in these chunks, and how it ends.
#[doc(hidden)]
pub fn read_grpc_body<'a>(
    encoding: &str,
    chunks: impl Iterator<Item = &'a [u8]>,
    limit: usize,
) -> (Vec<Bytes>, Result<(), Status>) {
    let frames = chunks.map(|chunk| Ok(Frame::data(Bytes::copy_from_slice(chunk))));
    let mut headers = HeaderMap::new();
    headers.insert("grpc-encoding", encoding.parse().expect("a plain header"));
    let (budget, mut found) = (Budget::new(usize::MAX), Vec::new());
    let reading = async {
        let mut messages = Messages::new(&headers, StreamBody::new(stream::iter(frames)))?;
        while let Some(message) = messages.next(limit, &budget).await? {
            found.push(message);
        }
        Ok(())
    };
    let end = reading.now_or_never().expect("every chunk is ready");
    (found, end)
}
