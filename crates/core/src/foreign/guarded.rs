//! A mapping of a file that another program may shrink at any moment.
//!
//! Touching a page that the file no longer has, or that its file system has no room for, raises
//! SIGBUS. While a thread is in [`Guarded::access`], our handler puts private pages in the mapping's
//! place, so that the copy runs to its end and is then reported as failed. `pread` and `pwrite`
//! would need no handler, but take over twice as long, and `pwrite` grows a file that was shrunk.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::fs::File;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, compiler_fence};
use std::{mem, ptr};

use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

use crate::{Address, Error, Result};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

pub struct Guarded {
    file: File,
    /// The mapping starts at the page that holds the first byte.
    base: Address,
    mapped: usize,
    lead: usize,
    /// Where the first byte is in the file.
    offset: u64,
    /// Set before the pages are replaced. So a copy that finds it clear at its end saw only the file.
    is_lost: AtomicBool,
}

thread_local! {
    static IN_USE: Cell<*const Guarded> = const { Cell::new(ptr::null()) };
}

static FORMER_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();

impl Guarded {
    pub fn map(file: File, offset: u64, len: usize) -> Result<Self> {
        check_size(&file, offset, len)?;
        FORMER_HANDLER.get_or_init(install_handler);
        let lead = offset as usize % rustix::param::page_size();
        let (start, mapped) = (offset - lead as u64, (lead + len).max(1));
        // SAFETY: the kernel chooses the address.
        let base =
            unsafe { mmap(ptr::null_mut(), mapped, READ_WRITE, MapFlags::SHARED, &file, start) };
        let base = base.map_err(Error::os("map shared memory"))? as Address;
        Ok(Self { file, base, mapped, lead, offset, is_lost: AtomicBool::new(false) })
    }

    /// Calls `copy` with the address of the first byte. It may touch the bytes before `end`, on this
    /// thread only.
    pub fn access(&self, end: usize, copy: impl FnOnce(Address) -> Result<()>) -> Result<()> {
        check_size(&self.file, self.offset, end)?;
        let watch = AccessGuard::begin(self);
        let copied = copy(self.base + self.lead);
        drop(watch);
        // A file that ends within a page raises nothing, and reads as zeroes from there.
        check_size(&self.file, self.offset, end)?;
        if self.is_lost.load(SeqCst) {
            let cause = "it was shrunk while in use, or its file system is full; register it again";
            return Err(Error::Invalid(cause.into()));
        }
        copied
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and is reached only within `access`.
        let _ = unsafe { munmap(self.base as *mut c_void, self.mapped) };
    }
}

fn check_size(file: &File, offset: u64, len: usize) -> Result<()> {
    let size = file.metadata().map_err(Error::os("ask for the size of shared memory"))?.len();
    match offset.checked_add(len as u64) {
        Some(end) if end <= size => Ok(()),
        _ => Err(Error::Invalid(format!(
            "invalid args: {len} bytes at offset {offset} reach past the end of its file, which \
             has {size}"
        ))),
    }
}

struct AccessGuard;

impl AccessGuard {
    fn begin(guarded: &Guarded) -> Self {
        IN_USE.set(guarded);
        compiler_fence(SeqCst);
        Self
    }
}

impl Drop for AccessGuard {
    fn drop(&mut self) {
        compiler_fence(SeqCst);
        IN_USE.set(ptr::null());
    }
}

fn install_handler() -> libc::sigaction {
    // SAFETY: zeroes are a valid `sigaction`, and the handler has the form that its flag promises.
    unsafe {
        let (mut ours, mut former): (libc::sigaction, libc::sigaction) = mem::zeroed();
        ours.sa_sigaction = on_bus_error as *const () as usize;
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &raw const ours, &raw mut former);
        former
    }
}

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel filled `info` in, and `IN_USE` is set only while its mapping is borrowed.
    let (address, in_use) = unsafe { ((*info).si_addr() as Address, IN_USE.get().as_ref()) };
    if let Some(guarded) = in_use.filter(|it| (it.base..it.base + it.mapped).contains(&address)) {
        guarded.is_lost.store(true, SeqCst);
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the range is our own mapping. Whoever else is in it will find `is_lost` set.
        if unsafe { mmap_anonymous(guarded.base as _, guarded.mapped, READ_WRITE, flags) }.is_ok() {
            return;
        }
    }
    // Not ours, so it goes where it would have gone without us, once we return.
    // SAFETY: zeroes are the default action, and both calls are allowed in a handler.
    unsafe {
        let former = FORMER_HANDLER.get().copied().unwrap_or(mem::zeroed());
        libc::sigaction(signal, &raw const former, ptr::null_mut());
        libc::raise(signal);
    }
}

#[cfg(test)]
mod tests {
    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    #[test]
    fn a_file_that_shrinks_under_a_copy_fails_it_even_if_it_grows_again() {
        const LEN: usize = 1 << 20;
        let file = File::from(memfd_create("test", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(LEN as u64).unwrap();
        let guarded = Guarded::map(file.try_clone().unwrap(), 0, LEN).unwrap();
        let outcome = guarded.access(LEN, |address| {
            file.set_len(0).unwrap();
            // SAFETY: this is what `access` allows.
            unsafe { ptr::write_bytes(address as *mut u8, 1, LEN) };
            file.set_len(LEN as u64).map_err(Error::os("grow"))
        });
        assert!(outcome.unwrap_err().to_string().contains("shrunk while in use"));
        assert!(guarded.access(1, |_| Ok(())).is_err());
    }
}
