//! The bytes of one message in a queue, or of one version under a key.
//!
//! An entry holds the count and the numbers of the blocks that it names (tensors', queues',
//! then files'); the numbers of those queues and files, the length of the tokens, and what is
//! staged on the host; the tokens; and the tensors' views.

use std::io::Write;

use tensorferry_core::Result;

use super::{MessageBuilder, Placement};
use crate::layout::Block;
use crate::sys::{Bytes, corrupt, encode};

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

    /// `copies` are the blocks that were reserved for the placement's copies.
    pub fn write(&self, entry: Block, copies: impl Iterator<Item = u32>) -> Result<()> {
        // SAFETY: the block is ours alone until it is linked.
        let mut room = unsafe { entry.contents_mut()? };
        let parts: [&[u8]; 3] = [&self.lengths, &self.builder.tokens, &self.views];
        ([self.count() as u32].into_iter())
            .chain(self.placement.shared.iter().map(|hold| hold.id))
            .chain(copies)
            .chain(self.builder.queues.iter().map(|hold| hold.id))
            .chain(self.builder.files.iter().map(|hold| hold.id))
            .try_for_each(|number| room.write_all(&number.to_ne_bytes()))
            .and_then(|()| parts.iter().try_for_each(|part| room.write_all(part)))
            .map_err(|_| corrupt("an entry that shrank"))
    }
}
