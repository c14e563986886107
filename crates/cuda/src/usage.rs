//! How busy each GPU is, as NVML measures it. This does not start the driver.

use std::ffi::CStr;
use std::sync::LazyLock;

use crate::library::{self, functions, output};

functions!(Nvml {
    fn nvmlInit_v2();
    fn nvmlDeviceGetCount_v2(count: &mut u32);
    fn nvmlDeviceGetHandleByIndex_v2(index: u32, device: &mut usize);
    fn nvmlDeviceGetUUID(device: usize, uuid: *mut u8, len: u32);
    fn nvmlDeviceGetUtilizationRates(device: usize, gpu_and_memory: &mut [u32; 2]);
    fn nvmlDeviceGetMemoryInfo(device: usize, total_free_and_used: &mut [u64; 3]);
    fn nvmlDeviceGetPowerUsage(device: usize, milliwatts: &mut u32);
    fn nvmlDeviceGetEnforcedPowerLimit(device: usize, milliwatts: &mut u32);
    fn nvmlDeviceGetTotalEnergyConsumption(device: usize, millijoules: &mut u64);
});

/// It stays initialised, since starting it can take longer than a scrape may.
static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| {
    let nvml = Nvml::bind(library::open("libnvidia-ml.so.1").ok()?).ok()?;
    // SAFETY: NVML counts its users, so this disturbs no other.
    unsafe { nvml.nvmlInit_v2() }.ok().map(|()| nvml)
});

/// The readings of one GPU. Those that it does not support are `None`.
#[expect(missing_docs)]
pub struct GpuUsage {
    pub uuid: String,
    /// From 0 to 1.
    pub utilization: Option<f64>,
    pub total_bytes: Option<f64>,
    pub used_bytes: Option<f64>,
    pub watts: Option<f64>,
    pub limit_watts: Option<f64>,
    /// Since the kernel's driver was loaded.
    pub joules: Option<f64>,
}

/// Every GPU that this process can reach, whatever `CUDA_VISIBLE_DEVICES` says.
pub fn gpu_usage() -> Vec<GpuUsage> {
    let Some(nvml) = NVML.as_ref() else { return Vec::new() };
    let watts = |milliwatts: u32| f64::from(milliwatts) / 1000.0;
    // SAFETY: NVML is initialised, each handle comes from it, and each buffer has the layout of
    // the structure that it fills, or the length that is passed.
    unsafe {
        let read = |index| {
            let gpu = output(|it| nvml.nvmlDeviceGetHandleByIndex_v2(index, it)).ok()?;
            let mut uuid = [0; 96];
            nvml.nvmlDeviceGetUUID(gpu, uuid.as_mut_ptr(), uuid.len() as u32).ok()?;
            let percents = output(|it| nvml.nvmlDeviceGetUtilizationRates(gpu, it)).ok();
            let memory = output(|it| nvml.nvmlDeviceGetMemoryInfo(gpu, it)).ok();
            let limit = output(|it| nvml.nvmlDeviceGetEnforcedPowerLimit(gpu, it)).ok();
            let energy = output(|it| nvml.nvmlDeviceGetTotalEnergyConsumption(gpu, it)).ok();
            Some(GpuUsage {
                uuid: CStr::from_bytes_until_nul(&uuid).ok()?.to_string_lossy().into_owned(),
                utilization: percents.map(|it| f64::from(it[0]) / 100.0),
                total_bytes: memory.map(|it| it[0] as f64),
                used_bytes: memory.map(|it| it[2] as f64),
                watts: output(|it| nvml.nvmlDeviceGetPowerUsage(gpu, it)).ok().map(watts),
                limit_watts: limit.map(watts),
                joules: energy.map(|millijoules| millijoules as f64 / 1000.0),
            })
        };
        (0..output(|it| nvml.nvmlDeviceGetCount_v2(it)).unwrap_or(0)).filter_map(read).collect()
    }
}
