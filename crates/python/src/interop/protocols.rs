//! The Python protocols by which libraries hand each other tensors, and the ordering they ask for.

use dlpark::DlpackFlags;
use dlpark::ffi::{DLDeviceType, DLManagedTensor, DLManagedTensorVersioned};
use pyo3::exceptions::{PyAttributeError, PyBufferError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyTuple};
use tensorferry_core::{Device, Result, Stream, Tensor, release_parked};

use crate::classes::PyTensor;
use crate::interop::dlpack::{self, Owned};
use crate::interop::dlpack_device::{self, numbers_streams, stream_number};
use crate::interop::framework::framework_streams;
use crate::interop::ndarray::NumPy;
use crate::interop::torch::{Torch, record_use_by_torch};
use crate::support::blocking::blocking;
use crate::support::errors::OrRaise;
use crate::support::lazy::hook;

/// A program may make no other call of ours, so each export also lets go of earlier ones.
fn record_use_by_another(py: Python, tensor: &Tensor, device: Device) -> PyResult<()> {
    tensor.storage().record_unseen_use(device);
    blocking(py, None, |wait| {
        release_parked(false, wait);
        Ok(())
    })
}

pub fn dlpack_device(device: Device) -> (u32, i32) {
    let device = dlpack_device::describe(device);
    (device.device_type.0, device.device_id)
}

/// `__dlpack__`.
pub fn to_capsule<'py>(
    py: Python<'py>,
    tensor: &Tensor,
    stream: Option<i64>,
    max_version: Option<(u32, u32)>,
    dl_device: Option<(u32, i32)>,
    copy: Option<bool>,
) -> PyResult<Bound<'py, PyAny>> {
    let refuse = |reason: &str| Err(PyBufferError::new_err(format!("{tensor:?} {reason}")));
    let device = match dl_device.filter(|&it| it != dlpack_device(tensor.device())) {
        None => tensor.device(),
        Some(_) if copy == Some(false) => return refuse("needs a copy to reach another device"),
        Some(wanted) if wanted == dlpack_device(Device::cpu()) => Device::cpu(),
        Some(_) => return refuse("can be exported only to its own device and to the host"),
    };
    if device.is_host() && stream.is_some_and(|stream| stream != -1) {
        return refuse("is exported on the host, which has no streams");
    }
    let (tensor, flags) = if copy == Some(true) || device != tensor.device() {
        let copy = || tensor.empty_like(device).and_then(|it| it.copy_from(tensor).map(|()| it));
        (py.detach(copy).or_raise(py)?, DlpackFlags::IS_COPIED)
    } else {
        (tensor.clone(), DlpackFlags::empty())
    };
    if !device.is_host() {
        py.detach(|| order_consumer(device, stream)).or_raise(py)?;
        match hook(py, "is_called_by_torch")?.call0()?.is_truthy()? {
            true => record_use_by_torch(py, tensor.storage(), device)?,
            false => record_use_by_another(py, &tensor, device)?,
        }
    }
    match max_version {
        Some((1.., _)) => Owned::<DLManagedTensorVersioned>::export(tensor, flags).into_capsule(py),
        _ if tensor.is_read_only() => refuse("is read-only, which needs DLPack 1.0 or later"),
        _ => Owned::<DLManagedTensor>::export(tensor, flags).into_capsule(py),
    }
}

fn order_consumer(device: Device, stream: Option<i64>) -> Result<()> {
    let raw = match stream {
        Some(-1) => return Ok(()),
        Some(number) => dlpack_device::raw_stream(device, number)?,
        None if numbers_streams(device) => 0,
        // The consumer could use any stream.
        None => return device.current_stream().synchronize(),
    };
    // SAFETY: the protocol makes the number a live stream for the length of this call.
    unsafe { Stream::from_raw(device, raw, ()) }.wait_stream(&device.current_stream())
}

