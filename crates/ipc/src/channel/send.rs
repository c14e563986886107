//! Putting a message into a queue, and waiting for room to do so.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use smallvec::SmallVec;
use tensorferry_core::{Result, Wait, release_parked};

use super::{Queue, Reuse, Stall, signal_after};
use crate::heap::{QueueGuard, Request};
use crate::join::ensure_keeper;
use crate::member::{Hold, LARGE, Reservation, Shortage};
use crate::message::{Copying, MessageBuilder, Purpose, Written};

/// How long a sender waits for room while its queue is empty. The receiver may be about to drop
/// what it took last.
#[doc(hidden)]
pub const ROOM_TIMEOUT: Duration = Duration::from_millis(500);

impl Queue {
    /// Sends a message, and returns whether a device has yet to write it.
    #[doc(hidden)]
    pub fn send(&self, builder: &MessageBuilder, copying: Copying, wait: Wait) -> Result<bool> {
        let (member, state) = (self.member(), self.state());
        member.check_same(builder.member)?;
        ensure_keeper(member, wait)?;
        let reserve = |requests: &[Request], shared: &[Hold]| {
            release_parked(false, wait);
            // Writers that wait for a full queue must not fill the arena with copies meanwhile.
            if self.maxsize() != 0 && self.is_full() {
                self.lock_when_not_full(wait)?;
            }
            if builder.keeps_to_share {
                member.check_share(requests, false, wait)?;
            }
            self.reserve(requests, shared, builder.room_timeout, wait)
        };
        let written = Written::new(builder, (Purpose::Send, copying), 0, wait, reserve)?;
        let (entry, busy) = (written.entry(), &written.busy);
        if !busy.is_empty() {
            entry.stamp.set(member.id()?.0);
        }

        self.remember(&written.reservation);
        let guard = self.lock_when_not_full(wait)?;
        guard.link(state, entry)?;
        written.reservation.hand_over(&guard);
        drop(guard);
        // Even behind a fence: its readers must watch for this process's death.
        self.announce();
        if busy.is_empty() {
            return Ok(false);
        }
        // Only now: a callback may write the entry only while it is queued.
        wait.run(|| signal_after(busy, self, entry.id)).map(|()| true)
    }

    fn lock_when_not_full(&self, wait: Wait) -> Result<QueueGuard<'_>> {
        let writable = &self.state().writable;
        loop {
            let seen = writable.epoch();
            let guard = self.lock(wait)?;
            if !self.is_full() {
                return Ok(guard);
            }
            drop(guard);
            self.pause(
                &self.0.writing,
                writable,
                seen,
                wait.next_sleep(),
                wait,
                "the queue is full",
            )?;
        }
    }

    #[inline]
    fn try_reserve(
        &self,
        requests: &[Request],
        wait: Wait,
    ) -> Result<Result<Reservation<'_>, Shortage>> {
        match self.reuse(requests)? {
            Reuse::Served(reservation) => Ok(Ok(reservation)),
            Reuse::Unfit => self.member().try_reserve(requests, wait),
            Reuse::Exhausted => {
                // Or each stream that ran short would make all the others do so.
                let sparing =
                    |it: &Request| Request { spares_others: it.payload < LARGE as u64, ..*it };
                self.member()
                    .try_reserve(&requests.iter().map(sparing).collect::<SmallVec<[_; 2]>>(), wait)
            }
        }
    }

    /// Waits for room as long as reading this queue could make some.
    fn reserve(
        &self,
        requests: &[Request],
        shared: &[Hold],
        room_timeout: Duration,
        wait: Wait,
    ) -> Result<Reservation<'_>> {
        let member = self.member();
        let (region, header) = (&member.region, member.region.header());
        let (mut room_wait, mut had_backlog, mut stall) = (None, false, Stall::default());
        // Once the room signal is armed, the epoch from before the last attempt.
        let mut armed = None;
        loop {
            // Look first, or a receiver could empty the queue between the failure and the look.
            let backlog = !self.is_empty();
            let mut excess =
                if backlog { self.check_backlog(requests, shared, wait)? } else { None };
            let is_deadlock =
                backlog && armed.is_some() && wait.is_endless() && stall.is_deadlock(self)?;
            if is_deadlock {
                // Nobody else could use the room that was kept for them.
                self.0.allowance.store(region.limit(), SeqCst);
                excess = None;
            }
            let shortage = match excess {
                Some(shortage) => shortage,
                None => match self.try_reserve(requests, wait)? {
                    Ok(reservation) => return Ok(reservation),
                    Err(shortage) => shortage,
                },
            };
            if shortage.exceeds_limit(region) || is_deadlock {
                return Err(shortage.into_error(region, false));
            }
            if backlog {
                room_wait = Some(Wait::at_most(ROOM_TIMEOUT));
            } else if room_wait.is_none() {
                // What a receiver has dropped on a device comes back a little later.
                let least = shortage.pool_id.device.map_or(Duration::ZERO, |_| ROOM_TIMEOUT);
                room_wait = Some(Wait::at_most(room_timeout.max(least)));
            }
            had_backlog |= backlog;
            if let Some(seen) = armed {
                let Some(timeout) = room_wait.and_then(|room_wait| room_wait.next_sleep()) else {
                    return Err(shortage.into_error(region, false));
                };
                let left =
                    wait.next_sleep().ok_or_else(|| shortage.into_error(region, had_backlog))?;
                wait.sleep(|| header.room.sleep(seen, timeout.min(left)))?;
            }
            armed = Some(header.room.epoch());
            header.read_mostly.room_wanted.atomically(|it| it.store(1, SeqCst));
        }
    }
}
