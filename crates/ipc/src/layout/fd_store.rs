//! Where the descriptors of an arena's device segments are kept, for any member to map, after the
//! member that made them has gone.
//!
//! The store is a socket that all members have. Peeking shows only its oldest datagram, so that
//! one lists everything: its revision, then the serial number of each descriptor. A new revision is
//! sent before the old is taken out, and the segment table changes only after that. Whenever a
//! writer is killed, the oldest datagram therefore has every segment of the table.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::RecvFlags;
use tensorferry_core::{Error, Result};

use crate::sys::{Descriptor, corrupt, fd_passing};

pub struct FdStore {
    pub reader: Descriptor,
    pub writer: Descriptor,
}

impl FdStore {
    pub fn new() -> Result<Self> {
        let (reader, writer) = fd_passing::pair().map_err(Error::os("create an arena's socket"))?;
        Self::from_ends(reader, writer)
    }

    pub fn from_ends(reader: OwnedFd, writer: OwnedFd) -> Result<Self> {
        Ok(Self { reader: Descriptor::new(reader)?, writer: Descriptor::new(writer)? })
    }

    /// The descriptor of each segment in `serials`. It needs no lock.
    pub fn fetch(&self, serials: &[u64]) -> Result<Vec<OwnedFd>> {
        let failed = Error::os("fetch the descriptor of a device segment");
        let fd_passing::Datagram { numbers, descriptors } =
            fd_passing::receive(self.reader.get()?, RecvFlags::PEEK).map_err(&failed)?;
        let mut descriptors: Vec<_> = descriptors.into_iter().map(Some).collect();
        let take = |serial: &u64| {
            let index = numbers.iter().skip(1).position(|it| it == serial);
            let index = index.ok_or_else(|| corrupt("a segment without a descriptor"))?;
            descriptors.get_mut(index).and_then(Option::take).ok_or_else(|| failed(Errno::MFILE))
        };
        serials.iter().map(take).collect()
    }

    /// Leaves just the segments in `kept`, and perhaps a new one. The caller has the arena's lock.
    pub fn rewrite(
        &self,
        revision: u64,
        kept: &[u64],
        new: Option<(u64, BorrowedFd<'_>)>,
    ) -> Result<()> {
        let failed = Error::os("keep the descriptor of a device segment (see ulimit -n)");
        let old = self.fetch(kept)?;
        let (serials, descriptors): (Vec<_>, Vec<_>) =
            kept.iter().copied().zip(old.iter().map(AsFd::as_fd)).chain(new).unzip();
        fd_passing::send(self.writer.get()?, &[&[revision], &serials[..]].concat(), &descriptors)
            .map_err(&failed)?;
        let reader = self.reader.get()?;
        let oldest = |flags| fd_passing::receive_numbers(reader, flags).map_err(&failed);
        loop {
            #[cfg(test)]
            crate::tests::crash_point();
            if oldest(RecvFlags::PEEK)?.first().is_none_or(|&it| it == revision) {
                return Ok(());
            }
            oldest(RecvFlags::empty())?;
        }
    }
}
