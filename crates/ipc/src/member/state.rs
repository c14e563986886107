//! This process's membership of one arena.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use tensorferry_core::process::locked;
use tensorferry_core::{Error, Result, Wait};

use crate::heap::extents::Heap;
use crate::heap::guard::Ledger;
use crate::layout::member_table::{Name, Role, Roster, STRAY_SLOT};
use crate::layout::region::Region;
use crate::member::fork;
use crate::member::heap_mapping::Windows;
use crate::member::listener::Doorman;
use crate::sys::descriptor::Descriptor;
use crate::sys::file_lock::{Description, Pin};

/// The arenas of this process.
pub struct Members {
    all: Vec<Weak<Member>>,
    pub default: Option<Arc<Member>>,
}

static MEMBERS: Mutex<Members> = Mutex::new(Members { all: Vec::new(), default: None });

pub struct Member {
    pub region: Region,
    /// Zero in a child that was forked when no slot was to be had.
    name: AtomicU32,
    /// Locked only while the list of members is.
    pub seat: Mutex<Seat>,
    pub has_janitor: AtomicBool,
    /// It, or a process that it was forked from, joined by name an arena that another had made.
    pub is_guest: AtomicBool,
    /// The host blocks in the table of holds. Written only while that is locked.
    pub held_bytes: AtomicU64,
}

pub struct Seat {
    pub pin: Option<Pin>,
    /// Opened ahead for the next forked child, since `fork` cannot fail for want of descriptors.
    pub spare: Option<Descriptor>,
    pub doorman: Option<Doorman>,
}

impl Members {
    /// A `fork` waits for this guard, so it never copies a description that is about to be pinned.
    pub fn lock() -> MutexGuard<'static, Self> {
        fork::install_handlers();
        locked(&MEMBERS)
    }

    pub fn living(&mut self) -> Vec<Arc<Member>> {
        self.all.retain(|member| member.strong_count() > 0);
        self.all.iter().filter_map(Weak::upgrade).collect()
    }

    pub fn create(&mut self, limit: u64) -> Result<Arc<Member>> {
        let region = Region::create(limit)?;
        Heap::host(&region).format()?;
        self.admit(region, None)
    }

    /// Joins an arena, unless this process is in it already. `sponsor` is a living slot in whose
    /// name the dead may be reaped to make room.
    pub fn join(&mut self, region: Region, sponsor: Name) -> Result<Arc<Member>> {
        match self.living().into_iter().find(|member| member.region.file.is_same_file(&region.file))
        {
            Some(member) => Ok(member),
            None => self.admit(region, Some(sponsor)),
        }
    }

    fn admit(&mut self, region: Region, sponsor: Option<Name>) -> Result<Arc<Member>> {
        let description = Description::reopen(region.file.get()?)?;
        let lease = || Roster(&region).lease(&description, Role::Member);
        let name = lease().or_else(|| {
            reap_briefly(&region, sponsor?);
            lease()
        });
        let name = name.ok_or_else(table_is_full)?;
        let pin = Some(description.pin()?);
        drop(description);
        let spare = Some(Descriptor::new(Description::reopen(region.file.get()?)?.0)?);
        let member = Arc::new(Member {
            region,
            name: name.0.into(),
            seat: Mutex::new(Seat { pin, spare, doorman: None }),
            has_janitor: false.into(),
            is_guest: false.into(),
            held_bytes: 0.into(),
        });
        self.all.retain(|member| member.strong_count() > 0);
        self.all.push(Arc::downgrade(&member));
        Ok(member)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.unmap(true);
        self.unpin(true);
        Windows::lock().forget(self);
    }
}

impl Member {
    /// Tells this member from the others of this process, for as long as it lives.
    pub fn key(&self) -> usize {
        std::ptr::from_ref(self) as usize
    }

    /// A description of the arena's file that shares its locks with no other.
    pub fn describe(&self) -> Result<Description> {
        Description::reopen(self.region.file.get()?)
    }

    pub fn name(&self) -> Result<Name> {
        match self.name.load(Relaxed) {
            0 => Err(Error::ArenaFull {
                message: format!(
                    "this process cannot use the arena: when it was forked, either the member \
                     table was full ({STRAY_SLOT} processes) or no descriptor was left"
                ),
                backlog: false,
            }),
            name => Ok(Name(name)),
        }
    }

    pub fn slot(&self) -> Option<usize> {
        Name(self.name.load(Relaxed)).slot()
    }

    /// For a forked child, before it has a second thread.
    pub fn rename(&self, name: Option<Name>) {
        self.name.store(name.map_or(0, |name| name.0), Relaxed);
    }

    pub fn ledger(&self, wait: Wait) -> Result<Ledger<'_>> {
        Ledger::open(&self.region, self.name()?, wait)
    }

    /// Leases a slot for a child, preferring a dead member's to one that was never used.
    pub fn lease_for_child(&self, description: &Description, role: Role) -> Result<Name> {
        let roster = Roster(&self.region);
        if let (true, Ok(name)) = (roster.is_crowded(), self.name()) {
            reap_briefly(&self.region, name);
        }
        roster.lease(description, role).ok_or_else(table_is_full)
    }
}

/// Reaps, unless the lock is stalled: the caller can go on without, or has an error of its own.
fn reap_briefly(region: &Region, name: Name) {
    let _ = Ledger::open(region, name, Wait::at_most(Duration::ZERO)).and_then(|it| it.reap());
}

fn table_is_full() -> Error {
    Error::ArenaFull {
        message: format!(
            "the arena's member table is full ({STRAY_SLOT} processes); end some or use a second \
             arena"
        ),
        backlog: false,
    }
}
