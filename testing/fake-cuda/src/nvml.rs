//! NVML: it sees every GPU whatever `CUDA_VISIBLE_DEVICES` says, and in another order than CUDA.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use tensorferry_core::process::PerProcess;

use crate::calls::{Outcome, exports, give, give_text, is_odd, require};
use crate::devices::{GPUS, uuid_text};

const UNINITIALIZED: i32 = 1;
const INVALID_ARGUMENT: i32 = 2;
const NOT_SUPPORTED: i32 = 3;
const DRIVER_NOT_LOADED: i32 = 9;

const FIRST_HANDLE: usize = 0x7000;

static USERS: PerProcess<AtomicU32> = PerProcess::new();

fn started() -> Outcome {
    require(USERS.get().load(SeqCst) > 0, UNINITIALIZED)
}

fn physical(handle: usize) -> Outcome<u8> {
    started()?;
    (0..GPUS).find(|&it| FIRST_HANDLE + usize::from(it) == handle).ok_or(INVALID_ARGUMENT)
}

exports!(
    fn nvmlInit_v2() {
        require(!is_odd("no-nvml"), DRIVER_NOT_LOADED)?;
        USERS.get().fetch_add(1, SeqCst);
        Ok(())
    }

    fn nvmlShutdown() {
        started()?;
        USERS.get().fetch_sub(1, SeqCst);
        Ok(())
    }

    fn nvmlDeviceGetCount_v2(count: &mut u32) {
        started()?;
        give(count, GPUS.into())
    }

    fn nvmlDeviceGetHandleByIndex_v2(index: u32, handle: &mut usize) {
        started()?;
        require(index < GPUS.into(), INVALID_ARGUMENT)?;
        give(handle, FIRST_HANDLE + usize::from(GPUS - 1) - index as usize)
    }

    fn nvmlDeviceGetUUID(handle: usize, uuid: *mut u8, room: u32) {
        give_text(uuid, room as usize, &uuid_text(physical(handle)?))
    }

    fn nvmlDeviceGetMigMode(handle: usize, current: &mut u32, pending: &mut u32) {
        require(physical(handle)? == 0, NOT_SUPPORTED)?;
        *pending = is_odd("mig").into();
        give(current, *pending)
    }

    fn nvmlDeviceGetUtilizationRates(handle: usize, percents: &mut [u32; 2]) {
        give(percents, [25 + u32::from(physical(handle)?), 0])
    }

    fn nvmlDeviceGetMemoryInfo(handle: usize, bytes: &mut [u64; 3]) {
        physical(handle)?;
        give(bytes, [8 << 30, 6 << 30, 2 << 30])
    }

    fn nvmlDeviceGetPowerUsage(handle: usize, milliwatts: &mut u32) {
        physical(handle)?;
        give(milliwatts, 70_500)
    }

    fn nvmlDeviceGetEnforcedPowerLimit(handle: usize, milliwatts: &mut u32) {
        physical(handle)?;
        give(milliwatts, 300_000)
    }

    fn nvmlDeviceGetTotalEnergyConsumption(handle: usize, millijoules: &mut u64) {
        require(physical(handle)? == 0, NOT_SUPPORTED)?;
        give(millijoules, 9_000_000)
    }
);
