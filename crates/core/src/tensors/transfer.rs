//! One copy that involves a device, cut into the runs and rows of bytes that a backend can move.

use std::sync::Arc;

use crate::base::layout::{Row, offsets};
use crate::tensors::copy::copy_on_host;
use crate::{
    Abilities, Address, DType, Device, Dims, Direction, Layout, Result, Rows, Storage, Stream,
    Tensor, Transfer,
};

/// A call to a driver takes about as long as moving this many bytes.
const CALL_COST: usize = 32 << 10;

/// Up to this many calls, staging on the host is never worth it.
const FEW_CALLS: usize = 64;

/// Whether a copy with no help from the backend is so many calls that the host should rearrange it.
pub(crate) fn is_scattered(to: &Tensor, from: &Tensor) -> bool {
    is_worth_staging(to, from, &runs(to, from).1)
}

/// The length of the runs that are adjacent in both tensors, and the dimensions that repeat them.
fn runs(to: &Tensor, from: &Tensor) -> (usize, Dims<Row>) {
    let (item, mut dims) = (to.dtype().size(), from.layout().rows(to.layout()));
    let is_run = dims.first().is_some_and(|row| row.step == (item as isize, item as isize));
    (if is_run { dims.remove(0).len * item } else { item }, dims)
}

fn is_worth_staging(to: &Tensor, from: &Tensor, dims: &[Row]) -> bool {
    let calls: usize = dims.iter().map(|dim| dim.len).product();
    // Writing the whole span of a target with gaps would overwrite what lies in them.
    let may_detour = to.device().is_host() || to.layout().is_dense();
    calls > FEW_CALLS && may_detour && from.span().len() / CALL_COST < calls
}

/// Copies on `stream`. Each tensor is the host's, or on a device that the stream reaches; if they
/// are on two devices, the stream is the target's. They have one shape and type, and are apart.
pub(crate) fn transfer(to: &Tensor, from: &Tensor, stream: &Stream) -> Result<()> {
    let (device, driver) = (stream.device(), stream.device().driver()?);
    let peer = Some(from.device()).filter(|&it| !it.is_host() && it != device);
    let (len, dims) = runs(to, from);
    let is_pitched = |row: &Row| row.step.0.min(row.step.1) >= len as isize;
    let (rows, dims) = match dims.split_first() {
        Some((row, outer))
            if device.can(Abilities::ROW_COPIES) && peer.is_none() && is_pitched(row) =>
        {
            let (from_pitch, to_pitch) = (row.step.0 as usize, row.step.1 as usize);
            (Some(Rows { count: row.len, to_pitch, from_pitch }), outer)
        }
        _ => (None, &dims[..]),
    };
    // A stream can read a peer's memory only into its own device's.
    if peer.is_none() && is_worth_staging(to, from, dims) {
        return rearrange_on_host(to, from, stream);
    }
    let direction = match (to.device().is_host(), from.device().is_host()) {
        (true, _) => Direction::Download,
        (_, true) => Direction::Upload,
        _ => Direction::Within,
    };
    to.record_stream(stream);
    from.record_stream(stream);
    let (index, raw) = (device.index(), stream.raw());
    offsets(dims).try_for_each(|(read, write)| {
        let to = to.data_ptr().wrapping_offset(write) as Address;
        let from = from.data_ptr().wrapping_offset(read) as Address;
        let run = Transfer { to, from, len, direction };
        // SAFETY: the run and its rows hold only elements of the two tensors, whose storages now
        // outlast the stream's work.
        unsafe {
            match (peer, rows) {
                (Some(peer), _) => driver.copy_peer(index, raw, peer.index(), run),
                (_, Some(rows)) => driver.copy_rows(index, raw, run, rows),
                _ => driver.copy(index, raw, run),
            }
        }
    })
}

/// Moves whole spans, and lets the host put the elements in order, all in the stream's own time.
fn rearrange_on_host(to: &Tensor, from: &Tensor, stream: &Stream) -> Result<()> {
    let (written, read) = (host_buffer(to, stream.device())?, host_buffer(from, stream.device())?);
    if !from.device().is_host() {
        transfer(&span_of(&read)?, &span_of(from)?, stream)?;
    }
    written.record_stream(stream);
    read.record_stream(stream);
    let [target, source] =
        [&written, &read].map(|it| (it.data_ptr() as Address, it.layout().clone()));
    stream.launch_callback(move |outcome| {
        if outcome.is_ok() {
            // SAFETY: both storages are the host's, and outlast the stream's work.
            unsafe {
                copy_on_host(target.0 as *mut u8, &target.1, source.0 as *const u8, &source.1)
            }
        }
    })?;
    if to.device().is_host() {
        Ok(())
    } else {
        transfer(&span_of(to)?, &span_of(&written)?, stream)
    }
}

/// The tensor itself if it is the host's, and otherwise room of the same layout on the host.
fn host_buffer(tensor: &Tensor, device: Device) -> Result<Tensor> {
    if tensor.device().is_host() {
        return Ok(tensor.clone());
    }
    let span = tensor.layout().span();
    let storage = Storage::allocate_pinned(device, span.len())?;
    Tensor::new(storage, span.start.unsigned_abs(), tensor.layout().clone())
}

fn span_of(tensor: &Tensor) -> Result<Tensor> {
    let (span, storage) = (tensor.span(), Arc::clone(tensor.storage()));
    let offset = span.start - storage.address();
    Tensor::new(storage, offset, Layout::contiguous(&[span.len()], DType::UInt8)?)
}
