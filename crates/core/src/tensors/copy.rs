//! Copying elements from one tensor to another, on any two devices.

use std::ptr;

use crate::base::layout::Row;
use crate::base::parallel::in_pieces;
use crate::tensors::strided::copy_strided;
use crate::tensors::transfer::{is_scattered, transfer};
use crate::{Address, Device, Error, Layout, Result, Storage, Stream, Tensor};

/// Below this many bytes, a copy is not worth cutting into pieces.
const MIN_PARALLEL: usize = 1 << 20;

impl Tensor {
    /// Overwrites this tensor's elements with those of `source`, which has the same shape and
    /// element type and does not overlap it.
    ///
    /// The copy takes its place on the current stream of both devices. If either tensor is the
    /// host's, the call returns when the copy is finished.
    pub fn copy_from(&self, source: &Self) -> Result<()> {
        self.copy_from_async(source)?;
        match (self.device().is_host(), source.device().is_host()) {
            (true, false) => source.device().current_stream().synchronize(),
            (false, true) => self.device().current_stream().synchronize(),
            _ => Ok(()),
        }
    }

    /// Like [`Self::copy_from`], but does not wait. Leave a host tensor alone until the device's
    /// stream has passed. Either tensor may be dropped at once.
    pub fn copy_from_async(&self, source: &Self) -> Result<()> {
        self.copy_on(source, Device::current_stream)
    }

    /// Like [`Self::copy_from_async`], on the stream that `stream_of` gives for each device.
    #[doc(hidden)]
    pub fn copy_on(&self, source: &Self, stream_of: impl Fn(Device) -> Stream) -> Result<()> {
        self.copy(source, stream_of, false)
    }

    /// Like [`Self::copy_on`], but other threads may do parts of a large copy within the host.
    #[doc(hidden)]
    pub fn copy_in_parallel(
        &self,
        source: &Self,
        stream_of: impl Fn(Device) -> Stream,
    ) -> Result<()> {
        self.copy(source, stream_of, true)
    }

    #[inline]
    fn copy(
        &self,
        source: &Self,
        stream_of: impl Fn(Device) -> Stream,
        in_parallel: bool,
    ) -> Result<()> {
        if (self.shape(), self.dtype()) != (source.shape(), source.dtype()) {
            return Err(Error::Invalid(format!("cannot copy {source:?} into {self:?}")));
        }
        if self.is_read_only() {
            return Err(Error::Invalid(format!("cannot write to read-only {self:?}")));
        }
        let (to, from) = (self.span(), source.span());
        if to.is_empty() {
            return Ok(());
        }
        if self.device() == source.device() && to.start < from.end && from.start < to.end {
            return Err(Error::Invalid("cannot copy between tensors that overlap".into()));
        }
        match (self.device().is_host(), source.device().is_host()) {
            (true, true)
                if in_parallel
                    && to.len() >= MIN_PARALLEL
                    && to.len() == self.nbytes()
                    && self.layout().is_dense() =>
            {
                let (to, from) = (self.data_ptr() as Address, source.data_ptr() as Address);
                // SAFETY: both tensors are live host memory, and apart. Ours is dense and large.
                unsafe { copy_in_pieces(to, self.layout(), from, source.layout()) };
                Ok(())
            }
            (true, true) => {
                // SAFETY: both tensors are live host memory, and apart.
                unsafe {
                    copy_on_host(self.data_ptr(), self.layout(), source.data_ptr(), source.layout())
                };
                Ok(())
            }
            (true, false) => transfer(self, source, &stream_of(source.device())),
            (false, true) => transfer(self, source, &stream_of(self.device())),
            (false, false) => {
                self.copy_across(source, &stream_of(self.device()), &stream_of(source.device()))
            }
        }
    }

    fn copy_across(&self, source: &Self, writing: &Stream, reading: &Stream) -> Result<()> {
        let is_across = self.device() != source.device();
        if writing.reaches(source.device()) && !(is_across && is_scattered(self, source)) {
            writing.wait_stream(reading)?;
            transfer(self, source, writing)?;
            // Later writes to the source must not overtake the copy.
            return reading.wait_stream(writing);
        }
        let layout = source.layout().compact();
        let staged =
            Self::new(Storage::allocate_pinned(self.device(), layout.span().len())?, 0, layout)?;
        transfer(&staged, source, reading)?;
        writing.wait_stream(reading)?;
        transfer(self, &staged, writing)
    }

    /// This tensor if it is on `device` already, and otherwise a private copy there, made as
    /// [`copy_from`](Self::copy_from) makes it.
    pub fn to(&self, device: Device) -> Result<Self> {
        if device == self.device() {
            return Ok(self.clone());
        }
        let copy = self.empty_like(device)?;
        copy.copy_from(self).map(|()| copy)
    }

    /// Room for a copy on `device`, which keeps the order of dimensions where it can.
    #[doc(hidden)]
    pub fn empty_like(&self, device: Device) -> Result<Self> {
        let layout = self.layout().for_copy();
        Self::new(Storage::allocate(&device.current_stream(), layout.nbytes())?, 0, layout)
    }
}

/// # Safety
/// The layouts have one shape and element type, and lie over host memory that is live and apart.
#[inline]
pub(crate) unsafe fn copy_on_host(to: *mut u8, written: &Layout, from: *const u8, read: &Layout) {
    if written.strides() == read.strides() && read.is_dense() {
        // SAFETY: a dense layout's span starts at its first element, and has no gaps.
        return unsafe { ptr::copy_nonoverlapping(from, to, read.span().len()) };
    }
    if read.numel() > 0 {
        // SAFETY: the walk visits only elements of the two layouts.
        unsafe { copy_strided(from, to, &read.rows(written), read.dtype().size()) }
    }
}

/// Like [`copy_on_host`], on several threads if that is faster.
///
/// # Safety
/// As for that, and `written` has several elements, which share no bytes.
unsafe fn copy_in_pieces(to: Address, written: &Layout, from: Address, read: &Layout) {
    let (dims, item) = (read.rows(written), read.dtype().size());
    // The planes of an image are filled together, so a piece has a part of each.
    let split = dims.iter().rposition(|dim| dim.len > 4).unwrap_or(0);
    let Row { len, step } = dims[split];
    in_pieces(len, written.nbytes(), |piece| {
        let mut dims = dims.clone();
        dims[split].len = piece.len();
        let first = piece.start as isize;
        let (from, to) =
            (from.wrapping_add_signed(first * step.0), to.wrapping_add_signed(first * step.1));
        // SAFETY: each piece has elements of its own.
        unsafe { copy_strided(from as *const u8, to as *mut u8, &dims, item) }
    });
}
