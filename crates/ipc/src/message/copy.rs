//! Copying the tensors of a [`Placement`] into their blocks, and making storages of a message's
//! blocks at the other end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tensorferry_core::{DType, Device, Layout, Result, Storage, Stream, Tensor, Wait};

use crate::layout::block::Block;
use crate::layout::identity::Identity;
use crate::layout::region::corrupt;
use crate::member::hold::Hold;
use crate::member::reserve::LARGE;
use crate::member::state::Member;
use crate::message::builder::View;
use crate::message::placement::{CopyPlan, Placement};

/// A storage that belongs on a device although no block of the device has it.
#[derive(Serialize, Deserialize)]
pub struct HostStaging {
    /// The host block that carries the bytes, for a device that cannot share its memory. Each
    /// detour adds a storage after those of the blocks: this block's, which keeps it held while an
    /// upload takes its place, or with no block, one of no bytes.
    pub block: Option<u32>,
    pub device: Identity,
}

pub type Storages = SmallVec<[Arc<Storage>; 1]>;

impl Placement<'_> {
    /// Copies host tensors into the blocks that were reserved for [`Self::requests`].
    pub fn fill(&self, member: &Member, blocks: &[Block], wait: Wait) -> Result<()> {
        let total: usize = self.copies.iter().map(|copy_plan| copy_plan.len).sum();
        let copy = || {
            self.copies.iter().zip(blocks).try_for_each(|(copy_plan, block)| {
                block.set_sharing(copy_plan.sharing);
                let (address, len) = block.bytes()?;
                // SAFETY: the caller holds the block for longer than this storage lives.
                let storage = unsafe { Storage::wrap(Device::cpu(), address, len, ()) };
                self.copy(member, copy_plan, &storage, Device::default_stream)
            })
        };
        if total < LARGE { copy() } else { wait.run(copy) }
    }

    /// The same for tensors on any devices, whose copies are only begun. The blocks stay
    /// held until those are finished. Returns the streams that the message must wait for: ours and
    /// those of `theirs` that are current on its devices, if they are busy.
    pub fn fill_from_devices(
        &self,
        member: &Member,
        blocks: &[Hold],
        theirs: &[Stream],
    ) -> Result<Vec<Stream>> {
        let streams: BTreeMap<_, _> =
            self.devices.iter().map(|&device| (device, device.current_streams(theirs))).collect();
        let is_read =
            |device: &Device| self.copies.iter().any(|copy_plan| copy_plan.device == *device);
        let copying =
            || streams.iter().filter(|it| is_read(it.0)).filter_map(|it| it.1.split_first());
        // The first stream of each device copies: after what the others have, before what they get.
        copying()
            .try_for_each(|(first, rest)| rest.iter().try_for_each(|it| first.wait_stream(it)))?;
        for (copy_plan, hold) in self.copies.iter().zip(blocks) {
            member.region.block(hold.block)?.set_sharing(copy_plan.sharing);
            self.copy(member, copy_plan, &hold.clone().into_storage()?, |it| {
                streams[&it][0].clone()
            })?;
        }
        copying()
            .try_for_each(|(first, rest)| rest.iter().try_for_each(|it| it.wait_stream(first)))?;
        let mut busy = Vec::new();
        for stream in streams.into_values().flatten() {
            busy.extend((!stream.query()?).then_some(stream));
        }
        Ok(busy)
    }

    fn copy(
        &self,
        member: &Member,
        copy_plan: &CopyPlan,
        to: &Arc<Storage>,
        stream_of: impl Fn(Device) -> Stream,
    ) -> Result<()> {
        copy_plan.sources.iter().try_for_each(|&source| {
            let View { offset, layout, .. } = &self.views[source];
            Tensor::new(to.clone(), *offset, layout.clone())?
                .copy_on(&self.tensors[source], &stream_of)?;
            member.count_copy(copy_plan.pool_id.index, layout.nbytes().min(layout.span().len()));
            Ok(())
        })
    }
}

impl Member {
    pub fn count_copy(&self, pool: usize, bytes: usize) {
        let header = self.region.header();
        // The host's count is kept by slot, so that no two members write one cache line.
        let counter = match (pool, self.slot()) {
            (0, Some(slot)) => &header.slots[slot].copied_bytes,
            _ => &header.pools[pool].copied_bytes,
        };
        counter.atomically(|counter| counter.fetch_add(bytes as u64, Relaxed));
    }

    /// The storages that a message's views number. `storage` makes those of the host's blocks.
    #[inline]
    pub fn open_blocks(
        &self,
        holds: SmallVec<[Hold; 1]>,
        staging: &[HostStaging],
        mut storage: impl FnMut(Hold) -> Result<Arc<Storage>>,
        wait: Wait,
    ) -> Result<Storages> {
        if staging.is_empty() && !holds.iter().any(Hold::is_on_device) {
            let mut storages = Storages::new();
            for hold in holds {
                storages.push(storage(hold)?);
            }
            return Ok(storages);
        }
        // Only the devices' blocks call a driver, and so must not have Python's lock.
        let mut parts = Vec::new();
        for hold in holds {
            parts.push(if hold.is_on_device() { Err(hold) } else { Ok(storage(hold)?) });
        }
        wait.run(|| {
            let parts = parts.into_iter().map(|part| part.or_else(Hold::into_storage));
            let mut storages = parts.collect::<Result<_>>()?;
            staging.iter().try_for_each(|staged| self.upload_staged(staged, &mut storages))?;
            Ok(storages)
        })
    }

    fn upload_staged(&self, staged: &HostStaging, storages: &mut Storages) -> Result<()> {
        let device = staged.device.find()?;
        let Some(block) = staged.block else {
            storages.push(Storage::empty(device));
            return Ok(());
        };
        let storage =
            storages.get_mut(block as usize).ok_or_else(|| corrupt("a detour's block"))?;
        let layout = Layout::contiguous(&[storage.nbytes()], DType::UInt8)?;
        let uploaded = Tensor::new(storage.clone(), 0, layout)?.to(device)?.storage().clone();
        self.count_copy(0, uploaded.nbytes());
        let carrier = std::mem::replace(storage, uploaded);
        storages.push(carrier);
        Ok(())
    }
}
