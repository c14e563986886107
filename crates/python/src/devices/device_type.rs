//! The registry, and one registered backend, for `_devices/interface.py`.

use std::path::PathBuf;

use pyo3::prelude::*;
use tensorferry_core::{Abilities, DeviceType, Properties, Tensor, release_parked};

use crate::classes::{PyDevice, PyTensor};
use crate::devices::adapter::Adapter;
use crate::devices::stream::PyStream;
use crate::interop::arguments;
use crate::support::attach::with_python;
use crate::support::blocking::blocking;
use crate::support::errors::OrRaise;
use crate::support::lazy::hook;

#[pyclass(name = "DeviceType", module = "tensorferry._native", frozen)]
pub struct PyDeviceType(DeviceType);

/// Registers the plug-ins that installed packages announce, and describes those that failed.
pub fn discover() -> String {
    with_python(|py| hook(py, "discover")?.call0()?.extract())
        .and_then(PyResult::ok)
        .unwrap_or_default()
}

/// The backends that are registered so far.
#[pyfunction]
pub fn registered() -> Vec<&'static str> {
    tensorferry_core::registered().map(DeviceType::name).collect()
}

fn to_python<'py>(py: Python<'py>, it: &Properties) -> PyResult<Bound<'py, PyAny>> {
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
impl PyDeviceType {
    #[new]
    fn new(py: Python, name: &str) -> PyResult<Self> {
        tensorferry_core::backend(name).map(Self).or_raise(py)
    }

    #[staticmethod]
    fn load(py: Python, path: PathBuf) -> PyResult<Self> {
        // SAFETY: loading a plug-in is trusting it, as importing a module is.
        unsafe { tensorferry_core::load_plugin(path) }.map(Self).or_raise(py)
    }

    #[staticmethod]
    fn register(name: String, backend: &Bound<PyAny>, methods: Vec<String>) -> PyResult<Self> {
        let adapter = Adapter::new(name, backend, &methods)?;
        tensorferry_core::register_backend(adapter).map(Self).or_raise(backend.py())
    }

    #[getter]
    fn name(&self) -> &'static str {
        self.0.name()
    }

    #[getter]
    fn abilities(&self) -> Vec<String> {
        names(self.0.abilities())
    }

    fn devices(&self, py: Python) -> PyResult<Vec<PyDevice>> {
        Ok(py.detach(|| self.0.devices()).or_raise(py)?.into_iter().map(PyDevice).collect())
    }

    fn device(&self, py: Python, index: Option<u32>) -> PyResult<PyDevice> {
        index
            .map_or_else(|| self.0.current_device(), |it| self.0.device(it))
            .map(PyDevice)
            .or_raise(py)
    }

    #[staticmethod]
    fn set_device(py: Python, device: &PyDevice) -> PyResult<()> {
        py.detach(|| device.0.set_current()).or_raise(py)
    }

    #[staticmethod]
    fn current_stream(device: &PyDevice) -> PyStream {
        PyStream(device.0.current_stream())
    }

    #[staticmethod]
    fn default_stream(device: &PyDevice) -> PyStream {
        PyStream(device.0.default_stream())
    }

    #[staticmethod]
    fn set_stream(py: Python, stream: &PyStream) -> PyResult<()> {
        py.detach(|| stream.0.set_current()).or_raise(py)
    }

    #[staticmethod]
    fn synchronize(py: Python, device: &PyDevice) -> PyResult<()> {
        py.detach(|| device.0.synchronize()).or_raise(py)?;
        blocking(py, None, |wait| {
            release_parked(true, wait);
            Ok(())
        })
    }

    #[staticmethod]
    fn properties<'py>(py: Python<'py>, device: &PyDevice) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, py.detach(|| device.0.properties()).or_raise(py)?)
    }

    #[staticmethod]
    fn empty(shape: &Bound<PyAny>, dtype: &Bound<PyAny>, device: &PyDevice) -> PyResult<PyTensor> {
        let py = shape.py();
        let (shape, dtype) = (arguments::dims("shape", shape)?, arguments::dtype(Some(dtype))?);
        let allocate = || Tensor::empty(&shape, dtype, device.0);
        if device.0.is_host() { allocate() } else { py.detach(allocate) }.map(PyTensor).or_raise(py)
    }

    #[staticmethod]
    fn memory_stats<'py>(py: Python<'py>, device: &PyDevice) -> PyResult<Bound<'py, PyAny>> {
        let it = device.0.memory_stats();
        let bytes = (it.allocated_bytes, it.reserved_bytes, it.peak_allocated_bytes);
        hook(py, "MemoryStats")?.call1((bytes.0, bytes.1, bytes.2, it.hits, it.misses, it.retries))
    }

    #[staticmethod]
    fn empty_cache(py: Python, device: &PyDevice) -> PyResult<()> {
        py.detach(|| device.0.empty_cache()).or_raise(py)
    }

    #[staticmethod]
    fn pause_releases(py: Python, device: &PyDevice) -> PyResult<()> {
        blocking(py, None, |wait| device.0.pause_releases(wait))
    }

    #[staticmethod]
    fn resume_releases(device: &PyDevice) {
        device.0.resume_releases();
    }

    fn worker_set_device(&self, py: Python, index: u32) -> PyResult<()> {
        self.0.worker().set_device(index).or_raise(py)
    }

    fn worker_current_device(&self) -> u32 {
        self.0.worker().current_device()
    }

    fn worker_properties<'py>(&self, py: Python<'py>, index: u32) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, self.0.worker().properties(index).or_raise(py)?)
    }

    fn snapshot(&self) -> Option<Vec<u8>> {
        self.0.worker().snapshot()
    }

    fn adopt(&self, py: Python, snapshot: &[u8]) -> PyResult<()> {
        self.0.worker().adopt(snapshot).or_raise(py)
    }

    /// The name of each conformance check, and the abilities that it needs.
    #[staticmethod]
    fn checks() -> Vec<(&'static str, Vec<String>)> {
        tensorferry_conformance::CHECKS.iter().map(|it| (it.name, names(it.needs))).collect()
    }

    #[staticmethod]
    fn check(py: Python, name: &str, device: &PyDevice) -> PyResult<()> {
        let mut named = tensorferry_conformance::CHECKS.iter().filter(|check| check.name == name);
        py.detach(|| named.try_for_each(|check| (check.run)(device.0))).or_raise(py)
    }
}

fn names(abilities: Abilities) -> Vec<String> {
    abilities.iter_names().map(|(name, _)| name.to_lowercase()).collect()
}
