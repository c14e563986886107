//! The messages of a topic, and where each subscription stands among them.
//!
//! A topic is a queue whose entries end in consecutive numbers. A subscription is a queue with no
//! entries of its own: it names its topic, and has the number of the last message that it took. So
//! one store publishes to all, and an entry stays only while some subscription may still take it.

use tensorferry_core::Result;

use super::ArenaGuard;
use crate::layout::{Block, MemberId, QueueState, Region};
use crate::sys::corrupt;

/// The bytes that a topic's entry has to spare for its number.
pub const NUMBER_LEN: usize = size_of::<u64>();

/// The caller has the arena's lock.
pub fn number_of(entry: Block) -> Result<u64> {
    // SAFETY: a linked entry is not written, and is not freed while we have the lock.
    let number = unsafe { entry.contents()? }.last_chunk().copied();
    number.map(u64::from_ne_bytes).ok_or_else(|| corrupt("a topic's entry without a number"))
}

/// A topic's subscriptions. The caller has the arena's lock.
pub fn subscriptions<'a>(
    region: &'a Region,
    topic: &QueueState,
) -> impl Iterator<Item = Result<&'a QueueState>> + use<'a> {
    let mut next = topic.role.next_subscription.get();
    (0..region.read_mostly().blocks.get()).map_while(move |_| {
        let id = Some(std::mem::take(&mut next)).filter(|&id| id != 0)?;
        let state = region.block(id).and_then(|block| block.queue_state());
        Some(state.inspect(|state| next = state.role.next_subscription.get()))
    })
}

impl<'a> ArenaGuard<'a> {
    /// Makes a new queue a subscription to what is published from now on.
    pub fn subscribe(&self, topic: Block<'a>, subscription: Block<'a>) -> Result<()> {
        let state = subscription.queue_state()?;
        state.position.set(topic.queue_state()?.position.get());
        state.role.topic.set(topic.id);
        attach(topic, subscription)
    }

    /// For a subscription that is about to be freed. What it kept is added to `unnamed`.
    pub(super) fn unsubscribe(&self, subscription: Block, unnamed: &mut Vec<u32>) -> Result<()> {
        let role = &subscription.queue_state()?.role;
        let Some(block) = self.region.follow(&role.topic)? else { return Ok(()) };
        let topic = block.queue_state()?;
        for state in [Ok(topic)].into_iter().chain(subscriptions(self.region, topic)) {
            let link = &state?.role.next_subscription;
            if link.get() == subscription.id {
                link.set(role.next_subscription.get());
            }
        }
        block.queued.sub(1);
        unnamed.push(block.id);
        self.unlink_unwanted(topic, unnamed)
    }

    /// Appends a written entry, with room for its number, to a topic.
    pub fn publish(&self, topic: &QueueState, entry: Block<'a>) -> Result<()> {
        let number = topic.position.get() + 1;
        // SAFETY: the block is ours alone until it is linked.
        let room = unsafe { entry.contents_mut()? }.last_chunk_mut();
        *room.ok_or_else(|| corrupt("an entry that shrank"))? = number.to_ne_bytes();
        self.link(topic, entry)?;
        topic.position.set(number);
        Ok(())
    }

    /// The oldest message that a subscription has yet to take, and how many it missed before that.
    pub fn next_for(
        &self,
        topic: &QueueState,
        subscription: &QueueState,
    ) -> Result<Option<(Block<'a>, u64)>> {
        let Some(oldest) = self.region.follow(&topic.head)? else { return Ok(None) };
        let (position, first) = (subscription.position.get(), number_of(oldest)?);
        if position < first {
            return Ok(Some((oldest, first - position - 1)));
        }
        let mut last_taken = self.region.follow(&subscription.role.last_taken)?;
        if last_taken.is_none() {
            let step = self.region.chain(&topic.head).nth((position - first) as usize);
            last_taken = step.transpose()?.map(|(_, entry)| entry);
        }
        let next = last_taken.map(|entry| self.region.follow(&entry.next_entry)).transpose()?;
        Ok(next.flatten().map(|entry| (entry, 0)))
    }

