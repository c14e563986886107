//! The started driver, and each device's primary context: the one that torch and CuPy work in.

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::OnceLock;

use tensorferry_core::{Error, Properties, Result};

use crate::api::{AllocationProperties, Api, Context, DeviceAttribute, api, context_events};
use crate::library::{Failure, output};

const CAPTURE_MODE_RELAXED: u32 = 2;
const GRANULARITY_MINIMUM: u32 = 0;
const EVENT_BLOCKING_WITHOUT_TIMING: u32 = 3;

pub struct Driver {
    api: &'static Api,
    /// Retained at first use and never released: the last release would reset the device.
    contexts: Vec<OnceLock<Context>>,
}

/// Starts the driver, unless it has started. This creates no context.
pub fn start() -> Result<&'static Driver> {
    static DRIVER: OnceLock<Driver> = OnceLock::new();
    if let Some(driver) = DRIVER.get() {
        return Ok(driver);
    }
    let api = api()?;
    // SAFETY: any thread may call these, any number of times.
    let count = unsafe { api.cuInit(0).and_then(|()| output(|it| api.cuDeviceGetCount(it))) }?;
    Ok(DRIVER.get_or_init(|| Driver { api, contexts: vec![OnceLock::new(); count as usize] }))
}

/// Runs `work` in a device's context, and leaves the thread as it was.
pub fn within<T, E>(device: u32, work: impl FnOnce(&Api) -> Result<T, E>) -> Result<T>
where
    Error: From<E>,
{
    let driver = start()?;
    let (api, context) = (driver.api, driver.context(device)?);
    // In the default mode, even a query from here would ruin a graph that another thread captures.
    let mut mode = CAPTURE_MODE_RELAXED;
    // SAFETY: the context is retained, and both changes to the thread are undone.
    unsafe {
        api.cuCtxPushCurrent_v2(context)?;
        let is_relaxed = api.cuThreadExchangeStreamCaptureMode(&mut mode).is_ok();
        let outcome = work(api);
        if is_relaxed {
            let _ = api.cuThreadExchangeStreamCaptureMode(&mut mode);
        }
        let _ = api.cuCtxPopCurrent_v2(&mut 0);
        Ok(outcome?)
    }
}

/// Waits for all of a device's work. The driver's own call spins meanwhile, and the context's flags
/// that would stop that are not ours to set. So the thread first sleeps on an event, if it can.
pub fn synchronize(device: u32) -> Result<()> {
    let context = start()?.context(device)?;
    // SAFETY: the context is current, and the event is ours until it is destroyed.
    within(device, |api| unsafe {
        if let Some(events) = context_events() {
            let event = output(|it| api.cuEventCreate(it, EVENT_BLOCKING_WITHOUT_TIMING))?;
            // The call below reports whatever is wrong with the device.
            let _ = (events.cuCtxRecordEvent(context, event))
                .and_then(|()| api.cuEventSynchronize(event));
            let _ = api.cuEventDestroy_v2(event);
        }
        api.cuCtxSynchronize()
    })
}

impl Driver {
    pub fn device_count(&self) -> u32 {
        self.contexts.len() as u32
    }

    fn place(&self, device: u32) -> Result<&OnceLock<Context>> {
        self.contexts.get(device as usize).ok_or_else(|| {
            Error::Device(format!(
                "there is no cuda:{device}: the driver started with {} GPUs, fewer than were \
                 counted before; set CUDA_VISIBLE_DEVICES before asking for devices",
                self.device_count()
            ))
        })
    }

    pub fn context(&self, device: u32) -> Result<Context> {
        let place = self.place(device)?;
        if let Some(&context) = place.get() {
            return Ok(context);
        }
        // SAFETY: the device exists. Threads that race here get the same context.
        let context = output(|it| unsafe { self.api.cuDevicePrimaryCtxRetain(it, device) })?;
        Ok(*place.get_or_init(|| context))
    }

    pub fn set_device(&self, device: u32) -> Result<()> {
        thread_local! {
            static BEGAN_WITH_NONE: Cell<bool> = const { Cell::new(false) };
        }
        let api = self.api;
        // SAFETY: the first device exists, and the context is retained or null.
        unsafe {
            if output(|context| api.cuCtxGetCurrent(context))? == 0 {
                BEGAN_WITH_NONE.set(true);
            } else if device == 0
                && BEGAN_WITH_NONE.get()
                && output(|is_active| api.cuDevicePrimaryCtxGetState(0, &mut 0, is_active))? == 0
            {
                // A guard is ending. Having no context means the first device to everybody, and
                // making one would take hundreds of megabytes of a GPU that nobody asked for.
                return Ok(api.cuCtxSetCurrent(0)?);
            }
            Ok(api.cuCtxSetCurrent(self.context(device)?)?)
        }
    }

    pub fn properties(&self, device: u32) -> Result<Properties> {
        self.place(device)?;
        let (api, mut name) = (self.api, [0; 256]);
        // SAFETY: the device exists, and the name's last byte stays zero.
        unsafe {
            let attribute = |which| output(|it| api.cuDeviceGetAttribute(it, which, device));
            api.cuDeviceGetName(name.as_mut_ptr(), name.len() as i32 - 1, device)?;
            let mut properties = Properties::new(
                CStr::from_ptr(name.as_ptr().cast()).to_string_lossy(),
                output(|uuid| api.cuDeviceGetUuid_v2(uuid, device))?,
                output(|bytes| api.cuDeviceTotalMem_v2(bytes, device))? as u64,
            );
            properties.multi_processor_count = attribute(DeviceAttribute::MultiprocessorCount)?;
            properties.compute_capability = (
                attribute(DeviceAttribute::ComputeCapabilityMajor)?,
                attribute(DeviceAttribute::ComputeCapabilityMinor)?,
            );
            // A device that cannot export is still of use. Making a segment will say what it lacks.
            properties.segment_granularity = granularity(api, device).unwrap_or(0);
            Ok(properties)
        }
    }
}

pub fn granularity(api: &Api, device: u32) -> Result<usize, Failure> {
    let properties = AllocationProperties::exportable(device);
    // SAFETY: this only reads the properties, and needs no context.
    output(|it| unsafe { api.cuMemGetAllocationGranularity(it, &properties, GRANULARITY_MINIMUM) })
}
