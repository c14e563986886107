//! The part of `cuda.h` that is used. Every function of [`Api`] is in drivers from 470 (CUDA 11.4) on.
//!
//! Names are those of the symbols, which the header hides behind macros. None has the `_ptsz`
//! suffix, so stream 0 is the legacy default stream. A `CUdevice` is the device's ordinal.

use std::ffi::{c_char, c_void};
use std::sync::LazyLock;

use tensorferry_core::{Address, Error, RawEvent, RawStream, Result};

use crate::library::{self, functions};

const _: () = assert!(size_of::<Address>() == 8, "a CUdeviceptr has 64 bits");

pub type Context = usize;
pub type Allocation = u64;
pub type StreamCallback = unsafe extern "C" fn(RawStream, i32, *mut c_void);

pub const MEMORY_TYPE_HOST: u32 = 1;
pub const MEMORY_TYPE_DEVICE: u32 = 2;
pub const HANDLE_TYPE_POSIX_FILE_DESCRIPTOR: u32 = 1;

/// `CUdevice_attribute`
#[repr(u32)]
pub enum DeviceAttribute {
    MultiprocessorCount = 16,
    ComputeCapabilityMajor = 75,
    ComputeCapabilityMinor = 76,
}

/// `CUpointer_attribute`
#[repr(u32)]
pub enum PointerAttribute {
    MemoryType = 2,
    IsManaged = 8,
    DeviceOrdinal = 9,
    IsLegacyIpcCapable = 10,
}

/// `CUipcMemHandle`
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

/// `CUmemLocation`
#[repr(C)]
pub struct Location {
    kind: u32,
    id: u32,
}

impl Location {
    fn device(id: u32) -> Self {
        Self { kind: 1, id }
    }
}

/// `CUmemAllocationProp`
#[repr(C)]
pub struct AllocationProperties {
    kind: u32,
    handle_types: u32,
    location: Location,
    win32_metadata: usize,
    flags: [u8; 8],
}

impl AllocationProperties {
    /// Memory that stays on the device, and can be exported as a descriptor.
    pub fn exportable(device: u32) -> Self {
        Self {
            kind: 1,
            handle_types: HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            location: Location::device(device),
            win32_metadata: 0,
            flags: [0; 8],
        }
    }
}

/// `CUmemAccessDesc`
#[repr(C)]
pub struct Access {
    location: Location,
    flags: u32,
}

impl Access {
    pub fn read_write(device: u32) -> Self {
        Self { location: Location::device(device), flags: 3 }
    }
}

/// The source's or the target's fields of `CUDA_MEMCPY2D`.
#[repr(C)]
#[derive(Default)]
pub struct Plane {
    x: usize,
    y: usize,
    memory_type: u32,
    host: Address,
    device: Address,
    array: usize,
    pitch: usize,
}

impl Plane {
    pub fn new(address: Address, pitch: usize, is_host: bool) -> Self {
        let zeroes = Self::default();
        match is_host {
            true => Self { memory_type: MEMORY_TYPE_HOST, host: address, pitch, ..zeroes },
            false => Self { memory_type: MEMORY_TYPE_DEVICE, device: address, pitch, ..zeroes },
        }
    }
}

/// `CUDA_MEMCPY2D`
#[repr(C)]
pub struct Copy2d {
    pub from: Plane,
    pub to: Plane,
    pub width: usize,
    pub height: usize,
}

const _: () = assert!(
    size_of::<AllocationProperties>() == 32
        && size_of::<Access>() == 12
        && size_of::<Copy2d>() == 128
);

