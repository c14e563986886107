//! A message as it travels: a flat stream of tokens, with its tensors and queues set aside.
//!
//! Rust and Python write and read the same tokens, each from and into values of its own.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tensorferry_core::{Device, Dims, Error, Layout, Result, Storage, Stream, Tensor, Wait};

use crate::layout::region::corrupt;
use crate::member::hold::Hold;
use crate::message::copy::Storages;
use crate::{Arena, Queue};

/// One node of a message. A container is followed by its items, a dict's as key, value, key, ...
#[derive(Serialize, Deserialize)]
#[expect(missing_docs)]
pub enum Token<'a> {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Str(&'a str),
    Bytes(#[serde(with = "serde_bytes")] &'a [u8]),
    List(usize),
    Tuple(usize),
    Dict(usize),
    /// Stands for the next of the message's tensors.
    Tensor(Flavor),
    /// Stands for the next of the message's queues.
    Queue,
    /// The arena that the message is in.
    Arena,
    /// A Python pickle, followed by this many tokens for the buffers lifted out of it.
    Pickle(#[serde(with = "serde_bytes")] &'a [u8], usize),
    /// Stands for the next of the message's open files.
    File,
}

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

/// A message being written.
pub struct MessageBuilder<'a> {
    pub(crate) arena: &'a Arena,
    pub(crate) tokens: Bytes,
    pub(crate) tensors: SmallVec<[Tensor; 1]>,
    pub(crate) flavors: SmallVec<[Flavor; 16]>,
    pub(crate) queues: Vec<Queue>,
    pub(crate) files: Vec<Hold>,
    /// Streams besides our own current ones, whose work so far the message comes after.
    pub streams: Vec<Stream>,
    /// How long to wait for room even if the queue has nothing to be read.
    pub room_timeout: Duration,
}

pub(crate) type Bytes = SmallVec<[u8; 128]>;

impl<'a> MessageBuilder<'a> {
    /// An empty message for `arena`.
    pub fn new(arena: &'a Arena) -> Self {
        Self {
            arena,
            tokens: Bytes::new(),
            tensors: SmallVec::new(),
            flavors: SmallVec::new(),
            queues: Vec::new(),
            files: Vec::new(),
            streams: Vec::new(),
            room_timeout: Duration::ZERO,
        }
    }

    /// Makes the message empty again.
    pub fn clear(&mut self) {
        *self = Self::new(self.arena);
    }

    /// The device of each tensor that is not the host's.
    pub fn devices(&self) -> impl Iterator<Item = Device> {
        self.tensors.iter().map(Tensor::device).filter(|device| !device.is_host())
    }

    /// Appends a token that stands for nothing else.
    pub fn push(&mut self, token: &Token) {
        encode(&mut self.tokens, token);
    }

    /// Appends a tensor.
    pub fn push_tensor(&mut self, tensor: Tensor, flavor: Flavor) {
        self.push(&Token::Tensor(flavor));
        self.tensors.push(tensor);
        self.flavors.push(flavor);
    }

    /// The torch tensors so far that lie outside the arena's host memory.
    pub fn outside_torch_tensors(&self) -> impl Iterator<Item = &Tensor> {
        let region = &self.arena.member.region;
        let all = self.tensors.iter().zip(&self.flavors).filter(|it| *it.1 == Flavor::Torch);
        all.map(|it| it.0).filter(|it| region.position_in_heap(it.data_ptr() as usize).is_none())
    }

    /// Has the whole of some memory copied, so that the views of it keep their places. It comes
    /// after the last tensor, and the receiver does not see it.
    pub fn include(&mut self, whole: Tensor) {
        self.tensors.push(whole);
        self.flavors.push(Flavor::Torch);
    }

    /// Keeps the files that the message's [`Token::File`]s stand for.
    pub fn set_files(&mut self, files: &[OwnedFd], wait: Wait) -> Result<()> {
        self.files = self.arena.member.keep_files(files, wait)?;
        Ok(())
    }

    /// Appends a queue of the message's own arena.
    pub fn push_queue(&mut self, queue: Queue) -> Result<()> {
        self.arena.check_owns(&queue.arena())?;
        self.push(&Token::Queue);
        self.queues.push(queue);
        Ok(())
    }

    /// Appends the message's own arena.
    pub fn push_arena(&mut self, arena: &Arena) -> Result<()> {
        self.arena.check_owns(arena)?;
        self.push(&Token::Arena);
        Ok(())
    }
}

