//! A message as it travels: a flat stream of tokens, with its tensors and queues set aside.
//!
//! Rust and Python write and read the same tokens, each from and into values of its own.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tensorferry_core::{Device, Result, Stream, Tensor, Wait};

use crate::layout::ALIGNMENT;
use crate::member::{Hold, LARGE, Member};
use crate::storage::Flavor;
use crate::sys::{Bytes, encode};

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
    /// Stands for the next of the message's queues, topics and subscriptions.
    Queue,
    /// The arena that the message is in.
    Arena,
    /// A Python pickle, followed by this many tokens for the buffers taken out of it.
    Pickle(#[serde(with = "serde_bytes")] &'a [u8], usize),
    /// Stands for the next of the message's open files.
    File,
    /// The end of a pipe. It stands for the next file and the next two queues.
    Connection,
    /// A Python object, by the module and name of its class. Its contents follow as one node.
    Record(&'a str, &'a str),
}

/// A message being written.
pub struct MessageBuilder<'a> {
    pub(crate) member: &'a Arc<Member>,
    pub(crate) tokens: Bytes,
    pub(crate) tensors: SmallVec<[Tensor; 1]>,
    pub(crate) flavors: SmallVec<[Flavor; 16]>,
    pub(crate) queues: Vec<Hold>,
    pub(crate) files: Vec<Hold>,
    /// Streams besides our own current ones, whose work so far the message comes after.
    pub streams: Vec<Stream>,
    /// How long to wait for room even if the queue has nothing to be read.
    pub room_timeout: Duration,
    /// Whether a tenant's share limits its copies. The server judges its own messages itself.
    pub keeps_to_share: bool,
    /// A received array of fewer bytes than this is copied when it is sent on.
    pub min_forwarded: usize,
}

impl<'a> MessageBuilder<'a> {
    pub(crate) fn for_member(member: &'a Arc<Member>) -> Self {
        Self {
            member,
            tokens: Bytes::new(),
            tensors: SmallVec::new(),
            flavors: SmallVec::new(),
            queues: Vec::new(),
            files: Vec::new(),
            streams: Vec::new(),
            room_timeout: Duration::ZERO,
            keeps_to_share: false,
            min_forwarded: LARGE,
        }
    }

    /// Makes the message empty again.
    pub fn clear(&mut self) {
        *self = Self::for_member(self.member);
    }

    /// The device of each tensor that is not the host's.
    pub fn devices(&self) -> impl Iterator<Item = Device> {
        self.tensors.iter().map(Tensor::device).filter(|device| !device.is_host())
    }

    /// About how many bytes the message has.
    pub(crate) fn nbytes(&self) -> usize {
        let padding = ALIGNMENT as usize;
        self.tensors
            .iter()
            .fold(padding + self.tokens.len(), |sum, it| sum.saturating_add(it.nbytes()))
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
        let region = &self.member.region;
        let all = self.tensors.iter().zip(&self.flavors);
        let torch = all.filter_map(|(tensor, &flavor)| (flavor == Flavor::Torch).then_some(tensor));
        torch.filter(|tensor| region.position_in_heap(tensor.data_ptr() as usize).is_none())
    }

    /// Has the whole of some memory copied, so that the views of it keep their places. It comes
    /// after the last tensor, and the receiver does not see it.
    pub fn include(&mut self, whole: Tensor) {
        self.tensors.push(whole);
        self.flavors.push(Flavor::Torch);
    }

    /// Keeps the files that the message's [`Token::File`]s stand for.
    pub fn set_files(&mut self, files: &[OwnedFd], wait: Wait) -> Result<()> {
        self.files = self.member.keep_files(files, wait)?;
        Ok(())
    }
}
