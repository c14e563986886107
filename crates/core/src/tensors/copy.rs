//! Copying elements from one tensor to another, on any two devices.

use std::ptr;

use crate::base::layout::Row;
use crate::tensors::transfer::{is_scattered, transfer};
use crate::{Device, Error, Layout, Result, Storage, Stream, Tensor};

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
    let item = read.dtype().size();
    // SAFETY: a row holds only elements of its layout.
    read.for_each_row(written, |read, write, row| unsafe {
        copy_row(from.offset(read), to.offset(write), row, item);
    });
}

/// # Safety
/// Every element of `row` is readable from `from` and writable from `to`, and the two are apart.
unsafe fn copy_row(from: *const u8, to: *mut u8, row: Row, item: usize) {
    // With `item` a constant in each arm below, this compiles to one load and one store.
    let each = |item: usize| {
        for index in 0..row.len as isize {
            // SAFETY: the caller vouches for each element.
            unsafe {
                ptr::copy_nonoverlapping(
                    from.offset(index * row.step.0),
                    to.offset(index * row.step.1),
                    item,
                );
            }
        }
    };
    match item {
        // SAFETY: the elements are adjacent on both sides, so the row is one run of bytes.
        _ if row.step == (item as isize, item as isize) => unsafe {
            ptr::copy_nonoverlapping(from, to, row.len * item);
        },
        1 => each(1),
        2 => each(2),
        4 => each(4),
        8 => each(8),
        _ => each(item),
    }
}
