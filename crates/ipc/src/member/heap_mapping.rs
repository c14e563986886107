//! Second mappings of the heap, for memory that must behave as this process's own.
//!
//! A mapping starts *shared*, so the only holder of a block writes it in place at no cost. Before
//! anyone else gets such a block, by a send or a fork, the mapping is *frozen*: replaced at the
//! same address by a copy-on-write one. From then on the block never changes, and each holder's
//! writes go to pages of its own.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::{ptr, slice};

use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use tensorferry_core::host::unmap_pages;
use tensorferry_core::process::locked;
use tensorferry_core::{Address, Error, Result};

use super::Member;
use crate::layout::{Region, page_size};

/// Shared mappings start and end on multiples of this, so that a stream of blocks reuses a few.
const CHUNK: u64 = 32 << 20;

/// Shared mappings are kept for their page tables. Past this many, the unused ones are closed.
const MAX_CACHED: usize = 64;

/// A stream of messages comes in a few blocks by turns, so this many frozen mappings are kept too.
const MAX_RECYCLED: usize = 8;

/// A process may have 65,530 mappings in all. Past the first number of ours, blocks below
/// [`SMALL`] get no new mapping, and past the second, none does.
const MAX_FOR_SMALL_BLOCKS: usize = 1024;
const MAX_MAPPINGS: usize = 16_384;
const SMALL: u64 = 1 << 20;

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const COPY_ON_WRITE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

static COUNT: AtomicUsize = AtomicUsize::new(0);

pub struct HeapMapping {
    member: usize,
    address: Address,
    /// Whole pages of the heap.
    range: Range<u64>,
    is_frozen: AtomicBool,
}

pub struct HeapMappings {
    /// By member and range.
    shared: BTreeMap<(usize, u64, u64), Arc<HeapMapping>>,
    /// Oldest first.
    recycled: Vec<Arc<HeapMapping>>,
    /// By address, since an array comes back from NumPy as a bare pointer.
    all: BTreeMap<Address, Weak<HeapMapping>>,
}

