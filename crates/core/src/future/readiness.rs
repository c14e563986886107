//! The device side of a future: where in each stream its tensors are ready.

use std::sync::Arc;

use crate::{Abilities, Device, Error, Event, Result, Storage, Stream, StreamGuard, Tensor};

/// The devices that a future is limited to, without the host, which is always allowed.
pub fn check_devices(devices: &[Device]) -> Result<Vec<Device>> {
    let mut devices: Vec<_> = devices.iter().copied().filter(|it| !it.is_host()).collect();
    devices.sort_unstable();
    devices.dedup();
    if devices.iter().any(|it| it.device_type() != devices[0].device_type()) {
        return Err(Error::Invalid(format!("a future's devices must be of one type: {devices:?}")));
    }
    Ok(devices)
}

/// Events after which some storages are ready.
///
/// Its methods take the current streams of other libraries as `also`, and treat them as they treat
/// ours.
#[derive(Default)]
pub struct Readiness {
    events: Vec<Event>,
    storages: Vec<Arc<Storage>>,
}

impl Readiness {
    /// Notes where the current stream of each device that `tensors` use stands. Unless `allowed`
    /// is empty, those devices must be in it.
    pub fn capture(allowed: &[Device], tensors: &[Tensor], also: &[Stream]) -> Result<Self> {
        let mut this = Self::default();
        for tensor in tensors.iter().filter(|it| !it.device().is_host()) {
            let device = tensor.device();
            if !allowed.is_empty() && !allowed.contains(&device) {
                return Err(Error::Device(format!(
                    "the future's value has {tensor:?}, but its devices are {allowed:?}"
                )));
            }
            if !device.can(Abilities::STREAMS) {
                continue;
            }
            if this.events.iter().all(|event| event.device() != device) {
                for stream in device.current_streams(also) {
                    this.events.push(stream.record_event()?);
                }
            }
            this.storages.push(tensor.storage().clone());
        }
        Ok(this)
    }

    /// The devices that have something to wait for.
    pub fn devices(&self) -> Vec<Device> {
        let mut devices: Vec<_> = self.events.iter().map(Event::device).collect();
        devices.dedup();
        devices
    }

    /// Makes the current streams wait for the events, and records the storages on them.
    pub fn order(&self, also: &[Stream]) -> Result<()> {
        for stream in self.devices().into_iter().flat_map(|it| it.current_streams(also)) {
            let mut events = self.events.iter().filter(|it| it.device() == stream.device());
            events.try_for_each(|event| stream.wait_event(event))?;
            let storages = self.storages.iter().filter(|it| it.device() == stream.device());
            storages.for_each(|storage| storage.record_stream(&stream));
        }
        Ok(())
    }

    /// Makes fresh streams current, on `allowed` or else on the devices that are used, and orders
    /// them. They stay current until the guards are dropped.
    pub fn enter(&self, allowed: &[Device]) -> Result<Vec<StreamGuard>> {
        let devices = if allowed.is_empty() { self.devices() } else { allowed.to_vec() };
        let fresh = |device: Device| Ok(device.pool_stream()?.guard_stream_only());
        let guards = devices.into_iter().map(fresh).collect::<Result<_>>()?;
        self.order(&[]).map(|()| guards)
    }
}
