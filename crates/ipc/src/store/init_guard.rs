//! Being the one who makes a key's first version.
//!
//! A claim is a lock on a byte of the arena's file, as membership is. The kernel ends it with its
//! process, so the arena records nothing and has nothing to recover.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::mem;

use tensorferry_core::process::generation;
use tensorferry_core::{Error, Result, Wait};

use crate::heap::directory::Key;
use crate::layout::schema::SLOTS;
use crate::member::state::Members;
use crate::sys::file_lock::LockAnchor;
use crate::{Arena, Copying, MessageBuilder, VersionRef};

/// A process, a member and a byte.
type LockId = (u32, usize, usize);

thread_local! {
    static HELD_BY_THREAD: RefCell<Vec<LockId>> = const { RefCell::new(Vec::new()) };
}

/// The turn to make a key's first version. Dropping it gives the turn to the next.
pub struct InitGuard<'a> {
    arena: &'a Arena,
    key: Key<'a>,
    anchor: Option<LockAnchor>,
    lock_id: LockId,
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl<'a> InitGuard<'a> {
    /// `None` if another thread or process has it.
    pub(crate) fn try_new(arena: &'a Arena, key: Key<'a>) -> Result<Option<Self>> {
        // Two keys with one byte would only take turns.
        let byte = SLOTS + (key.hash() >> 2) as usize;
        let lock_id = (generation(), arena.identity(), byte);
        if HELD_BY_THREAD.with_borrow(|ours| ours.contains(&lock_id)) {
            let text = format!("the function that creates {:?} asks for that same key", key.text);
            return Err(Error::Invalid(text));
        }
        // No forked child may get the description, or the claim would outlive us.
        let _members = Members::lock();
        let description = arena.member.reopen_file()?;
        if !description.try_lock(byte) {
            return Ok(None);
        }
        let anchor = Some(description.anchor()?);
        HELD_BY_THREAD.with_borrow_mut(|ours| ours.push(lock_id));
        Ok(Some(Self { arena, key, anchor, lock_id, _stays_on_its_thread: PhantomData }))
    }

    /// Stores the builder, unless a plain `put` came first. Returns what the key then has.
    pub fn publish(
        self,
        builder: &MessageBuilder,
        copying: Copying,
        wait: Wait,
    ) -> Result<VersionRef> {
        self.arena.check_owns(builder.arena)?;
        builder.publish_first(self.key, copying, wait)
    }
}

impl Drop for InitGuard<'_> {
    fn drop(&mut self) {
        HELD_BY_THREAD.with_borrow_mut(|ours| ours.retain(|lock_id| *lock_id != self.lock_id));
        match self.anchor.take() {
            anchor if self.lock_id.0 == generation() => drop(anchor),
            // A forked child has no such mapping, and its address may be another's by now.
            anchor => mem::forget(anchor),
        }
        self.arena.member.region.header().directory.changed.notify_all();
    }
}
