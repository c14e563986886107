//! Sending in the blocks of earlier messages, which takes neither the arena's lock nor its free
//! lists. A steady stream lives on these.

use std::collections::VecDeque;
use std::sync::Mutex;

use tensorferry_core::Result;

use super::Queue;
use crate::heap::{QueueGuard, Request, home_of};
use crate::layout::Kind;
use crate::member::Reservation;

/// Enough for the entries and tensors of a queue with a usual bound.
const MAX_REMEMBERED: usize = 1024;

/// How many blocks are passed over for each one that is wanted. A reader's loop still has the
/// message before its latest.
const MAX_SKIPPED: usize = 8;

/// The blocks that one handle has sent, oldest first. They are only candidates: each may be anything
/// by now. The lock is never waited for, since a forked child may have it from another thread.
#[derive(Default)]
pub struct SentBlocks(Mutex<VecDeque<u32>>);

/// What came of looking among the earlier blocks.
pub enum Reuse<'a> {
    Served(Reservation<'a>),
    /// Some are released but of no use, so the allocator should first free what was released.
    Unfit,
    /// None is released.
    Exhausted,
}

impl Queue {
    /// Notes the blocks of a message that is about to be linked.
    #[inline]
    pub(super) fn remember(&self, reservation: &Reservation) {
        let Ok(mut sent) = self.0.sent.0.try_lock() else { return };
        for block in reservation.blocks.iter().take(MAX_REMEMBERED) {
            if block.home().get() != home_of(self.state()) {
                block.home().set(home_of(self.state()));
            }
            if sent.len() == MAX_REMEMBERED {
                sent.pop_front();
            }
            sent.push_back(block.id);
        }
    }

    /// A block for each request, or for none.
    #[inline]
    pub(super) fn reuse(&self, requests: &[Request]) -> Result<Reuse<'_>> {
        let (member, state) = (self.member(), self.state());
        let Ok(mut sent) = self.0.sent.0.try_lock() else { return Ok(Reuse::Unfit) };
        if requests.iter().any(|request| request.pool_id.index != 0) {
            return Ok(Reuse::Unfit);
        }
        let Some(guard) = QueueGuard::try_acquire(&member.region, state, member.id()?) else {
            return Ok(Reuse::Unfit);
        };
        let mut reservation = Reservation::new(member);
        for &request in requests {
            let mut index = 0;
            let found = loop {
                let Some(&id) = sent.get(index).filter(|_| index < MAX_SKIPPED + requests.len())
                else {
                    break None;
                };
                let block = member.region.block(id)?;
                if !block.kind().is_live() || block.home().get() != home_of(state) {
                    sent.remove(index);
                } else if guard.reclaim(state, block, request) {
                    sent.remove(index);
                    break Some(block);
                } else if block.kind() == Kind::Entry && block.queued.get() != 0 {
                    // All the later messages are unread too.
                    break None;
                } else {
                    index += 1;
                }
            };
            let Some(block) = found else {
                // Forget those that were read: a reader keeps them, or they are of other sizes.
                let mut is_unfit = !reservation.blocks.is_empty();
                let is_full = index >= MAX_SKIPPED;
                for index in (0..index).rev() {
                    let block = member.region.block(sent[index])?;
                    if block.queued.get() == 0 && (is_full || !block.is_held()) {
                        is_unfit = true;
                        sent.remove(index);
                    }
                }
                return Ok(if is_unfit { Reuse::Unfit } else { Reuse::Exhausted });
            };
            reservation.blocks.push(block);
        }
        Ok(Reuse::Served(reservation))
    }
}
