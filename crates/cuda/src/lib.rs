//! The CUDA backend, on the driver API. Linking this crate registers it as `cuda`.
//!
//! | Layer | Job |
//! |---|---|
//! | `library` | Loading NVIDIA's libraries |
//! | `api`, `usage` | The driver's declarations; what NVML measures |
//! | `context`, `status` | Primary contexts; result codes |
//! | `copy`, `count`, `pointer`, `segment` | The parts of the backend, which this file joins |
//!
//! - The driver is loaded at run time, so one build works with no GPU and no toolkit. The
//!   declarations are our own: a missing library or symbol and an unknown result code must each be
//!   an error, and the bindings at hand panic on the first two and make an enum of the third.
//! - Counting devices and asking about a pointer do not start the driver, so a process may still
//!   fork afterwards.
//! - All work is done in primary contexts, so addresses and streams are those of torch and CuPy.
//!   Only [`Backend::set_device`] changes which context a thread has.
//!
//! `docs/reference/cuda.md` lists the driver's quirks, and what has run on a real one.
//!
//! This crate is an implementation detail. Only what the `tensorferry` crate re-exports is stable.

#![allow(unexpected_cfgs, reason = "inventory names systems that the compiler may not know")]

mod api;
mod context;
mod copy;
mod count;
mod library;
mod pointer;
mod segment;
mod status;
mod usage;

use std::ffi::c_void;
use std::os::fd::{BorrowedFd, OwnedFd};

use tensorferry_core::{
    Abilities, Address, Backend, BuiltIn, Callback, Error, Loan, LoanHandle, Properties, RawEvent,
    RawStream, Result, Rows, Transfer,
};

use crate::api::{Api, installed};
use crate::context::{start, within};
use crate::library::{Failure, output};
use crate::status::{CAPTURE_IMPLICIT, is_ready, outcome_of_stream};
pub use crate::usage::{GpuUsage, gpu_usage};

const PINNED_FOR_ALL_DEVICES: u32 = 1;
const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;

/// NVIDIA's GPUs. Like the driver's, its state belongs to the process.
pub struct Cuda;

inventory::submit!(BuiltIn(|| Box::new(Cuda)));

// Freeing fails only on a device that has failed or in a process that is exiting, where nothing is
// left to do about it.
impl Backend for Cuda {
    fn name(&self) -> &str {
        "cuda"
    }

    fn abilities(&self) -> Abilities {
        Abilities::all()
    }

    fn dlpack_device_type(&self) -> u32 {
        2
    }

    fn torch_name(&self) -> Option<&str> {
        Some("cuda")
    }

    fn device_count(&self) -> Result<u32> {
        count::device_count()
    }

    fn properties(&self, device: u32) -> Result<Properties> {
        start()?.properties(device)
    }

    fn allocate(&self, device: u32, len: usize) -> Result<Address> {
        // SAFETY: a context is current.
        match within(device, |api| output(|it| unsafe { api.cuMemAlloc_v2(it, len) })) {
            // The driver may call an absurd size invalid.
            Err(Error::Device(text)) if len as u64 > self.properties(device)?.total_memory => {
                Err(Error::OutOfMemory(text))
            }
            outcome => outcome,
        }
    }

    unsafe fn free(&self, device: u32, address: Address, _len: usize) {
        // SAFETY: the caller gives the allocation up.
        let _ = within(device, |api| unsafe { api.cuMemFree_v2(address) });
    }

    unsafe fn copy(&self, device: u32, stream: RawStream, transfer: Transfer) -> Result<()> {
        // SAFETY: the caller vouches for the stream and both ranges.
        within(device, |api| unsafe { copy::run(api, stream, transfer) })
    }

    fn set_device(&self, device: u32) -> Result<()> {
        start()?.set_device(device)
    }

    fn current_device(&self) -> Option<u32> {
        let api = installed()?;
        // SAFETY: before cuInit, or with no context, this only fails.
        output(|device| unsafe { api.cuCtxGetDevice(device) }).ok()
    }

    fn device_of(&self, address: Address) -> Option<u32> {
        pointer::device_of(installed()?, address)
    }

    unsafe fn copy_rows(
        &self,
        device: u32,
        stream: RawStream,
        transfer: Transfer,
        rows: Rows,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the stream and every row.
        within(device, |api| unsafe { copy::rows(api, stream, transfer, rows) })
    }

    unsafe fn copy_peer(
        &self,
        device: u32,
        stream: RawStream,
        source: u32,
        Transfer { to, from, len, .. }: Transfer,
    ) -> Result<()> {
        let (target, source) = (start()?.context(device)?, start()?.context(source)?);
        // SAFETY: the caller vouches for the stream and both ranges.
        within(device, |api| unsafe {
            api.cuMemcpyPeerAsync(to, target, from, source, len, stream)
        })
    }

    fn create_stream(&self, device: u32) -> Result<RawStream> {
        // SAFETY: a context is current.
        within(device, |api| output(|it| unsafe { api.cuStreamCreate(it, STREAM_NON_BLOCKING) }))
    }

    unsafe fn destroy_stream(&self, device: u32, stream: RawStream) {
        // SAFETY: the caller gives the stream up.
        let _ = within(device, |api| unsafe { api.cuStreamDestroy_v2(stream) });
    }

