//! The bytes of one message in a queue, or of one version under a key.
//!
//! An entry holds the count and the numbers of the blocks that it names (tensors', queues',
//! then files'); the numbers of those queues and files, the length of the tokens, and the detours;
//! the tokens; and the tensors' views.

use std::io::Write;
use std::slice;
use std::sync::Arc;

use smallvec::SmallVec;
use tensorferry_core::{Result, Storage, Wait};

use crate::layout::block::Block;
use crate::layout::region::corrupt;
use crate::member::hold::Hold;
use crate::message::builder::{Bytes, decode, encode};
use crate::message::copy::HostStaging;
use crate::message::placement::Placement;
use crate::{Arena, MessageBuilder, Queue, Reader};

/// An entry that is yet to be given its blocks.
pub struct EntryWriter<'a> {
    builder: &'a MessageBuilder<'a>,
    placement: &'a Placement<'a>,
    lengths: Bytes,
    views: Bytes,
}

impl<'a> EntryWriter<'a> {
    #[inline]
    pub fn new(builder: &'a MessageBuilder, placement: &'a Placement) -> Self {
        let mut this = Self { builder, placement, lengths: Bytes::new(), views: Bytes::new() };
        let counts = (builder.queues.len(), builder.files.len(), builder.tokens.len());
        encode(&mut this.lengths, &(counts, &placement.staging));
        placement.write_views(&mut this.views);
        this
    }

    fn count(&self) -> usize {
        let Self { builder, placement, .. } = self;
        placement.shared.len() + placement.copies.len() + builder.queues.len() + builder.files.len()
    }

    pub fn len(&self) -> usize {
        4 * (1 + self.count()) + self.lengths.len() + self.builder.tokens.len() + self.views.len()
    }

    /// `copies` are the blocks of the placement's copies.
    pub fn write(&self, entry: Block, copies: impl Iterator<Item = u32>) -> Result<()> {
        let (address, len) = entry.bytes()?;
        // SAFETY: the block is ours alone until it is linked.
        let mut room = unsafe { slice::from_raw_parts_mut(address as *mut u8, len) };
        let parts: [&[u8]; 3] = [&self.lengths, &self.builder.tokens, &self.views];
        ([self.count() as u32].into_iter())
            .chain(self.placement.shared.iter().map(|hold| hold.block))
            .chain(copies)
            .chain(self.builder.queues.iter().map(|queue| queue.hold().block))
            .chain(self.builder.files.iter().map(|hold| hold.block))
            .try_for_each(|number| room.write_all(&number.to_ne_bytes()))
            .and_then(|()| parts.iter().try_for_each(|part| room.write_all(part)))
            .map_err(|_| corrupt("an entry that shrank"))
    }
}

/// Opens an entry that the caller has taken and holds. `holds` are the blocks that it names, and
/// `storage` makes a storage of each that has tensors.
#[inline]
pub fn open<'a>(
    arena: &'a Arena,
    entry: &'a Block,
    mut holds: SmallVec<[Hold; 1]>,
    storage: impl FnMut(Hold) -> Result<Arc<Storage>>,
    wait: Wait,
) -> Result<Reader<'a>> {
    let (address, len) = entry.bytes()?;
    // SAFETY: the caller holds the entry, and nobody writes it once it is sent.
    let bytes = unsafe { slice::from_raw_parts(address as *const u8, len) };
    let mut rest = bytes.get(4 * (1 + holds.len())..).unwrap_or_default();
    let ((queues, files, tokens), staging): ((usize, usize, usize), Vec<HostStaging>) =
        decode(&mut rest)?;
    let (tokens, views) =
        rest.split_at_checked(tokens).ok_or_else(|| corrupt("an entry's tokens"))?;
    let blocks = holds.len().checked_sub(queues.saturating_add(files));
    let blocks = blocks.ok_or_else(|| corrupt("an entry's queues"))?;
    let (mut file_holds, mut open_files) = (Vec::new(), Vec::new());
    if files > 0 {
        file_holds.extend(holds.drain(blocks + queues..).rev());
        open_files = arena.member.open_files(&file_holds, wait.with_timeout(None))?;
    }
    let queues = match queues {
        0 => Vec::new(),
        _ => holds.drain(blocks..).map(Queue::from_hold).collect::<Result<_>>()?,
    };
    let storages = arena.member.open_blocks(holds, &staging, storage, wait)?;
    Ok(Reader {
        arena,
        tokens,
        views,
        storages,
        queues,
        queues_read: 0,
        files: open_files,
        _file_holds: file_holds,
        is_stored: false,
    })
}
