//! The arena's file, mapped, and bounds-checked access to its parts.
//!
//! The file holds, in order: the header, the block records, the other holder words, two levels of
//! release hints, and the heap. It is sparse, so a part costs memory only once it is used.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::slice;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::mm::{self, Advice, MapFlags};
use tensorferry_core::host::{Host, map_sparse};
use tensorferry_core::{Address, Backend, Error, Result, size};

use super::{
    FdStore, HOLDER_WORDS, Header, LAYOUT_VERSION, MemberTable, PageBudget, Pool, ReadMostly,
    Record,
};
use crate::sys::{Descriptor, Shared, Word64, corrupt};

const MAGIC: u64 = u64::from_le_bytes(*b"tnsferry");
const MAX_LIMIT: u64 = 1 << 43;
const MAX_RECORDS: usize = 1 << 24;

/// The heap is this many times the limit, so that a hole between blocks wastes only addresses.
const HEAP_SLACK: usize = 4;

/// The file, tables included, is at most about this many times the limit.
pub const ADDRESSES_PER_BYTE: u64 = 8;

/// Blocks start and end on multiples of this.
pub const ALIGNMENT: u64 = 64;

pub fn page_size() -> u64 {
    rustix::param::page_size() as u64
}

pub fn check_limit(limit: u64) -> Result<()> {
    if !(page_size()..=MAX_LIMIT).contains(&limit) {
        let (least, most) = (size(page_size()), size(MAX_LIMIT));
        let text = format!("an arena's limit is from {least} to {most}, not {limit} bytes");
        return Err(Error::Invalid(text));
    }
    Ok(())
}

pub fn check_layout(arena: &str, version: u64) -> Result<()> {
    if version != LAYOUT_VERSION {
        return Err(Error::Arena(format!(
            "{arena} has layout version {version} and this tensorferry has layout version \
             {LAYOUT_VERSION}; install the same release for every process"
        )));
    }
    Ok(())
}

/// Says what an arena needs, if the system found it too large.
fn too_large(limit: u64) -> impl Fn(Error) -> Error {
    move |error| match &error {
        Error::Os { source, .. }
            if matches!(source.raw_os_error(), Some(libc::ENOMEM | libc::EFBIG)) =>
        {
            let (limit, needed) = (size(limit), size(limit * ADDRESSES_PER_BYTE));
            Error::OutOfMemory(format!(
                "{error}: an arena of {limit} needs a sparse file and addresses for up to {needed}; \
                 lower limit=, or raise ulimit -v and -f"
            ))
        }
        _ => error,
    }
}

/// Where the parts of the file begin.
struct Parts {
    capacity: usize,
    records: usize,
    holders: usize,
    hints: usize,
    hint_summary: usize,
    heap: usize,
    end: usize,
}

impl Parts {
    fn new(limit: u64) -> Result<Self> {
        check_limit(limit)?;
        let capacity = (limit as usize / 64 + 1).min(MAX_RECORDS).next_multiple_of(64 * 64);
        let records = size_of::<Header>();
        let holders = records + capacity * size_of::<Record>();
        let hints = holders + capacity * 8 * (HOLDER_WORDS - 1);
        let hint_summary = hints + capacity / 8;
        let page = page_size() as usize;
        let heap = (hint_summary + capacity / 64 / 8).next_multiple_of(page);
        let end = heap + limit as usize / page * page * HEAP_SLACK;
        Ok(Self { capacity, records, holders, hints, hint_summary, heap, end })
    }
}

pub struct Region {
    pub file: Descriptor,
    pub fd_store: FdStore,
    pub budget: PageBudget,
    base: Address,
    limit: u64,
    parts: Parts,
}

impl Region {
    /// A new region, all zero but for its preamble.
    pub fn create(limit: u64) -> Result<Self> {
        let segment = Host.create_segment(0, Parts::new(limit)?.end).map_err(too_large(limit))?;
        let region = Self::map(segment.into(), FdStore::new()?, limit)?;
        let preamble = region.header().preamble.iter();
        preamble.zip([MAGIC, LAYOUT_VERSION, limit]).for_each(|(word, value)| word.set(value));
        region.host_pool().limit.set(limit);
        Ok(region)
    }

    /// Maps a region that another process made.
    pub fn open(file: OwnedFd, fd_store: FdStore) -> Result<Self> {
        let file = File::from(file);
        let mut preamble = [[0; 8]; 3];
        let read = file.read_exact_at(preamble.as_flattened_mut(), 0);
        let [magic, version, limit] = preamble.map(u64::from_ne_bytes);
        if read.is_err() || magic != MAGIC {
            return Err(Error::Arena("the descriptor is not that of a tensorferry arena".into()));
        }
        check_layout("the arena", version)?;
        Self::map(file, fd_store, limit)
    }

