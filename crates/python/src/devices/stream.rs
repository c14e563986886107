//! `tensorferry.Stream`.

use std::cell::RefCell;

use pyo3::exceptions::{PyAttributeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyCFunction, PyTuple};
use tensorferry_core::{Device, Stream, StreamGuard};

use crate::classes::PyDevice;
use crate::devices::event::PyEvent;
use crate::interop::current_device::{current_device, enter_torch_device, set_torch_device};
use crate::interop::dlpack_device::foreign_stream;
use crate::interop::{arguments, dlpack_device};
use crate::support::errors::{OrRaise, exception, invalid};
use crate::support::lazy::hook;

/// A sequence of work that `device` runs in order, while the host goes on.
///
/// Inside `with stream:`, the stream and its device are this thread's current ones. An unknown
/// device raises `DeviceError`.
///
/// >>> stream = ferry.Stream("cpu")
/// >>> with stream:
/// ...     tensor = ferry.empty(3, "float64").copy_(np.ones(3))
/// >>> stream.synchronize()
#[pyclass(name = "Stream", module = "tensorferry", frozen, weakref, eq, hash)]
#[derive(PartialEq, Hash)]
pub struct PyStream(pub Stream);

thread_local! {
    /// With each guard, what puts torch's device back.
    static ENTERED: RefCell<Vec<(StreamGuard, Option<Py<PyAny>>)>> = const { RefCell::new(Vec::new()) };
}

/// One of ours, or an object with `__cuda_stream__`, which is then kept alive.
pub fn stream_of(object: &Bound<PyAny>, device: Option<Device>) -> PyResult<Stream> {
    let py = object.py();
    if let Ok(stream) = object.cast::<PyStream>() {
        return Ok(stream.get().0.clone());
    }
    if !object.hasattr("__cuda_stream__")? {
        return Err(PyTypeError::new_err(format!("{object:?} is not a stream")));
    }
    let (raw, index) = hook(py, "cuda_stream")?.call1((object,))?.extract::<(_, Option<u32>)>()?;
    let kind = match device.filter(|&it| dlpack_device::speaks_cuda(it)) {
        Some(device) => device.device_type(),
        None => dlpack_device::cuda_backend().or_raise(py)?,
    };
    let stated = device.filter(|it| it.device_type() == kind);
    let found = match index {
        Some(index) => kind.device(index).or_raise(py),
        None => stated.map_or_else(|| current_device(py, kind), Ok),
    };
    // SAFETY: the protocol promises a live stream for as long as the object lives.
    Ok(unsafe { foreign_stream(found?, raw, object.clone().unbind()) })
}

fn close(py: Python, in_torch: Option<Py<PyAny>>) -> PyResult<()> {
    in_torch.map_or(Ok(()), |it| it.call_method0(py, "close").map(drop))
}

#[pymethods]
impl PyStream {
    #[new]
    fn new(device: &Bound<PyAny>) -> PyResult<Self> {
        let (py, device) = (device.py(), arguments::device(Some(device))?);
        py.detach(|| Stream::new(device)).map(Self).or_raise(py)
    }

    /// Returns a `Stream` for another library's stream.
    ///
    /// `stream` is an object with `__cuda_stream__`, or an integer handle. A handle needs its
    /// `device`, or the call raises `ValueError`. It must stay valid for as long as the result, or
    /// any tensor that was recorded on it, exists.
    #[staticmethod]
    #[pyo3(signature = (stream, device = None))]
    fn wrap(stream: &Bound<PyAny>, device: Option<&Bound<PyAny>>) -> PyResult<Self> {
        let py = stream.py();
        let device = device.map(|it| arguments::device(Some(it))).transpose()?;
        if stream.hasattr("__index__")? {
            let device = device.ok_or_else(|| invalid(py, "a raw handle needs its device"))?;
            // SAFETY: the caller is told to keep the handle valid.
            return Ok(Self(unsafe { foreign_stream(device, arguments::address(stream)?, ()) }));
        }
        let wrapped = stream_of(stream, device)?;
        match device.filter(|&it| it != wrapped.device()) {
            Some(stated) => {
                Err(exception(py, "DeviceError", format!("{wrapped:?} is not of {stated}")))
            }
            None => Ok(Self(wrapped)),
        }
    }

