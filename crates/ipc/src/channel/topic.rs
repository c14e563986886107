//! Publishing to a topic, and taking from a subscription. `heap/topic.rs` has their structure.

use smallvec::SmallVec;
use tensorferry_core::{Result, Wait, release_parked};

use super::{FenceState, Queue, fence_state, should_spill, signal_after};
use crate::heap::{NUMBER_LEN, Request, subscriptions};
use crate::join::note_read;
use crate::member::Hold;
use crate::message::{Copying, MessageBuilder, Purpose, Reader, Written};
use crate::storage::VersionView;

/// An entry, and the blocks that it names.
type Taken = (Hold, SmallVec<[Hold; 1]>);

impl Queue {
    /// Publishes to a topic, and returns whether a device has yet to write the message.
    #[doc(hidden)]
    pub fn publish(&self, builder: &MessageBuilder, copying: Copying, wait: Wait) -> Result<bool> {
        let (member, state) = (self.member(), self.state());
        member.check_same(builder.member)?;
        let is_unheard = state.role.next_subscription.get() == 0 && self.is_empty();
        // Look again under the lock: a sweep empties the list of subscriptions for a moment.
        if is_unheard && copying != Copying::Never && !self.has_subscription(wait)? {
            return Ok(false);
        }
        let reserve = |requests: &[Request], _: &[Hold]| {
            release_parked(false, wait);
            member.check_share(requests, false, wait)?;
            match member.try_reserve(requests, wait)? {
                Ok(reservation) => Ok(reservation),
                Err(shortage) if shortage.exceeds_limit(&member.region) => {
                    Err(shortage.into_error(&member.region, false))
                }
                Err(_) => {
                    // The message that this one would replace may be what is in its way.
                    member.lock(wait)?.discard_oldest(state, state.maxsize.get().max(1) - 1)?;
                    member.reserve(requests, wait)
                }
            }
        };
        let written =
            Written::new(builder, (Purpose::Publish, copying), NUMBER_LEN, wait, reserve)?;
        let (entry, busy) = (written.entry(), &written.busy);
        if !busy.is_empty() {
            entry.stamp.set(member.id()?.0);
        }

        let guard = member.lock(wait)?;
        guard.publish(state, entry)?;
        written.reservation.hand_over(&guard);
        guard.prune(state)?;
        drop(guard);
        self.announce_to_all();
        if busy.is_empty() {
            return Ok(false);
        }
        wait.run(|| signal_after(busy, self, entry.id)).map(|()| true)
    }

    fn has_subscription(&self, wait: Wait) -> Result<bool> {
        let _guard = self.member().lock(wait)?;
        Ok(self.state().role.next_subscription.get() != 0)
    }

    /// The number of a topic's subscriptions that living processes have.
    #[doc(hidden)]
    pub fn count_subscriptions(&self, wait: Wait) -> Result<usize> {
        let guard = self.member().lock(wait)?;
        guard.reap()?;
        Ok(subscriptions(guard.region, self.state()).count())
    }

    /// How many messages a subscription has lost so far.
    #[doc(hidden)]
    pub fn count_dropped(&self, wait: Wait) -> Result<u64> {
        let guard = self.member().lock(wait)?;
        guard.prune(self.source())?;
        let unseen = self.source().position.get() - self.state().position.get();
        let missed =
            guard.next_for(self.source(), self.state())?.map_or(unseen, |(_, missed)| missed);
        Ok(self.state().dropped.get() + missed)
    }

    /// Whether a subscription's next message can be taken.
    pub(super) fn has_published(&self, wait: Wait) -> Result<bool> {
        if self.source().head.get() == 0 {
            return Ok(false);
        }
        let guard = self.member().lock(wait)?;
        let next = guard.next_for(self.source(), self.state())?;
        let fence = next.map(|(entry, _)| fence_state(guard.region, entry));
        Ok(!matches!(fence, None | Some(FenceState::Pending)))
    }

    /// [`Self::receive_or_return`] for a subscription.
    pub(super) fn receive_published<T>(
        &self,
        wait: Wait,
        read: impl FnOnce(&mut Reader) -> T,
        was_interrupted: impl FnOnce(&T) -> bool,
    ) -> Result<T> {
        let member = self.member();
        let (entry, holds) = self.await_and_take(wait, || self.take_published(wait))?;
        member.ensure_janitor();
        note_read(member);
        let mut view = match should_spill(member, &holds, wait) {
            true => VersionView::copying(),
            false => VersionView::in_a_stream(member, &holds),
        };
        // A copy would not keep its block, which an interrupted read puts back.
        let _holds = holds.clone();
        let storage = |hold| view.storage(hold, wait);
        let mut reader = Reader::open(member, entry.block()?, NUMBER_LEN, holds, storage, wait)?;
        reader.isolate_device_memory(wait)?;
        let outcome = read(&mut reader);
        if was_interrupted(&outcome) {
            let guard = member.lock(wait.with_timeout(None))?;
            guard.step_back(self.source(), self.state(), entry.block()?)?;
        }
        Ok(outcome)
    }

    fn take_published(&self, wait: Wait) -> Result<Option<Taken>> {
        let (member, topic) = (self.member(), self.source());
        while topic.head.get() != 0 {
            let guard = member.lock(wait)?;
            // A fence may have passed since the last message was published.
            guard.prune(topic)?;
            let Some((entry, missed)) = guard.next_for(topic, self.state())? else { break };
            let fence = fence_state(guard.region, entry);
            if let FenceState::Pending = fence {
                break;
            }
            let hold = |block| Hold::acquire(member, &guard, block);
            let holds = entry.references()?.map(|block| block.map(hold)).collect::<Result<_>>()?;
            let taken = (hold(entry), holds);
            guard.advance(self.state(), entry, missed)?;
            guard.prune(topic)?;
            drop(guard);
            match fence {
                FenceState::Failed(Some(error)) => return Err(error),
                FenceState::Failed(None) => {}
                _ => return Ok(Some(taken)),
            }
        }
        Ok(None)
    }
}
