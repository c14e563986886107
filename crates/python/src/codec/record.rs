//! Objects that travel as their class's name and plain contents. `_interop/records.py` says which.

use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple, PyType};
use pyo3::{ffi, intern};

use crate::support::lazy::{hook, imported, once};

struct Helpers {
    describe: Py<PyAny>,
    reducer_tables: [Py<PyDict>; 2],
    /// The attributes of `ForkingPickler`, among which a library may have put an override.
    pickler: Py<PyAny>,
}

fn helpers(py: Python) -> PyResult<&'static Helpers> {
    static HELPERS: OnceLock<Helpers> = OnceLock::new();
    once(&HELPERS, || {
        Ok(Helpers {
            describe: hook(py, "describe_record")?.unbind(),
            reducer_tables: hook(py, "REDUCER_TABLES")?.extract()?,
            pickler: hook(py, "ForkingPickler")?.getattr("__dict__")?.unbind(),
        })
    })
}

/// An object, taken apart.
pub struct Record<'py> {
    pub module: Bound<'py, PyString>,
    pub name: Bound<'py, PyString>,
    pub contents: Bound<'py, PyAny>,
}

impl<'py> Record<'py> {
    /// `None` if the object needs pickle, which also reports a class that its name does not find.
    pub fn of(object: &Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        let (py, class) = (object.py(), object.get_type());
        let Some(description) = describe(&class)? else { return Ok(None) };
        let Helpers { reducer_tables: [copyreg, forking], pickler, .. } = helpers(py)?;
        let (module, name, take_apart, _): (_, _, Option<Bound<PyAny>>, Bound<PyAny>) =
            description.extract()?;
        if copyreg.bind(py).contains(&class)?
            || forking.bind(py).contains(&class)?
            || pickler.bind(py).contains(intern!(py, "reducer_override"))?
            || !look_up(&module, &name).is_some_and(|found| found.is(&class))
        {
            return Ok(None);
        }
        let contents = match take_apart {
            Some(take_apart) => take_apart.call1((object,))?,
            None => object.getattr(intern!(py, "__dict__"))?,
        };
        Ok(Some(Self { module, name, contents }))
    }

    pub fn rebuild(self) -> PyResult<Bound<'py, PyAny>> {
        let (py, Self { module, name, contents }) = (self.contents.py(), self);
        let class = match look_up(&module, &name) {
            Some(class) => class,
            None => hook(py, "find_class")?.call1((module, name))?,
        };
        let rebuild = describe(&class)?.map(|it| it.get_item(3)).transpose()?;
        match (rebuild, contents.cast_exact::<PyDict>()) {
            (Some(rebuild), _) if !rebuild.is_none() => rebuild.call1((class, contents)),
            (Some(_), Ok(attributes)) => with_attributes(class.cast::<PyType>()?, attributes),
            _ => hook(py, "rebuild_record")?.call1((class, contents)),
        }
    }
}

fn describe<'py>(class: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyTuple>>> {
    let description = helpers(class.py())?.describe.bind(class.py()).call1((class,))?;
    Ok(description.cast_into().ok())
}

/// A class in a module that has been imported.
fn look_up<'py>(
    module: &Bound<'py, PyString>,
    name: &Bound<'py, PyString>,
) -> Option<Bound<'py, PyAny>> {
    let (module, path) = (imported(module)?, name.to_str().ok()?);
    match path.contains('.') {
        true => path.split('.').try_fold(module, |scope, part| scope.getattr(part).ok()),
        false => module.getattr(name).ok(),
    }
}

fn with_attributes<'py>(
    class: &Bound<'py, PyType>,
    attributes: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = class.py();
    let object = class.call_method1(intern!(py, "__new__"), (class,))?;
    // As pickle does: past any `__setattr__`, and with names that are interned.
    let dict = object.getattr(intern!(py, "__dict__"))?;
    for (name, value) in attributes {
        let mut name = name.into_ptr();
        // SAFETY: we own the reference, and the call leaves another that we own in its place.
        let name = unsafe {
            if ffi::PyUnicode_CheckExact(name) != 0 {
                ffi::PyUnicode_InternInPlace(&raw mut name);
            }
            Bound::from_owned_ptr(py, name)
        };
        dict.set_item(name, value)?;
    }
    Ok(object)
}