impl HeapMappings {
    pub fn lock() -> MutexGuard<'static, Self> {
        static MAPPINGS: Mutex<HeapMappings> = Mutex::new(HeapMappings {
            shared: BTreeMap::new(),
            recycled: Vec::new(),
            all: BTreeMap::new(),
        });
        locked(&MAPPINGS)
    }

    /// A shared mapping of a range of the heap. `None` if this process cannot have another mapping.
    pub fn shared(&mut self, member: &Member, range: Range<u64>) -> Option<Arc<HeapMapping>> {
        let end = range.end.next_multiple_of(CHUNK).min(member.region.heap_len());
        let key = (member.key(), range.start / CHUNK * CHUNK, end);
        if let Some(mapping) = self.shared.get(&key) {
            return Some(mapping.clone());
        }
        if self.shared.len() >= MAX_CACHED {
            self.shared.retain(|_, mapping| Arc::strong_count(mapping) > 1);
        }
        let mapping = self.map(member, key.1..key.2, range.end - range.start, false)?;
        self.shared.insert(key, mapping.clone());
        Some(mapping)
    }

    /// A new mapping that is frozen from the start. `None` as for [`Self::shared`].
    pub fn frozen(&mut self, member: &Member, range: Range<u64>) -> Option<Arc<HeapMapping>> {
        self.map(member, pages_of(&range), range.end - range.start, true)
    }

    /// Like [`Self::frozen`], for a stream of messages. It clears an earlier mapping of the same
    /// pages if that is no longer in use, which takes fewer system calls.
    pub fn recycled(&mut self, member: &Member, range: Range<u64>) -> Option<Arc<HeapMapping>> {
        let is_spare = |it: &&Arc<HeapMapping>| {
            (it.member, &it.range) == (member.key(), &pages_of(&range))
                && Arc::strong_count(it) == 1
        };
        // SAFETY: no storage is over the mapping.
        let spare = self
            .recycled
            .iter()
            .find(is_spare)
            .filter(|it| unsafe { it.discard(it.range.clone()) });
        if let Some(spare) = spare {
            return Some(spare.clone());
        }
        let mapping = self.frozen(member, range)?;
        if self.recycled.len() == MAX_RECYCLED {
            self.recycled.remove(0);
        }
        self.recycled.push(mapping.clone());
        Some(mapping)
    }

    fn map(
        &mut self,
        member: &Member,
        range: Range<u64>,
        wanted: u64,
        is_frozen: bool,
    ) -> Option<Arc<HeapMapping>> {
        let count = COUNT.load(Relaxed);
        if count >= if wanted < SMALL { MAX_FOR_SMALL_BLOCKS } else { MAX_MAPPINGS } {
            return None;
        }
        let flags = if is_frozen { COPY_ON_WRITE } else { MapFlags::SHARED };
        let address = map_range(&member.region, &range, flags).ok()?;
        COUNT.fetch_add(1, Relaxed);
        let mapping = Arc::new(HeapMapping {
            member: member.key(),
            address,
            range,
            is_frozen: is_frozen.into(),
        });
        if self.all.len() > 2 * count + MAX_CACHED {
            self.all.retain(|_, mapping| mapping.strong_count() > 0);
        }
        self.all.insert(address, Arc::downgrade(&mapping));
        Some(mapping)
    }

    /// The member's mapping that has an address, and the position in the heap that it shows there.
    pub fn find(&self, member: &Member, address: Address) -> Option<(Arc<HeapMapping>, u64)> {
        let mapping =
            self.all.range(..=address).rev().find_map(|(_, mapping)| mapping.upgrade())?;
        let position = mapping.range.start + (address - mapping.address) as u64;
        (mapping.member == member.key() && position < mapping.range.end)
            .then_some((mapping, position))
    }

    /// Makes a mapping copy-on-write. A write that another thread makes meanwhile is not lost: it
    /// lands in the block or in a private page.
    pub fn freeze(&mut self, region: &Region, mapping: &HeapMapping) -> Result<()> {
        if !mapping.is_frozen() {
            mapping.replace_with(map_range(region, &mapping.range, COPY_ON_WRITE)?)?;
            self.retire(mapping);
        }
        Ok(())
    }

    /// Freezes the member's shared mappings that are in use. Returns those that stay shared.
    pub fn freeze_used(&mut self, member: &Member) -> Vec<Arc<HeapMapping>> {
        let is_used =
            |it: &&Arc<HeapMapping>| it.member == member.key() && Arc::strong_count(it) > 1;
        let mut used: Vec<_> = self.shared.values().filter(is_used).cloned().collect();
        used.retain(|mapping| self.freeze(&member.region, mapping).is_err());
        used
    }

    /// For a forked child with one thread, whose parent could not freeze the mapping.
    pub fn copy_whole(&mut self, mapping: &HeapMapping) -> Result<()> {
        // SAFETY: the kernel picks an unused range, as long as the mapping that is copied into it.
        let copy = unsafe {
            let copy = mm::mmap_anonymous(ptr::null_mut(), mapping.len(), ACCESS, COPY_ON_WRITE)
                .map_err(Error::os("copy received arrays"))?;
            ptr::copy_nonoverlapping(mapping.address as *const u8, copy.cast(), mapping.len());
            copy
        };
        mapping.replace_with(copy as Address)?;
        // The parent may still write the blocks, so the copy must never be taken for them.
        self.all.remove(&mapping.address);
        self.retire(mapping);
        Ok(())
    }

    fn retire(&mut self, mapping: &HeapMapping) {
        mapping.is_frozen.store(true, Relaxed);
        self.shared.remove(&(mapping.member, mapping.range.start, mapping.range.end));
    }

    pub fn forget(&mut self, member: &Member) {
        self.shared.retain(|_, mapping| mapping.member != member.key());
        self.recycled.retain(|mapping| mapping.member != member.key());
    }
}

