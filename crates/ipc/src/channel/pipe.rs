//! One direction of a pipe: a queue for the messages, and a socket for what only the kernel knows.
//!
//! The socket says when every copy of the other end is closed, however its process ended. It also
//! has a byte to read exactly while the queue has a message, so that `select` works on it. Each side
//! restores that after it has changed the queue, under a lock that only this pipe has.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use tensorferry_core::{Error, Result, Wait, release_parked};

use super::{Queue, ROOM_TIMEOUT};
use crate::layout::MemberId;
use crate::message::{Copying, MessageBuilder, Reader};
use crate::storage::Spill;
use crate::sys::{Attempt, poll_readable};

/// A sender waits while more than this many bytes are unread, as it would for a socket's buffer.
const CAPACITY: u64 = 16 << 20;

/// Sending on a received array with no copy takes new mappings on both sides. That saves memory, but
/// below this size it costs more time than the copy does, and a pipe has little memory to save.
const MIN_FORWARDED: usize = 4 << 20;

/// A reader waits this long on the queue, which wakes it sooner, before it waits on the socket.
const FIRST_SLEEP: Duration = Duration::from_millis(2);

/// How long to wait for the pipe's lock, whose owner may be stopped.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// How soon a sender that waits for room in the arena notices that nobody is left to make any.
const ROOM_CHECK_INTERVAL: Duration = Duration::from_secs(1);

// What the reader's socket has. A member that is killed in the system call leaves `UNKNOWN`.
const NO_BYTE: u32 = 0;
const BYTE: u32 = 1;
const UNKNOWN: u32 = 2;

const WITHOUT_BLOCKING: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

/// One end's view of one direction.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct HalfPipe<'a> {
    pub queue: &'a Queue,
    pub socket: BorrowedFd<'a>,
}

