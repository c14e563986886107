//! What the system lets an arena take: its default limit, and the share that one member can pay for.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Resource, getrlimit};
use tensorferry_core::host::total_memory;
use tensorferry_core::{Error, Result, size};

use super::ADDRESSES_PER_BYTE;
use crate::sys::MemoryGroup;

/// Half the lesser of the machine's memory and the limit of any control group that we are in;
/// or less, if `ulimit` would not allow that.
pub fn default_limit() -> u64 {
    let groups = MemoryGroup::all();
    let by_memory = groups.iter().map(|group| group.limit).fold(total_memory(), u64::min) / 2;
    // Half of the addresses are left to the program.
    let rlimits =
        [Resource::As, Resource::Fsize].into_iter().filter_map(|it| getrlimit(it).current);
    rlimits.map(|bytes| bytes / 2 / ADDRESSES_PER_BYTE).fold(by_memory, u64::min)
}

/// Keeps a member from being killed for an arena's pages. A page is charged to the control group
/// that first writes it, which may be far smaller than the one that set the arena's limit.
pub struct PageBudget {
    /// Those of our groups that are too small for the arena.
    groups: Vec<MemoryGroup>,
    /// The bytes that may be taken before the groups are asked again.
    unchecked: AtomicU64,
}

impl PageBudget {
    pub fn new(arena_limit: u64) -> Self {
        let mut groups = MemoryGroup::all();
        groups.retain(|group| group.limit / 2 < arena_limit);
        Self { groups, unchecked: 0.into() }
    }

    /// Fails unless this process can pay for `bytes` of new pages.
    pub fn take(&self, bytes: u64) -> Result<()> {
        let spend = |left: u64| left.checked_sub(bytes);
        if self.groups.is_empty() || self.unchecked.fetch_update(Relaxed, Relaxed, spend).is_ok() {
            return Ok(());
        }
        let mut least = u64::MAX;
        for group in &self.groups {
            // The rest is for page tables, the program's code, and handling this error.
            let room = group.room().saturating_sub(group.limit / 16);
            least = least.min(room.checked_sub(bytes).ok_or_else(|| {
                let (asked, room, limit) = (size(bytes), size(room), size(group.limit));
                Error::OutOfMemory(format!(
                    "this process would be charged for {asked} of the arena, and its cgroup has \
                     {room} to spare of {limit}; raise its container's memory limit, or have a \
                     process with more memory allocate the tensors"
                ))
            })?);
        }
        // Other processes of the group spend too.
        self.unchecked.store(least / 16, Relaxed);
        Ok(())
    }
}