    /// Moves a subscription past what [`Self::next_for`] gave. Whoever wants the entry's blocks
    /// must hold them first.
    pub fn advance(&self, subscription: &QueueState, entry: Block, missed: u64) -> Result<()> {
        // This one store receives the message.
        subscription.position.set(number_of(entry)?);
        subscription.role.last_taken.set(entry.id);
        subscription.dropped.add(missed);
        Ok(())
    }

    /// Undoes [`Self::advance`] for an entry that the caller holds, or else counts it as dropped.
    pub fn step_back(
        &self,
        topic: &QueueState,
        subscription: &QueueState,
        entry: Block<'a>,
    ) -> Result<()> {
        let number = number_of(entry)?;
        if subscription.position.get() != number {
            subscription.dropped.add(1);
            return Ok(());
        }
        subscription.position.set(number - 1);
        subscription.role.last_taken.set(0);
        let oldest = self.region.follow(&topic.head)?.map(number_of).transpose()?;
        if oldest.unwrap_or(topic.position.get() + 1) == number + 1 {
            self.link_first(topic, entry)?;
        }
        Ok(())
    }

    /// Frees the messages of a topic that no subscription will take.
    pub fn prune(&self, topic: &QueueState) -> Result<()> {
        let mut unnamed = Vec::new();
        self.unlink_unwanted(topic, &mut unnamed)?;
        if !unnamed.is_empty() {
            self.free_unused(unnamed)?;
            self.region.announce_room();
        }
        Ok(())
    }

    /// Frees the oldest messages of any queue until `kept` are left, or a device is writing one.
    pub fn discard_oldest(&self, queue: &QueueState, kept: u64) -> Result<()> {
        let mut unnamed = Vec::new();
        while let Some(oldest) = self
            .region
            .follow(&queue.head)?
            .filter(|&it| queue.len.get() > kept && !self.is_fenced(it))
        {
            self.drop_oldest(queue, oldest, &mut unnamed)?;
        }
        self.free_unused(unnamed)?;
        self.close_unused_files();
        self.region.announce_room();
        Ok(())
    }

    /// The sender clears an entry's fence without holding it, so such an entry must stay.
    fn is_fenced(&self, entry: Block) -> bool {
        self.region.members().lives(MemberId(entry.stamp.get()))
    }

    fn unlink_unwanted(&self, topic: &QueueState, unnamed: &mut Vec<u32>) -> Result<()> {
        // A message that a device is still writing replaces none, or a publisher that runs ahead
        // would starve everyone.
        let is_fenced = |entry| self.is_fenced(entry);
        while let Some(oldest) = self.region.follow(&topic.head)?.filter(|&it| !is_fenced(it)) {
            let is_replaced = topic.len.get() > topic.maxsize.get().max(1)
                && !self.region.follow(&oldest.next_entry)?.is_some_and(is_fenced);
            if !is_replaced && self.is_awaited(topic, number_of(oldest)?)? {
                break;
            }
            self.drop_oldest(topic, oldest, unnamed)?;
        }
        Ok(())
    }

    fn is_awaited(&self, topic: &QueueState, number: u64) -> Result<bool> {
        for subscription in subscriptions(self.region, topic) {
            if subscription?.position.get() < number {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Rebuilds the caches of all the living topics and subscriptions, once their entries are
    /// recounted.
    pub(super) fn reattach(&self, topics: &[Block<'a>], subscriptions: &[Block<'a>]) -> Result<()> {
        for topic in topics {
            let state = topic.queue_state()?;
            state.role.next_subscription.set(0);
            if let Some(newest) = self.region.follow(&state.tail)? {
                state.position.set(number_of(newest)?);
            }
        }
        subscriptions.iter().try_for_each(|&subscription| {
            let role = &subscription.queue_state()?.role;
            role.last_taken.set(0);
            attach(self.region.block(role.topic.get())?, subscription)
        })
    }
}

fn attach(topic: Block, subscription: Block) -> Result<()> {
    let first = &topic.queue_state()?.role.next_subscription;
    subscription.queue_state()?.role.next_subscription.set(first.get());
    first.set(subscription.id);
    topic.queued.add(1);
    Ok(())
}
