//! Each thread's current devices and streams.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::Relaxed;

use crate::{Device, DeviceType, Result, Stream};

thread_local! {
    /// At most one of each type.
    static DEVICES: RefCell<Vec<Device>> = const { RefCell::new(Vec::new()) };
    /// At most one of each device.
    static STREAMS: RefCell<Vec<Stream>> = const { RefCell::new(Vec::new()) };
}

impl DeviceType {
    /// The calling thread's current device. It follows the vendor's own runtime where that has
    /// one, and is otherwise the first until another is set.
    pub fn current_device(self) -> Result<Device> {
        let vendors = self.check_not_forked().ok().and_then(|()| self.backend().current_device());
        match vendors {
            Some(index) => self.device(index).inspect(|&device| remember(device)),
            None => self.last_current_device().map_or_else(|| self.device(0), Ok),
        }
    }

    pub(crate) fn last_current_device(self) -> Option<Device> {
        let find = |all: &RefCell<Vec<Device>>| {
            all.borrow().iter().copied().find(|device| device.device_type() == self)
        };
        DEVICES.try_with(find).ok()?
    }
}

fn remember(device: Device) {
    device.device_type().0.worker.latest.store(device.index(), Relaxed);
    let _ = DEVICES.try_with(|all| {
        let mut all = all.borrow_mut();
        all.retain(|it| it.device_type() != device.device_type());
        all.push(device);
    });
}

impl Device {
    /// Makes this the calling thread's current device of its type.
    pub fn set_current(self) -> Result<()> {
        self.driver()?.set_device(self.index())?;
        remember(self);
        self.device_type().0.worker.sync_with_thread();
        Ok(())
    }

    /// Makes this the current device until the guard is dropped.
    pub fn guard(self) -> Result<DeviceGuard> {
        let previous = self.device_type().current_device()?;
        self.set_current()?;
        Ok(DeviceGuard { previous, _this_thread: PhantomData })
    }

    /// The calling thread's current stream on this device: the default one until another is set.
    pub fn current_stream(self) -> Stream {
        let find = |all: &RefCell<Vec<Stream>>| {
            all.borrow().iter().find(|stream| stream.device() == self).cloned()
        };
        STREAMS.try_with(find).ok().flatten().unwrap_or_else(|| self.default_stream())
    }

    /// Those of `also` that are on this device, then our own current stream; each once.
    #[doc(hidden)]
    pub fn current_streams(self, also: &[Stream]) -> Vec<Stream> {
        let mut streams = Vec::new();
        for stream in also.iter().cloned().chain([self.current_stream()]) {
            if stream.device() == self && !streams.contains(&stream) {
                streams.push(stream);
            }
        }
        streams
    }
}

impl Stream {
    /// Makes this the calling thread's current stream on its device, and that the current device.
    pub fn set_current(&self) -> Result<()> {
        self.device().set_current()?;
        self.exchange();
        Ok(())
    }

    /// Makes this stream and its device current until the guard is dropped.
    pub fn guard(&self) -> Result<StreamGuard> {
        let device = Some(self.device().guard()?);
        Ok(StreamGuard { previous: self.exchange(), _device: device })
    }

    /// Like [`Self::guard`], but leaves the current device as it is.
    pub(crate) fn guard_stream_only(&self) -> StreamGuard {
        StreamGuard { previous: self.exchange(), _device: None }
    }

    fn exchange(&self) -> Self {
        // Kept past the borrow below: dropping a stream may run anything.
        let previous = self.device().current_stream();
        let _ = STREAMS.try_with(|all| {
            let mut all = all.borrow_mut();
            all.retain(|it| it.device() != self.device());
            all.push(self.clone());
        });
        previous
    }
}

/// Puts the thread's previous device back when it is dropped.
#[must_use]
pub struct DeviceGuard {
    previous: Device,
    _this_thread: PhantomData<*const ()>,
}

impl Drop for DeviceGuard {
    fn drop(&mut self) {
        // A driver that fails here fails the caller's next call too.
        let _ = self.previous.set_current();
    }
}

/// Puts the thread's previous stream and device back when it is dropped.
#[must_use]
pub struct StreamGuard {
    previous: Stream,
    _device: Option<DeviceGuard>,
}

impl Drop for StreamGuard {
    fn drop(&mut self) {
        self.previous.exchange();
    }
}
