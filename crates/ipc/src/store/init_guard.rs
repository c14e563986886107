//! Letting only one caller at a time make a key's first version.
//!
//! The guard is a lock on a byte of the arena's file, as membership is. The kernel ends it with its
//! process, so the arena records nothing and has nothing to recover.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::mem;

use tensorferry_core::process::generation;
use tensorferry_core::{Error, Result, Wait};

use super::{VersionRef, publish_first};
use crate::heap::Key;
use crate::layout::SLOTS;
use crate::member::{Member, Members};
use crate::message::{Copying, MessageBuilder};
use crate::sys::LockAnchor;

/// A process, a member and a byte.
type LockId = (u32, usize, usize);

thread_local! {
    static HELD_BY_THREAD: RefCell<Vec<LockId>> = const { RefCell::new(Vec::new()) };
}

/// The right to make a key's first version. Dropping it lets the next caller try.
pub struct InitGuard<'a> {
    member: &'a Member,
    key: Key<'a>,
    anchor: Option<LockAnchor>,
    lock_id: LockId,
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl<'a> InitGuard<'a> {
    /// `None` if another thread or process has it.
    pub(crate) fn try_new(member: &'a Member, key: Key<'a>) -> Result<Option<Self>> {
        // Two keys with one byte would only wait for each other.
        let byte = SLOTS + (key.hash() >> 2) as usize;
        let lock_id = (generation(), member.key(), byte);
        if HELD_BY_THREAD.with_borrow(|ours| ours.contains(&lock_id)) {
            let text = format!("the function that creates {:?} asks for that same key", key.text);
            return Err(Error::Invalid(text));
        }
        // No forked child may get the description, or the lock would outlive us.
        let _members = Members::lock();
        let description = member.reopen_file()?;
        if !description.try_lock(byte)? {
            return Ok(None);
        }
        let anchor = Some(description.anchor()?);
        HELD_BY_THREAD.with_borrow_mut(|ours| ours.push(lock_id));
        Ok(Some(Self { member, key, anchor, lock_id, _stays_on_its_thread: PhantomData }))
    }

    /// Stores the message, unless a plain `put` came first. Returns what the key then has.
    pub fn publish(
        self,
        builder: &MessageBuilder,
        copying: Copying,
        wait: Wait,
    ) -> Result<VersionRef> {
        self.member.check_same(builder.member)?;
        publish_first(builder, self.key, copying, wait)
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
        self.member.region.header().directory.changed.notify_all();
    }
}
