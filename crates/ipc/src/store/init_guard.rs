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
use crate::sys::file_lock::Pin;
use crate::{Arena, Copying, MessageBuilder, VersionRef};

/// A process, a member and a byte.
type Mark = (u32, usize, usize);

thread_local! {
    static OURS: RefCell<Vec<Mark>> = const { RefCell::new(Vec::new()) };
}

/// The turn to make a key's first version. Dropping it gives the turn to the next.
pub struct InitGuard<'a> {
    arena: &'a Arena,
    key: Key<'a>,
    pin: Option<Pin>,
    mark: Mark,
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl<'a> InitGuard<'a> {
    /// `None` if another thread or process has it.
    pub(crate) fn try_new(arena: &'a Arena, key: Key<'a>) -> Result<Option<Self>> {
        // Two keys with one byte would only take turns.
        let byte = SLOTS + (key.hash() >> 2) as usize;
        let mark = (generation(), arena.identity(), byte);
        if OURS.with_borrow(|ours| ours.contains(&mark)) {
            let text = format!("the function that creates {:?} asks for that same key", key.text);
            return Err(Error::Invalid(text));
        }
        // No forked child may get the description, or the claim would outlive us.
        let _members = Members::lock();
        let description = arena.member.describe()?;
        if !description.try_lock(byte) {
            return Ok(None);
        }
        let pin = Some(description.pin()?);
        OURS.with_borrow_mut(|ours| ours.push(mark));
        Ok(Some(Self { arena, key, pin, mark, _stays_on_its_thread: PhantomData }))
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
        OURS.with_borrow_mut(|ours| ours.retain(|mark| *mark != self.mark));
        match self.pin.take() {
            pin if self.mark.0 == generation() => drop(pin),
            // A forked child has no such mapping, and its address may be another's by now.
            pin => mem::forget(pin),
        }
        self.arena.member.region.header().directory.changed.notify_all();
    }
}
