//! Python objects that are looked up once.

use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

/// The cell's value, made by `make` if there is none.
///
/// `make` runs outside the cell's own lock. It runs Python code, which may switch threads, fork,
/// or come back here from a `__del__`; at worst the value is made twice.
pub fn once<T>(cell: &OnceLock<T>, make: impl FnOnce() -> PyResult<T>) -> PyResult<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}

/// A module, if the program has imported it. Until then, no object can be of its types.
pub fn imported<'py>(name: &Bound<'py, PyString>) -> Option<Bound<'py, PyAny>> {
    // SAFETY: the call returns a new reference or null, with or without an exception.
    let module = unsafe {
        Bound::from_owned_ptr_or_opt(name.py(), pyo3::ffi::PyImport_GetModule(name.as_ptr()))
    };
    PyErr::take(name.py());
    module.filter(|module| !module.is_none())
}

/// An attribute of the package's `_hooks.py`. It is found through a reference that the package
/// left with us, since imports no longer work while the interpreter exits.
pub fn hook<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    let hooks = once(&HOOKS, || Ok(py.import("tensorferry._hooks")?.dict().copy()?.unbind()))?;
    hooks.bind(py).as_any().get_item(name)
}

static HOOKS: OnceLock<Py<PyDict>> = OnceLock::new();
