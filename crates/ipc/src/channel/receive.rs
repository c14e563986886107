//! Taking a message out of a queue, and waiting for one.

use smallvec::SmallVec;
use tensorferry_core::{Result, Wait, release_parked};

use super::{FenceState, Queue, fence_state, note_reader, should_spill};
use crate::join::note_read;
use crate::member::{Hold, Reservation};
use crate::message::Reader;
use crate::storage::{Spill, into_received};

impl Queue {
    /// Takes the oldest message and lets `read` rebuild it. If that fails, the message is gone.
    #[doc(hidden)]
    pub fn receive<T>(&self, wait: Wait, read: impl FnOnce(&mut Reader) -> T) -> Result<T> {
        self.receive_or_return(Spill::Private, wait, read, |_| false)
    }

    /// Like [`Self::receive`], but puts the message back first in the queue if `was_interrupted`
    /// holds for the outcome.
    #[doc(hidden)]
    pub fn receive_or_return<T>(
        &self,
        spill: Spill,
        wait: Wait,
        read: impl FnOnce(&mut Reader) -> T,
        was_interrupted: impl FnOnce(&T) -> bool,
    ) -> Result<T> {
        if self.is_subscription() {
            return self.receive_published(wait, read, was_interrupted);
        }
        let (taken, holds) = self.await_and_take(wait, || self.take(wait))?;
        self.member().ensure_janitor();
        note_read(self.member());
        let entry = taken.blocks[0];
        let spill = should_spill(self.member(), &holds, wait).then_some(spill);
        // The reader holds every block for as long as it lives, but for those that are copied out.
        let mut copied_out = Vec::new();
        let storage = |hold: Hold| into_received(hold, spill, &mut copied_out, wait);
        let mut reader = Reader::open(self.member(), entry, 0, holds, storage, wait)?;
        let outcome = read(&mut reader);
        if was_interrupted(&outcome) {
            let guard = self.member().lock(wait.with_timeout(None))?;
            guard.link_first(self.state(), entry)?;
            taken.hand_over(&guard);
            drop(guard);
            self.announce();
        } else if reader.has_files() {
            // The other end of a connection is not to stay open behind its receiver's back.
            drop(reader);
            let _ = self.member().lock(wait).and_then(|guard| guard.reap());
        }
        Ok(outcome)
    }

    /// Waits until `get` would not, and leaves the message there.
    #[doc(hidden)]
    pub fn await_message(&self, wait: Wait) -> Result<()> {
        self.retry(wait, || Ok(self.is_ready(wait)?.then_some(())))
    }

    /// Whether `get` would not wait.
    pub(super) fn is_ready(&self, wait: Wait) -> Result<bool> {
        if self.is_subscription() {
            return self.has_published(wait);
        }
        // Without the lock this may be another entry by now, which only costs a second look.
        let region = &self.member().region;
        let oldest = region.follow(&self.state().head)?.map(|entry| fence_state(region, entry));
        Ok(!matches!(oldest, None | Some(FenceState::Pending)))
    }

    /// Whether there is a message, ready or not.
    pub(super) fn has_unread(&self) -> bool {
        match self.is_subscription() {
            true => {
                self.source().head.get() != 0
                    && self.source().position.get() > self.state().position.get()
            }
            false => !self.is_empty(),
        }
    }

    /// Like [`Self::retry`], for an attempt that takes a message.
    #[inline(always)]
    pub(super) fn await_and_take<T>(
        &self,
        wait: Wait,
        take: impl Fn() -> Result<Option<T>>,
    ) -> Result<T> {
        self.member().id()?;
        note_reader();
        release_parked(!self.has_unread(), wait);
        let mut has_slept = false;
        self.retry(wait, || {
            // Another thread may have begun a capture by now, so this takes a sender in need.
            let room_wanted = &self.member().region.read_mostly().room_wanted;
            if std::mem::replace(&mut has_slept, true) && room_wanted.get() != 0 {
                release_parked(true, wait);
            }
            take()
        })
    }

    /// Makes an attempt now, and again whenever there may be a new message.
    #[inline(always)]
    fn retry<T>(&self, wait: Wait, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let (readable, mut sleeps) = (&self.source().readable, wait.idle_sleeps());
        loop {
            let seen = readable.epoch();
            if let Some(outcome) = attempt()? {
                return Ok(outcome);
            }
            let (timeout, reason) = match self.has_unread() {
                true => (wait.next_sleep(), "a device is still writing the oldest message"),
                false if self.is_subscription() => (sleeps.next(), "nothing new was published"),
                false => (sleeps.next(), "the queue is empty"),
            };
            self.pause(&self.0.reading, readable, seen, timeout, wait, reason)?;
        }
    }

    fn take(&self, wait: Wait) -> Result<Option<(Reservation<'_>, SmallVec<[Hold; 1]>)>> {
        let (member, state) = (self.member(), self.state());
        while state.head.get() != 0 {
            let guard = self.lock(wait)?;
            let Some(entry) = member.region.follow(&state.head)? else { break };
            let fence = fence_state(&member.region, entry);
            if let FenceState::Pending = fence {
                break;
            }
            // Hold first: once unlinked, the blocks are nobody else's.
            let mut holds = SmallVec::new();
            for block in entry.references()? {
                holds.push(Hold::acquire(member, &guard, block?));
            }
            entry.hold(guard.slot);
            let mut reservation = Reservation::new(member);
            reservation.blocks.push(entry);
            guard.unlink(state, entry)?;
            drop(guard);
            if self.maxsize() != 0 {
                state.writable.notify_one();
            }
            match fence {
                FenceState::Failed(Some(error)) => return Err(error),
                FenceState::Failed(None) => {}
                _ => return Ok(Some((reservation, holds))),
            }
        }
        Ok(None)
    }
}
