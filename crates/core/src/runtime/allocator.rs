//! The caching allocator, for memory that is private to a process.
//!
//! A freed block goes back to the stream that it was allocated on, which may reuse it at once:
//! whatever still uses it there comes first. Other streams take it only when that one is idle.
//! Sizes are rounded up by at most an eighth, so that blocks fit again without being split.

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::process::{generation, locked};
use crate::{Abilities, Address, Device, Error, Result, Storage, Stream, Wait, host, size};

const MIN_BLOCK_LEN: usize = 512;

/// The host has other uses for its memory, so no cache of it, pinned or not, keeps more than this.
const MAX_CACHED_ON_HOST: u64 = 256 << 20;

/// What a device's caching allocator has done in this process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// Blocks that tensors have, or that streams may still be using.
    pub allocated_bytes: u64,
    /// Those, and the blocks that are cached.
    pub reserved_bytes: u64,
    /// The most that was ever allocated.
    pub peak_allocated_bytes: u64,
    /// Allocations that were served from the cache.
    pub hits: u64,
    /// Allocations that were served by the backend.
    pub misses: u64,
    /// How often memory ran out and the cache was emptied to try again.
    pub retries: u64,
}

#[derive(Default)]
pub(crate) struct Cache {
    /// By length. A block with no stream is free for any.
    blocks: BTreeMap<usize, Vec<(Address, Option<Stream>)>>,
    stats: MemoryStats,
}

#[derive(Clone, Copy)]
enum Source {
    Device(Device),
    /// Host memory that is pinned for the device.
    Pinned(Device),
}

pub(crate) struct Allocation {
    source: Source,
    address: Address,
    len: usize,
    stream: Option<Stream>,
    generation: u32,
}

impl Allocation {
    pub fn returns_to(&self, stream: &Stream) -> bool {
        self.stream.as_ref() == Some(stream)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.generation == generation() {
            let mut cache = locked(self.source.cache());
            cache.stats.allocated_bytes -= self.len as u64;
            let cached = cache.stats.reserved_bytes - cache.stats.allocated_bytes;
            if !self.source.is_host_memory() || cached <= MAX_CACHED_ON_HOST {
                return cache
                    .blocks
                    .entry(self.len)
                    .or_default()
                    .push((self.address, self.stream.take()));
            }
            cache.stats.reserved_bytes -= self.len as u64;
        }
        // SAFETY: the block is the host's and its storage is gone, or else we are a forked child
        // and the driver is not called.
        unsafe { self.source.free(self.address, self.len) }
    }
}

impl Source {
    fn device(self) -> Device {
        let (Self::Device(device) | Self::Pinned(device)) = self;
        device
    }

    fn is_host_memory(self) -> bool {
        matches!(self, Self::Pinned(_)) || self.device().is_host()
    }

