//! Deciding which tensors of a message are copied into the arena, and to where.
//!
//! A tensor from outside gets a block with only its own elements. Tensors that share elements
//! share a block, laid out as they were, so that what was tied stays tied. NumPy arrays that are
//! sent are the exception: as with pickle, each arrives on its own and with no gaps.

use std::collections::HashMap;
use std::ops::Range;

use smallvec::{SmallVec, smallvec};
use tensorferry_core::{Abilities, Device, Error, Layout, Result, Tensor, Wait};

use super::{HostStaging, MessageBuilder, View, repitch};
use crate::heap::{PoolId, Request};
use crate::layout::{ALIGNMENT, Identity, Kind, Sharing};
use crate::member::{Hold, Member, can_share};
use crate::storage::{Flavor, freeze_block, hold_of, offer_loan};
use crate::sys::Bytes;

/// Whether sending may copy a tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Copying {
    /// A tensor in the queue's arena travels by reference, and any other is copied.
    #[default]
    IfNeeded,
    /// Every tensor is copied: the receiver gets a snapshot.
    Always,
    /// A tensor that would be copied is an error.
    Never,
    /// Only a whole block that no other process has travels by reference, so that the receiver
    /// cannot write to anybody's data.
    #[doc(hidden)]
    IfShared,
}

/// What a message's tensors are placed for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Send,
    Share,
    Store,
    Publish,
}

/// The contents of one new block.
pub struct CopyPlan {
    pub len: usize,
    /// Where the tensors are.
    pub device: Device,
    /// That device's pool, or the host's if the device cannot share its memory.
    pub pool_id: PoolId,
    pub sharing: Sharing,
    /// The tensors to copy, by their index in the message. Each goes where its view says.
    pub sources: SmallVec<[usize; 1]>,
}

/// Each tensor has a view. Views number the shared blocks first, then the new ones, and then the
/// storages that staging adds.
pub struct Placement<'a> {
    pub tensors: &'a [Tensor],
    pub views: SmallVec<[View; 1]>,
    pub shared: SmallVec<[Hold; 1]>,
    pub copies: SmallVec<[CopyPlan; 1]>,
    pub staging: Vec<HostStaging>,
    /// All that the tensors are on, but the host.
    pub devices: Vec<Device>,
    /// Of the blocks for tensors that are not sent by value.
    sharing: Sharing,
}

/// Tensors, each with its index in the message.
type Group<'a> = [(usize, &'a Tensor)];

impl<'a> Placement<'a> {
    #[inline(always)]
    pub fn plan(
        builder: &'a MessageBuilder,
        purpose: Purpose,
        copying: Copying,
        wait: Wait,
    ) -> Result<Self> {
        let (member, tensors) = (builder.member, &builder.tensors[..]);
        let (views, shared, copies) = (smallvec![], smallvec![], smallvec![]);
        let sharing = match purpose {
            Purpose::Send => Sharing::Implicit,
            Purpose::Share => Sharing::Explicit,
            Purpose::Store | Purpose::Publish => Sharing::Frozen,
        };
        let (staging, devices) = Default::default();
        let mut plan = Self { tensors, views, shared, copies, staging, devices, sharing };
        let (mut foreign, mut by_value) = (SmallVec::<[_; 1]>::new(), SmallVec::<[_; 1]>::new());
        for (index, (tensor, &flavor)) in tensors.iter().zip(&builder.flavors).enumerate() {
            let device = tensor.device();
            if !device.is_host() && !plan.devices.contains(&device) {
                device.driver()?;
                plan.devices.push(device);
            }
            let is_by_value =
                matches!(purpose, Purpose::Send | Purpose::Publish) && flavor.is_by_value();
            if let Some((hold, offset)) =
                block_of(builder, (tensor, flavor), purpose, copying, wait)?
            {
                let mut view = View::within(plan.shared.len() as u32, offset, tensor);
                if is_by_value
                    && (purpose == Purpose::Publish || hold.block()?.sharing() == Sharing::Frozen)
                {
                    view.read_only = false;
                }
                plan.views.push(view);
                plan.shared.push(hold);
                continue;
            }
            let layout = if tensor.nbytes() == 0 {
                tensor.layout().to_contiguous()
            } else if copying == Copying::Never {
                return Err(copy_required(tensor));
            } else if is_by_value {
                by_value.push(index);
                pickled(tensor.layout())
            } else {
                foreign.push((index, tensor));
                tensor.layout().compact()
            };
            plan.views.push(View { block: None, offset: 0, layout, read_only: false });
        }
        for index in by_value {
            plan.views[index].block = plan.next_block();
            let (len, sources) = (tensors[index].nbytes(), SmallVec::from_buf([index]));
            let (device, pool_id) = (Device::cpu(), PoolId::HOST);
            let sharing = if purpose == Purpose::Send { Sharing::Owned } else { sharing };
            plan.copies.push(CopyPlan { len, device, pool_id, sharing, sources });
        }
        match foreign.as_mut_slice() {
            [] => {}
            alone @ [_] => plan.place_compact(alone),
            several => plan.place_by_overlap(several),
        }
        if !plan.devices.is_empty() {
            plan.route(member, wait)?;
        }
        Ok(plan)
    }

