//! Waiting for the first of several channels.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use tensorferry_core::{Result, Wait};

use super::{Connection, Subscription};
use crate::channel::{Queue, Source, select};

/// What [`wait`] can wait for: a [`Queue`], a [`Subscription`], a [`Connection`] or a descriptor.
pub trait Waitable {
    #[doc(hidden)]
    fn source(&self) -> Source<'_>;
}

/// Sleeps until some of the channels have something to read, and returns their indices. It returns
/// none if `timeout` passes first. It takes no message, so another reader may still be quicker.
///
/// ```
/// # use tensorferry_ipc::{Arena, Connection, Queue, wait};
/// let arena = Arena::new()?;
/// let (queue, (ours, theirs)) = (Queue::new(&arena, 0)?, Connection::pair(&arena)?);
/// theirs.send(1)?;
/// assert_eq!(wait(&[&queue, &ours], None)?, [1]);
/// # Ok::<(), tensorferry_core::Error>(())
/// ```
pub fn wait(channels: &[&dyn Waitable], timeout: Option<Duration>) -> Result<Vec<usize>> {
    let sources: Vec<_> = channels.iter().map(|channel| channel.source()).collect();
    select(&sources, Wait::FOREVER.with_timeout(timeout))
}

impl Waitable for Queue {
    fn source(&self) -> Source<'_> {
        Source::Queue(self)
    }
}

impl Waitable for Subscription {
    fn source(&self) -> Source<'_> {
        Source::Queue(&self.0)
    }
}

impl Waitable for Connection {
    fn source(&self) -> Source<'_> {
        Source::Pipe(self.half(&self.incoming))
    }
}

impl Waitable for BorrowedFd<'_> {
    fn source(&self) -> Source<'_> {
        Source::Descriptor(*self)
    }
}
