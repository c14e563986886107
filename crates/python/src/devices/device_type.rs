//! The registry, and one registered backend, for `_devices/interface.py`.

use std::path::PathBuf;

use pyo3::prelude::*;
use tensorferry_core::{Abilities, DeviceType};

use crate::classes::PyDevice;
use crate::devices::adapter::Adapter;
use crate::devices::device::properties_object;
use crate::interop::current_device::current_device;
use crate::support::attach::with_python;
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
        match index {
            Some(index) => self.0.device(index).or_raise(py),
            None => current_device(py, self.0),
        }
        .map(PyDevice)
    }

    fn worker_set_device(&self, py: Python, index: u32) -> PyResult<()> {
        self.0.worker().set_device(index).or_raise(py)
    }

    fn worker_current_device(&self) -> u32 {
        self.0.worker().current_device()
    }

    fn worker_properties<'py>(&self, py: Python<'py>, index: u32) -> PyResult<Bound<'py, PyAny>> {
        properties_object(py, self.0.worker().properties(index).or_raise(py)?)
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
}

fn names(abilities: Abilities) -> Vec<String> {
    abilities.iter_names().map(|(name, _)| name.to_lowercase()).collect()
}
