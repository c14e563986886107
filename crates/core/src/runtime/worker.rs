//! A backend as a helper process sees it: a snapshot, and no driver.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::{DeviceType, Error, Properties, Result};

#[derive(Default)]
pub(crate) struct WorkerState {
    /// One more than the device that was chosen through the view, or zero.
    chosen: AtomicU32,
    adopted: OnceLock<Vec<Properties>>,
    /// The device that any thread last had current.
    pub latest: AtomicU32,
}

impl WorkerState {
    pub fn sync_with_thread(&self) {
        self.chosen.store(0, Relaxed);
    }
}

/// Answers questions about devices from a snapshot, for processes that must not touch the driver.
///
/// A process takes the snapshot when it first calls the driver, or first asks this view without
/// having one. A forked child has its parent's; any other [`adopt`](Self::adopt)s it.
#[derive(Clone, Copy)]
pub struct Worker(DeviceType);

impl DeviceType {
    /// The view for helper processes.
    pub fn worker(self) -> Worker {
        Worker(self)
    }
}

impl Worker {
    fn state(self) -> &'static WorkerState {
        &self.0.0.worker
    }

    fn all(self) -> Result<&'static [Properties]> {
        self.state().adopted.get().map_or_else(|| self.0.all_properties(), |all| Ok(all))
    }

    /// Chooses the device that the view calls current, in every thread, until the real current
    /// device is next set. The driver is not told.
    pub fn set_device(self, index: u32) -> Result<()> {
        self.properties(index)?;
        self.state().chosen.store(index + 1, Relaxed);
        Ok(())
    }

    /// The device that was chosen through this view, or else the thread's last current one.
    pub fn current_device(self) -> u32 {
        self.known_current_device().unwrap_or(0)
    }

    fn known_current_device(self) -> Option<u32> {
        let chosen = self.state().chosen.load(Relaxed).checked_sub(1);
        chosen.or_else(|| {
            if self.0.has_started() {
                // This notices a device that was set through the vendor's own runtime.
                self.0.current_device().ok()?;
            }
            Some(self.0.last_current_device()?.index())
        })
    }

    /// What the snapshot says of a device.
    pub fn properties(self, index: u32) -> Result<&'static Properties> {
        let all = self.all()?;
        all.get(index as usize).ok_or_else(|| self.0.no_such(index, all.len()))
    }

    /// The snapshot and the current device, for a child that is not forked. `None` if no snapshot
    /// has been taken.
    pub fn snapshot(self) -> Option<Vec<u8>> {
        let all = self.state().adopted.get().map(Vec::as_slice).or(self.0.known_properties())?;
        // Pools pickle their tasks on a thread of their own, which never chose a device.
        let current = self.known_current_device().unwrap_or(self.state().latest.load(Relaxed));
        postcard::to_stdvec(&(current, all)).ok()
    }

    /// Answers from now on as the process did that gave this [`snapshot`](Self::snapshot).
    pub fn adopt(self, snapshot: &[u8]) -> Result<()> {
        let (current, all) = postcard::from_bytes::<(u32, Vec<Properties>)>(snapshot)
            .ok()
            .filter(|(current, all)| (*current as usize) < all.len())
            .ok_or_else(|| Error::Invalid(format!("not a snapshot of {}", self.0)))?;
        self.state().adopted.get_or_init(|| all);
        self.set_device(current)
    }
}
