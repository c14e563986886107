//! Pinning an arena's host blocks, so that a device uploads straight from them.
//!
//! What is pinned is a second mapping of the block's pages. Blocks share pages with their
//! neighbours, and a driver refuses both a page that is pinned twice and a copy that runs from one
//! pinned range into another. Pinning is slow and blocks are reused, so the mappings are kept.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rustix::mm::MapFlags;
use tensorferry_core::host::unmap_pages;
use tensorferry_core::process::{PerProcess, locked};
use tensorferry_core::{Address, Device, Result};

use super::Member;

const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Pinned {
    member: usize,
    pub device: Device,
    /// Offsets in the arena's file.
    pub pages: Range<usize>,
    pub address: Address,
    /// The driver keeps the pages that it was given, so any later trim may have made them stale.
    trims: u64,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: no tensor is over the mapping, and the device has finished with those that were.
        unsafe {
            if let Ok(driver) = self.device.driver() {
                driver.unpin(self.device.index(), self.address, self.pages.len());
            }
            unmap_pages(self.address, self.pages.len());
        }
    }
}

/// Each with the time of its last use.
type Kept = Vec<(Arc<Pinned>, Instant)>;

fn kept() -> MutexGuard<'static, Kept> {
    static KEPT: PerProcess<Mutex<Kept>> = PerProcess::new();
    locked(KEPT.get())
}

impl Member {
    /// The caller holds a block in each of the pages, so none of them is being trimmed.
    pub fn pin(self: &Arc<Self>, device: Device, pages: Range<usize>) -> Result<Arc<Pinned>> {
        let (driver, trims) = (device.driver()?, self.region.read_mostly().trims.get());
        let serves = |it: &Pinned| {
            (it.member, it.device, it.trims) == (self.key(), device, trims)
                && (it.pages.start <= pages.start && pages.end <= it.pages.end)
        };
        if let Some((pinned, used)) = kept().iter_mut().find(|(it, _)| serves(it)) {
            *used = Instant::now();
            return Ok(pinned.clone());
        }
        let len = pages.len();
        let address = self.region.map_again(pages.start, len, MapFlags::SHARED)?;
        // SAFETY: the mapping is ours alone, and stays for as long as it is pinned.
        unsafe {
            driver.pin(device.index(), address, len).inspect_err(|_| unmap_pages(address, len))
        }?;
        let pinned = Arc::new(Pinned { member: self.key(), device, pages, address, trims });
        kept().push((pinned.clone(), Instant::now()));
        self.start_janitor();
        Ok(pinned)
    }

    /// Unpins, off this thread, what is stale or has not been used lately; or all of it.
    pub fn unpin(&self, all: bool) {
        let trims = self.region.read_mostly().trims.get();
        let is_unwanted = |(it, used): &mut (Arc<Pinned>, Instant)| {
            it.member == self.key() && (all || it.trims != trims || used.elapsed() > IDLE_TIMEOUT)
        };
        let unwanted: Vec<_> = kept().extract_if(.., is_unwanted).collect();
        // A view keeps its pin until its streams have passed, so the device need not be waited for.
        unwanted.into_iter().for_each(|(pinned, _)| pinned.device.drop_in_background(pinned));
    }
}
