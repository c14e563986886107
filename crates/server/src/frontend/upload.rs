//! An input's way from a socket into the arena, over HTTP or gRPC.

use bytes::Bytes;
use tensorferry_protocol::{DataType, Failure, Result, Tensor, invalid};

use crate::base::{Charge, block_if_large};
use crate::model::Model;
use crate::service::Service;
use crate::wire::{INLINE_BYTES, Payload, payload};

/// All uploads together may hold this much of the arena ahead of their bytes, or a sixteenth of it
/// if that is less.
const MAX_PREALLOCATED: usize = 64 << 20;

/// The bytes of a request, as they come.
pub trait Upload {
    /// Waits for bytes, and returns how many are buffered: none only at the end.
    async fn buffered(&mut self) -> Result<usize>;

    /// Up to `most` bytes, and none only at the end.
    async fn next(&mut self, most: usize) -> Result<Bytes>;

    /// The next `len` bytes, or fewer if the body ends. Memory grows only as they come.
    async fn take(&mut self, len: usize) -> Result<Bytes>;

    /// Fills `room`, and returns how many bytes the body was short of that.
    async fn fill(&mut self, mut room: &mut [u8]) -> Result<usize> {
        while !room.is_empty() {
            let piece = self.next(room.len()).await?;
            if piece.is_empty() {
                break;
            }
            let (filled, rest) = room.split_at_mut(piece.len());
            filled.copy_from_slice(&piece);
            room = rest;
        }
        Ok(room.len())
    }
}

pub fn missing_bytes(input: &str, model: &str, missing: usize) -> Failure {
    invalid!(
        "unexpected size for input '{input}', expecting {missing} additional bytes for model '{model}'"
    )
}

/// Reads a large input into its own block of the arena, piece by piece as it comes. Unless the
/// block can be allocated ahead of its bytes, a quarter must come first: a client pays for what it
/// holds.
pub async fn read_binary(
    service: &Service,
    model: &Model,
    charge: &mut Charge,
    input: Tensor<()>,
    len: usize,
    upload: &mut impl Upload,
) -> Result<Tensor<Payload>> {
    let (arena, name) = (&model.shared.arena, &model.signature.model);
    let (preallocated, mut _preallocation) = (&service.preallocated, Charge::default());
    let mut required = len;
    if len > INLINE_BYTES {
        let awaited = len.saturating_sub(upload.buffered().await?);
        let most = MAX_PREALLOCATED.min(arena.limit() as usize / 16);
        if awaited == 0 || preallocated.total() + awaited <= most {
            (required, _preallocation) = (0, preallocated.charge(awaited));
        } else {
            required = len / 4;
        }
    }
    let first = upload.take(required).await?;
    if first.len() < required {
        return Err(missing_bytes(&input.name, name, len - first.len()));
    }
    if first.len() == len {
        return Payload::of_input(arena, name, input.with(first));
    }
    model.reserve(charge, len)?;
    let mut block = payload::allocate(arena, &input, len)?;
    let (start, rest) = block.as_mut().split_at_mut(first.len());
    start.copy_from_slice(&first);
    drop(first);
    if let missing @ 1.. = upload.fill(rest).await? {
        return Err(missing_bytes(&input.name, name, missing));
    }
    if input.datatype == DataType::Bytes {
        block_if_large(input.count(), || input.check_elements(name, block.as_ref()))?;
    }
    Ok(input.with(Payload::Tensor(block.into_tensor())))
}
