//! A queue as its users see it, and queues and arenas as parts of a message.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use tensorferry_core::{Error, Result, Wait};

use super::{Arena, Value};
use crate::channel::ROOM_TIMEOUT;
use crate::channel::{Queue, drain_fences_at_exit};
use crate::heap::Request;
use crate::layout::{Kind, QueueState};
use crate::message::{Copying, MessageBuilder, Reader, Token};

impl Queue {
    /// A queue for at most `maxsize` messages, or for any number if that is zero.
    pub fn new(arena: &Arena, maxsize: usize) -> Result<Self> {
        Self::create(arena, maxsize, Wait::FOREVER)
    }

    /// Sends a message, waiting while the queue is full.
    ///
    /// Device tensors are sent as the current streams will leave them; the call does not wait for
    /// that. Until then, readers find the queue empty. A normal exit waits for it.
    pub fn put(&self, message: impl Into<Value>) -> Result<()> {
        self.put_with(message, Copying::IfNeeded, None)
    }

    /// Sends a message. If `timeout` passes first, nothing is sent.
    pub fn put_with(
        &self,
        message: impl Into<Value>,
        copying: Copying,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let mut builder = message.into().into_message(self.member())?;
        builder.room_timeout = ROOM_TIMEOUT;
        if self.send(&builder, copying, Wait::FOREVER.with_timeout(timeout))? {
            drain_fences_at_exit();
        }
        Ok(())
    }

    /// Takes the oldest message, waiting for one.
    pub fn get(&self) -> Result<Value> {
        self.get_with(Wait::FOREVER)
    }

    /// Takes the oldest message, or fails with [`Error::Timeout`].
    pub fn get_timeout(&self, timeout: Duration) -> Result<Value> {
        self.get_with(Wait::at_most(timeout))
    }

    #[doc(hidden)]
    pub fn get_with(&self, wait: Wait) -> Result<Value> {
        self.receive(wait, Value::read)?
    }

    /// The arena that the queue is in.
    pub fn arena(&self) -> Arena {
        Arena { member: self.member().clone() }
    }

    #[doc(hidden)]
    pub fn create(arena: &Arena, maxsize: usize, wait: Wait) -> Result<Self> {
        let reservation =
            arena.member.reserve(&[Request::host(Kind::Queue, size_of::<QueueState>())], wait)?;
        let queue = Self::from_hold(reservation.into_hold())?;
        queue.state().maxsize.set(maxsize as u64);
        let queues_made = &arena.member.region.header().lock.queues_made;
        queue.state().lock_number.set(queues_made.atomically(|count| count.fetch_add(1, Relaxed)));
        Ok(queue)
    }

    /// Takes the oldest message, once there is one. Dropping the future loses no message.
    pub fn get_async(&self) -> impl Future<Output = Result<Value>> + Send + use<> {
        let (queue, mut registered) = (self.clone(), None);
        poll_fn(move |context| match queue.get_timeout(Duration::ZERO) {
            Err(Error::Timeout(_)) => {
                queue.wake_on_message(registered.insert(Arc::new(context.waker().clone())))?;
                Poll::Pending
            }
            outcome => Poll::Ready(outcome),
        })
    }
}

impl<'a> MessageBuilder<'a> {
    /// An empty message for `arena`.
    pub fn new(arena: &'a Arena) -> Self {
        Self::for_member(&arena.member)
    }

    /// Appends a queue of the message's own arena.
    pub fn push_queue(&mut self, queue: Queue) -> Result<()> {
        self.member.check_same(queue.member())?;
        self.push(&Token::Queue);
        self.queues.push(queue.hold().clone());
        Ok(())
    }

    /// Appends the message's own arena.
    pub fn push_arena(&mut self, arena: &Arena) -> Result<()> {
        self.member.check_same(&arena.member)?;
        self.push(&Token::Arena);
        Ok(())
    }
}

impl Reader<'_> {
    /// What a [`Token::Queue`] stands for.
    pub fn queue(&mut self) -> Result<Queue> {
        Queue::from_hold(self.queue_hold()?)
    }

    /// What a [`Token::Arena`] stands for.
    pub fn arena(&self) -> Arena {
        Arena { member: self.member.clone() }
    }
}
