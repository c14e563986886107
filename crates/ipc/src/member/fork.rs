//! Making a forked child a member, with a hold on all that it inherits.
//!
//! The parent leases the slot and copies its holder bits *before* the fork. Done in the child, it
//! would race with the parent dropping those very tensors. It freezes its mappings then too, so
//! that neither sees the other's writes to what they did not ask to share.

use std::cell::Cell;
use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard, Once};
use std::time::Duration;

use tensorferry_core::Wait;
use tensorferry_core::process::locked;

use super::{HeapMapping, HeapMappings, Holds, Member, Members};
use crate::layout::{MemberId, OVERFLOW_SLOT, Role};
use crate::sys::{Descriptor, FileDescription};

/// The child's slot in one arena.
struct Lease {
    member: Arc<Member>,
    description: Option<FileDescription>,
    /// `None` means the overflow slot: the child keeps what it inherited and can do nothing else.
    id: Option<MemberId>,
}

/// The locks are kept across the fork, so that the child gets whole tables.
struct Forking {
    holds: MutexGuard<'static, Holds>,
    mappings: MutexGuard<'static, HeapMappings>,
    /// Mappings in use that could not be frozen, as when the arena's descriptor was closed.
    unfrozen: Vec<Arc<HeapMapping>>,
    leases: Vec<Lease>,
    _members: MutexGuard<'static, Members>,
}

thread_local! {
    // Never dropped with its thread, so it works in a `fork` from a thread-local destructor too.
    static FORKING: Cell<mem::ManuallyDrop<Option<Forking>>> =
        const { Cell::new(mem::ManuallyDrop::new(None)) };
}

pub fn install_fork_handlers() {
    static INSTALLED: Once = Once::new();
    // SAFETY: the handlers are plain functions that stay loaded.
    INSTALLED.call_once(|| unsafe {
        libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child));
    });
}

fn swap_forking(forking: Option<Forking>) -> Option<Forking> {
    mem::ManuallyDrop::into_inner(FORKING.replace(mem::ManuallyDrop::new(forking)))
}

extern "C" fn prepare() {
    let mut members = Members::lock();
    let leases: Vec<_> = members.living().into_iter().map(Lease::new).collect();
    let holds = Holds::lock();
    for Lease { member, id, .. } in &leases {
        let slot = id.and_then(MemberId::slot).unwrap_or(OVERFLOW_SLOT);
        let blocks = holds.inheritable(member).filter_map(|id| member.region.block(id).ok());
        blocks.for_each(|block| block.grant(slot));
    }
    let mut mappings = HeapMappings::lock();
    let unfrozen = leases.iter().flat_map(|it| mappings.freeze_used(&it.member)).collect();
    swap_forking(Some(Forking { holds, mappings, unfrozen, leases, _members: members }));
}

/// Also runs if the fork failed. Closing the description then leaves a dead slot to be reaped.
extern "C" fn in_parent() {
    let Some(Forking { holds, mappings, leases, _members, .. }) = swap_forking(None) else {
        return;
    };
    drop((holds, mappings));
    leases.into_iter().for_each(Lease::close);
}

extern "C" fn in_child() {
    let Some(Forking { mut holds, mut mappings, unfrozen, leases, _members }) = swap_forking(None)
    else {
        return;
    };
    holds.keep_inheritable();
    for mapping in unfrozen {
        // This fails only with no memory left, and a `fork` cannot be failed from here.
        let _ = mappings.copy_whole(&mapping);
    }
    drop((holds, mappings));
    for mut lease in leases {
        let member = &lease.member;
        member.set_id(lease.id);
        member.has_janitor.store(false, Relaxed);
        if let Some(slot) = member.slot() {
            member.region.header().slots[slot].pid.set(std::process::id());
        }
        let anchor = lease.description.as_ref().and_then(|description| description.anchor().ok());
        if anchor.is_none() {
            // The open descriptor keeps the lock instead.
            mem::forget(lease.description.take());
        }
        // The parent's anchor was not inherited; its address may since belong to something else.
        mem::forget(mem::replace(&mut locked(&member.resources).anchor, anchor));
        member.restart_acceptor();
        lease.close();
    }
}

impl Lease {
    fn new(member: Arc<Member>) -> Self {
        let spare = locked(&member.resources).spare.take().and_then(Descriptor::into_owned);
        let description = spare.map(FileDescription).or_else(|| member.reopen_file().ok());
        let id = description.as_ref().and_then(|it| member.lease_for_child(it, Role::Member).ok());
        if id.is_none() {
            use_overflow_slot(&member, description.as_ref());
        }
        Self { member, description, id }
    }

    fn close(self) {
        drop(self.description);
        locked(&self.member.resources).spare =
            self.member.reopen_file().and_then(|it| Descriptor::new(it.0)).ok();
    }
}

/// Children with no slot of their own share this one by a shared lock, so it is reaped with the
/// last of them.
fn use_overflow_slot(member: &Member, description: Option<&FileDescription>) {
    let table = member.region.members();
    if description.is_some_and(|description| description.try_lock_shared(OVERFLOW_SLOT)) {
        // A parent that is in the slot keeps it alive for its child. Anyone else needs the
        // lock, to outwait a reaper that found the slot dead just before.
        if member.slot().is_none() {
            return;
        }
        if let Ok(_guard) = member.lock(Wait::at_most(Duration::ZERO)) {
            return table.open_overflow_slot(Role::Proxy);
        }
    }
    // Better to keep the inherited blocks for good than to reuse them under the child.
    table.open_overflow_slot(Role::Immortal);
}
