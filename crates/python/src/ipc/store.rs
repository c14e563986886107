//! `Arena.store`.

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use tensorferry_core::{Error, Result, Wait};
use tensorferry_ipc::{Copying, Lookup, MessageBuilder, Store, VersionRef};

use crate::classes::PyArena;
use crate::codec::decode::decode;
use crate::codec::encode::{Allowed, encode};
use crate::interop::arguments;
use crate::support::blocking::{Blocking, blocking};
use crate::support::errors::{exception, invalid};

/// Keeps versioned objects under keys, for any number of readers in any number of processes. Get it
/// from `Arena.store`.
///
/// A reader gets one whole version with no copy, and can keep it without blocking any writer. A
/// version is freed once a newer one exists and nobody holds it.
///
/// >>> store = ferry.Arena().store
/// >>> store.put("weights", {"bias": np.ones(2)})
/// 1
/// >>> store.get("weights")["bias"].tolist()
/// [1.0, 1.0]
#[pyclass(name = "Store", module = "tensorferry._native", frozen, eq)]
#[derive(PartialEq)]
pub struct PyStore(pub Store);

impl PyStore {
    fn builder(
        &self,
        obj: &Bound<PyAny>,
        copy: Option<bool>,
    ) -> PyResult<(MessageBuilder<'_>, Copying)> {
        let copying = arguments::copying(copy);
        let mut builder = MessageBuilder::new(self.0.arena());
        encode(obj, &mut builder, Allowed::no_files(copying))?;
        Ok((builder, copying))
    }
}

/// Runs a call that needs its key to be there.
pub fn keyed<T>(py: Python, call: impl FnOnce(Wait) -> Result<T>) -> PyResult<T> {
    let blocking = Blocking::new(py, &|| Ok(()));
    call(blocking.wait(None)).map_err(|error| match error {
        Error::NotFound(reason) => exception(py, "MissingKeyError", reason),
        error => blocking.raise(error),
    })
}

fn read(py: Python<'_>, version: VersionRef) -> PyResult<Bound<'_, PyAny>> {
    blocking(py, None, |wait| version.read(wait, |reader| decode(py, reader)))?
}

#[pymethods]
impl PyStore {
    /// Stores a snapshot of `obj` as the key's next version, and returns that version's number. A
    /// key's numbers only rise, even if you delete the key in between.
    ///
    /// With `copy=None`, tensors that are in the arena are stored without a copy, and nobody may
    /// write to them afterwards. `copy=False` does that too, and raises `CopyRequiredError` for any
    /// other tensor. The call waits until the current streams have written any device tensors. It
    /// raises `ArenaFullError` if the version does not fit, and `ValueError` if the key is empty or
    /// over 1,024 bytes.
    #[pyo3(
        signature = (key, obj, *, copy = Some(true)),
        text_signature = "($self, key, obj, *, copy=True)"
    )]
    fn put(&self, key: &str, obj: &Bound<PyAny>, copy: Option<bool>) -> PyResult<u64> {
        let (builder, copying) = self.builder(obj, copy)?;
        blocking(obj.py(), None, |wait| self.0.publish(key, &builder, copying, wait))
    }

    /// Returns the key's newest version, or raises `KeyError`.
    ///
    /// Its arrays are read-only. torch has no read-only tensors, so on the host a write through
    /// torch changes only this reader's copy. On a device, clone a tensor before you write to it.
    fn get<'py>(&self, py: Python<'py>, key: &str) -> PyResult<Bound<'py, PyAny>> {
        read(py, keyed(py, |wait| self.0.newest(key, wait))?)
    }

    /// Waits until the key has a version above `newer_than`, and returns the newest as `(version,
    /// obj)`. With `newer_than` zero or `None`, any version will do. It raises `TimeoutError` after
    /// `timeout` seconds.
    #[pyo3(signature = (key, newer_than = Some(0), timeout = None))]
    #[pyo3(text_signature = "($self, key, newer_than=0, timeout=None)")]
    fn wait<'py>(
        &self,
        py: Python<'py>,
        key: &str,
        newer_than: Option<i128>,
        timeout: Option<f64>,
    ) -> PyResult<(u64, Bound<'py, PyAny>)> {
        let newer_than = u64::try_from(newer_than.unwrap_or(0).max(0));
        let newer_than = newer_than.map_err(|_| invalid(py, "no version is that high"))?;
        let timeout = arguments::timeout(py, timeout)?;
        let version = blocking(py, timeout, |wait| self.0.await_newer(key, newer_than, wait))?;
        Ok((version.number(), read(py, version)?))
    }

    /// Returns the key's newest version. If there is none, it first stores the result of `fn()`, as
    /// `put` would with `copy`.
    ///
    /// Only one caller across all threads and processes runs its function. The others wait for at
    /// most `timeout` seconds, and then raise `TimeoutError`. If the function raises an error or
    /// its process dies, the next caller runs its own.
    #[pyo3(
        signature = (key, r#fn, timeout = None, *, copy = Some(true)),
        text_signature = "($self, key, fn, timeout=None, *, copy=True)"
    )]
    fn get_or_create<'py>(
        &self,
        key: &str,
        r#fn: &Bound<'py, PyAny>,
        timeout: Option<f64>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = r#fn.py();
        if !r#fn.is_callable() {
            let class = r#fn.get_type().name()?;
            return Err(PyTypeError::new_err(format!("fn must be a function, not a {class}")));
        }
        let timeout = arguments::timeout(py, timeout)?;
        let version = match blocking(py, timeout, |wait| self.0.get_or_lock(key, wait))? {
            Lookup::Found(version) => version,
            Lookup::Missing(guard) => {
                let (builder, copying) = self.builder(&r#fn.call0()?, copy)?;
                blocking(py, None, |wait| guard.publish(&builder, copying, wait))?
            }
        };
        read(py, version)
    }

    /// Removes the key, or raises `KeyError`. Readers keep the versions that they have.
    fn delete(&self, py: Python, key: &str) -> PyResult<()> {
        keyed(py, |wait| self.0.remove(key, wait))
    }

    /// Returns the keys in sorted order.
    fn keys(&self, py: Python) -> PyResult<Vec<String>> {
        blocking(py, None, |wait| self.0.list_keys(wait))
    }

    fn __contains__(&self, py: Python, key: &str) -> PyResult<bool> {
        blocking(py, None, |wait| self.0.has(key, wait))
    }

    /// As its arena's attribute, so that it goes wherever the arena can.
    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let arena = PyArena::object(py, self.0.arena().clone())?;
        (py.import("builtins")?.getattr("getattr")?, (arena, "store")).into_bound_py_any(py)
    }

    fn __hash__(&self) -> usize {
        self.0.arena().identity()
    }

    fn __repr__(&self) -> String {
        format!("<store of tensorferry.{:?}>", self.0.arena())
    }
}
