//! `tensorferry.Event`.

use pyo3::prelude::*;
use tensorferry_core::{Event, Stream};

use crate::classes::PyDevice;
use crate::devices::stream::stream_of;
use crate::interop::arguments;
use crate::support::errors::OrRaise;

/// Marks a point in a stream's work on `device`, so that the host or another stream can wait for
/// it.
///
/// An event that was never recorded counts as finished. Pass `enable_timing=True` if you will call
/// `elapsed_time`. An unknown device raises `DeviceError`.
///
/// >>> event = ferry.Event("cpu")
/// >>> event.record()
/// >>> event.synchronize()
/// >>> event.query()
/// True
#[pyclass(name = "Event", module = "tensorferry", frozen, weakref)]
pub struct PyEvent(pub Event);

impl PyEvent {
    fn or_current(&self, stream: Option<&Bound<PyAny>>) -> PyResult<Stream> {
        let device = self.0.device();
        stream.map_or_else(|| Ok(device.current_stream()), |it| stream_of(it, Some(device)))
    }
}

#[pymethods]
impl PyEvent {
    #[new]
    #[pyo3(signature = (device, enable_timing = false))]
    fn new(device: &Bound<PyAny>, enable_timing: bool) -> PyResult<Self> {
        let (py, device) = (device.py(), arguments::device(Some(device))?);
        let create = if enable_timing { Event::with_timing } else { Event::new };
        py.detach(|| create(device)).map(Self).or_raise(py)
    }

    /// The device whose streams it can be recorded on.
    #[getter]
    fn device(&self) -> PyDevice {
        PyDevice(self.0.device())
    }

    /// Marks the end of the work that `stream` has now. The default is the current stream.
    #[pyo3(signature = (stream = None))]
    fn record(&self, py: Python, stream: Option<&Bound<PyAny>>) -> PyResult<()> {
        self.0.record(&self.or_current(stream)?).or_raise(py)
    }

    /// Makes the later work of `stream` wait for this event. The default is the current stream. The
    /// call itself does not block.
    #[pyo3(signature = (stream = None))]
    fn wait(&self, py: Python, stream: Option<&Bound<PyAny>>) -> PyResult<()> {
        let stream = self.or_current(stream)?;
        py.detach(|| stream.wait_event(&self.0)).or_raise(py)
    }

    /// Returns whether the work before the event has finished.
    fn query(&self, py: Python) -> PyResult<bool> {
        self.0.query().or_raise(py)
    }

    /// Blocks until the work before the event has finished.
    fn synchronize(&self, py: Python) -> PyResult<()> {
        py.detach(|| self.0.synchronize()).or_raise(py)
    }

    /// Returns the milliseconds from this event to `end`. Both must have been created with
    /// `enable_timing` and must have finished, or the call raises `ferry.Error`.
    fn elapsed_time(&self, py: Python, end: &Self) -> PyResult<f64> {
        self.0.elapsed_time(&end.0).or_raise(py)
    }

    fn __repr__(&self) -> String {
        format!("<tensorferry.{:?}>", self.0)
    }
}
