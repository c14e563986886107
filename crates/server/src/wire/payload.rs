//! A tensor's elements on their way between a socket and a worker.

use std::time::{Duration, Instant};
use std::{mem, thread};

use bytes::Bytes;
use tensorferry::{Arena, DType, Device, Error, Exclusive};
use tensorferry_protocol::{Code, DataType, Failure, Result, Tensor};

use crate::base::block_if_large;

/// Up to this size, copying elements into a message is cheaper than a block of their own.
pub const INLINE_BYTES: usize = 16 << 10;

/// The elements of an input or an output. Those of a `BYTES` tensor keep their wire form.
#[derive(Clone, Debug)]
pub enum Payload {
    /// In the message itself.
    Inline(Bytes),
    /// Beside the message, on any device.
    Tensor(tensorferry::Tensor),
}

const DTYPES: [(DataType, DType); 13] = [
    (DataType::Bool, DType::Bool),
    (DataType::UInt8, DType::UInt8),
    (DataType::UInt16, DType::UInt16),
    (DataType::UInt32, DType::UInt32),
    (DataType::UInt64, DType::UInt64),
    (DataType::Int8, DType::Int8),
    (DataType::Int16, DType::Int16),
    (DataType::Int32, DType::Int32),
    (DataType::Int64, DType::Int64),
    (DataType::Fp16, DType::Float16),
    (DataType::Fp32, DType::Float32),
    (DataType::Fp64, DType::Float64),
    (DataType::Bf16, DType::BFloat16),
];

/// The tensor element type for one of the protocol's. `BYTES` has none.
pub fn dtype_of(datatype: DataType) -> Option<DType> {
    DTYPES.iter().find(|it| it.0 == datatype).map(|it| it.1)
}

/// The inverse of [`dtype_of`].
pub fn datatype_of(dtype: DType) -> Option<DataType> {
    DTYPES.iter().find(|it| it.1 == dtype).map(|it| it.0)
}

/// An error of the arena as a client gets it.
pub fn failure(error: Error) -> Failure {
    match error {
        Error::ArenaFull { message, .. } => {
            // What follows the semicolon is advice for callers of the library.
            let facts = message.split("; ").next().unwrap_or_default();
            Code::Unavailable.because(format_args!("{facts}; the server's limit is --arena-size"))
        }
        Error::Timeout(_) => Code::Unavailable.because(error),
        _ => Code::Internal.because(error),
    }
}

fn exclusive(
    mut make: impl FnMut() -> tensorferry::Result<tensorferry::Tensor>,
) -> Result<Exclusive> {
    // A worker that was forked at this very moment holds the new block too, until it is reaped.
    (0..3)
        .find_map(|_| make().map(|tensor| Exclusive::try_from(tensor).ok()).transpose())
        .ok_or_else(|| Code::Unavailable.because("the arena's lock is stalled"))?
        .map_err(failure)
}

/// A block for the `len` bytes of an input, which have been checked against its shape.
pub fn allocate<D>(arena: &Arena, input: &Tensor<D>, len: usize) -> Result<Exclusive> {
    let (shape, dtype) = match dtype_of(input.datatype) {
        Some(dtype) => (input.shape.as_slice(), dtype),
        None => (&[len][..], DType::UInt8),
    };
    // Nearly free if the block is warm, and otherwise far quicker than parsing as many bytes.
    block_if_large(len / 64, || exclusive(|| arena.empty(shape, dtype, Device::cpu())))
}

impl Payload {
    /// Checks the bytes of an input, and puts them in the arena if they are many.
    pub(crate) fn of_input(
        arena: &Arena,
        model: &str,
        input: Tensor<Bytes>,
    ) -> Result<Tensor<Self>> {
        input.check_elements(model, &input.data)?;
        if input.data.len() <= INLINE_BYTES {
            // A slice would keep the whole of the connection's buffer while the request waits.
            return input.try_map(|bytes| Ok(Self::Inline(Bytes::copy_from_slice(&bytes))));
        }
        let mut block = allocate(arena, &input, input.data.len())?;
        block.as_mut().copy_from_slice(&input.data);
        Ok(input.with(Self::Tensor(block.into_tensor())))
    }

    /// The size of the elements.
    pub fn nbytes(&self) -> usize {
        match self {
            Self::Inline(bytes) => bytes.len(),
            Self::Tensor(tensor) => tensor.nbytes(),
        }
    }

    /// Copies the elements to `device`, or where they are, for a holder who may write them.
    pub(crate) fn duplicate(&self, arena: &Arena, device: Option<Device>) -> Result<Self> {
        let Self::Tensor(tensor) = self else { return Ok(self.clone()) };
        let work = if tensor.device().is_host() { tensor.nbytes() / 32 } else { usize::MAX };
        let copy = || arena.snapshot(tensor, device.unwrap_or(tensor.device()));
        block_if_large(work, copy).map(Self::Tensor).map_err(failure)
    }

    pub(crate) fn is_on_host(&self) -> bool {
        !matches!(self, Self::Tensor(tensor) if !tensor.device().is_host())
    }

    /// The elements in row-major order on the host.
    pub(crate) fn into_bytes(self, arena: &Arena) -> Result<Bytes> {
        match self {
            Self::Inline(bytes) => Ok(bytes),
            Self::Tensor(tensor) => {
                to_host(tensor, arena).map(Bytes::from_owner).map_err(|it| it.0)
            }
        }
    }

    /// Shows `look` the elements in row-major order. If they are on the host, nobody else can
    /// change them from here on.
    pub(crate) fn read<T>(&mut self, arena: &Arena, look: impl FnOnce(&[u8]) -> T) -> Result<T> {
        if matches!(self, Self::Inline(_)) || !self.is_on_host() {
            return self.clone().into_bytes(arena).map(|bytes| look(&bytes));
        }
        let Self::Tensor(tensor) = mem::replace(self, Self::Inline(Bytes::new())) else {
            unreachable!("it is not inline")
        };
        let (seen, tensor) = match to_host(tensor, arena) {
            Ok(ours) => (Ok(look(ours.as_ref())), ours.into_tensor()),
            Err(failed) => (Err(failed.0), failed.1),
        };
        *self = Self::Tensor(tensor);
        seen
    }
}

/// The tensor itself if nobody else can change it, and otherwise a snapshot. A failure gives it back.
fn to_host(
    mut tensor: tensorferry::Tensor,
    arena: &Arena,
) -> Result<Exclusive, Box<(Failure, tensorferry::Tensor)>> {
    // The worker lets go just after its `put`. Wait no longer for that than a copy takes.
    let timeout = Duration::from_nanos(tensor.nbytes() as u64 / 8);
    let started = Instant::now();
    while tensor.device() == Device::cpu() {
        match Exclusive::try_from(tensor) {
            Ok(ours) => return Ok(ours),
            Err(shared) => tensor = shared,
        }
        if started.elapsed() > timeout {
            break;
        }
        thread::yield_now();
    }
    let snapshot = || arena.snapshot(&tensor, Device::cpu());
    // A device may keep us waiting, however few the bytes.
    let work = if tensor.device() == Device::cpu() { tensor.nbytes() / 32 } else { usize::MAX };
    block_if_large(work, || exclusive(snapshot)).map_err(|failure| Box::new((failure, tensor)))
}

/// What these tensors take of the arena's host memory.
pub fn host_bytes(tensors: &[Tensor<Payload>]) -> usize {
    let bytes = |tensor: &Tensor<Payload>| match &tensor.data {
        Payload::Tensor(tensor) if tensor.device().is_host() => tensor.nbytes(),
        _ => 0,
    };
    tensors.iter().map(bytes).sum()
}
