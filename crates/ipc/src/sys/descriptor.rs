//! A descriptor that the program may close behind our back, as daemons do.
//!
//! Its number then comes to mean some other file, in which every member's lock would look free,
//! and which we must not close.

use std::os::fd::{BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};

use tensorferry_core::{Error, Result};

pub struct Descriptor {
    number: RawFd,
    /// Its device and inode.
    file: (u64, u64),
}

impl Descriptor {
    pub fn new(descriptor: OwnedFd) -> Result<Self> {
        let stat = rustix::fs::fstat(&descriptor).map_err(Error::os("identify a descriptor"))?;
        Ok(Self { number: descriptor.into_raw_fd(), file: (stat.st_dev, stat.st_ino) })
    }

    pub fn is_same_file(&self, other: &Self) -> bool {
        self.file == other.file
    }

    /// For a call that harms no file, and whose answer is checked with [`Self::get`] if it matters.
    pub fn unchecked(&self) -> BorrowedFd<'_> {
        // SAFETY: the number is not -1. If it is closed, a call on it merely fails.
        unsafe { BorrowedFd::borrow_raw(self.number) }
    }

    pub fn get(&self) -> Result<BorrowedFd<'_>> {
        match rustix::fs::fstat(self.unchecked()) {
            Ok(stat) if (stat.st_dev, stat.st_ino) == self.file => Ok(self.unchecked()),
            _ => Err(Error::Arena(format!(
                "this process has closed descriptor {}, which was its arena's",
                self.number
            ))),
        }
    }

    /// The descriptor, if it is still ours.
    pub fn into_owned(self) -> Option<OwnedFd> {
        std::mem::ManuallyDrop::new(self).reclaim()
    }

    fn reclaim(&self) -> Option<OwnedFd> {
        // SAFETY: it is still the file that we were given, and `self` is not used again.
        self.get().ok().map(|_| unsafe { OwnedFd::from_raw_fd(self.number) })
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        self.reclaim();
    }
}
