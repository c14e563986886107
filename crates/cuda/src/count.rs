//! Counting devices without starting the driver, after which no forked child could use it.

use std::env::{self, VarError};
use std::ffi::CStr;
use std::sync::LazyLock;

use tensorferry_core::{Error, Result};

use crate::api::api;
use crate::context;
use crate::library::{self, Failure, functions, output};
use crate::status::NOT_INITIALIZED;

const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

functions!(Nvml {
    fn nvmlInit_v2();
    fn nvmlShutdown();
    fn nvmlDeviceGetCount_v2(count: &mut u32);
    fn nvmlDeviceGetHandleByIndex_v2(index: u32, device: &mut usize);
    fn nvmlDeviceGetUUID(device: usize, uuid: *mut u8, len: u32);
    fn nvmlDeviceGetMigMode(device: usize, current: &mut u32, pending: &mut u32);
});

static NVML: LazyLock<Option<Nvml>> =
    LazyLock::new(|| Nvml::bind(library::open("libnvidia-ml.so.1").ok()?).ok());

pub fn device_count() -> Result<u32> {
    let api = api()?;
    // SAFETY: this may be asked at any time. Before cuInit it fails, and starts nothing.
    match output(|count| unsafe { api.cuDeviceGetCount(count) }) {
        Err(Failure { code: NOT_INITIALIZED, .. }) => {}
        count => return Ok(count?),
    }
    match count_without_init() {
        Some(0) => Err(Error::Device(format!("there is no GPU, or {VISIBLE} hides them all"))),
        Some(count) => Ok(count as u32),
        None => Ok(context::start()?.device_count()),
    }
}

/// How many devices the driver will have, if that is certain.
fn count_without_init() -> Option<usize> {
    let nvml = NVML.as_ref()?;
    // SAFETY: NVML counts its users, so this disturbs no other. Ending each use leaves nothing
    // for a forked child to inherit.
    let uuids = unsafe {
        nvml.nvmlInit_v2().ok()?;
        let uuids = whole_gpus(nvml);
        let _ = nvml.nvmlShutdown();
        uuids?
    };
    match env::var(VISIBLE) {
        Ok(list) => count_listed(&list, &uuids),
        Err(VarError::NotPresent) => Some(uuids.len()),
        Err(VarError::NotUnicode(_)) => None,
    }
}

/// Each GPU's UUID, unless one is out of this process's reach or is split by MIG.
///
/// # Safety
/// NVML is initialised.
unsafe fn whole_gpus(nvml: &Nvml) -> Option<Vec<String>> {
    // SAFETY: each handle comes from NVML, and the buffer has the length that is passed.
    unsafe {
        let uuid_of = |index| {
            let device = output(|it| nvml.nvmlDeviceGetHandleByIndex_v2(index, it)).ok()?;
            // A GPU that has no MIG fails this call.
            if output(|mode| nvml.nvmlDeviceGetMigMode(device, mode, &mut 0)).unwrap_or(0) != 0 {
                return None;
            }
            let mut uuid = [0; 96];
            nvml.nvmlDeviceGetUUID(device, uuid.as_mut_ptr(), uuid.len() as u32).ok()?;
            Some(CStr::from_bytes_until_nul(&uuid).ok()?.to_string_lossy().into_owned())
        };
        (0..output(|count| nvml.nvmlDeviceGetCount_v2(count)).ok()?).map(uuid_of).collect()
    }
}

/// Reads a list of indices, or of starts of UUIDs. The first entry that names no GPU ends it.
/// Forms that NVIDIA does not document are left to the driver.
fn count_listed(list: &str, uuids: &[String]) -> Option<usize> {
    let by_uuid = list.starts_with("GPU-");
    let mut listed = Vec::new();
    for entry in list.split(',').map(str::trim).take_while(|entry| !entry.is_empty()) {
        let named: Vec<_> = if by_uuid {
            let start = Some(entry).filter(|it| it.starts_with("GPU-"))?;
            (0..uuids.len()).filter(|&index| uuids[index].starts_with(start)).collect()
        } else {
            let index = usize::try_from(entry.parse::<i64>().ok()?);
            index.into_iter().filter(|&index| index < uuids.len()).collect()
        };
        match named[..] {
            [index] if listed.contains(&index) => return None,
            [index] => listed.push(index),
            _ => break,
        }
    }
    Some(listed.len())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_list_of_visible_devices_is_counted_or_left_to_the_driver() {
        let uuids = ["GPU-aa11", "GPU-aa22", "GPU-bb33"].map(String::from);
        for (list, count) in [
            ("", Some(0)),
            ("-1", Some(0)),
            ("2", Some(1)),
            ("2, 0,", Some(2)),
            ("0,2,-1,1", Some(2)),
            ("1,3,0", Some(1)),
            ("GPU-bb,GPU-aa11", Some(2)),
            ("GPU-bb,GPU-aa,GPU-aa22", Some(1)),
            ("GPU-cc", Some(0)),
            ("0,0", None),
            ("0,GPU-bb", None),
            ("GPU-bb,0", None),
            ("MIG-aa11", None),
            ("1gpu", None),
        ] {
            assert_eq!(super::count_listed(list, &uuids), count, "{list:?}");
        }
    }
}
