//! One version under a key: writing it, and holding it to read.

use std::sync::Arc;

use smallvec::SmallVec;
use tensorferry_core::{Result, Stream, Wait};

use crate::heap::directory::{Key, Listed, Space};
use crate::heap::guard::ArenaGuard;
use crate::layout::block::{Block, Kind};
use crate::member::hold::Hold;
use crate::member::reserve::{Request, Reservation};
use crate::member::state::Member;
use crate::message::entry::{self, EntryWriter};
use crate::message::placement::{Placement, Purpose};
use crate::storage::sharing::VersionView;
use crate::{Arena, Copying, MessageBuilder, Reader};

/// A version that this process holds, whatever becomes of its key.
pub struct VersionRef {
    version: u64,
    entry: Hold,
    label_len: usize,
    holds: SmallVec<[Hold; 1]>,
}

impl VersionRef {
    /// The caller has the arena's lock.
    pub(crate) fn hold(
        member: &Arc<Member>,
        guard: &ArenaGuard,
        key: Key,
        (entry, version): Listed,
    ) -> Result<Self> {
        let hold = |block: Block| Hold::new(member, block, || block.hold(guard.slot));
        let holds = entry.references()?.map(|block| block.map(hold)).collect::<Result<_>>()?;
        Ok(Self { version, entry: hold(entry), label_len: key.label_len(), holds })
    }

    /// Its number.
    pub fn number(&self) -> u64 {
        self.version
    }

    /// Lets `read` rebuild it, with tensors that are read-only.
    pub fn read<T>(self, wait: Wait, read: impl FnOnce(&mut Reader) -> T) -> Result<T> {
        let arena = Arena { member: self.entry.member.clone() };
        arena.member.ensure_janitor();
        let entry = arena.member.region.block(self.entry.block)?;
        let mut view = VersionView::new(&arena.member, &self.holds);
        let mut reader =
            entry::open(&arena, &entry, self.holds, |it| view.storage(it, wait), wait)?;
        reader.views = &reader.views[..reader.views.len().saturating_sub(self.label_len)];
        reader.is_stored = true;
        Ok(read(&mut reader))
    }
}

impl MessageBuilder<'_> {
    /// Makes this the key's next version, and returns that.
    pub(crate) fn publish(&self, key: Key, copying: Copying, wait: Wait) -> Result<u64> {
        self.commit(key, copying, wait, |guard, reservation, entry| {
            let version = guard.list(key, entry)?;
            reservation.hand_over(guard);
            Ok(version)
        })
    }

    /// Makes this the key's first version, unless it has one. Returns whichever it then has.
    pub(crate) fn publish_first(
        &self,
        key: Key,
        copying: Copying,
        wait: Wait,
    ) -> Result<VersionRef> {
        self.commit(key, copying, wait, |guard, reservation, entry| {
            let listed = match guard.look_up(key)? {
                Some(listed) => listed,
                None => {
                    let version = guard.list(key, entry)?;
                    reservation.hand_over(guard);
                    (entry, version)
                }
            };
            VersionRef::hold(&self.arena.member, guard, key, listed)
        })
    }

    /// Writes the entry and its copies, and lets `list` have them under the lock.
    fn commit<T>(
        &self,
        key: Key,
        copying: Copying,
        wait: Wait,
        list: impl for<'a> FnOnce(&ArenaGuard<'a>, Reservation<'a>, Block<'a>) -> Result<T>,
    ) -> Result<T> {
        let member = &self.arena.member;
        if key.space == Space::Store {
            member.ensure_keeper(wait)?;
        }
        let placement = Placement::plan(self, Purpose::Store, copying, wait)?;
        let writer = EntryWriter::new(self, &placement);
        let entry = Request::host(Kind::Entry, writer.len() + key.label_len());
        let requests: Vec<_> = placement.requests().chain([entry]).collect();
        let mut reservation = member.reserve(&requests, wait)?;
        let (copies, entry) = reservation.blocks.split_at(placement.copies.len());
        let entry = entry[0];
        writer.write(entry, copies.iter().map(|block| block.id))?;
        let mut holds = Vec::new();
        if placement.devices.is_empty() {
            placement.fill(member, copies, wait)?;
        } else {
            holds.extend(reservation.take_holds(placement.copies.len()));
            // No fence: a writer killed before its device had finished would cost the old version.
            wait.run(|| {
                let busy = placement.fill_from_devices(member, &holds, &self.streams)?;
                busy.iter().try_for_each(Stream::synchronize)
            })?;
        }
        let outcome = list(&member.lock(wait)?, reservation, entry)?;
        member.region.header().directory.changed.notify_all();
        Ok(outcome)
    }
}
