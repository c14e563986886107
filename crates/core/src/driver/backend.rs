//! The trait that a kind of device implements.

use std::os::fd::{BorrowedFd, OwnedFd};

use serde::{Deserialize, Serialize};
use tensorferry_abi::TF_LOAN_BYTES;

use crate::{Error, Result};

/// A place in a device's memory, or in the host's; only the host's can be dereferenced. Adding a
/// number of bytes moves within an allocation. Never zero.
pub type Address = usize;

/// A stream, by the handle that the vendor's own runtime uses. Zero is a device's default stream.
pub type RawStream = usize;

/// An event, by whatever number its backend likes.
pub type RawEvent = usize;

/// Work for the host. It is told whether the stream's earlier work finished.
pub type Callback = Box<dyn FnOnce(Result<()>) + Send>;

bitflags::bitflags! {
    /// The optional parts of [`Backend`]. Each method says which one it belongs to.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Abilities: u32 {
        /// Streams, events and callbacks. Without them, every copy is done when its call returns.
        const STREAMS = 1;
        /// The time between two events.
        const TIMING = 1 << 1;
        /// Telling whose a pointer is. Without it, `from_blob` must be told the device.
        const POINTER_LOOKUP = 1 << 2;
        /// Copying many rows in one call.
        const ROW_COPIES = 1 << 3;
        /// Copies and waits between devices. Without them, both go through the host.
        const PEER_ACCESS = 1 << 4;
        /// Memory that other processes can map. Without it, tensors travel through the host.
        const SHARING = 1 << 5;
        /// Exporting memory that somebody else allocated.
        const LENDING = 1 << 6;
        /// Preparing host memory for direct copies.
        const PINNING = 1 << 7;
    }
}

impl Abilities {
    /// The abilities of a backend that has just some methods. Each group must be whole.
    #[doc(hidden)]
    pub fn of(has: impl Fn(&str) -> bool) -> Result<Self> {
        let lacks = |group: &'static str| group.split_whitespace().find(|method| !has(method));
        if let Some(method) = lacks("device_count properties allocate free copy") {
            return Err(Error::Device(format!("it lacks {method}, which is required")));
        }
        let streams = "create_stream destroy_stream query_stream synchronize_stream synchronize
            launch_callback create_event destroy_event record_event wait_event query_event
            synchronize_event";
        let mut abilities = Self::empty();
        for (ability, group) in [
            (Self::STREAMS, streams),
            (Self::TIMING, "elapsed_time"),
            (Self::POINTER_LOOKUP, "device_of"),
            (Self::ROW_COPIES, "copy_rows"),
            (Self::PEER_ACCESS, "copy_peer"),
            (Self::SHARING, "create_segment map_segment unmap_segment"),
            (Self::LENDING, "lend borrow give_back"),
            (Self::PINNING, "pin unpin"),
        ] {
            match (group.split_whitespace().find(|method| has(method)), lacks(group)) {
                (Some(one), Some(other)) => {
                    return Err(Error::Device(format!("it has {one} but lacks {other}")));
                }
                (one, _) => abilities.set(ability, one.is_some()),
            }
        }
        Ok(abilities)
    }
}

/// What there is to know about one device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Properties {
    /// For people.
    pub name: String,
    /// The same in every process that sees this device, and different for each device.
    pub uuid: [u8; 16],
    /// In bytes.
    pub total_memory: u64,
    /// Major and minor, or zeroes.
    pub compute_capability: (u32, u32),
    /// The number of compute units, or zero.
    pub multi_processor_count: u32,
    /// Segments are multiples of this many bytes. Zero allows any multiple of the host's page.
    pub segment_granularity: usize,
    /// Whether the host's processor emulates it. The server uses such a device only when asked to.
    pub is_software: bool,
}

impl Properties {
    /// The other fields start as zero.
    pub fn new(name: impl Into<String>, uuid: [u8; 16], total_memory: u64) -> Self {
        Self {
            name: name.into(),
            uuid,
            total_memory,
            compute_capability: (0, 0),
            multi_processor_count: 0,
            segment_granularity: 0,
            is_software: false,
        }
    }
}

/// Where a copy reads and writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the host to the device.
    Upload,
    /// From the device to the host.
    Download,
    /// Both ranges are on the device.
    Within,
}

/// One run of bytes to copy. The two ranges do not overlap, and `len` is not zero.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// The first byte to write.
    pub to: Address,
    /// The first byte to read.
    pub from: Address,
    /// The number of bytes.
    pub len: usize,
    /// Which of the two is on the device.
    pub direction: Direction,
}

/// Repeats a [`Transfer`] at even steps. Neither pitch is less than the transfer's `len`.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    /// The number of rows.
    pub count: usize,
    /// Bytes from one written row to the next.
    pub to_pitch: usize,
    /// Bytes from one read row to the next.
    pub from_pitch: usize,
}

