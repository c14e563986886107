//! What one connection is doing, and how it is told to end.
//!
//! Its task only notes what happens, in atomics. The listener reads those a few times a second, so
//! a request costs no timer and no lock.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures_util::task::AtomicWaker;
use hyper::Response;
use hyper::body::{Body, Frame, SizeHint};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::access_log::AccessEntry;
use crate::base::locked;
use crate::model::Location;

/// What the listener asks of a connection. Of several, the first here wins.
#[derive(Clone, Copy, PartialEq)]
pub enum Command {
    Close = 1,
    /// Unless a request has made progress since the listener looked.
    CloseIfWaiting = 2,
    /// Take no new request, and close after the last.
    Drain = 4,
    /// Free the buffers, if there is no request.
    Shrink = 8,
}

#[derive(Default)]
pub struct Activity {
    pub received: AtomicU64,
    pub sent: AtomicU64,
    /// How many requests it has begun.
    pub requests: AtomicU64,
    /// The number of [`Busy`] guards.
    guards: AtomicUsize,
    /// The number of [`Piece`]s.
    pieces: AtomicUsize,
    /// What `received` was when a request last ended.
    received_by_then: AtomicU64,
    pub is_write_blocked: AtomicBool,
    /// How many of the guards only wait for the client to send a body.
    awaited_bodies: AtomicUsize,
    /// The request whose responses it streams.
    stream: Mutex<Option<Arc<Location>>>,
    commands: AtomicU8,
    waker: AtomicWaker,
}

impl Activity {
    pub fn begin_request(self: &Arc<Self>) -> Busy {
        self.requests.fetch_add(1, Relaxed);
        Busy::new(self.clone())
    }

    /// Whether it has a request, or some of a response that is not yet written.
    pub fn is_busy(&self) -> bool {
        self.guards.load(SeqCst) > 0 || self.has_unsent()
    }

    pub fn has_unsent(&self) -> bool {
        self.pieces.load(SeqCst) > 0 || self.is_write_blocked.load(Relaxed)
    }

    /// Whether all that it does is wait for its client to send.
    pub fn is_waiting(&self) -> bool {
        self.guards.load(SeqCst) <= self.awaited_bodies.load(SeqCst) && !self.has_unsent()
    }

    /// Whether it has had a request, and nothing has come since the last.
    pub fn is_between_requests(&self) -> bool {
        self.requests.load(Relaxed) > 0
            && self.received.load(Relaxed) == self.received_by_then.load(Relaxed)
    }

    /// Tells the models that stream to it that their client is still reading.
    pub fn report_progress(&self) {
        let stream = locked(&self.stream).clone();
        if let Some(location) = stream {
            location.report_progress();
        }
    }

    pub fn send(&self, command: Command) {
        self.commands.fetch_or(command as u8, SeqCst);
        self.wake();
    }

    pub fn wake(&self) {
        self.waker.wake();
    }

    /// Runs `work` to its end, or until a command comes that applies. `CloseIfWaiting` comes as
    /// `Close`.
    pub async fn run<F: Future + Unpin>(&self, work: &mut F) -> Result<F::Output, Command> {
        poll_fn(|context| {
            if let Poll::Ready(output) = Pin::new(&mut *work).poll(context) {
                return Poll::Ready(Ok(output));
            }
            self.waker.register(context.waker());
            if self.commands.load(SeqCst) == 0 {
                return Poll::Pending;
            }
            let commands = self.commands.swap(0, SeqCst);
            let has = |command| commands & command as u8 != 0;
            if has(Command::Close) || has(Command::CloseIfWaiting) && self.is_waiting() {
                Poll::Ready(Err(Command::Close))
            } else if has(Command::Drain) {
                Poll::Ready(Err(Command::Drain))
            } else if has(Command::Shrink) && !self.is_busy() && self.is_between_requests() {
                Poll::Ready(Err(Command::Shrink))
            } else {
                Poll::Pending
            }
        })
        .await
    }
}

