//! Memory of a program that is no member of ours and is not trusted, such as a server's client.
//!
//! It is only ever copied from and to. No view of it gets out, so it is let go the moment it is
//! dropped, and whatever its owner does to it meanwhile spoils no more than the bytes copied.

mod guarded;

use std::fs::File;
use std::ops::Range;
use std::sync::OnceLock;

use self::guarded::Guarded;
use crate::base::parallel::in_pieces;
use crate::{Abilities, Address, DType, Device, Error, Layout, LoanHandle, Result, Tensor};

/// A range of bytes in another program's shared file, or in its allocation on a device.
pub struct Foreign {
    memory: Memory,
    len: usize,
}

enum Memory {
    File(Guarded),
    Borrowed(Device, Address),
}

impl Foreign {
    /// `len` bytes of a file that is open for reading and writing.
    pub fn in_file(file: File, offset: u64, len: usize) -> Result<Self> {
        Ok(Self { memory: Memory::File(Guarded::map(file, offset, len)?), len })
    }

    /// The first `len` bytes of an allocation, by the handle that the device's own runtime gave.
    pub fn on_device(device: Device, handle: &[u8], len: usize) -> Result<Self> {
        let mut padded: LoanHandle = [0; _];
        let room = padded.get_mut(..handle.len()).filter(|_| device.can(Abilities::LENDING));
        let unfit = || Error::Invalid(format!("{device} has no handles of {} bytes", handle.len()));
        room.ok_or_else(unfit)?.copy_from_slice(handle);
        let (driver, index) = (device.driver()?, device.index());
        let address = driver.borrow(index, &padded)?;
        let foreign = Self { memory: Memory::Borrowed(device, address), len };
        match driver.borrowed_len(index, address)? {
            whole if len <= whole => Ok(foreign),
            whole => Err(Error::Invalid(format!(
                "invalid args: {len} bytes reach past the end of its allocation, which has {whole}"
            ))),
        }
    }

    /// Where the memory is.
    pub fn device(&self) -> Device {
        match self.memory {
            Memory::File(_) => Device::cpu(),
            Memory::Borrowed(device, _) => device,
        }
    }

    /// Fills `tensor` with the elements that lie at `offset` in row-major order, and waits for it.
    pub fn read(&self, offset: usize, tensor: &Tensor) -> Result<()> {
        if self.device().is_host() && !tensor.device().is_host() {
            // A driver would touch the mapping from threads that are not guarded.
            let staged = Tensor::empty(tensor.shape(), tensor.dtype(), Device::cpu())?;
            return self.read(offset, &staged).and_then(|()| tensor.copy_from(&staged));
        }
        self.with_view(offset, tensor, |theirs, ours| ours.copy_from(theirs))
    }

    /// Writes `tensor`'s elements at `offset` in row-major order, and waits for it.
    pub fn write(&self, offset: usize, tensor: &Tensor) -> Result<()> {
        if self.device().is_host() && !tensor.device().is_host() {
            return self.write(offset, &tensor.to(Device::cpu())?);
        }
        self.with_view(offset, tensor, |theirs, ours| theirs.copy_from(ours))
    }

    fn with_view(
        &self,
        offset: usize,
        ours: &Tensor,
        copy: impl Fn(&Tensor, &Tensor) -> Result<()> + Sync,
    ) -> Result<()> {
        let (layout, len) = (Layout::contiguous(ours.shape(), ours.dtype())?, ours.nbytes());
        let end = offset.checked_add(len).filter(|&end| end <= self.len).ok_or_else(|| {
            Error::Invalid(format!("{len} bytes at offset {offset} reach past its {}", self.len))
        })?;
        let device = self.device();
        // SAFETY: the range was checked. The view is gone, and its copy over, before `self` can be.
        let view = |start| unsafe { Tensor::wrap(device, start + offset, layout.clone(), ()) };
        match &self.memory {
            Memory::File(guarded) if ours.layout().is_contiguous() => {
                let failure = OnceLock::new();
                in_pieces(len, len, |piece| {
                    let copy = |start| copy(&bytes(&view(start), &piece)?, &bytes(ours, &piece)?);
                    if let Err(error) = guarded.access(end, copy) {
                        let _ = failure.set(error);
                    }
                });
                failure.into_inner().map_or(Ok(()), Err)
            }
            Memory::File(guarded) => guarded.access(end, |start| copy(&view(start), ours)),
            Memory::Borrowed(_, start) => {
                // A copy between two devices is on the streams of both, and this one waits for it.
                copy(&view(*start), ours).and(device.current_stream().synchronize())
            }
        }
    }
}

/// Some of the bytes of a contiguous tensor.
fn bytes(whole: &Tensor, range: &Range<usize>) -> Result<Tensor> {
    let first = whole.data_ptr() as Address - whole.storage().address() + range.start;
    let layout = Layout::contiguous(&[range.len()], DType::UInt8)?;
    Ok(Tensor::new(whole.storage().clone(), first, layout)?.with_read_only(whole.is_read_only()))
}

impl Drop for Foreign {
    fn drop(&mut self) {
        if let Memory::Borrowed(device, address) = self.memory
            && let Ok(driver) = device.driver()
        {
            // SAFETY: it was borrowed once, and every copy has been waited for.
            unsafe { driver.give_back(device.index(), address) }
        }
    }
}