    /// The device that runs the work.
    #[getter]
    fn device(&self) -> PyDevice {
        PyDevice(self.0.device())
    }

    /// The handle that the vendor's own runtime uses. Zero is the default stream.
    #[getter]
    fn handle(&self) -> usize {
        self.0.raw()
    }

    /// Returns whether all of the stream's work has finished.
    fn query(&self, py: Python) -> PyResult<bool> {
        self.0.query().or_raise(py)
    }

    /// Blocks until the work that the stream has now is finished. It raises `DeviceError` if that
    /// work failed.
    fn synchronize(&self, py: Python) -> PyResult<()> {
        py.detach(|| self.0.synchronize()).or_raise(py)
    }

    /// Records `event`, or a new event, after the work that the stream has now, and returns it.
    #[pyo3(signature = (event = None))]
    fn record_event(&self, py: Python, event: Option<Py<PyEvent>>) -> PyResult<Py<PyEvent>> {
        match event {
            Some(event) => event.get().0.record(&self.0).or_raise(py).map(|()| event),
            None => Py::new(py, PyEvent(self.0.record_event().or_raise(py)?)),
        }
    }

    /// Makes the stream's later work wait for `event`. The call itself does not block.
    fn wait_event(&self, py: Python, event: &PyEvent) -> PyResult<()> {
        py.detach(|| self.0.wait_event(&event.0)).or_raise(py)
    }

    /// Makes this stream's later work wait for the work that `stream` has now. The call itself does
    /// not block.
    fn wait_stream(&self, stream: &Bound<PyAny>) -> PyResult<()> {
        let (py, other) = (stream.py(), stream_of(stream, Some(self.0.device()))?);
        py.detach(|| self.0.wait_stream(&other)).or_raise(py)
    }

    fn _set_current(&self, py: Python) -> PyResult<()> {
        py.detach(|| self.0.set_current()).or_raise(py)?;
        set_torch_device(py, self.0.device())
    }

    /// For checks and tests: work that takes this long, on any backend.
    fn _sleep(&self, py: Python, seconds: f64) -> PyResult<()> {
        let pause = arguments::timeout(py, Some(seconds))?.unwrap_or_default();
        py.detach(|| self.0.launch_callback(move |_| std::thread::sleep(pause))).or_raise(py)
    }

    #[getter]
    fn __cuda_stream__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyCFunction>> {
        if !dlpack_device::speaks_cuda(self.0.device()) {
            return Err(PyAttributeError::new_err(format!("{:?} is no CUDA stream", self.0)));
        }
        let stream = self.0.clone();
        PyCFunction::new_closure(py, None, None, move |_, _| (0, stream.raw()))
    }

    fn __enter__(this: Bound<Self>) -> PyResult<Bound<Self>> {
        let (py, stream) = (this.py(), &this.get().0);
        // torch first, since only it knows which device it is to go back to.
        let in_torch = enter_torch_device(py, stream.device())?;
        match stream.guard() {
            Ok(guard) => ENTERED.with_borrow_mut(|entered| entered.push((guard, in_torch))),
            Err(error) => return close(py, in_torch).and(Err(error).or_raise(py)),
        }
        Ok(this)
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python, _exception: &Bound<PyTuple>) -> PyResult<()> {
        let Some((guard, in_torch)) = ENTERED.with_borrow_mut(Vec::pop) else { return Ok(()) };
        drop(guard);
        close(py, in_torch)
    }

    fn __repr__(&self) -> String {
        format!("<tensorferry.{:?}>", self.0)
    }
}