/// A message being read.
pub struct Reader<'a> {
    pub(crate) arena: &'a Arena,
    pub(crate) tokens: &'a [u8],
    /// One [`View`] for each tensor, over these storages.
    pub(crate) views: &'a [u8],
    pub(crate) storages: Storages,
    pub(crate) queues: Vec<Queue>,
    pub(crate) queues_read: usize,
    /// Those that are still to be read, last first.
    pub(crate) files: Vec<OwnedFd>,
    /// Keeps the files' blocks, as the storages and queues keep theirs.
    pub(crate) _file_holds: Vec<Hold>,
    /// A stored version's tensors are read-only.
    pub(crate) is_stored: bool,
}

impl<'a> Reader<'a> {
    /// The next token.
    pub fn token(&mut self) -> Result<Token<'a>> {
        decode(&mut self.tokens)
    }

    /// What a [`Token::Tensor`] stands for.
    #[inline]
    pub fn tensor(&mut self) -> Result<Tensor> {
        Ok(self.writable_tensor()?.with_read_only(self.is_stored))
    }

    /// The same, for a library that has no read-only tensors.
    #[inline]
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
        self.files.pop().ok_or_else(|| corrupt("a message that lacks a file"))
    }

    /// Whether a tensor is still to be read.
    pub fn has_more_tensors(&self) -> bool {
        !self.views.is_empty()
    }

    /// What a [`Token::Queue`] stands for.
    pub fn queue(&mut self) -> Result<Queue> {
        self.queues_read += 1;
        self.queues
            .get(self.queues_read - 1)
            .cloned()
            .ok_or_else(|| corrupt("a message that lacks a queue"))
    }

    /// What a [`Token::Arena`] stands for.
    pub fn arena(&self) -> Arena {
        self.arena.clone()
    }
}

/// Where a tensor lies in the arena.
pub(crate) struct View {
    /// In a message, an index into its blocks. `None` for a tensor without elements.
    pub block: Option<u32>,
    pub offset: usize,
    pub layout: Layout,
    pub read_only: bool,
}

impl View {
    pub fn write(&self, bytes: &mut Bytes) {
        let Self { block, offset, layout, read_only } = self;
        encode(
            bytes,
            &(block, offset, read_only, layout.dtype(), layout.shape(), layout.strides()),
        );
    }

    #[inline(always)]
    pub fn read(bytes: &mut &[u8]) -> Result<Self> {
        let (block, offset, read_only, dtype) = decode(bytes)?;
        let (mut shape, mut strides) = (Dims::new(), Dims::new());
        decode_all(bytes, |len| shape.push(len))?;
        decode_all(bytes, |step| strides.push(step))?;
        Ok(Self { block, offset, layout: Layout::strided(&shape, &strides, dtype)?, read_only })
    }

    /// A tensor whose first element is `offset` bytes into a block.
    pub fn within(block: u32, offset: usize, tensor: &Tensor) -> Self {
        let (layout, read_only) = (tensor.layout().clone(), tensor.is_read_only());
        Self { block: Some(block), offset, layout, read_only }
    }

    /// The tensor, checked to lie within `storage`.
    pub fn over(self, storage: Arc<Storage>) -> Result<Tensor> {
        Ok(Tensor::new(storage, self.offset, self.layout)?.with_read_only(self.read_only))
    }
}

/// Where postcard writes. Most of its pieces are one byte, too short to be worth a `memcpy`.
struct Appender<'a>(&'a mut Bytes);

impl postcard::ser_flavors::Flavor for Appender<'_> {
    type Output = ();

    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.0.push(byte);
        Ok(())
    }

    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        match bytes {
            &[byte] => self.0.push(byte),
            _ => self.0.extend_from_slice(bytes),
        }
        Ok(())
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}

pub(crate) fn encode(bytes: &mut Bytes, value: &impl Serialize) {
    postcard::serialize_with_flavor(value, Appender(bytes))
        .expect("our own types always serialise into memory");
}

/// Reads what was written as a slice.
fn decode_all<T: DeserializeOwned>(bytes: &mut &[u8], mut keep: impl FnMut(T)) -> Result<()> {
    (0..decode::<usize>(bytes)?).try_for_each(|_| decode(bytes).map(&mut keep))
}

pub(crate) fn decode<'a, T: Deserialize<'a>>(bytes: &mut &'a [u8]) -> Result<T, Error> {
    let (value, rest) = postcard::take_from_bytes(bytes).map_err(corrupt)?;
    *bytes = rest;
    Ok(value)
}