impl Rows {
    /// The transfer of each row, given that of the first.
    pub fn each(self, first: Transfer) -> impl Iterator<Item = Transfer> {
        (0..self.count).map(move |row| Transfer {
            to: first.to + row * self.to_pitch,
            from: first.from + row * self.from_pitch,
            ..first
        })
    }
}

/// Names a whole allocation to other processes, and no later one at the same address.
pub type LoanHandle = [u8; TF_LOAN_BYTES];

/// What another process needs to reach memory that tensorferry did not allocate.
#[derive(Clone, Copy, Debug)]
pub struct Loan {
    /// The allocation.
    pub handle: LoanHandle,
    /// Bytes from its start to the memory that was lent.
    pub offset: usize,
}

/// One kind of device. Devices are numbered from zero. Six methods are required; the others belong
/// to [`Abilities`], and are called only if those are declared.
///
/// A backend does not validate, and is never called in a child that was forked after its driver
/// had started. `tensorferry check-plugin` tests what is asked here.
///
/// # Safety
/// The one rule for callers of the `unsafe` methods: each address, stream and event came from this
/// backend for that device (or, if it is the host's, is valid), and stays so until the work that
/// uses it is finished. Nothing uses what is being freed, unmapped, given back or unpinned.
#[expect(unused_variables, clippy::missing_safety_doc)]
pub trait Backend: Send + Sync + 'static {
    /// The device type, as in `"name:0"`: a lower-case letter, then up to 30 of those, digits or
    /// underscores.
    fn name(&self) -> &str;

    /// The optional parts that are implemented. It does not start the driver.
    fn abilities(&self) -> Abilities {
        Abilities::empty()
    }

    /// The `DLDeviceType`. By default it is the one for extensions.
    fn dlpack_device_type(&self) -> u32 {
        12
    }

    /// The device type's name in torch, if it has one.
    fn torch_name(&self) -> Option<&str> {
        None
    }

    /// Fails, saying why, if the backend cannot be used. It creates no context, and a child that
    /// is forked afterwards can still use the devices.
    fn device_count(&self) -> Result<u32>;

    /// Describes a device.
    fn properties(&self, device: u32) -> Result<Properties>;

    /// Allocates `len` bytes, not zero, aligned to at least 64. After [`Error::OutOfMemory`], what
    /// is cached is freed and the call is tried again.
    fn allocate(&self, device: u32, len: usize) -> Result<Address>;

    /// Frees a whole allocation.
    unsafe fn free(&self, device: u32, address: Address, len: usize);

    /// Copies after the stream's earlier work; with no streams, before it returns.
    unsafe fn copy(&self, device: u32, stream: RawStream, transfer: Transfer) -> Result<()>;

    /// Makes a device the calling thread's current one in the vendor's own runtime.
    fn set_device(&self, device: u32) -> Result<()> {
        Ok(())
    }

    /// The calling thread's current device in the vendor's own runtime, if it has one. It does not
    /// start the driver.
    fn current_device(&self) -> Option<u32> {
        None
    }

    /// `POINTER_LOOKUP`. The device that has this byte. It does not start the driver.
    fn device_of(&self, address: Address) -> Option<u32> {
        None
    }

    /// `ROW_COPIES`. Like [`copy`](Self::copy), for several rows at once.
    unsafe fn copy_rows(
        &self,
        device: u32,
        stream: RawStream,
        transfer: Transfer,
        rows: Rows,
    ) -> Result<()> {
        Err(missing(self.name(), "copy_rows"))
    }

    /// `PEER_ACCESS`. Like [`copy`](Self::copy), reading from the device `source`. With this
    /// ability, [`wait_event`](Self::wait_event) also takes the events of other devices.
    unsafe fn copy_peer(
        &self,
        device: u32,
        stream: RawStream,
        source: u32,
        transfer: Transfer,
    ) -> Result<()> {
        Err(missing(self.name(), "copy_peer"))
    }

    /// `STREAMS`. Makes a stream, whose handle is not zero.
    fn create_stream(&self, device: u32) -> Result<RawStream> {
        Err(missing(self.name(), "create_stream"))
    }

    /// `STREAMS`. Does not block: the stream's pending work still runs.
    unsafe fn destroy_stream(&self, device: u32, stream: RawStream) {}

    /// `STREAMS`. Whether all of a stream's work has finished. Does not block.
    unsafe fn query_stream(&self, device: u32, stream: RawStream) -> Result<bool> {
        Err(missing(self.name(), "query_stream"))
    }

    /// `STREAMS`. Blocks until the work that a stream has now is finished.
    unsafe fn synchronize_stream(&self, device: u32, stream: RawStream) -> Result<()> {
        Err(missing(self.name(), "synchronize_stream"))
    }

    /// `STREAMS`. Waits for every stream of this process on the device, whoever made it.
    fn synchronize(&self, device: u32) -> Result<()> {
        Err(missing(self.name(), "synchronize"))
    }

    /// `STREAMS`. Calls `callback` on any thread, after the stream's earlier work and before its
    /// later work: exactly once, even if the device fails, unless this call fails. The callback
    /// does not call this backend.
    unsafe fn launch_callback(
        &self,
        device: u32,
        stream: RawStream,
        callback: Callback,
    ) -> Result<()> {
        Err(missing(self.name(), "launch_callback"))
    }

    /// Whether streams can capture graphs, which a wait for the whole device would ruin.
    #[doc(hidden)]
    fn has_graphs(&self) -> bool {
        false
    }

    /// Whether a stream is capturing one. Asking harms no capture.
    #[doc(hidden)]
    unsafe fn is_capturing(&self, device: u32, stream: RawStream) -> bool {
        false
    }

    /// `STREAMS`. Makes an event. It is recorded before it is waited for or asked about.
    fn create_event(&self, device: u32, timing: bool) -> Result<RawEvent> {
        Err(missing(self.name(), "create_event"))
    }

    /// `STREAMS`. Does not block: waits that are pending stay in force.
    unsafe fn destroy_event(&self, device: u32, event: RawEvent) {}

    /// `STREAMS`. Makes an event stand for the work that a stream of its device has now.
    unsafe fn record_event(&self, device: u32, stream: RawStream, event: RawEvent) -> Result<()> {
        Err(missing(self.name(), "record_event"))
    }

    /// `STREAMS`. Holds a stream's later work back until the work that the event stands for now is
    /// finished. Does not block.
    unsafe fn wait_event(&self, device: u32, stream: RawStream, event: RawEvent) -> Result<()> {
        Err(missing(self.name(), "wait_event"))
    }

    /// `STREAMS`. Whether an event's work has finished. Does not block.
    unsafe fn query_event(&self, device: u32, event: RawEvent) -> Result<bool> {
        Err(missing(self.name(), "query_event"))
    }

    /// `STREAMS`. Blocks until an event's work has finished.
    unsafe fn synchronize_event(&self, device: u32, event: RawEvent) -> Result<()> {
        Err(missing(self.name(), "synchronize_event"))
    }

    /// `TIMING`. The milliseconds between two finished events that were made for timing.
    unsafe fn elapsed_time(&self, device: u32, start: RawEvent, end: RawEvent) -> Result<f64> {
        Err(missing(self.name(), "elapsed_time"))
    }

    /// `SHARING`. Makes a segment: memory that lives while its descriptor or a mapping of it does,
    /// in any process. The descriptor is close-on-exec.
    fn create_segment(&self, device: u32, len: usize) -> Result<OwnedFd> {
        Err(missing(self.name(), "create_segment"))
    }

    /// `SHARING`. Maps a whole segment, aligned to at least 256. The caller may close the
    /// descriptor at once.
    fn map_segment(&self, device: u32, segment: BorrowedFd<'_>, len: usize) -> Result<Address> {
        Err(missing(self.name(), "map_segment"))
    }

    /// `SHARING`. Unmaps a whole segment.
    unsafe fn unmap_segment(&self, device: u32, address: Address, len: usize) {}

    /// `LENDING`. Exports memory that anyone in this process allocated, or says why it cannot be.
    unsafe fn lend(&self, device: u32, address: Address, len: usize) -> Result<Loan> {
        Err(missing(self.name(), "lend"))
    }

    /// `LENDING`. Maps the allocation that another process lent, and gives its start. It may be
    /// borrowed again before it is given back.
    fn borrow(&self, device: u32, handle: &LoanHandle) -> Result<Address> {
        Err(missing(self.name(), "borrow"))
    }

    /// The size of a borrowed allocation, for a lender whose word cannot be taken. Only a backend
    /// whose handles come from a server's clients needs it.
    #[doc(hidden)]
    fn borrowed_len(&self, device: u32, address: Address) -> Result<usize> {
        Err(missing(self.name(), "borrowed_len"))
    }

    /// `LENDING`. Undoes one [`borrow`](Self::borrow).
    unsafe fn give_back(&self, device: u32, address: Address) {}

    /// `PINNING`. Prepares whole pages of the host for direct copies. A backend with this ability
    /// may read host memory that is not pinned as early as the call to [`copy`](Self::copy).
    unsafe fn pin(&self, device: u32, address: Address, len: usize) -> Result<()> {
        Err(missing(self.name(), "pin"))
    }

    /// `PINNING`. Undoes one [`pin`](Self::pin).
    unsafe fn unpin(&self, device: u32, address: Address, len: usize) {}
}

pub(crate) fn missing(backend: &str, method: &str) -> Error {
    Error::Device(format!("the {backend} backend does not implement {method}"))
}
