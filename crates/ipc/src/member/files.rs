//! Sending and receiving open files. `heap/files.rs` says where their descriptors wait.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{FileType, fstat};
use tensorferry_core::{Error, Result, Wait};

use super::{Hold, Member};
use crate::heap::{Request, file_tag};
use crate::layout::Kind;
use crate::sys::corrupt;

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
            let known =
                inode(file).and_then(|theirs| inodes.iter().position(|&it| it == Some(theirs)));
            if let Some(index) = known {
                holds[index] = Hold::acquire(self, &guard, block);
                new[index] = None;
            }
        })?;
        let mut additions = Vec::new();
        for (hold, file) in holds.iter().zip(new).filter_map(|(hold, file)| Some((hold, file?))) {
            let block = hold.block()?;
            block.next_entry.set(guard.next_serial() as u32);
            additions.push((file_tag(block), file));
        }
        self.region.read_mostly().has_files.set(1);
        guard.rotate_files(&mut additions, |_, _| ())?;
        Ok(holds)
    }

    /// The descriptor of each of some blocks that we hold.
    pub fn open_files(&self, holds: &[Hold], wait: Wait) -> Result<Vec<OwnedFd>> {
        let mut found: Vec<_> = holds.iter().map(|_| None).collect();
        self.lock(wait)?.rotate_files(&mut Vec::new(), |block, file| {
            for (_, slot) in holds.iter().zip(&mut found).filter(|(hold, _)| hold.id == block.id) {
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
