//! Memory that somebody else allocated.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Mutex;

use crate::{Abilities, Address, DType, Device, Error, Layout, Result, Tensor, registered};

/// The device that has the byte at `address`: the host, unless a backend claims it.
pub fn device_of(address: Address) -> Result<Device> {
    for kind in registered().filter(|it| it.abilities().contains(Abilities::POINTER_LOOKUP)) {
        match kind.check_not_forked() {
            Ok(()) => {
                if let Some(index) = kind.backend().device_of(address) {
                    return kind.device(index);
                }
            }
            // The backend cannot be asked, but what the host can read is safe to call the host's.
            Err(_) if is_readable(address) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(Device::cpu())
}

fn is_readable(address: Address) -> bool {
    io::pipe().is_ok_and(|(_reader, writer)| {
        // SAFETY: the kernel reads the byte, and answers a bad address with an error.
        unsafe { libc::write(writer.as_raw_fd(), address as *const _, 1) == 1 }
    })
}

/// Calls a function when it is dropped.
struct Deleter(Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl Drop for Deleter {
    fn drop(&mut self) {
        if let Ok(Some(deleter)) = self.0.get_mut().map(Option::take) {
            deleter();
        }
    }
}

impl Tensor {
    /// Wraps foreign memory, whose first element is at `address`, with no copy. `strides` count
    /// elements, and are row-major if there are none. With no `device`, the backends are asked.
    ///
    /// `deleter` is called once, on any thread, after the last view is dropped and every stream
    /// that was recorded on it has passed. If this call fails, it is not called.
    ///
    /// # Safety
    /// Every element is valid until then.
    pub unsafe fn from_blob(
        address: Address,
        shape: &[usize],
        dtype: DType,
        strides: Option<&[isize]>,
        device: Option<Device>,
        deleter: impl FnOnce() + Send + 'static,
    ) -> Result<Self> {
        let layout = match strides {
            Some(strides) => Layout::strided(shape, strides, dtype)?,
            None => Layout::contiguous(shape, dtype)?,
        };
        let device = locate(address, &layout, device)?;
        let owner = Deleter(Mutex::new(Some(Box::new(deleter))));
        // SAFETY: the caller vouches for the elements until the deleter is called.
        Ok(unsafe { Self::wrap(device, address, layout, owner) })
    }
}

fn locate(address: Address, layout: &Layout, stated: Option<Device>) -> Result<Device> {
    let span = layout.span();
    if span.is_empty() {
        return stated.map_or_else(|| device_of(address), Ok);
    }
    let lowest = address.checked_add_signed(span.start).filter(|&lowest| lowest != 0);
    let (Some(lowest), Some(highest)) = (lowest, address.checked_add_signed(span.end - 1)) else {
        let shape = layout.shape();
        return Err(Error::Invalid(format!("shape {shape:?} cannot lie at address {address:#x}")));
    };
    if let Some(stated) = stated.filter(|it| !it.is_host() && !it.can(Abilities::POINTER_LOOKUP)) {
        return Ok(stated);
    }
    let found = device_of(address)?;
    if let Some(stated) = stated.filter(|&stated| stated != found) {
        // A backend that cannot start claims nothing, and that is the fault to report.
        stated.properties()?;
        let text = format!("address {address:#x} is memory of {found}, not of {stated}");
        return Err(Error::Device(text));
    }
    if !found.is_host() && (device_of(lowest)? != found || device_of(highest)? != found) {
        return Err(Error::Invalid(format!(
            "shape {:?} at address {address:#x} reaches outside the memory of {found}",
            layout.shape()
        )));
    }
    Ok(found)
}
