//! The backend for the host's own memory.

use std::alloc;
use std::ffi::c_void;
use std::fmt::Write;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::base::parallel::in_pieces;
use crate::{Abilities, Address, Backend, Error, Properties, RawStream, Result, Transfer, size};

/// A cache line, and enough for any vector instruction.
const ALIGNMENT: usize = 64;

/// The host, as a backend. It has no streams: a copy is done when its call returns.
pub struct Host;

impl Backend for Host {
    fn name(&self) -> &str {
        "cpu"
    }

    fn abilities(&self) -> Abilities {
        Abilities::SHARING
    }

    fn dlpack_device_type(&self) -> u32 {
        1
    }

    fn torch_name(&self) -> Option<&str> {
        Some("cpu")
    }

    fn device_count(&self) -> Result<u32> {
        Ok(1)
    }

    fn properties(&self, _device: u32) -> Result<Properties> {
        let mut properties = Properties::new(std::env::consts::ARCH, [0; 16], total_memory());
        properties.multi_processor_count =
            std::thread::available_parallelism().map_or(0, |count| count.get() as u32);
        Ok(properties)
    }

    fn allocate(&self, _device: u32, len: usize) -> Result<Address> {
        alloc::Layout::from_size_align(len, ALIGNMENT)
            .ok()
            // SAFETY: callers never ask for zero bytes. Zeroing makes every later read defined.
            .map(|layout| unsafe { alloc::alloc_zeroed(layout) } as Address)
            .filter(|&address| address != 0)
            .ok_or_else(|| no_private_memory(len))
    }

    unsafe fn free(&self, _device: u32, address: Address, len: usize) {
        // SAFETY: `allocate` made this allocation with this very layout.
        unsafe {
            let layout = alloc::Layout::from_size_align_unchecked(len, ALIGNMENT);
            alloc::dealloc(address as *mut u8, layout);
        }
    }

    unsafe fn copy(&self, _device: u32, _stream: RawStream, transfer: Transfer) -> Result<()> {
        let Transfer { to, from, len, .. } = transfer;
        // SAFETY: the caller vouches for both ranges.
        unsafe { ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, len) };
        Ok(())
    }

    fn create_segment(&self, _device: u32, len: usize) -> Result<OwnedFd> {
        let failed = Error::os("create shared memory");
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let segment = fs::memfd_create("tensorferry", flags).map_err(&failed)?;
        fs::ftruncate(&segment, len as u64).map_err(&failed)?;
        // A file that cannot shrink cannot raise SIGBUS under a mapping.
        fs::fcntl_add_seals(&segment, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
            .map_err(&failed)?;
        Ok(segment)
    }

    fn map_segment(&self, _device: u32, segment: BorrowedFd<'_>, len: usize) -> Result<Address> {
        map_sparse(segment, 0, len, MapFlags::SHARED).map_err(Error::os("map shared memory"))
    }

    unsafe fn unmap_segment(&self, _device: u32, address: Address, len: usize) {
        // SAFETY: the caller gives up the mapping.
        unsafe { unmap_pages(address, len) }
    }
}

/// The machine's memory, in bytes.
pub fn total_memory() -> u64 {
    let system = rustix::system::sysinfo();
    system.totalram as u64 * u64::from(system.mem_unit)
}

/// Private pages that no other allocation shares.
pub(crate) fn map_pages(len: usize) -> Result<Address> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks a range that is unused.
    match unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) } {
        Ok(pages) => Ok(pages as Address),
        Err(Errno::NOMEM) => Err(no_private_memory(len)),
        Err(error) => Err(Error::OutOfMemory(format!("the host refused the pages: {error}"))),
    }
}

/// Names the settings that refuse memory while the machine has some.
fn no_private_memory(len: usize) -> Error {
    let mut text = format!("the host has no {} to give", size(len as u64));
    for (resource, flag) in [(Resource::Data, "-d"), (Resource::As, "-v")] {
        if let Some(limit) = getrlimit(resource).current {
            let _ = write!(text, "; ulimit {flag} allows this process {} in all", size(limit));
        }
    }
    if std::fs::read("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode.starts_with(b"2")) {
        text += "; vm.overcommit_memory is 2, which counts memory that is never written";
    }
    Error::OutOfMemory(text)
}