impl HalfPipe<'_> {
    /// The bound of a pipe's queue. It is never reached, but has readers notify waiting senders.
    pub const MAXSIZE: usize = u32::MAX as usize;

    /// Sets a written message up for a pipe.
    pub fn prepare(builder: &mut MessageBuilder) {
        (builder.room_timeout, builder.min_forwarded) = (ROOM_TIMEOUT, MIN_FORWARDED);
    }

    /// Sends a message, and returns whether a device has yet to write it.
    pub fn send(self, builder: &MessageBuilder, wait: Wait) -> Result<bool> {
        self.await_capacity(builder.nbytes() as u64, wait)?;
        loop {
            self.check_reader()?;
            match self.queue.send(builder, Copying::IfNeeded, wait.capped(ROOM_CHECK_INTERVAL)) {
                Err(Error::Timeout(_) | Error::ArenaFull { backlog: true, .. })
                    if wait.next_sleep().is_some() => {}
                outcome => {
                    self.make_readable();
                    return outcome;
                }
            }
        }
    }

    /// Like [`Queue::receive_or_return`]. `None` once the other end is closed and all is read.
    pub fn receive<T>(
        self,
        wait: Wait,
        mut read: impl FnMut(&mut Reader) -> T,
        was_interrupted: impl Fn(&T) -> bool,
    ) -> Result<Option<T>> {
        release_parked(self.queue.is_empty(), wait);
        while self.await_message(wait)? {
            // Another reader may be quicker, and then the socket must be watched again.
            let briefly = wait.capped(Wait::MAX_SLEEP);
            let outcome =
                self.queue.receive_or_return(Spill::Private, briefly, &mut read, &was_interrupted);
            self.make_unreadable(false);
            if !matches!(outcome, Err(Error::Timeout(_))) || wait.next_sleep().is_none() {
                return outcome.map(Some);
            }
        }
        Ok(None)
    }

    /// Waits for a message, or returns false at the end of the stream.
    pub fn await_message(self, wait: Wait) -> Result<bool> {
        let (queue, readable) = (self.queue, &self.queue.state().readable);
        let (mut sleeps, mut is_first) = (wait.idle_sleeps(), true);
        loop {
            let seen = readable.epoch();
            if !queue.is_empty() {
                return Ok(true);
            }
            queue.member().ensure_janitor();
            let timeout = sleeps.next();
            let socket_is_readable = wait.sleep(|| {
                if let (Some(timeout), true) = (timeout, std::mem::take(&mut is_first)) {
                    readable.spin_then_sleep(&queue.0.reading, seen, timeout.min(FIRST_SLEEP));
                    return false;
                }
                poll_readable([self.socket.as_raw_fd()], timeout.unwrap_or_default())
            })?;
            if socket_is_readable && self.make_unreadable(true) {
                return Ok(!queue.is_empty());
            }
            if timeout.is_none() && queue.is_empty() {
                return Err(Error::Timeout("the pipe is empty".into()));
            }
        }
    }

    /// Whether `receive` would not wait for the sender.
    pub(super) fn is_ready(self, socket_is_readable: bool) -> bool {
        socket_is_readable && self.make_unreadable(true) || !self.queue.is_empty()
    }

    /// Fails if the other end is closed, and then frees what it had left unread.
    pub fn check_reader(self) -> Result<()> {
        let sent = net::send(self.socket, &[], WITHOUT_BLOCKING);
        if sent == Err(Errno::PIPE) && !self.queue.is_empty() {
            self.queue
                .member()
                .lock(Wait::at_most(LOCK_TIMEOUT))?
                .discard_oldest(self.queue.state(), 0)?;
        }
        sent.map(drop).map_err(Error::os("send through the pipe"))
    }

    /// Measuring walks the queue, so it also notes how much may be sent before the next walk.
    fn await_capacity(self, bytes: u64, wait: Wait) -> Result<()> {
        let (queue, writable) = (self.queue, &self.queue.state().writable);
        let unmeasured = &queue.0.unmeasured;
        if queue.is_empty() {
            unmeasured.store(0, Relaxed);
        }
        if unmeasured.fetch_add(bytes, Relaxed) <= CAPACITY {
            return Ok(());
        }
        loop {
            let unread = queue.unread_host_bytes(wait)?;
            if unread <= CAPACITY {
                unmeasured.store(unread.min(CAPACITY * 3 / 4) + bytes, Relaxed);
                return Ok(());
            }
            let (half, mut seen) = (queue.len() / 2, writable.epoch());
            while queue.len() > half {
                self.check_reader()?;
                queue.pause(
                    &queue.0.writing,
                    writable,
                    seen,
                    wait.next_sleep(),
                    wait,
                    "the pipe is full",
                )?;
                seen = writable.epoch();
            }
        }
    }

    /// The sender's part.
    fn make_readable(self) {
        let state = &self.queue.state().socket_state;
        self.with_lock(|| {
            if !self.queue.is_empty() && state.get() != BYTE {
                state.set(UNKNOWN);
                if net::send(self.socket, &[0], WITHOUT_BLOCKING).is_ok() {
                    state.set(BYTE);
                }
            }
        });
    }

    /// The reader's part. Returns whether it found the other end closed.
    fn make_unreadable(self, was_readable: bool) -> bool {
        let state = &self.queue.state().socket_state;
        self.queue.is_empty()
            && self.with_lock(|| {
                if !self.queue.is_empty() || state.get() == NO_BYTE && !was_readable {
                    return false;
                }
                state.set(UNKNOWN);
                let received = net::recv(self.socket, &mut [0; 64], RecvFlags::DONTWAIT);
                state.set(NO_BYTE);
                !matches!(received, Ok((_, 1..)) | Err(Errno::AGAIN | Errno::INTR))
            })
    }

    /// A message is on its way by now, so nothing may fail. Without the lock, the worst outcome is
    /// that the socket is wrong until the next message.
    fn with_lock<T>(self, work: impl FnOnce() -> T) -> T {
        let (member, lock) = (self.queue.member(), &self.queue.state().socket_lock);
        let lives = |owner| member.region.members().lives(MemberId(owner));
        let attempt =
            member.id().and_then(|id| lock.acquire(id.0, Wait::at_most(LOCK_TIMEOUT), lives));
        let outcome = work();
        if let Ok(Attempt::Acquired | Attempt::Inherited) = attempt {
            lock.release();
        }
        outcome
    }
}
