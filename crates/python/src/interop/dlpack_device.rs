//! How DLPack, and the CUDA protocols of Python, number devices and streams.

use std::any::Any;

use dlpark::ffi::{DLDevice, DLDeviceType};
use tensorferry_core::{
    Address, Device, DeviceType, Error, RawStream, Result, Stream, backends, device_of, registered,
};

fn type_of(kind: DeviceType) -> DLDeviceType {
    DLDeviceType(kind.backend().dlpack_device_type())
}

pub fn describe(device: Device) -> DLDevice {
    DLDevice { device_type: type_of(device.device_type()), device_id: device.index() as i32 }
}

/// The backends that declare a DLPack type: at least one.
pub fn declaring(wanted: DLDeviceType) -> Result<Vec<DeviceType>> {
    let wanted = match wanted {
        // Pinned memory is the host's.
        DLDeviceType::CUDAHOST | DLDeviceType::ROCMHOST => DLDeviceType::CPU,
        DLDeviceType::CUDAMANAGED => DLDeviceType::CUDA,
        other => other,
    };
    let mut found: Vec<_> = registered().filter(|&it| type_of(it) == wanted).collect();
    if found.is_empty() {
        found.extend(backends().into_iter().filter(|&it| type_of(it) == wanted));
    }
    if found.is_empty() {
        return Err(Error::Device(format!(
            "no backend is registered for DLPack device type {}; install the vendor's tensorferry \
             plug-in, or move the tensor to the host",
            wanted.0
        )));
    }
    // One that cannot be used is kept only to say why.
    if found.len() > 1 && found.iter().any(|it| it.is_available()) {
        found.retain(|it| it.is_available());
    }
    Ok(found)
}

/// The device of a DLPack tensor whose data is at `address`.
pub fn resolve(device: DLDevice, address: Address) -> Result<Device> {
    if device.device_type == DLDeviceType::CPU {
        return Ok(Device::cpu());
    }
    // A message may have thousands of tensors, so the usual case makes no list.
    let mut declared = registered().filter(|&it| type_of(it) == device.device_type);
    if let (Some(only), None) = (declared.next(), declared.next()) {
        return only.device(device.device_id as u32);
    }
    match declaring(device.device_type)?[..] {
        [only] if only.is_host() => Ok(Device::cpu()),
        [only] => only.device(device.device_id as u32),
        // An empty tensor has no address, and no bytes to get wrong.
        [first, ..] if address == 0 => first.device(device.device_id as u32),
        ref several => Some(device_of(address)?)
            .filter(|it| several.contains(&it.device_type()))
            .ok_or_else(|| {
                Error::Device(format!(
                    "the backends {several:?} all declare DLPack device type {}, and none claims \
                     address {address:#x}",
                    device.device_type.0
                ))
            }),
    }
}

pub fn speaks_cuda(device: Device) -> bool {
    type_of(device.device_type()) == DLDeviceType::CUDA
}

pub fn cuda_backend() -> Result<DeviceType> {
    Ok(declaring(DLDeviceType::CUDA)?[0])
}

/// Whether the standard says what a stream's number means on this device.
pub fn numbers_streams(device: Device) -> bool {
    matches!(type_of(device.device_type()), DLDeviceType::CUDA | DLDeviceType::ROCM)
}

/// For CUDA, zero would be ambiguous: the default stream is 1.
pub fn stream_number(stream: &Stream) -> RawStream {
    if stream.raw() == 0 && speaks_cuda(stream.device()) { 1 } else { stream.raw() }
}

/// Wraps another library's stream. For CUDA, 2 is each thread's own default stream.
///
/// # Safety
/// As for [`Stream::from_raw`].
pub unsafe fn foreign_stream(
    device: Device,
    raw: RawStream,
    owner: impl Any + Send + Sync,
) -> Stream {
    // SAFETY: the caller vouches for the handle.
    unsafe {
        match raw {
            2 if speaks_cuda(device) => Stream::per_thread(device, raw),
            _ => Stream::from_raw(device, raw, owner),
        }
    }
}

/// The inverse of [`stream_number`].
pub fn raw_stream(device: Device, number: i64) -> Result<RawStream> {
    match (number, type_of(device.device_type())) {
        (..0, _) | (0, DLDeviceType::CUDA) | (1 | 2, DLDeviceType::ROCM) => {
            Err(Error::Invalid(format!("{number} is no stream of {device}")))
        }
        (1, DLDeviceType::CUDA) => Ok(0),
        _ => Ok(number as RawStream),
    }
}