/// `__cuda_array_interface__`, version 3.
pub fn cuda_array_interface<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyDict>> {
    let (device, item) = (tensor.device(), tensor.dtype().size() as isize);
    let kind = match tensor.dtype().to_dlpack().0 {
        _ if !dlpack_device::speaks_cuda(device) => None,
        0 => Some('i'),
        1 => Some('u'),
        2 => Some('f'),
        5 if item > 4 => Some('c'),
        6 => Some('b'),
        _ => None,
    };
    let Some(kind) = kind else {
        let text = format!("{tensor:?} has no __cuda_array_interface__; use DLPack");
        return Err(PyAttributeError::new_err(text));
    };
    record_use_by_another(py, tensor, device)?;
    let address = if tensor.nbytes() == 0 { 0 } else { tensor.data_ptr() as usize };
    let strides = PyTuple::new(py, tensor.strides().iter().map(|stride| stride * item))?;
    let interface = PyDict::new(py);
    interface.set_item("version", 3)?;
    interface.set_item("shape", PyTuple::new(py, tensor.shape())?)?;
    interface.set_item("typestr", format!("{}{kind}{item}", if item == 1 { '|' } else { '<' }))?;
    interface.set_item("data", (address, tensor.is_read_only()))?;
    interface.set_item("strides", (!tensor.layout().is_contiguous()).then_some(strides))?;
    interface.set_item("stream", stream_number(&device.current_stream()))?;
    Ok(interface)
}

/// Asks an object for a capsule, in the newest form that it knows.
pub fn ask_for_capsule<'py>(
    x: &Bound<'py, PyAny>,
    stream: Option<i64>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = x.py();
    let Some(export) = x.getattr_opt(intern!(py, "__dlpack__"))? else {
        let class = x.get_type().name()?;
        return Err(PyTypeError::new_err(format!("{class} does not support DLPack")));
    };
    let (options, version) = (PyDict::new(py), intern!(py, "max_version"));
    options.set_item(version, dlpack::VERSION)?;
    if let Some(stream) = stream {
        options.set_item(intern!(py, "stream"), stream)?;
    }
    match export.call((), Some(&options)) {
        // The protocol's way of saying that the producer predates DLPack 1.0.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            options.del_item(version)?;
            export.call((), Some(&options))
        }
        outcome => outcome,
    }
}

/// The stream that a producer should order its work before, if it can be told one.
fn consumer_stream(x: &Bound<PyAny>) -> PyResult<Option<Stream>> {
    let py = x.py();
    let Some(ask) = x.getattr_opt(intern!(py, "__dlpack_device__"))? else { return Ok(None) };
    let (kind, index): (u32, u32) = ask.call0()?.extract()?;
    Ok(match dlpack_device::declaring(DLDeviceType(kind)).or_raise(py)?[..] {
        [only] if !only.is_host() => Some(only.device(index).or_raise(py)?.current_stream()),
        _ => None,
    }
    .filter(|stream| numbers_streams(stream.device())))
}

/// Returns a `Tensor` over the memory of `x`, with no copy.
///
/// `x` is any object with `__dlpack__`, such as a NumPy array or a torch tensor, and the result is
/// safe to use on the current stream. `x` may also be a DLPack capsule whose memory has already
/// been written. Anything else raises `TypeError`.
///
/// >>> ferry.from_dlpack(np.zeros((2, 3), "float32"))
/// tensorferry.Tensor(shape=(2, 3), dtype='float32', device='cpu')
#[pyfunction]
#[pyo3(signature = (x, /))]
pub fn from_dlpack(x: &Bound<PyAny>) -> PyResult<PyTensor> {
    let py = x.py();
    if let Ok(tensor) = x.cast_exact::<PyTensor>() {
        return Ok(PyTensor(tensor.get().0.clone()));
    }
    if x.is_instance_of::<PyCapsule>() {
        return dlpack::consume(x, None)?.map(PyTensor).or_raise(py);
    }
    if let Some(torch) = Torch::if_imported(py)
        && torch.is_tensor(x)?
    {
        // torch's `__dlpack__` refuses all but its current device, and orders only CUDA's streams.
        let tensor = torch.export(&hook(py, "torch_exportable")?.call1((x,))?)?.or_raise(py)?;
        let ours = tensor.device().current_stream();
        let theirs = framework_streams(py, [tensor.device()])?;
        py.detach(|| theirs.iter().try_for_each(|it| ours.wait_stream(it))).or_raise(py)?;
        return Ok(PyTensor(tensor));
    }
    let stream = consumer_stream(x)?;
    let capsule = match ask_for_capsule(x, stream.as_ref().map(|it| stream_number(it) as i64)) {
        Ok(capsule) => capsule,
        // Before 2.1, NumPy exports no read-only array.
        Err(error) => {
            let view = NumPy::if_imported(py).and_then(|numpy| numpy.view(x));
            return view.filter(Tensor::is_read_only).map(PyTensor).ok_or(error);
        }
    };
    let tensor = dlpack::consume(&capsule, None)?.or_raise(py)?;
    if stream.is_none() && !tensor.device().is_host() {
        py.detach(|| tensor.device().synchronize()).or_raise(py)?;
    }
    Ok(PyTensor(tensor))
}
