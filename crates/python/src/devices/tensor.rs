//! `tensorferry.Tensor`.

use std::ffi::c_int;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyTuple};
use pyo3::{IntoPyObjectExt, ffi};
use tensorferry_core::{Device, Layout, Result, Tensor};

use crate::classes::{PyDevice, PyTensor};
use crate::devices::stream::stream_of;
use crate::interop::framework::framework_streams;
use crate::interop::ndarray::NumPy;
use crate::interop::{arguments, buffer, protocols};
use crate::support::errors::{OrRaise, invalid};
use crate::support::lazy::hook;

fn copy(to: &Tensor, from: &Tensor, non_blocking: bool) -> Result<()> {
    if non_blocking { to.copy_from_async(from) } else { to.copy_from(from) }
}

#[pymethods]
impl PyTensor {
    /// The length of each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    /// The step of each dimension, in elements.
    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.strides())
    }

    /// The name of the element type, such as `"float32"`.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    /// The device that has the elements.
    #[getter]
    fn device(&self) -> PyDevice {
        PyDevice(self.0.device())
    }

    /// The address of the first element.
    #[getter]
    fn data_ptr(&self) -> usize {
        self.0.data_ptr() as usize
    }

    /// The number of elements times their size.
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.nbytes()
    }

    /// Returns a NumPy array over the same memory. It raises `DeviceError` if the tensor is not on
    /// the host. The bfloat16 and float8 types need the ml_dtypes package.
    fn numpy<'py>(this: Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        NumPy::import(this.py())?.array(this)
    }

    /// Returns this tensor if it is on `device`, and otherwise a copy there that is private to this
    /// process. `non_blocking` means the same as in `copy_`. An unknown device raises
    /// `DeviceError`.
    #[pyo3(signature = (device, non_blocking = false))]
    fn to<'py>(
        this: Bound<'py, Self>,
        device: &Bound<PyAny>,
        non_blocking: bool,
    ) -> PyResult<Bound<'py, Self>> {
        let (py, source, device) = (this.py(), &this.get().0, arguments::device(Some(device))?);
        if device == source.device() {
            return Ok(this);
        }
        let made = || {
            source.empty_like(device).and_then(|it| copy(&it, source, non_blocking).map(|()| it))
        };
        Bound::new(py, Self(py.detach(made).or_raise(py)?))
    }

    /// Overwrites the elements with those of `source`, and returns this tensor. `source` is a
    /// tensor of any library on any device. It must have the same shape and dtype, or the call
    /// raises `ValueError`.
    ///
    /// The copy runs after the earlier work on the current streams of both devices, including
    /// torch's or CuPy's stream if `source` is theirs. If either tensor is on the host, the call
    /// waits for the copy, unless `non_blocking` is true.
    #[pyo3(signature = (source, non_blocking = false))]
    fn copy_<'py>(
        this: Bound<'py, Self>,
        source: &Bound<PyAny>,
        non_blocking: bool,
    ) -> PyResult<Bound<'py, Self>> {
        let (py, target, is_ours) = (this.py(), &this.get().0, source.is_instance_of::<Self>());
        let source = protocols::from_dlpack(source)?.0;
        let theirs = framework_streams(py, (!is_ours).then(|| source.device()))?;
        py.detach(|| {
            copy(target, &source, non_blocking)?;
            // The other library's next write to its tensor must not overtake the copy.
            let reading = source.device().current_stream();
            theirs.iter().try_for_each(|it| it.wait_stream(&reading))
        })
        .or_raise(py)?;
        Ok(this)
    }

    /// Returns a host tensor that `device` can copy to and from directly. For a tensor in an arena
    /// that is a view of the same memory, and for any other tensor it is a copy.
    fn pin_memory(&self, device: &Bound<PyAny>) -> PyResult<Self> {
        let (py, device) = (device.py(), arguments::device(Some(device))?);
        let pinned = py.detach(|| tensorferry_ipc::pin_memory(&self.0, device)).or_raise(py)?;
        // torch sees that it is pinned, and may upload from it long after it has been dropped.
        pinned.storage().record_unseen_use(device);
        Ok(Self(pinned))
    }

    /// Notes that `stream` uses this tensor. When the last view has gone, the memory is then not
    /// reused until the stream has finished the work that it has at that moment.
    fn record_stream(&self, stream: &Bound<PyAny>) -> PyResult<()> {
        stream_of(stream, Some(self.0.device())).map(|stream| self.0.record_stream(&stream))
    }

    #[pyo3(signature = (*args, **options))]
    fn __array__<'py>(
        this: Bound<'py, Self>,
        args: &Bound<'py, PyTuple>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        Self::numpy(this)?.call_method("__array__", args, options)
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        protocols::to_capsule(py, &self.0, stream, max_version, dl_device, copy)
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        protocols::dlpack_device(self.0.device())
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        protocols::cuda_array_interface(py, &self.0)
    }

    unsafe fn __getbuffer__(
        this: Bound<Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: Python passes a view to fill, and releases it once.
        unsafe { buffer::fill(this, view, flags) }
    }

    unsafe fn __releasebuffer__(&self, view: *mut ffi::Py_buffer) {
        // SAFETY: Python passes a view that `__getbuffer__` filled.
        unsafe { buffer::release(view) }
    }

    /// Outside a queue, a tensor is pickled by value.
    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let source = py.detach(|| self.0.to(Device::cpu())).or_raise(py)?;
        let bytes = PyBytes::new_with(py, self.0.nbytes(), |bytes| {
            let layout = self.0.layout().to_contiguous();
            // SAFETY: `bytes` has room for every element, and outlives the view.
            let target =
                unsafe { Tensor::wrap(Device::cpu(), bytes.as_mut_ptr() as usize, layout, ()) };
            target.copy_from(&source).or_raise(py)
        })?;
        let arguments = (bytes, self.shape(py)?, self.dtype(), self.0.device().to_string());
        (hook(py, "tensor_from_bytes")?, arguments).into_bound_py_any(py)
    }

    fn __repr__(&self, py: Python) -> PyResult<String> {
        let (shape, dtype, device) = (self.shape(py)?, self.dtype(), self.0.device());
        Ok(format!("tensorferry.Tensor(shape={shape}, dtype='{dtype}', device='{device}')"))
    }
}

/// Undoes `Tensor.__reduce__`. Stored pickles name this function.
#[pyfunction]
pub fn tensor_from_bytes(
    bytes: &Bound<PyBytes>,
    shape: &Bound<PyAny>,
    dtype: &Bound<PyAny>,
    device: &Bound<PyAny>,
) -> PyResult<PyTensor> {
    let (py, bytes) = (bytes.py(), bytes.as_bytes());
    let (shape, dtype) = (arguments::dims("shape", shape)?, arguments::dtype(Some(dtype))?);
    let layout = Layout::contiguous(&shape, dtype).or_raise(py)?;
    if layout.nbytes() != bytes.len() {
        return Err(invalid(py, format!("{} bytes do not fill shape {shape:?}", bytes.len())));
    }
    let device = arguments::device(Some(device))?;
    let tensor = Tensor::empty(&shape, dtype, Device::cpu()).or_raise(py)?;
    // SAFETY: `bytes` has every element and outlives the view, which is only read.
    let source = unsafe { Tensor::wrap(Device::cpu(), bytes.as_ptr() as usize, layout, ()) };
    tensor.copy_from(&source).or_raise(py)?;
    py.detach(|| tensor.to(device)).map(PyTensor).or_raise(py)
}
