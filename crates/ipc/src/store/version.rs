//! One version under a key: writing it, and holding it to read.

use std::sync::Arc;

use smallvec::SmallVec;
use tensorferry_core::{Result, Wait};

use crate::heap::{ArenaGuard, Key, Listed, Request};
use crate::join::{ensure_keeper, note_read};
use crate::layout::Block;
use crate::member::{Hold, Member};
use crate::message::{Copying, MessageBuilder, Purpose, ReadOnly, Reader, Written};
use crate::storage::{VersionView, into_storage};

/// A version that this process holds, whatever becomes of its key.
pub struct VersionRef {
    version: u64,
    entry: Hold,
    label_len: usize,
    holds: SmallVec<[Hold; 1]>,
}

impl VersionRef {
    fn hold(
        member: &Arc<Member>,
        guard: &ArenaGuard,
        key: Key,
        (entry, version): Listed,
    ) -> Result<Self> {
        let hold = |block: Block| Hold::acquire(member, guard, block);
        let holds = entry.references()?.map(|block| block.map(hold)).collect::<Result<_>>()?;
        Ok(Self { version, entry: hold(entry), label_len: key.label_len(), holds })
    }

    /// Its number.
    pub fn number(&self) -> u64 {
        self.version
    }

    /// Lets `read` rebuild it, with tensors that are read-only.
    pub fn read<T>(self, wait: Wait, read: impl FnOnce(&mut Reader) -> T) -> Result<T> {
        let member = &self.entry.member;
        member.ensure_janitor();
        let entry = self.entry.block()?;
        let mut view = VersionView::new(member, &self.holds);
        let storage = |hold| view.storage(hold, wait);
        let mut reader = Reader::open(member, entry, self.label_len, self.holds, storage, wait)?;
        reader.read_only = ReadOnly::All;
        Ok(read(&mut reader))
    }

    /// Like [`Self::read`], with tensors whose writes every reader sees.
    pub(crate) fn read_shared<T>(
        self,
        wait: Wait,
        read: impl FnOnce(&mut Reader) -> T,
    ) -> Result<T> {
        let (member, entry) = (&self.entry.member, self.entry.block()?);
        Ok(read(&mut Reader::open(member, entry, self.label_len, self.holds, into_storage, wait)?))
    }
}

/// The key's version, if that is above `newer_than`.
pub fn find_version(
    member: &Arc<Member>,
    key: Key,
    newer_than: u64,
    wait: Wait,
) -> Result<Option<VersionRef>> {
    let guard = member.lock(wait)?;
    let listed = guard.look_up(key)?.filter(|&(_, version)| version > newer_than);
    if listed.is_some() && key.space.has_data() {
        note_read(member);
    }
    listed.map(|listed| VersionRef::hold(member, &guard, key, listed)).transpose()
}

/// Makes a message the key's next version, and returns its number.
pub fn publish_next(
    builder: &MessageBuilder,
    key: Key,
    copying: Copying,
    wait: Wait,
) -> Result<u64> {
    let written = write_version(builder, key, copying, wait)?;
    let guard = builder.member.lock(wait)?;
    let version = guard.list(key, written.entry())?;
    written.reservation.hand_over(&guard);
    drop(guard);
    builder.member.region.header().directory.changed.notify_all();
    Ok(version)
}

/// Makes a message the key's first version, unless it has one. Returns whichever it then has.
pub fn publish_first(
    builder: &MessageBuilder,
    key: Key,
    copying: Copying,
    wait: Wait,
) -> Result<VersionRef> {
    let written = write_version(builder, key, copying, wait)?;
    let (guard, entry) = (builder.member.lock(wait)?, written.entry());
    let listed = match guard.look_up(key)? {
        Some(listed) => listed,
        None => {
            let version = guard.list(key, entry)?;
            written.reservation.hand_over(&guard);
            (entry, version)
        }
    };
    let version = VersionRef::hold(builder.member, &guard, key, listed)?;
    drop(guard);
    builder.member.region.header().directory.changed.notify_all();
    Ok(version)
}

fn write_version<'a>(
    builder: &'a MessageBuilder,
    key: Key,
    copying: Copying,
    wait: Wait,
) -> Result<Written<'a>> {
    if key.space.has_data() {
        ensure_keeper(builder.member, wait)?;
    }
    let reserve = |requests: &[Request], _: &[Hold]| {
        builder.member.check_share(requests, true, wait)?;
        builder.member.reserve(requests, wait)
    };
    Written::new(builder, (Purpose::Store, copying), key.label_len(), wait, reserve)
}