functions!(Api {
    fn cuInit(flags: u32);
    fn cuGetErrorName(code: i32, name: &mut *const c_char);

    fn cuDeviceGetCount(count: &mut u32);
    fn cuDeviceGetName(name: *mut u8, len: i32, device: u32);
    fn cuDeviceGetUuid_v2(uuid: &mut [u8; 16], device: u32);
    fn cuDeviceTotalMem_v2(bytes: &mut usize, device: u32);
    fn cuDeviceGetAttribute(value: &mut u32, attribute: DeviceAttribute, device: u32);
    fn cuDeviceCanAccessPeer(can: &mut i32, device: u32, peer: u32);

    fn cuDevicePrimaryCtxRetain(context: &mut Context, device: u32);
    fn cuDevicePrimaryCtxGetState(device: u32, flags: &mut u32, is_active: &mut i32);
    fn cuCtxGetCurrent(context: &mut Context);
    fn cuCtxSetCurrent(context: Context);
    fn cuCtxPushCurrent_v2(context: Context);
    fn cuCtxPopCurrent_v2(context: &mut Context);
    fn cuCtxGetDevice(device: &mut u32);
    fn cuCtxSynchronize();
    fn cuThreadExchangeStreamCaptureMode(mode: &mut u32);

    fn cuMemAlloc_v2(address: &mut Address, len: usize);
    fn cuMemFree_v2(address: Address);
    fn cuMemGetAddressRange_v2(start: &mut Address, len: &mut usize, address: Address);
    fn cuPointerGetAttributes(
        count: u32, which: *const PointerAttribute, values: *const *mut u64, address: Address
    );
    fn cuMemHostRegister_v2(address: Address, len: usize, flags: u32);
    fn cuMemHostUnregister(address: Address);

    fn cuMemcpyHtoDAsync_v2(to: Address, from: Address, len: usize, stream: RawStream);
    fn cuMemcpyDtoHAsync_v2(to: Address, from: Address, len: usize, stream: RawStream);
    fn cuMemcpyDtoDAsync_v2(to: Address, from: Address, len: usize, stream: RawStream);
    fn cuMemcpy2DAsync_v2(copy: &Copy2d, stream: RawStream);
    fn cuMemcpyPeerAsync(
        to: Address, target: Context, from: Address, source: Context, len: usize, stream: RawStream
    );

    fn cuStreamCreate(stream: &mut RawStream, flags: u32);
    fn cuStreamDestroy_v2(stream: RawStream);
    fn cuStreamQuery(stream: RawStream);
    fn cuStreamIsCapturing(stream: RawStream, status: &mut u32);
    fn cuStreamSynchronize(stream: RawStream);
    fn cuStreamWaitEvent(stream: RawStream, event: RawEvent, flags: u32);
    fn cuStreamAddCallback(
        stream: RawStream, callback: StreamCallback, data: *mut c_void, flags: u32
    );

    fn cuEventCreate(event: &mut RawEvent, flags: u32);
    fn cuEventDestroy_v2(event: RawEvent);
    fn cuEventRecord(event: RawEvent, stream: RawStream);
    fn cuEventQuery(event: RawEvent);
    fn cuEventSynchronize(event: RawEvent);
    // Its second version needs CUDA 12.8. Drivers keep every old symbol.
    fn cuEventElapsedTime(milliseconds: &mut f32, start: RawEvent, end: RawEvent);

    fn cuMemGetAllocationGranularity(
        bytes: &mut usize, properties: &AllocationProperties, option: u32
    );
    fn cuMemCreate(
        allocation: &mut Allocation, len: usize, properties: &AllocationProperties, flags: u64
    );
    fn cuMemRelease(allocation: Allocation);
    fn cuMemExportToShareableHandle(
        descriptor: &mut i32, allocation: Allocation, kind: u32, flags: u64
    );
    fn cuMemImportFromShareableHandle(allocation: &mut Allocation, descriptor: usize, kind: u32);
    fn cuMemAddressReserve(
        address: &mut Address, len: usize, alignment: usize, hint: Address, flags: u64
    );
    fn cuMemAddressFree(address: Address, len: usize);
    fn cuMemMap(address: Address, len: usize, offset: usize, allocation: Allocation, flags: u64);
    fn cuMemUnmap(address: Address, len: usize);
    fn cuMemSetAccess(address: Address, len: usize, access: &Access, count: usize);

    fn cuIpcGetMemHandle(handle: &mut IpcHandle, address: Address);
    fn cuIpcOpenMemHandle_v2(address: &mut Address, handle: IpcHandle, flags: u32);
    fn cuIpcCloseMemHandle(address: Address);
});

functions!(ContextEvents {
    fn cuCtxRecordEvent(context: Context, event: RawEvent);
});

/// Plain `libcuda.so` is for linking, and is often the toolkit's stub.
const FILE: &str = "libcuda.so.1";

static API: LazyLock<Result<Api, String>> = LazyLock::new(|| {
    let library = library::open(FILE)
        .map_err(|reason| format!("the NVIDIA driver cannot be loaded ({reason})"))?;
    Api::bind(library)
        .map_err(|symbol| format!("{FILE} lacks {symbol}; install NVIDIA driver 470 or later"))
});

/// The driver's functions, or why there are none. This does not start the driver.
pub fn api() -> Result<&'static Api> {
    API.as_ref().map_err(|reason| Error::Device(reason.clone()))
}

/// What drivers have from 555 (CUDA 12.5) on.
pub fn context_events() -> Option<&'static ContextEvents> {
    static BOUND: LazyLock<Option<ContextEvents>> =
        LazyLock::new(|| ContextEvents::bind(library::open(FILE).ok()?).ok());
    BOUND.as_ref()
}

/// Like [`api`] without the reason, for paths that are hot on machines with no driver.
pub fn installed() -> Option<&'static Api> {
    API.as_ref().ok()
}
