//! How a tensor is described to another process.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tensorferry_core::{Dims, Layout, Result, Storage, Tensor};

use crate::layout::Identity;
use crate::sys::{Bytes, decode, decode_all, encode};

/// Where a tensor lies in the arena.
pub struct View {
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
    #[inline(always)]
    pub fn over(self, storage: Arc<Storage>) -> Result<Tensor> {
        Ok(Tensor::new(storage, self.offset, self.layout)?.with_read_only(self.read_only))
    }
}

/// A storage that belongs on a device although no block of the device has it.
#[derive(Serialize, Deserialize)]
pub struct HostStaging {
    /// The host block that carries the bytes, for a device that cannot share its memory. Each
    /// of these adds a storage after those of the blocks: this block's, which keeps it held while
    /// an upload takes its place, or with no block, one of no bytes.
    pub block: Option<u32>,
    pub device: Identity,
}