/// Keeps a connection from counting as idle.
pub struct Busy(Arc<Activity>);

impl Busy {
    fn new(activity: Arc<Activity>) -> Self {
        activity.guards.fetch_add(1, SeqCst);
        Self(activity)
    }

    /// Waits for more of a request's body. Meanwhile the connection may be closed to make room.
    pub async fn await_body<T>(&self, piece: impl Future<Output = T>) -> T {
        /// A gRPC call may be dropped while its connection goes on.
        struct Awaited<'a>(&'a AtomicUsize);
        impl Drop for Awaited<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, SeqCst);
            }
        }
        self.0.awaited_bodies.fetch_add(1, SeqCst);
        let _awaited = Awaited(&self.0.awaited_bodies);
        piece.await
    }

    pub fn set_stream(&self, location: Arc<Location>) {
        *locked(&self.0.stream) = Some(location);
    }
}

impl Clone for Busy {
    fn clone(&self) -> Self {
        Self::new(self.0.clone())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.received_by_then.store(self.0.received.load(Relaxed), Relaxed);
        self.0.guards.fetch_sub(1, SeqCst);
    }
}

/// A response's body, whose connection is busy until all of it is written.
pub struct Tracked<B>(B, Busy, Option<Box<AccessEntry>>);

pub fn track<B>(
    response: Response<B>,
    busy: Busy,
    mut entry: Option<Box<AccessEntry>>,
) -> Response<Tracked<B>> {
    if let Some(entry) = &mut entry {
        entry.note_response(&response);
    }
    response.map(|body| Tracked(body, busy, entry))
}

impl<B: Body<Data = Bytes> + Unpin> Body for Tracked<B> {
    type Data = Piece;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Self::Data>, B::Error>>> {
        let frame = Pin::new(&mut self.0).poll_frame(context);
        if let (Some(entry), Poll::Ready(Some(Ok(frame)))) = (&mut self.2, &frame) {
            entry.bytes += frame.data_ref().map_or(0, Bytes::len);
            frame.trailers_ref().inspect(|trailers| entry.note_trailers(trailers));
        }
        frame.map_ok(|frame| frame.map_data(|piece| Piece::new(piece, self.1.0.clone())))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

/// Bytes of a response. HTTP/2 may keep them long after their body has ended.
pub struct Piece(Bytes, Arc<Activity>);

impl Piece {
    fn new(bytes: Bytes, activity: Arc<Activity>) -> Self {
        activity.pieces.fetch_add(1, SeqCst);
        Self(bytes, activity)
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        self.1.pieces.fetch_sub(1, SeqCst);
    }
}

impl Buf for Piece {
    fn remaining(&self) -> usize {
        self.0.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.0
    }

    fn advance(&mut self, count: usize) {
        self.0.advance(count);
    }
}

/// A socket that notes its traffic.
pub struct Socket(pub TcpStream, pub Arc<Activity>);

impl Socket {
    fn note_write(
        &self,
        mut written: Poll<io::Result<usize>>,
        pieces: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let Self(stream, activity) = self;
        if written.is_pending() && activity.is_write_blocked.load(Relaxed) {
            // The kernel reports room only by the megabyte, and a slow reader would seem stopped.
            if let Ok(count) = rustix::io::writev(stream, pieces) {
                written = Poll::Ready(Ok(count));
            }
        }
        activity.is_write_blocked.store(written.is_pending(), Relaxed);
        written.map_ok(|count| {
            activity.sent.fetch_add(count as u64, Relaxed);
            count
        })
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.0).poll_read(context, buffer))?;
        self.1.received.fetch_add((buffer.filled().len() - before) as u64, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.0).poll_write(context, bytes);
        self.note_write(written, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        pieces: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.0).poll_write_vectored(context, pieces);
        self.note_write(written, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Http,
    Grpc,
    Metrics,
}