    fn map(file: File, fd_store: FdStore, limit: u64) -> Result<Self> {
        let parts = Parts::new(limit)?;
        let len = file.metadata().map_err(Error::os("measure an arena"))?.len();
        if len != parts.end as u64 {
            return Err(corrupt(format_args!("a limit of {limit} in a file of {len} bytes")));
        }
        let descriptor = Descriptor::new(file.into())?;
        let base = Host.map_segment(0, descriptor.get()?, parts.end).map_err(too_large(limit))?;
        Ok(Self { file: descriptor, fd_store, budget: PageBudget::new(limit), base, limit, parts })
    }

    /// The position in the host's heap that an address is, if it is one.
    pub fn position_in_heap(&self, address: Address) -> Option<u64> {
        let position = address.checked_sub(self.base + self.parts.heap)? as u64;
        (position < self.heap_len()).then_some(position)
    }

    pub fn offset_in_file(&self, address: Address) -> usize {
        address - self.base
    }

    /// Maps whole pages of the file a second time, for reading and writing.
    pub fn map_again(&self, offset: usize, len: usize, flags: MapFlags) -> Result<Address> {
        map_sparse(self.file.get()?, offset, len, flags)
            .map_err(Error::os("map a part of the arena"))
    }

    /// Gives whole pages back to the system. Where that cannot be done, as under gVisor, they stay
    /// backed until their addresses are used again.
    ///
    /// # Safety
    /// The range lies in the region, and no process needs its contents.
    pub unsafe fn decommit(&self, address: Address, len: usize) {
        // SAFETY: the caller gives up the contents.
        let is_done = unsafe { mm::madvise(address as *mut _, len, Advice::LinuxRemove) }.is_ok();
        // Locked pages refuse the advice. It comes first because it needs no descriptor.
        if !is_done && let Ok(file) = self.file.get() {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(file, hole, self.offset_in_file(address) as u64, len as u64);
        }
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// # Safety
    /// `count` values fit in the file from `offset`, which is aligned for them.
    unsafe fn part<T: Shared>(&self, offset: usize, count: usize) -> &[T] {
        // SAFETY: the mapping lives as long as `self`, and any bytes are a valid `T`.
        unsafe { slice::from_raw_parts((self.base + offset) as *const T, count) }
    }

    pub fn header(&self) -> &Header {
        // SAFETY: the file starts with the header.
        unsafe { &self.part(0, 1)[0] }
    }

    pub fn read_mostly(&self) -> &ReadMostly {
        &self.header().read_mostly
    }

    pub fn host_pool(&self) -> &Pool {
        &self.header().pools[0]
    }

    /// The pools that are in use, the host's first.
    pub fn pools(&self) -> impl Iterator<Item = &Pool> {
        self.header().pools.iter().take_while(|pool| pool.limit.get() != 0)
    }

    pub fn members(&self) -> MemberTable<'_> {
        MemberTable(self)
    }

    pub fn records(&self) -> &[Record] {
        // SAFETY: `Parts` made this much room.
        unsafe { self.part(self.parts.records, self.parts.capacity) }
    }

    /// One holder word (not the first) of every block. Word by word rather than block by block,
    /// so that the words nobody uses fill whole pages and cost nothing.
    pub fn holder_column(&self, word: usize) -> &[Word64] {
        let capacity = self.parts.capacity;
        // SAFETY: `Parts` made this much room.
        let table = unsafe { self.part(self.parts.holders, capacity * (HOLDER_WORDS - 1)) };
        &table[(word - 1) * capacity..][..capacity]
    }

    /// One bit a block: a holder has let go of it.
    pub fn hints(&self) -> &[Word64] {
        // SAFETY: `Parts` made this much room.
        unsafe { self.part(self.parts.hints, self.parts.capacity / 64) }
    }

    /// One bit for each word of [`Self::hints`].
    pub fn hint_summary(&self) -> &[Word64] {
        // SAFETY: `Parts` made this much room.
        unsafe { self.part(self.parts.hint_summary, self.parts.capacity / 64 / 64) }
    }

    pub fn heap_len(&self) -> u64 {
        (self.parts.end - self.parts.heap) as u64
    }

    /// The address of `len` bytes from `start` in the heap.
    pub fn heap_address(&self, start: u64, len: u64) -> Result<Address> {
        let inside = start.checked_add(len).is_some_and(|end| end <= self.heap_len());
        if !inside || !start.is_multiple_of(ALIGNMENT) {
            return Err(corrupt(format_args!("a block of {len} bytes at offset {start}")));
        }
        Ok(self.base + self.parts.heap + start as usize)
    }

    pub fn heap_slice<T: Shared>(&self, start: u64, count: usize) -> Result<&[T]> {
        let address =
            self.heap_address(start, (count as u64).saturating_mul(size_of::<T>() as u64))?;
        // SAFETY: the range and its alignment were just checked.
        Ok(unsafe { self.part(address - self.base, count) })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: whatever points into the mapping borrows or owns the region.
        unsafe { Host.unmap_segment(0, self.base, self.parts.end) }
    }
}
