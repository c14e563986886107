//! Reading a message: its tokens, and storages over its blocks.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use smallvec::SmallVec;
use tensorferry_core::{DType, Device, Layout, Result, Storage, Tensor, Wait};

use super::{HostStaging, Token, View};
use crate::layout::Block;
use crate::member::{Hold, Member};
use crate::storage::{Flavor, hold_of, into_storage};
use crate::sys::{corrupt, decode};

type Storages = SmallVec<[Arc<Storage>; 1]>;

/// A message being read.
pub struct Reader<'a> {
    pub(crate) member: &'a Arc<Member>,
    tokens: &'a [u8],
    /// One [`View`] for each tensor, over these storages.
    views: &'a [u8],
    storages: Storages,
    queues: Vec<Hold>,
    queues_read: usize,
    /// Boxed, since most messages have none and a smaller reader is quicker to move.
    files: Option<Box<Files>>,
    pub(crate) read_only: ReadOnly,
}

/// Which tensors are read-only because other readers have them too.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum ReadOnly {
    #[default]
    None,
    OnDevices,
    All,
}

struct Files {
    /// Last first.
    unread: Vec<OwnedFd>,
    /// Keeps the files' blocks, as the storages and queues keep theirs.
    _holds: Vec<Hold>,
}

impl<'a> Reader<'a> {
    #[inline]
    pub(super) fn new(
        member: &'a Arc<Member>,
        tokens: &'a [u8],
        views: &'a [u8],
        storages: Storages,
        queues: Vec<Hold>,
    ) -> Self {
        let (queues_read, files, read_only) = Default::default();
        Self { member, tokens, views, storages, queues, queues_read, files, read_only }
    }

    /// Opens an entry that the caller holds. `holds` are the blocks that it names, and `storage`
    /// makes a storage of each that has host tensors. The last `label_len` bytes are not its own.
    #[inline(always)]
    pub(crate) fn open(
        member: &'a Arc<Member>,
        entry: Block<'a>,
        label_len: usize,
        mut holds: SmallVec<[Hold; 1]>,
        storage: impl FnMut(Hold) -> Result<Arc<Storage>>,
        wait: Wait,
    ) -> Result<Self> {
        // SAFETY: the caller holds the entry, and nobody writes it once it is sent.
        let bytes = unsafe { entry.contents()? };
        let body = 4 * (1 + holds.len())..bytes.len().saturating_sub(label_len);
        let mut rest = bytes.get(body).unwrap_or_default();
        let ((queues, files, tokens), staging): ((usize, usize, usize), Vec<HostStaging>) =
            decode(&mut rest)?;
        let (tokens, views) =
            rest.split_at_checked(tokens).ok_or_else(|| corrupt("an entry's tokens"))?;
        let blocks = holds.len().checked_sub(queues.saturating_add(files));
        let blocks = blocks.ok_or_else(|| corrupt("an entry's queues"))?;
        let mut open_files = None;
        if files > 0 {
            let _holds: Vec<_> = holds.drain(blocks + queues..).rev().collect();
            let unread = member.open_files(&_holds, wait.with_timeout(None))?;
            open_files = Some(Box::new(Files { unread, _holds }));
        }
        let queues = if queues == 0 { Vec::new() } else { holds.drain(blocks..).collect() };
        let storages = open_blocks(member, holds, &staging, storage, wait)?;
        let mut reader = Self::new(member, tokens, views, storages, queues);
        reader.files = open_files;
        Ok(reader)
    }

    /// Keeps writes to device tensors from other readers of the same blocks. A device has no
    /// copy-on-write, so the tensors are read-only, or copies if their library would ignore that.
    pub(crate) fn isolate_device_memory(&mut self, wait: Wait) -> Result<()> {
        if self.storages.iter().all(|storage| storage.device().is_host()) {
            return Ok(());
        }
        let mut tokens = self.tokens;
        let is_writable = |token| matches!(token, Token::Tensor(Flavor::Torch | Flavor::CuPy));
        if !std::iter::from_fn(|| decode(&mut tokens).ok()).any(is_writable) {
            self.read_only = ReadOnly::OnDevices;
            return Ok(());
        }
        let (member, storages) = (self.member, &mut self.storages);
        wait.run(|| storages.iter_mut().try_for_each(|storage| make_private(member, storage)))
    }

