//! A queue of messages in an arena. The queue is a block, and so is each entry.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;
use std::{fmt, ptr};

use tensorferry_core::{Address, Backoff, Error, Result, Wait};

use super::SentBlocks;
use crate::heap::QueueGuard;
use crate::layout::QueueState;
use crate::member::{Hold, Member};
use crate::message::MessageBuilder;
use crate::sys::{Signal, Word32, bits};

/// First in, first out, for any number of writers and readers in any number of processes.
///
/// A `put` that returned is delivered once, whether or not its sender lives. A clone is another
/// handle to the same queue; unread messages are freed with the last handle of all processes.
#[derive(Clone)]
pub struct Queue(pub(super) Arc<Handle>);

pub(super) struct Handle {
    hold: Hold,
    state: Address,
    /// The state that has the messages: a subscription's topic's, or else the same.
    source: Address,
    pub reading: Backoff,
    pub writing: Backoff,
    /// Bytes that may be sent before the queue's backlog is measured again.
    pub allowance: AtomicU64,
    /// For a pipe, at least the bytes that this handle has sent and that are unread.
    pub unmeasured: AtomicU64,
    pub sent: SentBlocks,
}

impl Queue {
    /// The number of unread messages, at some moment during the call.
    pub fn len(&self) -> usize {
        // The count lags the entries if a member was killed between the two stores.
        let state = self.state();
        if state.head.get() == 0 { 0 } else { (state.len.get() as usize).max(1) }
    }

    /// Whether there is no unread message.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bound, or zero for none.
    pub fn maxsize(&self) -> usize {
        self.state().maxsize.get() as usize
    }

    /// Whether the queue is at its bound.
    pub fn is_full(&self) -> bool {
        (1..=self.len()).contains(&self.maxsize())
    }

    pub(crate) fn from_hold(hold: Hold) -> Result<Self> {
        let state = hold.block()?.queue_state()?;
        let topic = hold.member.region.follow(&state.role.topic)?;
        let source = topic.map_or(Ok(state), |topic| topic.queue_state())?;
        let [state, source] = [state, source].map(|it| ptr::from_ref(it) as Address);
        let (reading, writing, allowance, unmeasured, sent) = Default::default();
        Ok(Self(Arc::new(Handle {
            hold,
            state,
            source,
            reading,
            writing,
            allowance,
            unmeasured,
            sent,
        })))
    }

    #[doc(hidden)]
    pub fn is_topic(&self) -> bool {
        self.state().role.is_topic.get() != 0
    }

    #[doc(hidden)]
    pub fn is_subscription(&self) -> bool {
        self.0.source != self.0.state
    }

    pub(crate) fn source(&self) -> &QueueState {
        // SAFETY: as in `state`, and a subscription keeps its topic.
        unsafe { &*(self.0.source as *const QueueState) }
    }

    /// Drops this handle, wakes the threads that wait on its clones, and closes the descriptors
    /// that only the queue's messages kept.
    #[doc(hidden)]
    pub fn close(self) {
        self.announce_to_all();
        let member = self.member().clone();
        drop(self);
        if member.region.read_mostly().has_files.get() != 0 {
            // After a failure, the next reaping does it.
            let _ = member.lock(Wait::at_most(Duration::ZERO)).and_then(|guard| guard.reap());
        }
    }

    /// The lock for sending and receiving.
    #[inline]
    pub(super) fn lock(&self, wait: Wait) -> Result<QueueGuard<'_>> {
        QueueGuard::acquire(&self.member().region, self.state(), self.member().id()?, wait)
    }

    /// Tells one reader of a new message, and all who wait for several queues.
    #[inline]
    pub(super) fn announce(&self) {
        self.source().readable.notify_one();
        self.notify_watchers();
    }

    /// Has everybody who waits to read look again.
    pub(super) fn announce_to_all(&self) {
        self.source().readable.notify_all();
        self.notify_watchers();
    }

    #[inline]
    fn notify_watchers(&self) {
        for number in bits(self.source().watchers.take()) {
            self.member().region.header().watch_signals[number].notify_all();
        }
    }

    pub(crate) fn hold(&self) -> &Hold {
        &self.0.hold
    }

    pub(crate) fn member(&self) -> &Arc<Member> {
        &self.0.hold.member
    }

    pub(crate) fn state(&self) -> &QueueState {
        // SAFETY: `from_hold` checked that the block is a queue within the mapping, and we hold it.
        unsafe { &*(self.0.state as *const QueueState) }
    }

    /// An empty message for this queue.
    #[doc(hidden)]
    pub fn builder(&self) -> MessageBuilder<'_> {
        MessageBuilder::for_member(self.member())
    }

    /// Waits for a signal of this queue, or fails with `reason` if no time is left.
    pub(super) fn pause(
        &self,
        backoff: &Backoff,
        signal: &Signal<Word32>,
        seen: u32,
        timeout: Option<Duration>,
        wait: Wait,
        reason: &'static str,
    ) -> Result<()> {
        // Whoever made the arena large may be killed, and leave nobody else to notice.
        self.member().ensure_janitor();
        let timeout = timeout.ok_or(Error::Timeout(reason.into()))?;
        wait.sleep(|| signal.spin_then_sleep(backoff, seen, timeout))
    }
}

impl PartialEq for Queue {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.state(), other.state())
    }
}

impl Eq for Queue {}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Queue(maxsize={}, len={})", self.maxsize(), self.len())
    }
}
