//! Events, which mark a position in a stream.

use std::fmt;
use std::sync::Mutex;
use std::time::Instant;

use crate::process::locked;
use crate::{Abilities, Device, Error, RawEvent, Result, Stream};

/// Stands for the work that a stream had when the event was last recorded. One that was never
/// recorded stands for none.
pub struct Event {
    device: Device,
    /// `None` on a device without streams, where the host's clock does.
    raw: Option<RawEvent>,
    timing: bool,
    recorded_at: Mutex<Option<Instant>>,
}

impl Event {
    /// An event for ordering.
    pub fn new(device: Device) -> Result<Self> {
        Self::create(device, false)
    }

    /// An event for [`elapsed_time`](Self::elapsed_time) too.
    pub fn with_timing(device: Device) -> Result<Self> {
        if device.can(Abilities::STREAMS) && !device.can(Abilities::TIMING) {
            return Err(Error::Device(format!("{device} cannot time its events")));
        }
        Self::create(device, true)
    }

    fn create(device: Device, timing: bool) -> Result<Self> {
        let driver = device.driver()?;
        let create = || driver.create_event(device.index(), timing);
        let raw = device.can(Abilities::STREAMS).then(create).transpose()?;
        Ok(Self { device, raw, timing, recorded_at: Mutex::new(None) })
    }

    /// The device whose streams it can be recorded on.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Makes it stand for the work that `stream` has now. Waits that were made earlier stay as
    /// they are.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        let (device, driver) = (self.device, self.device.driver()?);
        if stream.device() != device {
            let text = format!("cannot record an event of {device} on {stream:?}");
            return Err(Error::Invalid(text));
        }
        if let Some(raw) = self.raw {
            // SAFETY: the handles keep both, and they are of one device.
            unsafe { driver.record_event(device.index(), stream.raw(), raw) }?;
        }
        *locked(&self.recorded_at) = Some(Instant::now());
        Ok(())
    }

    /// The backend's handle, if there is anything to wait for.
    pub(crate) fn recorded(&self) -> Option<RawEvent> {
        self.raw.filter(|_| locked(&self.recorded_at).is_some())
    }

    /// Whether its work has finished.
    pub fn query(&self) -> Result<bool> {
        let (driver, index) = (self.device.driver()?, self.device.index());
        // SAFETY: the event lives, and was recorded.
        let query = |raw| unsafe { driver.query_event(index, raw) };
        self.device.unless_tainted(self.recorded().map_or(Ok(true), query)?)
    }

    /// Blocks until its work has finished.
    pub fn synchronize(&self) -> Result<()> {
        let (driver, index) = (self.device.driver()?, self.device.index());
        // SAFETY: the event lives, and was recorded.
        self.recorded().map_or(Ok(()), |raw| unsafe { driver.synchronize_event(index, raw) })?;
        self.device.check_untainted()
    }

    /// The milliseconds from this event to `end`. Both were made for timing, and have finished.
    pub fn elapsed_time(&self, end: &Self) -> Result<f64> {
        let refuse = |reason| Err(Error::Invalid(format!("cannot time events {reason}")));
        if self.device != end.device {
            return refuse("of two devices");
        }
        if !(self.timing && end.timing) {
            return refuse("that were not made for timing");
        }
        if !(self.query()? && end.query()?) {
            return refuse("that have not finished; synchronize them first");
        }
        let [Some(from), Some(to)] = [self, end].map(|it| *locked(&it.recorded_at)) else {
            return refuse("that were not recorded");
        };
        match self.raw.zip(end.raw) {
            // SAFETY: both events live, are for timing, and have finished.
            Some((start, end)) => unsafe {
                self.device.driver()?.elapsed_time(self.device.index(), start, end)
            },
            // One of the two differences is zero.
            None => Ok(((to - from).as_secs_f64() - (from - to).as_secs_f64()) * 1e3),
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let (Some(raw), Ok(driver)) = (self.raw, self.device.driver()) {
            // SAFETY: this was the only handle.
            unsafe { driver.destroy_event(self.device.index(), raw) }
        }
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event(device={})", self.device)
    }
}
