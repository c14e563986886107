//! Windows: second mappings of the heap, for memory that must behave as this process's own.
//!
//! A window starts *open*: it maps the arena's pages shared, so the only holder of a block writes it
//! in place for nothing. Before anyone else gets such a block, by a send or a fork, the window is
//! *frozen*: mapped again at the same address, copy-on-write. From then on the block never changes,
//! and each holder's writes go to pages of its own.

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

use crate::layout::region::{Region, page_size};
use crate::member::state::Member;

/// Open windows start and end on multiples of this, so that a stream of blocks reuses a few.
const CHUNK: u64 = 32 << 20;

/// Open windows are kept for their page tables. Past this many, the unused ones are closed.
const MOST_KEPT: usize = 64;

/// A process may have 65,530 mappings in all. Past the first number of ours, blocks below
/// [`SMALL`] get no new window, and past the second, none does.
const MANY: usize = 1024;
const MOST: usize = 16_384;
const SMALL: u64 = 1 << 20;

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const COPY_ON_WRITE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

static COUNT: AtomicUsize = AtomicUsize::new(0);

pub struct Window {
    member: usize,
    address: Address,
    /// Whole pages of the heap.
    places: Range<u64>,
    is_frozen: AtomicBool,
}

pub struct Windows {
    /// By member and places.
    open: BTreeMap<(usize, u64, u64), Arc<Window>>,
    /// By address, since an array comes back from NumPy as a bare pointer.
    all: BTreeMap<Address, Weak<Window>>,
}

impl Windows {
    pub fn lock() -> MutexGuard<'static, Self> {
        static WINDOWS: Mutex<Windows> =
            Mutex::new(Windows { open: BTreeMap::new(), all: BTreeMap::new() });
        locked(&WINDOWS)
    }

    /// An open window on some places. `None` if this process cannot have another mapping.
    pub fn open(&mut self, member: &Member, places: Range<u64>) -> Option<Arc<Window>> {
        let end = places.end.next_multiple_of(CHUNK).min(member.region.heap_len());
        let key = (member.key(), places.start / CHUNK * CHUNK, end);
        if let Some(window) = self.open.get(&key) {
            return Some(window.clone());
        }
        if self.open.len() >= MOST_KEPT {
            self.open.retain(|_, window| Arc::strong_count(window) > 1);
        }
        let window = self.map(member, key.1..key.2, places.end - places.start, false)?;
        self.open.insert(key, window.clone());
        Some(window)
    }

    /// A new window that is frozen from the start. `None` as for [`Self::open`].
    pub fn frozen(&mut self, member: &Member, places: Range<u64>) -> Option<Arc<Window>> {
        let page = page_size();
        let pages = places.start / page * page..places.end.next_multiple_of(page);
        self.map(member, pages, places.end - places.start, true)
    }

    fn map(
        &mut self,
        member: &Member,
        places: Range<u64>,
        wanted: u64,
        is_frozen: bool,
    ) -> Option<Arc<Window>> {
        let count = COUNT.load(Relaxed);
        if count >= if wanted < SMALL { MANY } else { MOST } {
            return None;
        }
        let flags = if is_frozen { COPY_ON_WRITE } else { MapFlags::SHARED };
        let address = map_places(&member.region, &places, flags).ok()?;
        COUNT.fetch_add(1, Relaxed);
        let window =
            Arc::new(Window { member: member.key(), address, places, is_frozen: is_frozen.into() });
        if self.all.len() > 2 * count + MOST_KEPT {
            self.all.retain(|_, window| window.strong_count() > 0);
        }
        self.all.insert(address, Arc::downgrade(&window));
        Some(window)
    }

    /// The member's window that has an address, and the place in the heap that it shows there.
    pub fn find(&self, member: &Member, address: Address) -> Option<(Arc<Window>, u64)> {
        let window = self.all.range(..=address).rev().find_map(|(_, window)| window.upgrade())?;
        let place = window.places.start + (address - window.address) as u64;
        (window.member == member.key() && place < window.places.end).then_some((window, place))
    }

    /// Makes a window copy-on-write. A write that another thread makes meanwhile is not lost: it
    /// lands in the block or in a private page.
    pub fn freeze(&mut self, region: &Region, window: &Window) -> Result<()> {
        if !window.is_frozen() {
            window.replace_with(map_places(region, &window.places, COPY_ON_WRITE)?)?;
            self.retire(window);
        }
        Ok(())
    }

    /// Freezes the member's open windows that are in use. Returns those that stay open.
    pub fn freeze_used(&mut self, member: &Member) -> Vec<Arc<Window>> {
        let is_used = |it: &&Arc<Window>| it.member == member.key() && Arc::strong_count(it) > 1;
        let mut used: Vec<_> = self.open.values().filter(is_used).cloned().collect();
        used.retain(|window| self.freeze(&member.region, window).is_err());
        used
    }

    /// For a forked child with one thread, whose parent could not freeze the window.
    pub fn copy_whole(&mut self, window: &Window) -> Result<()> {
        // SAFETY: the kernel picks an unused range, as long as the window that is copied into it.
        let copy = unsafe {
            let copy = mm::mmap_anonymous(ptr::null_mut(), window.len(), ACCESS, COPY_ON_WRITE)
                .map_err(Error::os("copy received arrays"))?;
            ptr::copy_nonoverlapping(window.address as *const u8, copy.cast(), window.len());
            copy
        };
        window.replace_with(copy as Address)?;
        // The parent may still write the blocks, so the copy must never be taken for them.
        self.all.remove(&window.address);
        self.retire(window);
        Ok(())
    }

    fn retire(&mut self, window: &Window) {
        window.is_frozen.store(true, Relaxed);
        self.open.remove(&(window.member, window.places.start, window.places.end));
    }

    pub fn forget(&mut self, member: &Member) {
        self.open.retain(|_, window| window.member != member.key());
    }
}

