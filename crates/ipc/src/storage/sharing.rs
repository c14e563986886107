//! Who sees a write to a block, and so where its holder gets to see the block.
//!
//! What a program asked to share is written through. Any other NumPy array, and any stored version,
//! must behave as the holder's own copy, so it is seen through a [`HeapMapping`].

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tensorferry_core::{DType, Device, Layout, Result, Storage, Tensor, Wait};

use super::into_storage;
use crate::layout::{Kind, Sharing};
use crate::member::{HeapMapping, HeapMappings, Hold, LARGE, Member};

/// What a Python receiver makes of a tensor.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs)]
pub enum Flavor {
    Native,
    NumPy,
    Torch,
    CuPy,
    Buffer,
}

impl Flavor {
    /// Whether pickle would give the receiver a copy of its own. torch shares what it sends.
    pub fn is_by_value(self) -> bool {
        matches!(self, Self::NumPy | Self::Buffer)
    }
}

/// What a receiver moves to its own memory rather than keep in a crowded arena.
#[derive(Clone, Copy, PartialEq)]
pub enum Spill {
    /// Blocks that nobody can tell from a copy.
    Private,
    /// Also torch's tensors that nobody asked to share, such as results and batches.
    Implicit,
}

/// Blocks that were copied out of the arena, each with its copy.
pub type Copies = Vec<(Hold, Arc<Storage>)>;

/// The owner of a storage in a mapping.
struct MappedBlock {
    mapping: Arc<HeapMapping>,
    hold: Hold,
}

impl Drop for MappedBlock {
    fn drop(&mut self) {
        // A neighbour may keep the mapping for long.
        if self.mapping.is_frozen()
            && Arc::strong_count(&self.mapping) > 1
            && self.hold.is_last_in_process()
        {
            // SAFETY: this was the block's last storage.
            unsafe { self.mapping.discard(self.hold.range()) };
        }
    }
}

/// Gives up the block behind a host storage that can be neither used again nor dropped.
///
/// The storage is leaked, so its addresses stay mapped. They show whatever the block holds next.
#[doc(hidden)]
pub fn abandon(storage: Arc<Storage>) {
    let hold = storage.owner::<Hold>().or_else(|| Some(&storage.owner::<MappedBlock>()?.hold));
    if let Some(hold) = hold.filter(|hold| !hold.is_on_device()) {
        hold.uncount();
        std::mem::forget(storage);
    }
}

/// A host block's bytes as its receiver is to see them. `spill` is for a crowded arena. A block
/// that is copied out goes to `copies`, which keeps it held and its views tied.
#[inline(always)]
pub fn into_received(
    hold: Hold,
    spill: Option<Spill>,
    copies: &mut Copies,
    wait: Wait,
) -> Result<Arc<Storage>> {
    let mapping = match hold.block()?.sharing() {
        Sharing::Implicit if spill == Some(Spill::Implicit) => {
            if let Some((_, copy)) = copies.iter().find(|(it, _)| it.id == hold.id) {
                return Ok(copy.clone());
            }
            // A copy would free nothing, and would part it from its other holders.
            if !hold.is_held_only_here() {
                return into_storage(hold);
            }
            None
        }
        Sharing::Explicit | Sharing::Implicit => return into_storage(hold),
        _ if spill.is_some() => None,
        Sharing::Frozen if !hold.is_unique() => {
            HeapMappings::lock().frozen(&hold.member, hold.range())
        }
        _ => HeapMappings::lock().shared(&hold.member, hold.range()),
    };
    if let Some(mapping) = mapping {
        return into_mapped(hold, mapping);
    }
    let copy = into_copy(hold.clone(), wait)?;
    copies.push((hold, copy.clone()));
    Ok(copy)
}

#[inline]
fn into_mapped(hold: Hold, mapping: Arc<HeapMapping>) -> Result<Arc<Storage>> {
    let (start, len) = (hold.start, hold.len());
    hold.member.region.heap_address(start, len as u64)?;
    let address = mapping.address_of(start);
    // SAFETY: the mapping shows the block, and the owner keeps both.
    Ok(unsafe { Storage::wrap(Device::cpu(), address, len, MappedBlock { mapping, hold }) })
}