    /// Finds the pool of each copy on a device, and stages on the host those that have none.
    fn route(&mut self, member: &Member, wait: Wait) -> Result<()> {
        for (block, plan) in (self.shared.len() as u32..).zip(&mut self.copies) {
            if can_share(plan.device) {
                plan.pool_id = member.pool_for(plan.device, wait)?;
            } else {
                self.staging
                    .push(HostStaging { block: Some(block), device: Identity::of(plan.device)? });
            }
        }
        let is_empty_on_device =
            |tensor: &Tensor| tensor.nbytes() == 0 && !tensor.device().is_host();
        let empty =
            self.tensors.iter().zip(&mut self.views).filter(|(it, _)| is_empty_on_device(it));
        let storages = (self.shared.len() + self.copies.len() + self.staging.len()) as u32..;
        for (storage, (tensor, view)) in storages.zip(empty) {
            view.block = Some(storage);
            self.staging.push(HostStaging { block: None, device: Identity::of(tensor.device())? });
        }
        Ok(())
    }

    fn place_by_overlap(&mut self, foreign: &mut Group) {
        foreign.sort_unstable_by_key(|(_, tensor)| (tensor.device(), tensor.span().start));
        let mut rest = &*foreign;
        while let Some(((_, first), others)) = rest.split_first() {
            let mut span = first.span();
            let alike = others.iter().take_while(|(_, it)| it.device() == first.device());
            let touching = alike.map(|(_, it)| it.span()).take_while(|next| {
                let touches = next.start < span.end;
                span.end = if touches { span.end.max(next.end) } else { span.end };
                touches
            });
            let (group, others) = rest.split_at(1 + touching.count());
            self.place_group(group, span);
            rest = others;
        }
    }

    /// Places tensors whose spans overlap. `span` is their union.
    fn place_group(&mut self, group: &Group, span: Range<usize>) {
        let first = group[0].1;
        let same = |it: &Tensor| it.data_ptr() == first.data_ptr() && it.layout() == first.layout();
        if group[1..].iter().all(|(_, tensor)| same(tensor)) {
            self.place_compact(group);
        } else if let Some(source) = whole_span(group, &span) {
            self.place_tied(group, &span, &[source]);
        } else if group.iter().all(|(_, it)| it.layout().is_dense()) || overlap(group, &span) {
            if !self.place_repitched(group, span.len()) {
                self.place_tied(group, &span, group);
            }
        } else {
            group.chunks(1).for_each(|alone| self.place_compact(alone));
        }
    }

    fn next_block(&self) -> Option<u32> {
        Some((self.shared.len() + self.copies.len()) as u32)
    }

    /// One copy with no gaps, for tensors that are all the same view.
    fn place_compact(&mut self, group: &Group) {
        let (source, block) = (group[0].0, self.next_block());
        let len = self.views[source].layout.span().len();
        if !group[0].1.layout().is_dense() && self.place_repitched(group, len) {
            return;
        }
        for &(index, tensor) in group {
            let view = &mut self.views[index];
            view.block = block;
            // A copy is the receiver's own to write, unless one write would show in several places.
            view.read_only = tensor.is_read_only() && (group.len() > 1 || len < tensor.nbytes());
        }
        self.add_copy(len, SmallVec::from_buf([source]));
    }

    /// One block in which the tensors share what they did, if that can be shorter than `len`.
    #[cold]
    fn place_repitched(&mut self, group: &Group, len: usize) -> bool {
        let tensors: Vec<_> = group.iter().map(|&(_, tensor)| tensor).collect();
        let Some(repitched) = repitch(&tensors, tensors[0].span().start).filter(|it| it.len < len)
        else {
            return false;
        };
        for (&(index, tensor), (offset, layout)) in group.iter().zip(repitched.views) {
            let (block, read_only) = (self.next_block(), tensor.is_read_only());
            self.views[index] = View { block, offset, layout, read_only };
        }
        self.add_copy(repitched.len, group.iter().map(|&(index, _)| index).collect());
        true
    }

