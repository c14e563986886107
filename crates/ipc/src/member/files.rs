//! Open files that travel in messages, such as torch's own shared memory.
//!
//! A `File` block stands for one, and is held, queued and reaped like any other block. The
//! descriptor waits in a socket that every member has, so it outlives its sender. A socket gives
//! only its oldest datagram, so each use takes every datagram round once, under the arena's lock,
//! and leaves out the descriptors whose blocks have gone.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{FileType, fstat};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use tensorferry_core::{Error, Result, Wait};

use crate::heap::guard::ArenaGuard;
use crate::layout::block::{Block, Kind};
use crate::layout::region::corrupt;
use crate::member::hold::Hold;
use crate::member::reserve::Request;
use crate::member::state::Member;
use crate::sys::fd_passing::{self, Datagram};

/// Descriptors in one datagram. A member must have room for that many more.
const BATCH: usize = 64;

/// A block's number, and the serial number that tells it from a later block in that record.
fn tag(block: Block) -> u64 {
    u64::from(block.id) << 32 | u64::from(block.next_entry.get())
}

/// The device and inode of a regular file. Those of pipes and the like do not tell them apart.
fn inode(file: BorrowedFd<'_>) -> Option<(u64, u64)> {
    let stat = fstat(file).ok()?;
    FileType::from_raw_mode(stat.st_mode).is_file().then_some((stat.st_dev, stat.st_ino))
}

impl Member {
    /// A block for each file. A file that has one already, as weights sent with every task do,
    /// takes no second descriptor.
    pub fn keep_files(self: &Arc<Self>, files: &[OwnedFd], wait: Wait) -> Result<Vec<Hold>> {
        let requests = vec![Request::host(Kind::File, 0); files.len()];
        let mut holds = self.reserve(&requests, wait)?.take_holds(files.len());
        let inodes: Vec<_> = files.iter().map(|file| inode(file.as_fd())).collect();
        let mut new: Vec<_> = files.iter().map(|file| Some(file.as_fd())).collect();
        let guard = self.lock(wait)?;
        guard.rotate_files(&mut Vec::new(), |block, file| {
            let known = inode(file).and_then(|it| inodes.iter().position(|&ours| ours == Some(it)));
            if let Some(index) = known {
                holds[index] = Hold::new(self, block, || block.hold(guard.slot));
                new[index] = None;
            }
        })?;
        let mut additions = Vec::new();
        for (hold, file) in holds.iter().zip(new).filter_map(|(hold, file)| Some((hold, file?))) {
            let block = self.region.block(hold.block)?;
            block.next_entry.set(guard.next_serial() as u32);
            additions.push((tag(block), file));
        }
        self.region.header().read_mostly.has_files.set(1);
        guard.rotate_files(&mut additions, |_, _| ())?;
        Ok(holds)
    }

    /// The descriptor of each of some blocks that we hold.
    pub fn open_files(&self, holds: &[Hold], wait: Wait) -> Result<Vec<OwnedFd>> {
        let mut found: Vec<_> = holds.iter().map(|_| None).collect();
        self.lock(wait)?.rotate_files(&mut Vec::new(), |block, file| {
            for (_, slot) in holds.iter().zip(&mut found).filter(|it| it.0.block == block.id) {
                *slot = Some(file.try_clone_to_owned());
            }
        })?;
        let open = |file: Option<std::io::Result<_>>| {
            file.ok_or_else(|| corrupt("a file without a descriptor"))?
                .map_err(Error::os("receive a descriptor"))
        };
        found.into_iter().map(open).collect()
    }
}

impl<'a> ArenaGuard<'a> {
    /// Closes the descriptors that no block stands for. After a failure, the next call tries.
    pub fn close_unused_files(&self) {
        if self.region.header().read_mostly.has_files.get() != 0 {
            let _ = self.rotate_files(&mut Vec::new(), |_, _| ());
        }
    }

    /// Shows `visit` each descriptor that is still wanted, and adds `additions` to them.
    ///
    /// A datagram has the number of the round that sent it, then a tag for each descriptor. It is
    /// sent again before it is taken out, so a kill leaves at worst a second copy.
    fn rotate_files(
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
            let Datagram { numbers, descriptors } =
                fd_passing::receive(receiver, RecvFlags::PEEK).map_err(&failed)?;
            let Some((_, tags)) = numbers.split_first().filter(|it| *it.0 != round) else { break };
            if descriptors.len() < tags.len() {
                return Err(failed(Errno::MFILE));
            }
            let mut batch = Vec::new();
            for (&wanted, file) in tags.iter().zip(&descriptors) {
                let block = self.region.block((wanted >> 32) as u32)?;
                if block.kind() == Kind::File && tag(block) == wanted {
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
        self.region.header().read_mostly.has_files.set((!is_empty).into());
        Ok(())
    }
}
