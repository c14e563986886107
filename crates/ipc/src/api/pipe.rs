//! A pipe as its users see it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::slice;
use std::sync::Arc;
use std::time::Duration;

use tensorferry_core::{Error, Result, Wait};

use super::{Arena, Value};
use crate::channel::{HalfPipe, Queue, drain_fences_at_exit};
use crate::heap::{Key, Space};
use crate::message::{Copying, MessageBuilder, Reader, Token};

/// One end of a pipe, which sends messages both ways through an arena.
///
/// Unlike a [`Queue`], it ends: once every copy of the other end is dropped or its process is dead,
/// `recv` gives what was sent and then `None`. Its descriptor is readable when a message or that end
/// has come, for `poll` and its like. A clone is another copy of the same end.
///
/// ```
/// # use tensorferry_ipc::{Arena, Connection};
/// let (ours, theirs) = Connection::pair(&Arena::new()?)?;
/// theirs.send("last words")?;
/// drop(theirs);
/// assert_eq!(String::try_from(ours.recv()?.unwrap())?, "last words");
/// assert!(ours.recv()?.is_none());
/// # Ok::<(), tensorferry_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Connection {
    socket: Arc<OwnedFd>,
    pub(super) incoming: Queue,
    outgoing: Queue,
}

impl Arena {
    /// One end of a pipe. The next caller with this key gets the other end, and the one after that
    /// begins a new pipe. What the first caller sends waits for the second.
    pub fn pipe(&self, key: &str) -> Result<Connection> {
        self.keyed_pipe(key, Wait::FOREVER)
    }

    #[doc(hidden)]
    pub fn keyed_pipe(&self, text: &str, wait: Wait) -> Result<Connection> {
        let (key, unclaimed) =
            (Key::new(Space::Pipes, text)?, self.keyed(Space::Pipes, text, 0, wait)?);
        let store = self.store();
        let _guard = store.lock_key(key, wait)?;
        if !unclaimed.is_empty() {
            return unclaimed.receive(wait, Value::read)??.try_into();
        }
        let (ours, theirs) = Connection::create(self, wait)?;
        unclaimed.send(&Value::from(theirs).into_message(&self.member)?, Copying::Never, wait)?;
        Ok(ours)
    }
}

impl Connection {
    /// The two ends of a new pipe.
    pub fn pair(arena: &Arena) -> Result<(Self, Self)> {
        Self::create(arena, Wait::FOREVER)
    }

    /// Sends a message as [`Queue::put`] does. It waits while much is unread, and fails with
    /// `EPIPE` if the other end is closed.
    pub fn send(&self, message: impl Into<Value>) -> Result<()> {
        let mut builder = message.into().into_message(self.outgoing.member())?;
        HalfPipe::prepare(&mut builder);
        if self.half(&self.outgoing).send(&builder, Wait::FOREVER)? {
            drain_fences_at_exit();
        }
        Ok(())
    }

    /// Takes the oldest message, waiting for one. `None` means that no more can come.
    pub fn recv(&self) -> Result<Option<Value>> {
        self.receive(Wait::FOREVER)
    }

    /// Like [`Self::recv`], or fails with [`Error::Timeout`].
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Option<Value>> {
        self.receive(Wait::at_most(timeout))
    }

    /// Its socket, and its incoming and outgoing queues.
    #[doc(hidden)]
    pub fn into_parts(self) -> Result<(OwnedFd, Queue, Queue)> {
        let socket = Arc::try_unwrap(self.socket).or_else(|socket| socket.try_clone());
        Ok((socket.map_err(Error::os("receive a descriptor"))?, self.incoming, self.outgoing))
    }

    #[doc(hidden)]
    pub fn create(arena: &Arena, wait: Wait) -> Result<(Self, Self)> {
        let sockets = UnixStream::pair().map_err(Error::os("create a pipe"))?;
        let queue = || Queue::create(arena, HalfPipe::MAXSIZE, wait);
        let (there, back) = (queue()?, queue()?);
        let end = |socket: UnixStream, incoming, outgoing| Self {
            socket: Arc::new(socket.into()),
            incoming,
            outgoing,
        };
        Ok((end(sockets.0, back.clone(), there.clone()), end(sockets.1, there, back)))
    }

    fn receive(&self, wait: Wait) -> Result<Option<Value>> {
        let received = self.half(&self.incoming).receive(wait, Value::read, |_| false)?;
        if received.is_none() {
            // It frees what the other end had left unread.
            let _ = self.half(&self.outgoing).check_reader();
        }
        received.transpose()
    }

    pub(super) fn half<'a>(&'a self, queue: &'a Queue) -> HalfPipe<'a> {
        HalfPipe { queue, socket: self.as_fd() }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl MessageBuilder<'_> {
    pub(super) fn push_connection(&mut self, end: &Connection) -> Result<()> {
        self.member.check_same(end.incoming.member())?;
        self.files.extend(self.member.keep_files(slice::from_ref(&end.socket), Wait::FOREVER)?);
        self.queues.extend([&end.incoming, &end.outgoing].map(|queue| queue.hold().clone()));
        self.push(&Token::Connection);
        Ok(())
    }
}

impl Reader<'_> {
    /// What a [`Token::Connection`] stands for.
    pub fn connection(&mut self) -> Result<Connection> {
        let socket = self.file()?.into();
        Ok(Connection { socket, incoming: self.queue()?, outgoing: self.queue()? })
    }
}
