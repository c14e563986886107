//! Getting more of a device's memory into the arena. The driver is called with no lock.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

use tensorferry_core::process::{PerProcess, locked};
use tensorferry_core::{Abilities, Device, Error, Result, Wait};

use super::Member;
use crate::heap::{Heap, PoolId};
use crate::layout::{Identity, SEGMENT_SHIFT, page_size};

/// A new segment has at least this much, or a sixteenth of a small limit, and half of what its pool
/// has already: each costs every member a mapping, and an arena has room for only so many.
const MIN_SEGMENT_LEN: u64 = 32 << 20;

/// Whether a device's memory can be in an arena. A backend that shares may have a device that
/// cannot, so the driver is tried until it has once succeeded.
pub fn can_share(device: Device) -> bool {
    static SHARING_DEVICES: PerProcess<Mutex<Vec<Device>>> = PerProcess::new();
    if device.is_host() || !device.can(Abilities::SHARING) {
        return device.is_host();
    }
    if locked(SHARING_DEVICES.get()).contains(&device) {
        return true;
    }
    // Any other failure is the caller's to meet, and report.
    let (Ok(driver), Ok(unit)) = (device.driver(), unit_of(device)) else { return true };
    match driver.create_segment(device.index(), unit as usize) {
        Ok(_) => locked(SHARING_DEVICES.get()).push(device),
        Err(Error::Device(_)) => return false,
        Err(_) => {}
    }
    true
}

fn unit_of(device: Device) -> Result<u64> {
    Ok((device.properties()?.segment_granularity as u64).max(page_size()))
}

impl Member {
    /// Where a device's blocks come from. Unless the arena was given a limit, that of the pool is
    /// half the device's memory.
    pub fn pool_for(&self, device: Device, wait: Wait) -> Result<PoolId> {
        if device.is_host() {
            return Ok(PoolId::HOST);
        }
        let identity = device.driver().and_then(|_| Identity::of(device))?;
        let pool = match self.region.pool_of(&identity) {
            Some(pool) => pool,
            None => {
                let stated = self.region.read_mostly().stated_limit.get();
                let limit =
                    if stated == 0 { device.properties()?.total_memory / 2 } else { stated };
                self.lock(wait)?.open_pool(&identity, limit)?
            }
        };
        Ok(PoolId { index: pool, device: Some(device) })
    }

    /// Adds a segment of at least `least` bytes, and of `wanted` if it can. False if neither the
    /// limit nor the device allows it.
    pub fn grow(
        self: &Arc<Self>,
        (pool, device): (usize, Device),
        least: u64,
        wanted: u64,
        wait: Wait,
    ) -> Result<bool> {
        let heap = Heap::new(&self.region, pool)?;
        let unit = unit_of(device)?;
        let allowed = heap.allowance().min(1 << (SEGMENT_SHIFT - 1)) / unit * unit;
        if least > allowed {
            return Ok(false);
        }
        let usual = MIN_SEGMENT_LEN.min(heap.pool.limit.get() / 16);
        let ample = wanted.max(usual).max(heap.pool.reserved.get() / 2);
        let [least, ample] = [least, ample].map(|len| len.min(allowed).next_multiple_of(unit));
        let create =
            |len| Ok((device.driver()?.create_segment(device.index(), len as usize)?, len));
        let created = wait.run(|| match create(ample) {
            Err(Error::OutOfMemory(_)) => device.empty_cache().and_then(|()| create(least)),
            outcome => outcome,
        });
        let (descriptor, len) = match created {
            Err(Error::OutOfMemory(_)) => return Ok(false),
            outcome => outcome?,
        };
        self.start_janitor();
        let added = self.lock(wait)?.add_segment(pool, descriptor.as_fd(), len)?;
        // If another member took the allowance meanwhile, its segment may do.
        Ok(added || len > heap.allowance())
    }
}