/// Maps whole pages of a sparse file for reading and writing, and backs none of them.
pub fn map_sparse(
    file: BorrowedFd<'_>,
    offset: usize,
    len: usize,
    flags: MapFlags,
) -> rustix::io::Result<Address> {
    // SAFETY: the kernel picks a range that is unused, and nobody else has it until we return.
    unsafe {
        // After `mlockall`, a mapping that is accessible and locked gets all its pages at once.
        let unlocked = |len| {
            mm::mmap(
                huge_page_hint(offset, len),
                len,
                ProtFlags::empty(),
                flags,
                file,
                offset as u64,
            )
            .inspect(|&start| _ = mm::munlock(start, len))
        };
        let start = match unlocked(len) {
            // It is more than `ulimit -l`. What grows from an unlocked page is not counted.
            Err(Errno::AGAIN) => {
                let page = unlocked(1)?;
                mm::mremap(page, 1, len, MremapFlags::MAYMOVE)
                    .inspect_err(|_| unmap_pages(page as Address, 1))?
            }
            start => start?,
        };
        mm::mprotect(start, len, MprotectFlags::READ | MprotectFlags::WRITE)
            .inspect_err(|_| unmap_pages(start as Address, len))?;
        // A core dump would touch every page. This is only a hint.
        let _ = mm::madvise(start, len, Advice::LinuxDontDump);
        Ok(start as Address)
    }
}

/// A free address at which a large mapping can have huge pages, or else null.
fn huge_page_hint(offset: usize, len: usize) -> *mut c_void {
    let (huge, flags) = (huge_page_size(), MapFlags::PRIVATE | MapFlags::NORESERVE);
    if len < 8 * huge {
        return ptr::null_mut();
    }
    // SAFETY: the kernel picks a range that is unused, and we give back just that.
    unsafe {
        mm::mmap_anonymous(ptr::null_mut(), len + huge, ProtFlags::empty(), flags).map_or(
            ptr::null_mut(),
            |free| {
                unmap_pages(free as Address, len + huge);
                free.byte_add(offset.wrapping_sub(free as Address) % huge)
            },
        )
    }
}

/// What one page of page-table entries maps.
fn huge_page_size() -> usize {
    rustix::param::page_size().pow(2) / 8
}

/// Backs the whole huge pages within a range with such pages, for as long as the kernel has some.
/// That is several times faster than small ones, to get, to map and to give back.
///
/// # Safety
/// The range lies in a mapped segment.
unsafe fn commit_huge_pages(address: Address, len: usize) {
    const MADV_COLLAPSE: i32 = 25;
    /// Each call disturbs every core once.
    const PAGES_PER_CALL: usize = 8;
    let huge = huge_page_size();
    let (start, end) = (address.next_multiple_of(huge), (address + len) / huge * huge);
    let setting = || std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    if start >= end || !setting().is_ok_and(|text| !text.contains("[never]")) {
        return;
    }
    let (step, has_failed) = (huge * PAGES_PER_CALL, AtomicBool::new(false));
    let collapse = |first: Address| {
        let pages = first..end.min(first + step);
        // SAFETY: neither advice changes any contents.
        unsafe {
            // The kernel collapses only a range that has a page already.
            let touch = |page| mm::madvise(page as *mut _, 1, Advice::LinuxPopulateWrite).is_ok();
            pages.clone().step_by(huge).all(touch)
                && libc::madvise(first as *mut _, pages.len(), MADV_COLLAPSE) == 0
        }
    };
    in_pieces((end - start).div_ceil(step), end - start, |mut calls| {
        if !calls.all(|call| !has_failed.load(Relaxed) && collapse(start + call * step)) {
            has_failed.store(true, Relaxed);
        }
    });
}

/// Undoes a whole mapping, which cannot fail.
///
/// # Safety
/// Nothing uses the mapping.
pub unsafe fn unmap_pages(address: Address, len: usize) {
    // SAFETY: the caller gives up the mapping.
    let _ = unsafe { mm::munmap(address as *mut _, len) };
}

/// Backs a range of a mapped host segment with memory now: faster than a fault for each page, and
/// a refusal comes as an error instead of SIGBUS.
///
/// # Safety
/// The range lies in a mapped segment.
pub unsafe fn commit(address: Address, len: usize) -> Result<()> {
    // SAFETY: the caller's promise is the same.
    unsafe { commit_huge_pages(address, len) };
    let lead = address % rustix::param::page_size();
    // SAFETY: populating changes no contents.
    match unsafe { mm::madvise((address - lead) as *mut _, lead + len, Advice::LinuxPopulateWrite) }
    {
        // Kernels before 5.14 do not know this advice; the pages then fault in on first use.
        Ok(()) | Err(Errno::INVAL | Errno::NOSYS) => Ok(()),
        Err(error) => Err(Error::OutOfMemory(format!(
            "the system refused {} of shared memory: {error}",
            size(len as u64)
        ))),
    }
}
