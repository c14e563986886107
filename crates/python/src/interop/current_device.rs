//! Each thread's current device, kept the same for us and for torch.

use pyo3::intern;
use pyo3::prelude::*;
use tensorferry_core::{Device, DeviceType};

use crate::support::errors::OrRaise;
use crate::support::lazy::{hook, imported};

/// What torch calls a type of device, if it could have another current one than ours.
fn torch_name(py: Python, kind: DeviceType) -> Option<&'static str> {
    let may_differ = kind.device_count() > 1 && imported(intern!(py, "torch")).is_some();
    kind.backend().torch_name().filter(|_| may_differ)
}

/// The device that a type's bare name stands for.
pub fn current_device(py: Python, kind: DeviceType) -> PyResult<Device> {
    let ask = |name| hook(py, "torch_device")?.call1((name,))?.extract::<Option<u32>>();
    match torch_name(py, kind).map(ask).transpose()?.flatten() {
        Some(index) => kind.device(index),
        None => kind.current_device(),
    }
    .or_raise(py)
}

pub fn set_torch_device(py: Python, device: Device) -> PyResult<()> {
    let set = |name| hook(py, "set_torch_device")?.call1((name, device.index())).map(drop);
    torch_name(py, device.device_type()).map_or(Ok(()), set)
}

/// Makes a device torch's current one, until `close` is called on the result.
pub fn enter_torch_device(py: Python, device: Device) -> PyResult<Option<Py<PyAny>>> {
    let enter = |name| Ok(hook(py, "enter_torch_device")?.call1((name, device.index()))?.unbind());
    torch_name(py, device.device_type()).map(enter).transpose()
}