#[cold]
fn into_copy(hold: Hold, wait: Wait) -> Result<Arc<Storage>> {
    let (member, len) = (hold.member.clone(), hold.len());
    let layout = Layout::contiguous(&[len], DType::UInt8)?;
    let source = Tensor::new(into_storage(hold)?, 0, layout)?;
    let copy = || {
        let copy = source.empty_like(Device::cpu())?;
        copy.copy_from(&source).map(|()| copy.storage().clone())
    };
    member.count_copy(0, len);
    if len < LARGE { copy() } else { wait.run(copy) }
}

/// Holds the block that a mapping shows at `tensor`, if one does. Gives the mapping too, and the
/// range of the tensor's elements.
pub fn hold_behind_mapping(
    member: &Arc<Member>,
    tensor: &Tensor,
) -> Option<(Hold, Arc<HeapMapping>, Range<u64>)> {
    let span = Some(tensor.span()).filter(|it| tensor.device().is_host() && !it.is_empty())?;
    let (mapping, position) = HeapMappings::lock().find(member, span.start)?;
    let hold = Hold::covering(member, position, span.len())?;
    Some((hold, mapping, position..position + span.len() as u64))
}

/// Freezes the block behind a tensor in a mapping, so that it can be sent in place of a copy.
/// Gives the offset of the tensor's first element too. `None` if the tensor was written since
/// an earlier freeze, or would keep a block of more than twice its size.
pub fn freeze_block(member: &Arc<Member>, tensor: &Tensor) -> Option<(Hold, usize)> {
    let (hold, mapping, range) = hold_behind_mapping(member, tensor)?;
    let (region, block) = (&member.region, hold.block().ok()?);
    let is_private = matches!(block.sharing(), Sharing::Owned | Sharing::Frozen);
    if !is_private || hold.len() / 2 > tensor.nbytes() {
        return None;
    }
    HeapMappings::lock().freeze(region, &mapping).ok()?;
    block.set_sharing(Sharing::Frozen);
    let offset = tensor.data_ptr() as usize - mapping.address_of(hold.start);
    mapping.is_unchanged(region, range).ok()?.then_some((hold, offset))
}

/// Holds the block behind a tensor that this process sees copy-on-write and has not written, as it
/// does a stored one. Gives the offset of the tensor's first element too.
pub fn unwritten_hold(member: &Arc<Member>, tensor: &Tensor) -> Option<(Hold, usize)> {
    let (hold, mapping, range) = hold_behind_mapping(member, tensor)?;
    let offset = tensor.data_ptr() as usize - mapping.address_of(hold.start);
    let is_unwritten = mapping.is_frozen()
        && hold.block().ok()?.sharing() != Sharing::Owned
        && mapping.is_unchanged(&member.region, range).ok()?;
    is_unwritten.then_some((hold, offset))
}

/// One reader's private view of a stored version or a topic's message: a single mapping on all its host blocks.
pub struct VersionView {
    mapping: Option<Arc<HeapMapping>>,
    /// By their block's start, so that what was tied stays tied.
    storages: BTreeMap<u64, Arc<Storage>>,
}

impl VersionView {
    pub fn new(member: &Member, holds: &[Hold]) -> Self {
        Self::over(holds, |range| HeapMappings::lock().frozen(member, range))
    }

    /// A view of one message of many that are alike.
    pub fn in_a_stream(member: &Member, holds: &[Hold]) -> Self {
        Self::over(holds, |range| HeapMappings::lock().recycled(member, range))
    }

    fn over(holds: &[Hold], map: impl FnOnce(Range<u64>) -> Option<Arc<HeapMapping>>) -> Self {
        let is_data = |hold: &&Hold| hold.block().is_ok_and(|block| block.kind() == Kind::Data);
        let all = holds.iter().filter(|hold| !hold.is_on_device()).filter(is_data).map(Hold::range);
        let range = all.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end));
        Self { mapping: range.and_then(map), storages: BTreeMap::new() }
    }

    /// A view that copies each block out of the arena.
    pub fn copying() -> Self {
        Self { mapping: None, storages: BTreeMap::new() }
    }

    pub fn storage(&mut self, hold: Hold, wait: Wait) -> Result<Arc<Storage>> {
        let start = hold.start;
        if let Some(known) = self.storages.get(&start) {
            return Ok(known.clone());
        }
        let storage = match &self.mapping {
            Some(mapping) => into_mapped(hold, mapping.clone())?,
            None => into_copy(hold, wait)?,
        };
        self.storages.insert(start, storage.clone());
        Ok(storage)
    }
}