    unsafe fn query_stream(&self, device: u32, stream: RawStream) -> Result<bool> {
        // SAFETY: the caller vouches for the stream.
        within(device, |api| is_ready(unsafe { api.cuStreamQuery(stream) }))
    }

    unsafe fn synchronize_stream(&self, device: u32, stream: RawStream) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        within(device, |api| unsafe { api.cuStreamSynchronize(stream) })
    }

    fn synchronize(&self, device: u32) -> Result<()> {
        context::synchronize(device)
    }

    // Its successor, cuLaunchHostFunc, is skipped once the device has failed.
    unsafe fn launch_callback(
        &self,
        device: u32,
        stream: RawStream,
        callback: Callback,
    ) -> Result<()> {
        unsafe extern "C" fn call(_: RawStream, code: i32, callback: *mut c_void) {
            // SAFETY: this is the box from below, and the driver calls once.
            let callback = unsafe { Box::from_raw(callback.cast::<Callback>()) };
            callback(outcome_of_stream(code));
        }
        let callback = Box::into_raw(Box::new(callback));
        // SAFETY: the caller vouches for the stream. A callback that was refused is still ours.
        unsafe {
            within(device, |api| api.cuStreamAddCallback(stream, call, callback.cast(), 0))
                .inspect_err(|_| drop(Box::from_raw(callback)))
        }
    }

    fn has_graphs(&self) -> bool {
        true
    }

    unsafe fn is_capturing(&self, device: u32, stream: RawStream) -> bool {
        // SAFETY: the caller vouches for the stream.
        let ask = |api: &Api| match output(|it| unsafe { api.cuStreamIsCapturing(stream, it) }) {
            // The default stream would wait for a blocking one that is capturing.
            Err(Failure { code: CAPTURE_IMPLICIT, .. }) => Ok(true),
            status => status.map(|status| status != 0),
        };
        within(device, ask).unwrap_or(false)
    }

    fn create_event(&self, device: u32, timing: bool) -> Result<RawEvent> {
        let flags = if timing { 0 } else { EVENT_DISABLE_TIMING };
        // SAFETY: a context is current.
        within(device, |api| output(|it| unsafe { api.cuEventCreate(it, flags) }))
    }

    unsafe fn destroy_event(&self, device: u32, event: RawEvent) {
        // SAFETY: the caller gives the event up.
        let _ = within(device, |api| unsafe { api.cuEventDestroy_v2(event) });
    }

    unsafe fn record_event(&self, device: u32, stream: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: the caller vouches for both.
        within(device, |api| unsafe { api.cuEventRecord(event, stream) })
    }

    unsafe fn wait_event(&self, device: u32, stream: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: the caller vouches for both. The event may be another device's.
        within(device, |api| unsafe { api.cuStreamWaitEvent(stream, event, 0) })
    }

    unsafe fn query_event(&self, device: u32, event: RawEvent) -> Result<bool> {
        // SAFETY: the caller vouches for the event.
        within(device, |api| is_ready(unsafe { api.cuEventQuery(event) }))
    }

    unsafe fn synchronize_event(&self, device: u32, event: RawEvent) -> Result<()> {
        // SAFETY: the caller vouches for the event.
        within(device, |api| unsafe { api.cuEventSynchronize(event) })
    }

    unsafe fn elapsed_time(&self, device: u32, start: RawEvent, end: RawEvent) -> Result<f64> {
        // SAFETY: the caller vouches for both events.
        within(device, |api| output(|it| unsafe { api.cuEventElapsedTime(it, start, end) }))
            .map(f64::from)
    }

    fn create_segment(&self, device: u32, len: usize) -> Result<OwnedFd> {
        within(device, |api| segment::create(api, device, len))
    }

    fn map_segment(&self, device: u32, segment: BorrowedFd<'_>, len: usize) -> Result<Address> {
        within(device, |api| segment::map(api, device, segment, len))
    }

    unsafe fn unmap_segment(&self, device: u32, address: Address, len: usize) {
        // SAFETY: the caller gives the mapping up.
        let _ = within(device, |api| unsafe { segment::unmap(api, address, len) });
    }

    unsafe fn lend(&self, device: u32, address: Address, len: usize) -> Result<Loan> {
        within(device, |api| pointer::lend(api, address, len))
    }

    fn borrow(&self, device: u32, handle: &LoanHandle) -> Result<Address> {
        within(device, |api| pointer::borrow(api, handle))
    }

    fn borrowed_len(&self, device: u32, address: Address) -> Result<usize> {
        within(device, |api| pointer::len_from(api, address))
    }

    unsafe fn give_back(&self, device: u32, address: Address) {
        // SAFETY: the caller gives up one use of what it borrowed.
        let _ = within(device, |api| unsafe { api.cuIpcCloseMemHandle(address) });
    }

    unsafe fn pin(&self, device: u32, address: Address, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the pages.
        within(device, |api| unsafe {
            api.cuMemHostRegister_v2(address, len, PINNED_FOR_ALL_DEVICES)
        })
    }

    unsafe fn unpin(&self, device: u32, address: Address, _len: usize) {
        // SAFETY: the caller gives the pin up.
        let _ = within(device, |api| unsafe { api.cuMemHostUnregister(address) });
    }
}
