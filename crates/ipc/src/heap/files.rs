//! Open files that travel in messages, such as torch's own shared memory.
//!
//! A `File` block stands for one, and is held, queued and reaped like any other block. The
//! descriptor waits in a socket that every member has, so it outlives its sender. A socket gives
//! only its oldest datagram, so each use takes every datagram round once, under the arena's lock,
//! and leaves out the descriptors whose blocks have gone.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use rustix::net::RecvFlags;
use tensorferry_core::{Error, Result};

use super::ArenaGuard;
use crate::layout::{Block, Kind};
use crate::sys::fd_passing;

/// Descriptors in one datagram. A member must have room for that many more.
const BATCH: usize = 64;

/// A block's number, and the serial number that tells it from a later block in that record.
pub fn file_tag(block: Block) -> u64 {
    u64::from(block.id) << 32 | u64::from(block.next_entry.get())
}

impl<'a> ArenaGuard<'a> {
    /// Closes the descriptors that no block stands for. After a failure, the next call tries.
    pub fn close_unused_files(&self) {
        if self.region.read_mostly().has_files.get() != 0 {
            let _ = self.rotate_files(&mut Vec::new(), |_, _| ());
        }
    }

    /// Shows `visit` each descriptor that is still wanted, and adds `additions` to them.
    ///
    /// A datagram has the number of the round that sent it, then a tag for each descriptor. It is
    /// sent again before it is taken out, so a kill leaves at worst a second copy.
    pub fn rotate_files(
        &self,
        additions: &mut Vec<(u64, BorrowedFd<'_>)>,
        mut visit: impl FnMut(Block<'a>, BorrowedFd<'_>),
    ) -> Result<()> {
        let failed = Error::os("keep the descriptors of messages (see ulimit -n)");
        // The segments' descriptors go the other way through the same pair.
        let (sender, receiver) =
            (self.region.fd_store.reader.get()?, self.region.fd_store.writer.get()?);
        let (round, mut is_empty) = (self.next_serial(), true);
        let mut send = |batch: &[(u64, BorrowedFd<'_>)]| {
            let (tags, files): (Vec<_>, Vec<_>) = batch.iter().copied().unzip();
            is_empty &= batch.is_empty();
            match batch {
                [] => Ok(()),
                _ => fd_passing::send(sender, &[&[round], &tags[..]].concat(), &files),
            }
        };
        loop {
            let fd_passing::Datagram { numbers, descriptors } =
                fd_passing::receive(receiver, RecvFlags::PEEK).map_err(&failed)?;
            let Some((_, tags)) = numbers.split_first().filter(|it| *it.0 != round) else { break };
            if descriptors.len() < tags.len() {
                return Err(failed(Errno::MFILE));
            }
            let mut batch = Vec::new();
            for (&wanted, file) in tags.iter().zip(&descriptors) {
                let block = self.region.block((wanted >> 32) as u32)?;
                if block.kind() == Kind::File && file_tag(block) == wanted {
                    visit(block, file.as_fd());
                    batch.push((wanted, file.as_fd()));
                }
            }
            let room = BATCH.saturating_sub(batch.len()).min(additions.len());
            batch.extend(additions.drain(..room));
            let first_try = send(&batch);
            #[cfg(test)]
            crate::tests::crash_point();
            fd_passing::receive_numbers(receiver, RecvFlags::empty()).map_err(&failed)?;
            // At the system's limit, the old datagram must make room for the new.
            first_try.or_else(|_| send(&batch)).map_err(&failed)?;
        }
        additions.chunks(BATCH).try_for_each(&mut send).map_err(&failed)?;
        self.region.read_mostly().has_files.set((!is_empty).into());
        Ok(())
    }
}
