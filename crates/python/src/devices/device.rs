//! `tensorferry.Device`.

use pyo3::prelude::*;
use pyo3::types::{PyString, PyType};

use crate::classes::PyDevice;
use crate::interop::arguments;

#[pymethods]
impl PyDevice {
    #[new]
    fn new(name: &Bound<PyAny>) -> PyResult<Self> {
        arguments::device(Some(name)).map(Self)
    }

    /// The name of its backend.
    #[getter]
    fn r#type(&self) -> &'static str {
        self.0.device_type().name()
    }

    /// Its number among that backend's devices, in this process.
    #[getter]
    fn index(&self) -> u32 {
        self.0.index()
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