fn map_places(region: &Region, places: &Range<u64>, flags: MapFlags) -> Result<Address> {
    let len = places.end - places.start;
    let offset = region.offset_in_file(region.heap_address(places.start, len)?) as u64;
    // SAFETY: the kernel picks an unused range, and the advice changes no contents.
    unsafe {
        let start =
            mm::mmap(ptr::null_mut(), len as usize, ACCESS, flags, region.file.get()?, offset)
                .map_err(Error::os("map a part of the arena"))?;
        // As for the arena itself, and only a hint.
        let _ = mm::madvise(start, len as usize, Advice::LinuxDontDump);
        Ok(start as Address)
    }
}

impl Window {
    fn len(&self) -> usize {
        (self.places.end - self.places.start) as usize
    }

    pub fn is_frozen(&self) -> bool {
        self.is_frozen.load(Relaxed)
    }

    pub fn address_of(&self, place: u64) -> Address {
        self.address + (place - self.places.start) as usize
    }

    /// Moves a mapping over the window. Unlike `MAP_FIXED`, a refusal then leaves no hole.
    fn replace_with(&self, mapping: Address) -> Result<()> {
        let (len, target) = (self.len(), self.address as *mut _);
        // SAFETY: the mapping is ours, is as long as the window, and shows the same bytes.
        unsafe {
            mm::mremap_fixed(mapping as *mut _, len, len, MremapFlags::MAYMOVE, target)
                .inspect_err(|_| unmap_pages(mapping, len))
                .map(drop)
                .map_err(Error::os("make a part of the arena copy-on-write"))
        }
    }

    /// Whether a frozen window still shows just what the arena has at some places that we hold.
    pub fn is_unchanged(&self, region: &Region, places: Range<u64>) -> Result<bool> {
        let (page, heap) = (page_size(), region.heap_address(0, places.end)?);
        let pages = places.start / page..places.end.div_ceil(page);
        let first = self.address_of(pages.start * page);
        let copied = copied_pages(first, (pages.end - pages.start) as usize);
        Ok(pages.zip(copied).filter(|&(_, is_copied)| is_copied).all(|(number, _)| {
            // A neighbour may have written the rest of the page.
            let start = places.start.max(number * page);
            let len = (places.end.min((number + 1) * page) - start) as usize;
            // SAFETY: both ranges are mapped. A racing write makes either answer right.
            let bytes = |address| unsafe { slice::from_raw_parts(address as *const u8, len) };
            bytes(self.address_of(start)) == bytes(heap + start as usize)
        }))
    }

    /// Frees the private pages that lie wholly within some places.
    ///
    /// # Safety
    /// Nothing reads those places through this window again.
    pub unsafe fn discard(&self, places: Range<u64>) {
        let page = page_size();
        let (start, end) = (places.start.next_multiple_of(page), places.end / page * page);
        if start < end {
            let (address, len) = (self.address_of(start) as *mut _, (end - start) as usize);
            // SAFETY: the caller gives up the contents. On failure they go with the window.
            let _ = unsafe { mm::madvise(address, len, Advice::LinuxDontNeed) };
        }
    }
}

/// For each page from `first`, whether the kernel may have copied it for this process.
fn copied_pages(first: Address, count: usize) -> impl Iterator<Item = bool> {
    const PRESENT: u64 = 1 << 63;
    const SWAPPED: u64 = 1 << 62;
    const OF_A_FILE: u64 = 1 << 61;
    let mut entries = vec![[0; 8]; count];
    let offset = first as u64 / page_size() * 8;
    let read = File::open("/proc/self/pagemap")
        .and_then(|map| map.read_exact_at(entries.as_flattened_mut(), offset));
    entries.into_iter().map(u64::from_ne_bytes).map(move |entry| {
        read.is_err() || entry & (PRESENT | SWAPPED) != 0 && entry & OF_A_FILE == 0
    })
}

impl Drop for Window {
    fn drop(&mut self) {
        COUNT.fetch_sub(1, Relaxed);
        // SAFETY: every storage in the window owns it.
        unsafe { unmap_pages(self.address, self.len()) }
    }
}
