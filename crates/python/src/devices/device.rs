//! `tensorferry.Device`. Its private methods are for `_devices/interface.py`.

use pyo3::prelude::*;
use pyo3::types::{PyString, PyType};
use tensorferry_core::{Properties, Tensor, release_parked};

use crate::classes::{PyDevice, PyTensor};
use crate::devices::stream::PyStream;
use crate::interop::arguments;
use crate::interop::current_device::{enter_torch_device, set_torch_device};
use crate::support::blocking::blocking;
use crate::support::errors::OrRaise;
use crate::support::lazy::hook;

pub fn properties_object<'py>(py: Python<'py>, it: &Properties) -> PyResult<Bound<'py, PyAny>> {
    let (major, minor) = it.compute_capability;
    let (count, granularity) = (it.multi_processor_count, it.segment_granularity);
    hook(py, "DeviceProperties")?.call1((
        &it.name,
        it.uuid,
        it.total_memory,
        major,
        minor,
        count,
        granularity,
        it.is_software,
    ))
}

#[pymethods]
impl PyDevice {
    #[new]
    fn new(name: &Bound<PyAny>) -> PyResult<Self> {
        arguments::device(Some(name)).map(Self)
    }

    /// The name of the device's backend, such as `"cuda"`.
    #[getter]
    fn r#type(&self) -> &'static str {
        self.0.device_type().name()
    }

    /// The device's number among its backend's devices, in this process.
    #[getter]
    fn index(&self) -> u32 {
        self.0.index()
    }

    fn _set_current(&self, py: Python) -> PyResult<()> {
        py.detach(|| self.0.set_current()).or_raise(py)?;
        set_torch_device(py, self.0)
    }

    fn _enter_in_torch(&self, py: Python) -> PyResult<Option<Py<PyAny>>> {
        enter_torch_device(py, self.0)
    }

    fn _current_stream(&self) -> PyStream {
        PyStream(self.0.current_stream())
    }

    fn _default_stream(&self) -> PyStream {
        PyStream(self.0.default_stream())
    }

    fn _synchronize(&self, py: Python) -> PyResult<()> {
        py.detach(|| self.0.synchronize()).or_raise(py)?;
        blocking(py, None, |wait| {
            release_parked(true, wait);
            Ok(())
        })
    }

    fn _properties<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        properties_object(py, py.detach(|| self.0.properties()).or_raise(py)?)
    }

    fn _empty(&self, shape: &Bound<PyAny>, dtype: &Bound<PyAny>) -> PyResult<PyTensor> {
        let py = shape.py();
        let (shape, dtype) = (arguments::dims("shape", shape)?, arguments::dtype(Some(dtype))?);
        let allocate = || Tensor::empty(&shape, dtype, self.0);
        if self.0.is_host() { allocate() } else { py.detach(allocate) }.map(PyTensor).or_raise(py)
    }

    fn _memory_stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let it = self.0.memory_stats();
        let bytes = (it.allocated_bytes, it.reserved_bytes, it.peak_allocated_bytes);
        hook(py, "MemoryStats")?.call1((bytes.0, bytes.1, bytes.2, it.hits, it.misses, it.retries))
    }

    fn _empty_cache(&self, py: Python) -> PyResult<()> {
        py.detach(|| self.0.empty_cache()).or_raise(py)
    }

    fn _pause_releases(&self, py: Python) -> PyResult<()> {
        blocking(py, None, |wait| self.0.pause_releases(wait))
    }

    fn _resume_releases(&self) {
        self.0.resume_releases();
    }

    fn _check(&self, py: Python, name: &str) -> PyResult<()> {
        let mut named = tensorferry_conformance::CHECKS.iter().filter(|check| check.name == name);
        py.detach(|| named.try_for_each(|check| (check.run)(self.0))).or_raise(py)
    }

    fn __eq__(&self, other: &Bound<PyAny>) -> bool {
        match other.cast::<Self>() {
            Ok(other) => self.0 == other.get().0,
            Err(_) => other.cast::<PyString>().is_ok_and(|name| name == self.__str__().as_str()),
        }
    }

    fn __hash__(&self, py: Python) -> PyResult<isize> {
        PyString::new(py, &self.__str__()).hash()
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> (Bound<'py, PyType>, (String,)) {
        (this.get_type(), (this.get().__str__(),))
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        format!("tensorferry.Device('{}')", self.0)
    }
}
