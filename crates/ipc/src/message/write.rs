//! Writing a message into the arena: planning its copies, reserving their blocks and filling them.

use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::SmallVec;
use tensorferry_core::{Device, Result, Storage, Stream, Tensor, Wait};

use super::{
    CopyPlan, Copying, EntryWriter, MessageBuilder, Placement, Purpose, Reader, View, open_blocks,
};
use crate::heap::Request;
use crate::layout::{Block, Kind};
use crate::member::{Hold, LARGE, Member, Reservation};
use crate::storage::into_storage;
use crate::sys::Bytes;

/// A message whose blocks are filled, or are being filled by `busy`. No other member has it yet.
pub struct Written<'a> {
    /// Its holds keep the blocks that travel by reference.
    placement: Placement<'a>,
    /// The blocks of the copies, if a device writes any. The rest are still in the reservation.
    copies: Vec<Hold>,
    /// Its last block is the entry, unless the purpose was [`Purpose::Share`].
    pub reservation: Reservation<'a>,
    /// The streams that a sent message must wait for.
    pub busy: Vec<Stream>,
}

impl<'a> Written<'a> {
    /// Plans a message, has `reserve` find its blocks, and fills them. `reserve` is also shown the
    /// blocks that travel by reference. The entry gets `label_len` bytes to spare.
    #[inline(always)]
    pub fn new(
        builder: &'a MessageBuilder,
        (purpose, copying): (Purpose, Copying),
        label_len: usize,
        wait: Wait,
        reserve: impl FnOnce(&[Request], &[Hold]) -> Result<Reservation<'a>>,
    ) -> Result<Self> {
        let placement = Placement::plan(builder, purpose, copying, wait)?;
        let (member, count) = (builder.member, placement.copies.len());
        let mut requests = SmallVec::<[Request; 2]>::new();
        placement.requests().for_each(|request| requests.push(request));
        let writer = (purpose != Purpose::Share).then(|| EntryWriter::new(builder, &placement));
        if let Some(writer) = &writer {
            requests.push(Request::host(Kind::Entry, writer.len() + label_len));
        }
        let mut reservation = reserve(&requests, &placement.shared)?;
        let (blocks, entry) = reservation.blocks.split_at(count);
        if let Some(writer) = &writer {
            writer.write(entry[0], blocks.iter().map(|block| block.id))?;
        }
        let (mut copies, mut busy) = (Vec::new(), Vec::new());
        if placement.devices.is_empty() {
            placement.fill(member, blocks, wait)?;
        } else {
            copies = reservation.take_holds(count);
            // A version has no fence: a writer killed before its device had finished would cost the
            // old version. What is staged for sharing is read back at once.
            let must_finish = purpose == Purpose::Store
                || purpose == Purpose::Share && !placement.staging.is_empty();
            busy = wait.run(|| {
                let busy = placement.fill_from_devices(member, &copies, &builder.streams)?;
                busy.iter().filter(|_| must_finish).try_for_each(Stream::synchronize).map(|()| busy)
            })?;
        }
        Ok(Self { placement, copies, reservation, busy })
    }

    pub fn entry(&self) -> Block<'a> {
        self.reservation.blocks[self.reservation.blocks.len() - 1]
    }
}

impl MessageBuilder<'_> {
    /// Lets `read` rebuild the message with its tensors in the arena.
    pub(crate) fn share<T>(&self, wait: Wait, read: impl FnOnce(&mut Reader) -> T) -> Result<T> {
        let reserve = |requests: &[Request], _: &[Hold]| self.member.reserve(requests, wait);
        let Written { placement, mut copies, mut reservation, .. } =
            Written::new(self, (Purpose::Share, Copying::IfNeeded), 0, wait, reserve)?;
        copies.extend(reservation.take_holds(reservation.blocks.len()));
        let mut views = Bytes::new();
        placement.write_views(&mut views);
        let holds = placement.shared.into_iter().chain(copies).collect();
        let storages = open_blocks(self.member, holds, &placement.staging, into_storage, wait)?;
        Ok(read(&mut Reader::new(self.member, &self.tokens, &views, storages, self.queues.clone())))
    }
}

impl Placement<'_> {
    /// Copies host tensors into the blocks that were reserved for [`Self::requests`].
    fn fill(&self, member: &Member, blocks: &[Block], wait: Wait) -> Result<()> {
        let total: usize = self.copies.iter().map(|plan| plan.len).sum();
        let copy = || {
            self.copies.iter().zip(blocks).try_for_each(|(plan, block)| {
                block.set_sharing(plan.sharing);
                let (address, len) = block.bytes()?;
                // SAFETY: the caller holds the block for longer than this storage lives.
                let storage = unsafe { Storage::wrap(Device::cpu(), address, len, ()) };
                self.copy(member, plan, &storage, Device::default_stream)
            })
        };
        if total < LARGE { copy() } else { wait.run(copy) }
    }

    /// Begins the copies of tensors on any devices. The blocks stay held until those are
    /// finished. Returns the streams that the message must wait for: ours and those of `theirs`
    /// that are current on its devices, if they are busy.
    fn fill_from_devices(
        &self,
        member: &Member,
        blocks: &[Hold],
        theirs: &[Stream],
    ) -> Result<Vec<Stream>> {
        let streams: BTreeMap<_, _> =
            self.devices.iter().map(|&device| (device, device.current_streams(theirs))).collect();
        // The first stream of each device copies: after what the others have, before what they get.
        let mut pairs = Vec::new();
        for (device, current) in &streams {
            if self.copies.iter().any(|plan| plan.device == *device) {
                pairs.extend(current.iter().skip(1).map(|other| (&current[0], other)));
            }
        }
        pairs.iter().try_for_each(|(first, other)| first.wait_stream(other))?;
        for (plan, hold) in self.copies.iter().zip(blocks) {
            hold.block()?.set_sharing(plan.sharing);
            let storage = into_storage(hold.clone())?;
            self.copy(member, plan, &storage, |device| streams[&device][0].clone())?;
        }
        pairs.iter().try_for_each(|(first, other)| other.wait_stream(first))?;
        let mut busy = Vec::new();
        for stream in streams.into_values().flatten() {
            busy.extend((!stream.query()?).then_some(stream));
        }
        Ok(busy)
    }

    fn copy(
        &self,
        member: &Member,
        plan: &CopyPlan,
        to: &Arc<Storage>,
        stream_of: impl Fn(Device) -> Stream,
    ) -> Result<()> {
        plan.sources.iter().try_for_each(|&source| {
            let View { offset, layout, .. } = &self.views[source];
            Tensor::new(to.clone(), *offset, layout.clone())?
                .copy_in_parallel(&self.tensors[source], &stream_of)?;
            member.count_copy(plan.pool_id.index, layout.nbytes().min(layout.span().len()));
            Ok(())
        })
    }
}
