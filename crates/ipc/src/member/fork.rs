//! Making a forked child a member, with a hold on all that it inherits.
//!
//! The parent leases the slot and copies its holder bits *before* the fork. Done in the child, it
//! would race with the parent dropping those very tensors. It freezes its windows then too, so that
//! neither sees the other's writes to what they did not ask to share.

use std::cell::Cell;
use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard, Once};
use std::time::Duration;

use tensorferry_core::Wait;
use tensorferry_core::process::locked;

use crate::layout::member_table::{Name, Role, Roster, STRAY_SLOT};
use crate::member::heap_mapping::{Window, Windows};
use crate::member::hold::Holds;
use crate::member::state::{Member, Members};
use crate::sys::descriptor::Descriptor;
use crate::sys::file_lock::Description;

/// The child's place in one arena.
struct Lease {
    member: Arc<Member>,
    description: Option<Description>,
    /// `None` makes the child a stray: it keeps what it inherited and can do nothing else.
    name: Option<Name>,
}

/// The locks are kept across the fork, so that the child gets whole tables.
struct Forking {
    holds: MutexGuard<'static, Holds>,
    windows: MutexGuard<'static, Windows>,
    /// Windows in use that could not be frozen, as when the arena's descriptor was closed.
    unfrozen: Vec<Arc<Window>>,
    leases: Vec<Lease>,
    _members: MutexGuard<'static, Members>,
}

thread_local! {
    // Never dropped with its thread, so it works in a `fork` from a thread-local destructor too.
    static FORKING: Cell<mem::ManuallyDrop<Option<Forking>>> =
        const { Cell::new(mem::ManuallyDrop::new(None)) };
}

pub fn install_handlers() {
    static INSTALLED: Once = Once::new();
    // SAFETY: the handlers are plain functions that stay loaded.
    INSTALLED.call_once(|| unsafe {
        libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child));
    });
}

fn exchange(forking: Option<Forking>) -> Option<Forking> {
    mem::ManuallyDrop::into_inner(FORKING.replace(mem::ManuallyDrop::new(forking)))
}

extern "C" fn prepare() {
    let mut members = Members::lock();
    let leases: Vec<_> = members.living().into_iter().map(Lease::new).collect();
    let holds = Holds::lock();
    for Lease { member, name, .. } in &leases {
        let slot = name.and_then(Name::slot).unwrap_or(STRAY_SLOT);
        let blocks = holds.heritable(member).filter_map(|id| member.region.block(id).ok());
        blocks.for_each(|block| block.grant(slot));
    }
    let mut windows = Windows::lock();
    let unfrozen = leases.iter().flat_map(|it| windows.freeze_used(&it.member)).collect();
    exchange(Some(Forking { holds, windows, unfrozen, leases, _members: members }));
}

/// Also runs if the fork failed. Closing the description then leaves a dead slot to be reaped.
extern "C" fn in_parent() {
    let Some(Forking { holds, windows, leases, _members, .. }) = exchange(None) else { return };
    drop((holds, windows));
    leases.into_iter().for_each(Lease::close);
}

extern "C" fn in_child() {
    let Some(Forking { mut holds, mut windows, unfrozen, leases, _members }) = exchange(None)
    else {
        return;
    };
    holds.keep_heritable();
    for window in unfrozen {
        // This fails only with no memory left, and a `fork` cannot be failed from here.
        let _ = windows.copy_whole(&window);
    }
    drop((holds, windows));
    for mut lease in leases {
        let member = &lease.member;
        member.rename(lease.name);
        member.has_janitor.store(false, Relaxed);
        if let Some(slot) = member.slot() {
            member.region.header().slots[slot].pid.set(std::process::id());
        }
        let pin = lease.description.as_ref().and_then(|description| description.pin().ok());
        if pin.is_none() {
            // The open descriptor keeps the lock instead.
            mem::forget(lease.description.take());
        }
        // The parent's pin was not inherited; its address may since belong to something else.
        mem::forget(mem::replace(&mut locked(&member.seat).pin, pin));
        member.replace_doorman();
        lease.close();
    }
}

impl Lease {
    fn new(member: Arc<Member>) -> Self {
        let spare = locked(&member.seat).spare.take().and_then(Descriptor::into_owned);
        let description = spare.map(Description).or_else(|| member.describe().ok());
        let name =
            description.as_ref().and_then(|it| member.lease_for_child(it, Role::Member).ok());
        if name.is_none() {
            admit_stray(&member, description.as_ref());
        }
        Self { member, description, name }
    }

    fn close(self) {
        drop(self.description);
        locked(&self.member.seat).spare =
            self.member.describe().and_then(|it| Descriptor::new(it.0)).ok();
    }
}

/// Strays share one slot by a shared lock, so it is reaped with the last of them.
fn admit_stray(member: &Member, description: Option<&Description>) {
    let roster = Roster(&member.region);
    if description.is_some_and(|description| description.try_lock_shared(STRAY_SLOT)) {
        // A stray's own child joins a slot that its parent keeps alive. Anyone else needs the
        // lock, to outwait a reaper that found the slot dead just before.
        if member.slot().is_none() {
            return;
        }
        if let Ok(_ledger) = member.ledger(Wait::at_most(Duration::ZERO)) {
            return roster.admit_strays(Role::Proxy);
        }
    }
    // Better to keep the inherited blocks for good than to reuse them under the child.
    roster.admit_strays(Role::Immortal);
}
