//! Knowing whether a member lives, from the kernel and with no daemon, pid or heartbeat.
//!
//! A member locks its slot's byte of the arena's file through an open file description of its
//! own. The kernel drops such a lock when the description's last reference goes.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{io, ptr};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use tensorferry_core::{Address, Error, Result};

use super::Descriptor;

/// An open file description that shares its locks with no other.
pub struct FileDescription(pub OwnedFd);

impl FileDescription {
    /// `dup` would share the description, so this opens the file anew.
    pub fn reopen(file: BorrowedFd<'_>) -> Result<Self> {
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let file = File::options().read(true).write(true).open(path);
        Ok(Self(file.map_err(Error::os("open the arena through /proc/self/fd"))?.into()))
    }

    /// False if another description has the lock.
    pub fn try_lock(&self, slot: usize) -> Result<bool> {
        match control(self.0.as_fd(), libc::F_OFD_SETLK, libc::F_WRLCK, slot) {
            Ok(_) => Ok(true),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
                Ok(false)
            }
            Err(error) => Err(Error::os(
                "lock the arena's file, for which the kernel must support F_OFD_SETLK",
            )(error)),
        }
    }

    pub fn try_lock_shared(&self, slot: usize) -> bool {
        control(self.0.as_fd(), libc::F_OFD_SETLK, libc::F_RDLCK, slot).is_ok()
    }

    /// Unlocks for every process that has this description.
    pub fn unlock(&self, slot: usize) {
        // Should this fail, the lock still ends when the description is closed.
        let _ = control(self.0.as_fd(), libc::F_OFD_SETLK, libc::F_UNLCK, slot);
    }

    /// Trades the descriptor for a mapping. The lock then survives a program that closes all its
    /// descriptors, is not inherited by `fork`, and ends with `exec` or death.
    pub fn anchor(&self) -> Result<LockAnchor> {
        let failed = Error::os("pin the arena's membership");
        // SAFETY: the kernel picks an unused range, and nothing ever accesses it.
        unsafe {
            let page =
                mm::mmap(ptr::null_mut(), 1, ProtFlags::empty(), MapFlags::SHARED, &self.0, 0)
                    .map_err(&failed)?;
            let anchor = LockAnchor(page as Address);
            mm::madvise(page, 1, Advice::LinuxDontFork).map_err(&failed)?;
            Ok(anchor)
        }
    }
}

/// Keeps a description, and so its locks, until dropped. A forked child must forget its copy.
pub struct LockAnchor(Address);

impl Drop for LockAnchor {
    fn drop(&mut self) {
        // SAFETY: this is the only reference to the page that was mapped.
        let _ = unsafe { mm::munmap(self.0 as *mut _, 1) };
    }
}

/// Whether a description other than `file`'s locks the slot. When in doubt, yes: to take a living
/// member for dead would free memory under it.
pub fn is_locked(file: &Descriptor, slot: usize) -> bool {
    let found = control(file.unchecked(), libc::F_OFD_GETLK, libc::F_WRLCK, slot);
    !matches!(found, Ok(libc::F_UNLCK)) || file.get().is_err()
}

fn control(file: BorrowedFd<'_>, command: i32, kind: i32, slot: usize) -> io::Result<i32> {
    let mut lock = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: slot as i64,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: these commands read and write one `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock.l_type.into()),
        _ => Err(io::Error::last_os_error()),
    }
}
