//! This process's membership of one arena.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use tensorferry_core::process::locked;
use tensorferry_core::{Error, Result, Wait};

use crate::heap::extents::Heap;
use crate::heap::guard::ArenaGuard;
use crate::layout::member_table::{MemberId, MemberTable, OVERFLOW_SLOT, Role};
use crate::layout::region::Region;
use crate::member::fork;
use crate::member::heap_mapping::HeapMappings;
use crate::member::listener::Acceptor;
use crate::sys::descriptor::Descriptor;
use crate::sys::file_lock::{FileDescription, LockAnchor};

/// The arenas of this process.
pub struct Members {
    all: Vec<Weak<Member>>,
    pub default: Option<Arc<Member>>,
}

static MEMBERS: Mutex<Members> = Mutex::new(Members { all: Vec::new(), default: None });

pub struct Member {
    pub region: Region,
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

pub struct Resources {
    pub anchor: Option<LockAnchor>,
    /// Opened ahead for the next forked child, since `fork` cannot fail for want of descriptors.
    pub spare: Option<Descriptor>,
    pub acceptor: Option<Acceptor>,
}

impl Members {
    /// A `fork` waits for this guard, so it never copies a description that is about to be anchored.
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
    pub fn join(&mut self, region: Region, sponsor: MemberId) -> Result<Arc<Member>> {
        match self.living().into_iter().find(|member| member.region.file.is_same_file(&region.file))
        {
            Some(member) => Ok(member),
            None => self.admit(region, Some(sponsor)),
        }
    }

    fn admit(&mut self, region: Region, sponsor: Option<MemberId>) -> Result<Arc<Member>> {
        let description = FileDescription::reopen(region.file.get()?)?;
        let lease = || MemberTable(&region).lease(&description, Role::Member);
        let id = lease().or_else(|| {
            reap_briefly(&region, sponsor?);
            lease()
        });
        let id = id.ok_or_else(table_is_full)?;
        let anchor = Some(description.anchor()?);
        drop(description);
        let spare = Some(Descriptor::new(FileDescription::reopen(region.file.get()?)?.0)?);
        let member = Arc::new(Member {
            region,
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
        std::ptr::from_ref(self) as usize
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

    /// Leases a slot for a child, preferring a dead member's to one that was never used.
    pub fn lease_for_child(&self, description: &FileDescription, role: Role) -> Result<MemberId> {
        let table = MemberTable(&self.region);
        if let (true, Ok(id)) = (table.is_crowded(), self.id()) {
            reap_briefly(&self.region, id);
        }
        table.lease(description, role).ok_or_else(table_is_full)
    }
}

/// Reaps, unless the lock is stalled: the caller can go on without, or has an error of its own.
fn reap_briefly(region: &Region, id: MemberId) {
    let _ = ArenaGuard::acquire(region, id, Wait::at_most(Duration::ZERO)).and_then(|it| it.reap());
}

fn table_is_full() -> Error {
    Error::ArenaFull {
        message: format!(
            "the arena's member table is full ({OVERFLOW_SLOT} processes); end some or use a second \
             arena"
        ),
        backlog: false,
    }
}
