//! A topic and its subscriptions as their users see them.

use std::fmt;
use std::time::Duration;

use tensorferry_core::{Error, Result, Wait};

use super::{Arena, Value};
use crate::channel::{Queue, drain_fences_at_exit};
use crate::heap::Space;
use crate::message::Copying;

/// Sends each message to every subscriber, in any number of processes, for one copy in all.
///
/// A publisher never waits for a subscriber. One that falls behind keeps the newest `depth`
/// messages, and one that dies keeps none. A clone is another handle to the same topic.
///
/// ```
/// # use tensorferry_ipc::{Arena, Topic};
/// let topic = Topic::new(&Arena::new()?, 2)?;
/// let slow = topic.subscribe()?;
/// (1..=3).try_for_each(|number| topic.publish(number))?;
/// assert_eq!((i64::try_from(slow.get()?)?, slow.dropped()?), (2, 1));
/// # Ok::<(), tensorferry_core::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Topic(#[doc(hidden)] pub Queue);

/// The messages that a [`Topic`] has had since [`Topic::subscribe`].
///
/// No write to a received tensor reaches another subscriber: on the host it is copy-on-write, and on
/// a device it is read-only. A clone is another handle to the same subscription, and each message
/// goes to one of the handles.
#[derive(Clone, PartialEq, Eq)]
pub struct Subscription(#[doc(hidden)] pub Queue);

impl Arena {
    /// The topic that has this key, made if there is none. It lasts as long as the arena.
    ///
    /// Any one caller may give it a depth, and until then that is one. Zero takes the topic as it
    /// is. Two that give different depths cannot both be right, so the second fails.
    pub fn topic(&self, key: &str, depth: usize) -> Result<Topic> {
        self.keyed_topic(key, depth, Wait::FOREVER)
    }

    #[doc(hidden)]
    pub fn keyed_topic(&self, key: &str, depth: usize, wait: Wait) -> Result<Topic> {
        self.keyed(Space::Topics, key, depth, wait).map(Topic)
    }
}

impl Topic {
    /// A topic that keeps at most `depth` unread messages for each subscriber.
    pub fn new(arena: &Arena, depth: usize) -> Result<Self> {
        Self::create(arena, depth, Wait::FOREVER)
    }

    /// Sends a snapshot of the message to all present subscribers.
    ///
    /// Device tensors are sent as the current streams will leave them; the call does not wait for
    /// that. A normal exit does.
    pub fn publish(&self, message: impl Into<Value>) -> Result<()> {
        self.publish_with(message, Copying::Always)
    }

    /// Like [`Self::publish`], but may send tensors of the arena without copying them. Nobody must
    /// write those again.
    pub fn publish_with(&self, message: impl Into<Value>, copying: Copying) -> Result<()> {
        let builder = message.into().into_message(self.0.member())?;
        if self.0.publish(&builder, copying, Wait::FOREVER)? {
            drain_fences_at_exit();
        }
        Ok(())
    }

    /// A subscription to what is published from now on. It ends with its last handle.
    pub fn subscribe(&self) -> Result<Subscription> {
        self.subscribe_within(Wait::FOREVER)
    }

    /// The number of subscriptions.
    pub fn subscribers(&self) -> Result<usize> {
        self.0.count_subscriptions(Wait::FOREVER)
    }

    /// The most unread messages that a subscriber keeps.
    pub fn depth(&self) -> usize {
        self.0.maxsize().max(1)
    }

    /// The arena that the topic is in.
    pub fn arena(&self) -> Arena {
        self.0.arena()
    }

    #[doc(hidden)]
    pub fn create(arena: &Arena, depth: usize, wait: Wait) -> Result<Self> {
        if depth == 0 {
            return Err(Error::Invalid("a topic's depth is at least 1".into()));
        }
        let queue = Queue::create(arena, depth, wait)?;
        queue.state().role.is_topic.set(1);
        Ok(Self(queue))
    }

    #[doc(hidden)]
    pub fn subscribe_within(&self, wait: Wait) -> Result<Subscription> {
        let hold = Queue::create(&self.arena(), 0, wait)?.hold().clone();
        self.0.member().lock(wait)?.subscribe(self.0.hold().block()?, hold.block()?)?;
        Queue::from_hold(hold).map(Subscription)
    }
}

impl Subscription {
    /// Takes the oldest message, waiting for one.
    pub fn get(&self) -> Result<Value> {
        self.0.get()
    }

    /// Takes the oldest message, or fails with [`Error::Timeout`].
    pub fn get_timeout(&self, timeout: Duration) -> Result<Value> {
        self.0.get_timeout(timeout)
    }

    /// Takes the oldest message, once there is one. Dropping the future loses no message.
    pub fn get_async(&self) -> impl Future<Output = Result<Value>> + Send + use<> {
        self.0.get_async()
    }

    /// How many messages were replaced by newer ones before they were taken.
    pub fn dropped(&self) -> Result<u64> {
        self.0.count_dropped(Wait::FOREVER)
    }
}

/// It never ends: any process may still publish.
impl Iterator for Subscription {
    type Item = Result<Value>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.get())
    }
}

impl fmt::Debug for Topic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Topic(depth={})", self.depth())
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Subscription(depth={})", self.0.source().maxsize.get().max(1))
    }
}