fn pages_of(range: &Range<u64>) -> Range<u64> {
    let page = page_size();
    range.start / page * page..range.end.next_multiple_of(page)
}

fn map_range(region: &Region, range: &Range<u64>, flags: MapFlags) -> Result<Address> {
    let len = range.end - range.start;
    let offset = region.offset_in_file(region.heap_address(range.start, len)?);
    region.map_again(offset, len as usize, flags)
}

impl HeapMapping {
    fn len(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }

    pub fn is_frozen(&self) -> bool {
        self.is_frozen.load(Relaxed)
    }

    pub fn address_of(&self, position: u64) -> Address {
        self.address + (position - self.range.start) as usize
    }

    /// Moves a new mapping over this one. Unlike `MAP_FIXED`, a refusal then leaves no hole.
    fn replace_with(&self, new: Address) -> Result<()> {
        let (len, target) = (self.len(), self.address as *mut _);
        // SAFETY: the new mapping is ours, is as long as this one, and shows the same bytes.
        unsafe {
            mm::mremap_fixed(new as *mut _, len, len, MremapFlags::MAYMOVE, target)
                .inspect_err(|_| unmap_pages(new, len))
                .map(drop)
                .map_err(Error::os("make a part of the arena copy-on-write"))
        }
    }

    /// Whether a frozen mapping still shows just what the arena has in a range that we hold.
    pub fn is_unchanged(&self, region: &Region, range: Range<u64>) -> Result<bool> {
        let (page, heap) = (page_size(), region.heap_address(0, range.end)?);
        let pages = range.start / page..range.end.div_ceil(page);
        let first = self.address_of(pages.start * page);
        let copied = copied_pages(first, (pages.end - pages.start) as usize);
        Ok(pages.zip(copied).filter(|&(_, is_copied)| is_copied).all(|(number, _)| {
            // A neighbour may have written the rest of the page.
            let start = range.start.max(number * page);
            let len = (range.end.min((number + 1) * page) - start) as usize;
            // SAFETY: both ranges are mapped. A racing write makes either answer right.
            let bytes = |address| unsafe { slice::from_raw_parts(address as *const u8, len) };
            bytes(self.address_of(start)) == bytes(heap + start as usize)
        }))
    }

    /// Frees the private pages that lie wholly within a range. Returns whether it could.
    ///
    /// # Safety
    /// Nothing reads that range through this mapping again.
    pub unsafe fn discard(&self, range: Range<u64>) -> bool {
        let page = page_size();
        let (start, end) = (range.start.next_multiple_of(page), range.end / page * page);
        start >= end || {
            let (address, len) = (self.address_of(start) as *mut _, (end - start) as usize);
            // SAFETY: the caller gives up the contents. On failure they go with the mapping.
            unsafe { mm::madvise(address, len, Advice::LinuxDontNeed) }.is_ok()
        }
    }
}

/// For each page from `first`, whether the kernel may have copied it for this process.
fn copied_pages(first: Address, count: usize) -> impl Iterator<Item = bool> {
    const PRESENT: u64 = 1 << 63;
    const SWAPPED: u64 = 1 << 62;
    const FILE_BACKED: u64 = 1 << 61;
    let mut entries = vec![[0; 8]; count];
    let offset = first as u64 / page_size() * 8;
    let read = File::open("/proc/self/pagemap")
        .and_then(|map| map.read_exact_at(entries.as_flattened_mut(), offset));
    entries.into_iter().map(u64::from_ne_bytes).map(move |entry| {
        read.is_err() || entry & (PRESENT | SWAPPED) != 0 && entry & FILE_BACKED == 0
    })
}

impl Drop for HeapMapping {
    fn drop(&mut self) {
        COUNT.fetch_sub(1, Relaxed);
        // SAFETY: every storage in the mapping owns it.
        unsafe { unmap_pages(self.address, self.len()) }
    }
}
