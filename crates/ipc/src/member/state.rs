//! This process's membership of one arena.

use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::time::Duration;

use tensorferry_core::process::locked;
use tensorferry_core::{Error, Result, Wait};

use super::{Acceptor, HeapMappings, Listener, install_fork_handlers};
use crate::heap::{ArenaGuard, Heap};
use crate::layout::{MemberId, OVERFLOW_SLOT, Region, Role, default_limit};
use crate::sys::{Descriptor, FileDescription, LockAnchor};

/// The arenas of this process.
pub struct Members {
    all: Vec<Weak<Member>>,
    pub default: Option<Arc<Member>>,
}

static MEMBERS: Mutex<Members> = Mutex::new(Members { all: Vec::new(), default: None });

pub struct Member {
    pub region: Region,
    /// Only an arena with a name has one. It is set with the members locked.
    pub listener: OnceLock<Listener>,
    /// Zero in a child that was forked when no slot was to be had.
    id: AtomicU32,
    /// Locked only while the list of members is.
    pub resources: Mutex<Resources>,
    pub has_janitor: AtomicBool,
    /// It, or a process that it was forked from, joined by name an arena that another had made.
    pub joined_by_name: AtomicBool,
    /// The host blocks in the table of holds. Written only while that is locked.
    pub held_bytes: AtomicU64,
}

/// What a forked child must replace, since it cannot use its parent's.
pub struct Resources {
    pub anchor: Option<LockAnchor>,
    /// Opened ahead for the next forked child, since `fork` cannot fail for want of descriptors.
    pub spare: Option<Descriptor>,
    pub acceptor: Option<Acceptor>,
}

impl Members {
    /// A `fork` waits for this guard, so it never copies a description before it is anchored.
    pub fn lock() -> MutexGuard<'static, Self> {
        install_fork_handlers();
        locked(&MEMBERS)
    }

    pub fn living(&mut self) -> Vec<Arc<Member>> {
        self.all.retain(|member| member.strong_count() > 0);
        self.all.iter().filter_map(Weak::upgrade).collect()
    }

    /// Makes an arena. A limit that is given holds for each device too.
    pub fn create(&mut self, limit: Option<u64>) -> Result<Arc<Member>> {
        let region = Region::create(limit.unwrap_or_else(default_limit))?;
        region.read_mostly().stated_limit.set(limit.unwrap_or(0));
        Heap::host(&region).format()?;
        self.admit(region, None)
    }

    /// Joins an arena, unless this process is in it already. `sponsor` is a living slot on whose
    /// behalf the dead may be reaped to make room.
    pub fn join(&mut self, region: Region, sponsor: MemberId) -> Result<Arc<Member>> {
        let known = self.living().into_iter().find(|it| it.region.file.is_same_file(&region.file));
        known.map_or_else(|| self.admit(region, Some(sponsor)), Ok)
    }

    fn admit(&mut self, region: Region, sponsor: Option<MemberId>) -> Result<Arc<Member>> {
        let description = FileDescription::reopen(region.file.get()?)?;
        let sponsors_slot = sponsor.and_then(MemberId::slot);
        let tenant = sponsors_slot.map_or(0, |slot| region.header().slots[slot].tenant.get());
        let lease = || region.members().lease(&description, Role::Member, tenant);
        let id = match (lease()?, sponsor) {
            (None, Some(sponsor)) => {
                reap_briefly(&region, sponsor);
                lease()?
            }
            (id, _) => id,
        };
        let id = id.ok_or_else(table_is_full)?;
        let anchor = Some(description.anchor()?);
        drop(description);
        let spare = Some(Descriptor::new(FileDescription::reopen(region.file.get()?)?.0)?);
        let member = Arc::new(Member {
            region,
            listener: OnceLock::new(),
            id: id.0.into(),
            resources: Mutex::new(Resources { anchor, spare, acceptor: None }),
            has_janitor: false.into(),
            joined_by_name: false.into(),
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
        HeapMappings::lock().forget(self);
    }
}

impl Member {
    /// Tells this member from the others of this process, for as long as it lives.
    pub fn key(&self) -> usize {
        ptr::from_ref(self) as usize
    }

    /// A description of the arena's file that shares its locks with no other.
    pub fn reopen_file(&self) -> Result<FileDescription> {
        FileDescription::reopen(self.region.file.get()?)
    }

    pub fn id(&self) -> Result<MemberId> {
        match self.id.load(Relaxed) {
            0 => Err(Error::ArenaFull {
                message: format!(
                    "this process cannot use the arena: when it was forked, either the member \
                     table was full ({OVERFLOW_SLOT} processes) or no descriptor was left"
                ),
                backlog: false,
            }),
            id => Ok(MemberId(id)),
        }
    }

    pub fn slot(&self) -> Option<usize> {
        MemberId(self.id.load(Relaxed)).slot()
    }

    /// For a forked child, before it has a second thread.
    pub fn set_id(&self, id: Option<MemberId>) {
        self.id.store(id.map_or(0, |id| id.0), Relaxed);
    }

    pub fn lock(&self, wait: Wait) -> Result<ArenaGuard<'_>> {
        ArenaGuard::acquire(&self.region, self.id()?, wait)
    }

    /// Fails unless `other` is the member of the same arena.
    pub fn check_same(&self, other: &Self) -> Result<()> {
        let text = "a queue or an arena can travel only through a queue of that same arena";
        if ptr::eq(self, other) { Ok(()) } else { Err(Error::Invalid(text.into())) }
    }

    pub fn count_copy(&self, pool: usize, bytes: usize) {
        let header = self.region.header();
        // The host's count is kept by slot, so that no two members write one cache line.
        let counter = match (pool, self.slot()) {
            (0, Some(slot)) => &header.slots[slot].copied_bytes,
            _ => &header.pools[pool].copied_bytes,
        };
        counter.atomically(|counter| counter.fetch_add(bytes as u64, Relaxed));
    }

    /// Leases a slot for a child, preferring a dead member's to one that was never used.
    pub fn lease_for_child(&self, description: &FileDescription, role: Role) -> Result<MemberId> {
        let table = self.region.members();
        if let (true, Ok(id)) = (table.is_crowded(), self.id()) {
            reap_briefly(&self.region, id);
        }
        table.lease(description, role, self.tenant())?.ok_or_else(table_is_full)
    }
}

/// Reaps, unless the lock is stalled. Errors are ignored, since no caller depends on the reaping.
fn reap_briefly(region: &Region, id: MemberId) {
    let _ = ArenaGuard::acquire(region, id, Wait::at_most(Duration::ZERO)).and_then(|it| it.reap());
}

fn table_is_full() -> Error {
    Error::ArenaFull {
        message: format!(
            "the arena's member table is full ({OVERFLOW_SLOT} processes); end some or use a \
             second arena"
        ),
        backlog: false,
    }
}
