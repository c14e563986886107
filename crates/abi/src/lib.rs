//! The C interface between tensorferry and a device plug-in. `include/tensorferry.h` is generated
//! from this file; `cbindgen.toml` has its opening, with the rules that hold for every function.
//!
//! Within a major version, the table and [`TfProperties`] only grow at the end.

#![no_std]

use core::ffi::{c_char, c_int, c_void};

/// A plug-in of another major version is refused.
pub const TF_ABI_MAJOR: u32 = 1;
/// Rises when the table grows. Either side may be the newer.
pub const TF_ABI_MINOR: u32 = 0;

/// `TF_OK`, `TF_FAILED` or `TF_OUT_OF_MEMORY`.
pub type TfStatus = i32;
/// The call succeeded.
pub const TF_OK: TfStatus = 0;
/// The call failed, and its `TfError` says why.
pub const TF_FAILED: TfStatus = 1;
/// The device has no memory left. tensorferry frees what it has cached and tries again.
pub const TF_OUT_OF_MEMORY: TfStatus = 2;

/// Where a copy reads and writes.
pub type TfDirection = i32;
/// From the host to the device.
pub const TF_UPLOAD: TfDirection = 0;
/// From the device to the host.
pub const TF_DOWNLOAD: TfDirection = 1;
/// Both ranges are on the device.
pub const TF_WITHIN: TfDirection = 2;

/// The length of a loan's handle.
pub const TF_LOAN_BYTES: usize = 128;

/// A place in a device's memory, or in the host's. Adding a number of bytes moves within an
/// allocation. Never zero.
pub type TfAddress = usize;
/// A stream, by the handle that the vendor's own runtime uses. Zero is a device's default stream.
pub type TfStream = usize;
/// An event.
pub type TfEvent = usize;

/// Where a function that fails leaves its reason.
#[repr(C)]
pub struct TfError {
    /// UTF-8, ended by a zero byte.
    pub text: [c_char; 512],
}

/// What there is to know about one device. It comes zeroed.
#[repr(C)]
pub struct TfProperties {
    /// The caller's `sizeof(TfProperties)`. Write nothing beyond it.
    pub size: usize,
    /// For people. UTF-8, ended by a zero byte.
    pub name: [c_char; 256],
    /// The same in every process that sees this device, and different for each device.
    pub uuid: [u8; 16],
    /// In bytes.
    pub total_memory: u64,
    /// The compute capability, if there is such a thing.
    pub major: u32,
    /// Its second half.
    pub minor: u32,
    /// The number of compute units, if there is such a thing.
    pub multi_processor_count: u32,
    /// Not zero if the host's processor emulates the device.
    pub is_software: u32,
    /// Segments are multiples of this many bytes. Zero allows any multiple of the host's page.
    pub segment_granularity: usize,
}

/// One run of bytes to copy. The two ranges do not overlap, and `len` is not zero.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct TfTransfer {
    /// The first byte to write.
    pub to: TfAddress,
    /// The first byte to read.
    pub from: TfAddress,
    /// The number of bytes.
    pub len: usize,
    /// Which of the two is on the device.
    pub direction: TfDirection,
}

/// Repeats a transfer at even steps. Neither pitch is less than the transfer's `len`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct TfRows {
    /// The number of rows.
    pub count: usize,
    /// Bytes from one written row to the next.
    pub to_pitch: usize,
    /// Bytes from one read row to the next.
    pub from_pitch: usize,
}

/// What another process needs to reach memory that tensorferry did not allocate.
#[repr(C)]
pub struct TfLoan {
    /// Names a whole allocation, and no later one at the same address. It comes zeroed.
    pub handle: [u8; TF_LOAN_BYTES],
    /// Bytes from the allocation's start to the memory that was lent.
    pub offset: usize,
}

/// Work for the host. `failure` is null, or says why the stream's earlier work did not finish.
pub type TfCallback = unsafe extern "C" fn(data: *mut c_void, failure: *const c_char);