    fn cache(self) -> &'static Mutex<Cache> {
        match self {
            Self::Device(device) => device.0.memory.get(),
            Self::Pinned(device) => device.0.pinned.get(),
        }
    }

    fn obtain(self, len: usize) -> Result<Address> {
        let (driver, index) = (self.device().driver()?, self.device().index());
        if let Self::Device(device) = self {
            return match driver.allocate(index, len)? {
                0 => Err(Error::Device(format!("{device} answered an allocation with null"))),
                address => Ok(address),
            };
        }
        let address = host::map_pages(len)?;
        // SAFETY: the pages are ours, and are unmapped only after they are unpinned.
        unsafe {
            driver.pin(index, address, len).inspect_err(|_| host::unmap_pages(address, len))?;
        }
        Ok(address)
    }

    /// # Safety
    /// The block came from [`Self::obtain`], and nothing uses it.
    unsafe fn free(self, address: Address, len: usize) {
        let (Ok(driver), index) = (self.device().driver(), self.device().index()) else { return };
        // SAFETY: the caller gives the block up.
        unsafe {
            let Self::Pinned(_) = self else { return driver.free(index, address, len) };
            driver.unpin(index, address, len);
            host::unmap_pages(address, len);
        }
    }

    fn allocate(self, wanted: usize, stream: Option<Stream>) -> Result<Allocation> {
        self.device().driver()?;
        let least = match self {
            Self::Device(_) => MIN_BLOCK_LEN,
            Self::Pinned(_) => rustix::param::page_size(),
        };
        let rounded = wanted.next_multiple_of((wanted.next_power_of_two() / 16).max(least));
        let (address, len, is_hit) = match self.reuse(rounded, stream.as_ref()) {
            Some(address) => (address, rounded, true),
            None => match self.obtain(rounded) {
                Err(Error::OutOfMemory(_)) => self.retry(wanted.next_multiple_of(least))?,
                address => (address?, rounded, false),
            },
        };
        let stats = &mut locked(self.cache()).stats;
        stats.allocated_bytes += len as u64;
        stats.peak_allocated_bytes = stats.peak_allocated_bytes.max(stats.allocated_bytes);
        stats.hits += u64::from(is_hit);
        stats.misses += u64::from(!is_hit);
        stats.reserved_bytes += if is_hit { 0 } else { len as u64 };
        Ok(Allocation { source: self, address, len, stream, generation: generation() })
    }

    fn reuse(self, len: usize, stream: Option<&Stream>) -> Option<Address> {
        let (address, other) = {
            let mut cache = locked(self.cache());
            let blocks = cache.blocks.get_mut(&len).filter(|blocks| !blocks.is_empty())?;
            let ready = blocks.iter().rposition(|(_, it)| it.is_none() || it.as_ref() == stream);
            // Failing that, the oldest is the likeliest to be idle.
            blocks.remove(ready.unwrap_or(0))
        };
        let is_idle = |it: &Stream| !it.is_capturing() && it.query().is_ok_and(|done| done);
        if other.as_ref().is_none_or(|it| Some(it) == stream || is_idle(it)) {
            return Some(address);
        }
        locked(self.cache()).blocks.entry(len).or_default().push((address, other));
        None
    }

    #[cold]
    fn retry(self, len: usize) -> Result<(Address, usize, bool)> {
        let device = self.device();
        device.empty_cache()?;
        locked(self.cache()).stats.retries += 1;
        self.obtain(len).map(|address| (address, len, false)).map_err(|error| match error {
            Error::OutOfMemory(reason) => Error::OutOfMemory(format!(
                "{device} is out of memory: {} asked, with {} in this process's own tensors \
                 ({reason}); drop tensors",
                size(len as u64),
                size(locked(self.cache()).stats.allocated_bytes),
            )),
            other => other,
        })
    }
}

impl Device {
    /// What the caching allocator has done for this device, in this process.
    pub fn memory_stats(self) -> MemoryStats {
        locked(self.0.memory.get()).stats
    }

    /// Waits for the device, and gives it back every block that no tensor has.
    pub fn empty_cache(self) -> Result<()> {
        self.synchronize()?;
        self.settle(Wait::at_most(Duration::from_secs(1)))?;
        for source in [Source::Device(self), Source::Pinned(self)] {
            let blocks = mem::take(&mut locked(source.cache()).blocks);
            for (len, blocks) in blocks {
                for (address, stream) in blocks {
                    // It may have been freed since the device was waited for.
                    let _ = stream.map(|stream| stream.synchronize());
                    // SAFETY: no tensor has the block, and its stream has passed.
                    unsafe { source.free(address, len) };
                    locked(source.cache()).stats.reserved_bytes -= len as u64;
                }
            }
        }
        Ok(())
    }
}

impl Storage {
    /// Allocates `len` bytes for use on a stream.
    pub fn allocate(stream: &Stream, len: usize) -> Result<Arc<Self>> {
        let device = stream.device();
        if len == 0 {
            return Ok(Self::empty(device));
        }
        // The cache must not keep somebody else's stream, so that one is recorded like any other.
        let home = (device.can(Abilities::STREAMS) && stream.is_ours()).then(|| stream.clone());
        let allocation = Source::Device(device).allocate(len, home)?;
        // SAFETY: the block is reused only after the allocation is dropped.
        let storage = unsafe { Self::wrap(device, allocation.address, len, allocation) };
        storage.record_stream(stream);
        Ok(storage)
    }

    /// Allocates `len` bytes of the host that `device` copies to and from in stream order.
    pub fn allocate_pinned(device: Device, len: usize) -> Result<Arc<Self>> {
        if len == 0 || !device.can(Abilities::PINNING) {
            return Self::allocate(&Device::cpu().default_stream(), len);
        }
        let allocation = Source::Pinned(device).allocate(len, None)?;
        // SAFETY: the block is reused only after the allocation is dropped.
        Ok(unsafe { Self::wrap(Device::cpu(), allocation.address, len, allocation) })
    }

    /// The device that this is pinned host memory of, if it came from the allocator.
    pub fn pinned_for(&self) -> Option<Device> {
        match self.owner::<Allocation>()?.source {
            Source::Pinned(device) => Some(device),
            Source::Device(_) => None,
        }
    }
}