    /// One block in which the tensors lie as they did. `sources` cover all their elements.
    fn place_tied(&mut self, group: &Group, span: &Range<usize>, sources: &Group) {
        // Bytes may stand for elements of any width, so all stay as aligned as they were.
        let lead = span.start % ALIGNMENT as usize;
        for &(index, tensor) in group {
            self.views[index] = View {
                block: self.next_block(),
                offset: tensor.data_ptr() as usize - span.start + lead,
                layout: tensor.layout().clone(),
                read_only: tensor.is_read_only(),
            };
        }
        let sources = sources.iter().map(|&(index, _)| index).collect();
        self.add_copy(lead + span.len(), sources);
    }

    fn add_copy(&mut self, len: usize, sources: SmallVec<[usize; 1]>) {
        let device = self.tensors[sources[0]].device();
        self.copies.push(CopyPlan {
            len,
            device,
            pool_id: PoolId::HOST,
            sharing: self.sharing,
            sources,
        });
    }

    pub fn write_views(&self, bytes: &mut Bytes) {
        self.views.iter().for_each(|view| view.write(bytes));
    }

    pub fn requests(&self) -> impl Iterator<Item = Request> {
        self.copies.iter().map(|it| Request::new(Kind::Data, it.len, it.pool_id))
    }
}

fn copy_required(tensor: &Tensor) -> Error {
    let device = tensor.device();
    let remedy = if !can_share(device) {
        format!("{} cannot share its memory, so allow the copy", device.device_type())
    } else {
        let lend = if device.can(Abilities::LENDING) { "lend() it, " } else { "" };
        format!("make it with empty() or share() first, {lend}or allow the copy")
    };
    Error::CopyRequired(format!(
        "{tensor:?} is not shared in the queue's arena, so sending it needs a copy; {remedy}"
    ))
}

/// The layout that pickle gives an array: column-major if it is, and otherwise row-major.
#[inline(always)]
fn pickled(layout: &Layout) -> Layout {
    if layout.strides() == [1] || layout.is_column_major() {
        layout.clone()
    } else {
        layout.to_contiguous()
    }
}

/// The block that a tensor can travel in with no copy, and the offset of its first element there.
#[inline(always)]
fn block_of(
    builder: &MessageBuilder,
    (tensor, flavor): (&Tensor, Flavor),
    purpose: Purpose,
    copying: Copying,
    wait: Wait,
) -> Result<Option<(Hold, usize)>> {
    let member = builder.member;
    let found = match copying {
        Copying::Always => return Ok(None),
        _ if tensor.device().is_host() => hold_of(member, tensor),
        _ => offer_loan(member, tensor, wait)?.or_else(|| hold_of(member, tensor)),
    };
    let Some((hold, offset)) = found else {
        // Views of one block each get a mapping of their own, which would untie writable tensors.
        let may_untie = flavor.is_by_value() || tensor.is_read_only();
        let is_worth_it = tensor.nbytes() >= builder.min_forwarded || copying == Copying::Never;
        let layout = tensor.layout();
        let may_freeze = is_worth_it
            && match purpose {
                Purpose::Send => may_untie && (layout.is_contiguous() || layout.is_column_major()),
                Purpose::Store | Purpose::Publish => true,
                Purpose::Share => false,
            };
        return Ok(may_freeze.then(|| freeze_block(member, tensor)).flatten());
    };
    let block = hold.block()?;
    let is_fit = match purpose {
        Purpose::Send if copying == Copying::IfShared => {
            hold.len() / 2 <= tensor.nbytes() && hold.is_held_only_here() && !flavor.is_by_value()
        }
        Purpose::Send => !flavor.is_by_value() || block.sharing() == Sharing::Explicit,
        Purpose::Store | Purpose::Publish => true,
        Purpose::Share => {
            if block.sharing() == Sharing::Implicit {
                block.set_sharing(Sharing::Explicit);
            }
            true
        }
    };
    Ok(is_fit.then_some((hold, offset)))
}

/// A tensor of the group that has every byte of the span.
fn whole_span<'a>(group: &Group<'a>, span: &Range<usize>) -> Option<(usize, &'a Tensor)> {
    group.iter().copied().find(|(_, it)| it.span() == *span && it.layout().is_dense())
}

/// Whether any byte belongs to two elements. Two columns of a matrix interleave, but share none.
fn overlap(group: &Group, span: &Range<usize>) -> bool {
    // A bit for each byte, by word. The span may be far larger than the elements.
    let mut taken = HashMap::<usize, u64>::new();
    let mut found = false;
    for (_, tensor) in group {
        let first = tensor.data_ptr() as usize - span.start;
        tensor.layout().for_each_run(|run| {
            let (mut at, end) =
                (first.wrapping_add_signed(run.start), first.wrapping_add_signed(run.end));
            while at < end {
                let count = (end - at).min(64 - at % 64);
                let mask = u64::MAX >> (64 - count) << (at % 64);
                let word = taken.entry(at / 64).or_default();
                found |= *word & mask != 0;
                *word |= mask;
                at += count;
            }
        });
    }
    found
}