    /// The message's bytes, if it is a pickle with nothing taken out.
    pub fn whole_pickle(&self) -> Option<&'a [u8]> {
        match decode(&mut { self.tokens }) {
            Ok(Token::Pickle(bytes, 0)) => Some(bytes),
            _ => None,
        }
    }

    /// The next token.
    pub fn token(&mut self) -> Result<Token<'a>> {
        decode(&mut self.tokens)
    }

    /// What a [`Token::Tensor`] stands for.
    #[inline(always)]
    pub fn tensor(&mut self) -> Result<Tensor> {
        let tensor = self.writable_tensor()?;
        let is_read_only = match self.read_only {
            ReadOnly::None => false,
            ReadOnly::OnDevices => !tensor.device().is_host(),
            ReadOnly::All => true,
        };
        Ok(tensor.with_read_only(is_read_only))
    }

    /// Like [`Self::tensor`], for a library that has no read-only tensors.
    #[inline(always)]
    pub fn writable_tensor(&mut self) -> Result<Tensor> {
        let view = View::read(&mut self.views)?;
        let storage = match view.block {
            None => Some(Storage::empty(Device::cpu())),
            Some(index) => self.storages.get(index as usize).cloned(),
        };
        view.over(storage.ok_or_else(|| corrupt("a tensor in a block that its message lacks"))?)
    }

    /// What a [`Token::File`] stands for.
    pub fn file(&mut self) -> Result<OwnedFd> {
        self.files
            .as_mut()
            .and_then(|it| it.unread.pop())
            .ok_or_else(|| corrupt("a message that lacks a file"))
    }

    /// Whether a tensor is still to be read.
    pub fn has_more_tensors(&self) -> bool {
        !self.views.is_empty()
    }

    pub(crate) fn has_files(&self) -> bool {
        self.files.is_some()
    }

    /// The block that a [`Token::Queue`] stands for.
    pub(crate) fn queue_hold(&mut self) -> Result<Hold> {
        let hold = self.queues.get(self.queues_read).cloned();
        self.queues_read += 1;
        hold.ok_or_else(|| corrupt("a message that lacks a queue"))
    }
}

/// The storages that a message's views number. `storage` makes those of the host's blocks.
#[inline]
pub fn open_blocks(
    member: &Member,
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
        let parts = parts.into_iter().map(|part| part.or_else(into_storage));
        let mut storages = parts.collect::<Result<_>>()?;
        staging.iter().try_for_each(|staged| upload_staged(member, staged, &mut storages))?;
        Ok(storages)
    })
}

/// Replaces a storage over a device's block with a copy.
fn make_private(member: &Arc<Member>, storage: &mut Arc<Storage>) -> Result<()> {
    let (device, len) = (storage.device(), storage.nbytes());
    let shared = Tensor::new(storage.clone(), 0, Layout::contiguous(&[len], DType::UInt8)?)?;
    let hold = hold_of(member, &shared).filter(|_| !device.is_host());
    let Some((hold, _)) = hold else { return Ok(()) };
    let copy = shared.empty_like(device)?;
    copy.copy_from(&shared)?;
    device.current_stream().synchronize()?;
    member.count_copy(hold.block()?.pool()?, len);
    *storage = copy.storage().clone();
    Ok(())
}

fn upload_staged(member: &Member, staged: &HostStaging, storages: &mut Storages) -> Result<()> {
    let device = staged.device.find()?;
    let Some(block) = staged.block else {
        storages.push(Storage::empty(device));
        return Ok(());
    };
    let storage = storages.get_mut(block as usize).ok_or_else(|| corrupt("a staged block"))?;
    let layout = Layout::contiguous(&[storage.nbytes()], DType::UInt8)?;
    let uploaded = Tensor::new(storage.clone(), 0, layout)?.to(device)?.storage().clone();
    member.count_copy(0, uploaded.nbytes());
    let carrier = std::mem::replace(storage, uploaded);
    storages.push(carrier);
    Ok(())
}
