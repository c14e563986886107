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
        let readable = &self.state().readable;
        self.member().id()?;
        note_reader();
        release_parked(self.state().head.get() == 0, wait);
        let (taken, holds) = loop {
            let seen = readable.epoch();
            match self.take(wait)? {
                Some(taken) => break taken,
                None => self.pause(&self.0.reading, readable, seen, wait, self.timeout_reason())?,
            }
            // Another thread may have begun a capture by now, so this takes a sender in need.
            if self.member().region.read_mostly().room_wanted.get() != 0 {
                release_parked(true, wait);
            }
        };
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
            readable.notify_one();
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
        let (region, state) = (&self.member().region, self.state());
        loop {
            let seen = state.readable.epoch();
            // Without the lock this may be another entry by now, which only costs a second look.
            let oldest = region.follow(&state.head)?.map(|entry| fence_state(region, entry));
            if !matches!(oldest, None | Some(FenceState::Pending)) {
                return Ok(());
            }
            self.pause(&self.0.reading, &state.readable, seen, wait, self.timeout_reason())?;
        }
    }

    fn timeout_reason(&self) -> &'static str {
        if self.is_empty() {
            "the queue is empty"
        } else {
            "a device is still writing the oldest message"
        }
    }

    fn take(&self, wait: Wait) -> Result<Option<(Reservation<'_>, SmallVec<[Hold; 1]>)>> {
        let (member, state) = (self.member(), self.state());
        while state.head.get() != 0 {
            let guard = member.lock(wait)?;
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