/// A kind of device. Zero it, fill in what is required, and add each optional group whole.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct TfPlugin {
    /// `sizeof(TfPlugin)`.
    pub size: usize,
    /// `TF_ABI_MAJOR`.
    pub abi_major: u32,
    /// `TF_ABI_MINOR`.
    pub abi_minor: u32,
    /// The device type, as in "name:0": a lower-case letter, then up to 30 of those, digits or _.
    pub name: *const c_char,
    /// The device type's name in torch, or null.
    pub torch_name: *const c_char,
    /// The `DLDeviceType`. Zero stands for the extension type, 12.
    pub dlpack_device_type: u32,
    /// Passed to every function.
    pub state: *mut c_void,

    /// Required. Fails, saying why, if the backend cannot be used. It creates no context, and a
    /// child that is forked afterwards can still use the devices.
    pub device_count: Option<
        unsafe extern "C" fn(state: *mut c_void, count: *mut u32, error: *mut TfError) -> TfStatus,
    >,
    /// Required. Describes a device.
    pub properties: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            device: u32,
            properties: *mut TfProperties,
            error: *mut TfError,
        ) -> TfStatus,
    >,
    /// Required. Allocates `len` bytes, not zero, aligned to at least 64.
    pub allocate: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            device: u32,
            len: usize,
            address: *mut TfAddress,
            error: *mut TfError,
        ) -> TfStatus,
    >,
    /// Required. Frees an allocation that no stream uses any more.
    pub free: Option<
        unsafe extern "C" fn(state: *mut c_void, device: u32, address: TfAddress, len: usize),
    >,
    /// Required. Copies after the stream's earlier work; with no streams, before it returns.
    pub copy: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            device: u32,
            stream: TfStream,
            transfer: *const TfTransfer,
            error: *mut TfError,
        ) -> TfStatus,
    >,

    /// Optional. Makes a device the calling thread's current one in the vendor's own runtime.
    pub set_device: Option<
        unsafe extern "C" fn(state: *mut c_void, device: u32, error: *mut TfError) -> TfStatus,
    >,
    /// Optional. The calling thread's current device in the vendor's own runtime, or -1 if it has
    /// none. It does not start the driver.
    pub current_device: Option<unsafe extern "C" fn(state: *mut c_void) -> i32>,
    /// Pointer look-up. The device that has this byte, or -1. It does not start the driver.
    pub device_of: Option<unsafe extern "C" fn(state: *mut c_void, address: TfAddress) -> i32>,
    /// Row copies. Like `copy`, for several rows at once.
    pub copy_rows: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            device: u32,
            stream: TfStream,
            transfer: *const TfTransfer,
            rows: *const TfRows,
            error: *mut TfError,
        ) -> TfStatus,
    >,
    /// Peer access. Like `copy`, reading from the device `source`. With this function,
    /// `wait_event` must also take the events of the backend's other devices.
    pub copy_peer: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            device: u32,
            stream: TfStream,
            source: u32,
            transfer: *const TfTransfer,
            error: *mut TfError,
        ) -> TfStatus,
    >,

    /// Streams. Makes a stream, whose handle is not zero.
    pub create_stream: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            device: u32,
            stream: *mut TfStream,
            error: *mut TfError,
        ) -> TfStatus,
    >,
    /// Streams. Does not block: the stream's pending work still runs.
    pub destroy_stream:
        Option<unsafe extern "C" fn(state: *mut c_void, device: u32, stream: TfStream)>,
    /// Streams. Whether all of a stream's work has finished. Does not block.
    pub query_stream: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            device: u32,
            stream: TfStream,
            done: *mut bool,
            error: *mut TfError,
        ) -> TfStatus,
    >,
    /// Streams. Blocks until the work that a stream has now is finished.
    pub synchronize_stream: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            device: u32,
            stream: TfStream,
            error: *mut TfError,
        ) -> TfStatus,
    >,
    /// Streams. The same for every stream of this process on the device, whoever made it.
    pub synchronize: Option<
        unsafe extern "C" fn(state: *mut c_void, device: u32, error: *mut TfError) -> TfStatus,
    >,
    /// Streams. Calls `callback(data, ...)` on any thread, after the stream's earlier work and
    /// before its later work: exactly once, even if the device fails, unless this call fails.
    /// The callback does not call this plug-in.
    pub launch_callback: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            device: u32,
            stream: TfStream,
            callback: TfCallback,
            data: *mut c_void,
            error: *mut TfError,
        ) -> TfStatus,
    >,
    /// Streams. Makes an event. It is recorded before it is waited for or asked about.
    pub create_event: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            device: u32,
            timing: bool,
            event: *mut TfEvent,
            error: *mut TfError,
        ) -> TfStatus,
    >,
    /// Streams. Does not block: waits that are pending stay in force.
    pub destroy_event:
        Option<unsafe extern "C" fn(state: *mut c_void, device: u32, event: TfEvent)>,
    /// Streams. Makes an event stand for the work that a stream of its device has now.
    pub record_event: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            device: u32,
            stream: TfStream,
            event: TfEvent,
            error: *mut TfError,
        ) -> TfStatus,
    >,
    /// Streams. Holds a stream's later work back until the work that the event stands for now is
    /// finished. Does not block.
    pub wait_event: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            device: u32,
            stream: TfStream,
            event: TfEvent,
            error: *mut TfError,
        ) -> TfStatus,
    >,
    /// Streams. Whether an event's work has finished. Does not block.
    pub query_event: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            device: u32,
            event: TfEvent,
            done: *mut bool,
            error: *mut TfError,
        ) -> TfStatus,
    >,
    /// Streams. Blocks until an event's work has finished.
    pub synchronize_event: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            device: u32,
            event: TfEvent,
            error: *mut TfError,
        ) -> TfStatus,
    >,
    /// Timing. The milliseconds between two finished events that were made for timing.
    pub elapsed_time: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            device: u32,
            start: TfEvent,
            end: TfEvent,
            milliseconds: *mut f64,
            error: *mut TfError,
        ) -> TfStatus,
    >,

    /// Sharing. Makes a segment: memory that lives while its descriptor or a mapping of it does,
    /// in any process. The descriptor is close-on-exec, and becomes the caller's.
    pub create_segment: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            device: u32,
            len: usize,
            descriptor: *mut c_int,
            error: *mut TfError,
        ) -> TfStatus,
    >,
    /// Sharing. Maps a whole segment, aligned to at least 256. The descriptor stays the caller's,
    /// who may close it at once.
    pub map_segment: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            device: u32,
            descriptor: c_int,
            len: usize,
            address: *mut TfAddress,
            error: *mut TfError,
        ) -> TfStatus,
    >,
    /// Sharing. Unmaps a segment that no stream uses any more.
    pub unmap_segment: Option<
        unsafe extern "C" fn(state: *mut c_void, device: u32, address: TfAddress, len: usize),
    >,

    /// Lending. Exports memory that anyone in this process allocated, or says why it cannot be.
    pub lend: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            device: u32,
            address: TfAddress,
            len: usize,
            loan: *mut TfLoan,
            error: *mut TfError,
        ) -> TfStatus,
    >,
    /// Lending. Maps the allocation that another process lent, and gives its start. It may be
    /// borrowed again before it is given back.
    pub borrow: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            device: u32,
            handle: *const u8,
            address: *mut TfAddress,
            error: *mut TfError,
        ) -> TfStatus,
    >,
    /// Lending. Undoes one `borrow`.
    pub give_back:
        Option<unsafe extern "C" fn(state: *mut c_void, device: u32, address: TfAddress)>,

    /// Pinning. Prepares whole pages of the host for direct copies. A plug-in with this function
    /// may read host memory that is not pinned as early as the call to `copy`.
    pub pin: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            device: u32,
            address: TfAddress,
            len: usize,
            error: *mut TfError,
        ) -> TfStatus,
    >,
    /// Pinning. Undoes one `pin`, once no stream uses the pages.
    pub unpin: Option<
        unsafe extern "C" fn(state: *mut c_void, device: u32, address: TfAddress, len: usize),
    >,
}

// SAFETY: a table never changes, and its functions may be called from any thread at once.
unsafe impl Send for TfPlugin {}
// SAFETY: as above.
unsafe impl Sync for TfPlugin {}

unsafe extern "C" {
    /// The one symbol that a plug-in exports. The table, and all it points to, stays valid for
    /// good. This function does not start the driver.
    pub fn tensorferry_plugin() -> *const TfPlugin;
}
