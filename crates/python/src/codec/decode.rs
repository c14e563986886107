//! Messages into Python objects.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};
use smallvec::SmallVec;
use tensorferry_ipc::{Flavor, Reader, Token};

use crate::classes::{PyArena, PyFile, channel_object, connection_object};
use crate::codec::record::Record;
use crate::codec::torch_storage::Storages;
use crate::interop::framework::to_framework;
use crate::support::errors::OrRaise;
use crate::support::lazy::hook;

pub fn decode<'py>(py: Python<'py>, reader: &mut Reader) -> PyResult<Bound<'py, PyAny>> {
    node(py, reader, &mut Storages::default())
}

fn node<'py>(
    py: Python<'py>,
    reader: &mut Reader,
    made: &mut Storages<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let token = reader.token().or_raise(py)?;
    let mut items = |len: usize| -> PyResult<SmallVec<[_; 8]>> {
        (0..len).map(|_| node(py, reader, made)).collect()
    };
    match token {
        Token::None => Ok(py.None().into_bound(py)),
        Token::Bool(value) => value.into_bound_py_any(py),
        Token::Int(value) => value.into_bound_py_any(py),
        Token::Float(value) => value.into_bound_py_any(py),
        Token::Str(text) => Ok(PyString::new(py, text).into_any()),
        Token::Bytes(bytes) => Ok(PyBytes::new(py, bytes).into_any()),
        Token::List(len) => Ok(PyList::new(py, items(len)?)?.into_any()),
        Token::Tuple(len) => Ok(PyTuple::new(py, items(len)?)?.into_any()),
        Token::Dict(len) => {
            let dict = PyDict::new(py);
            for _ in 0..len {
                dict.set_item(node(py, reader, made)?, node(py, reader, made)?)?;
            }
            Ok(dict.into_any())
        }
        Token::Tensor(Flavor::Torch) => {
            let tensor = reader.writable_tensor().or_raise(py)?;
            made.tensor(py, tensor, !reader.has_more_tensors())
        }
        Token::Tensor(flavor) => to_framework(py, reader.tensor().or_raise(py)?, flavor),
        Token::Queue => channel_object(py, reader.queue().or_raise(py)?),
        Token::Connection => connection_object(py, reader.connection().or_raise(py)?),
        Token::File => PyFile::from(reader.file().or_raise(py)?).into_bound_py_any(py),
        Token::Arena => Ok(PyArena::object(py, reader.arena())?.into_any()),
        Token::Record(module, name) => {
            let (module, name) = (PyString::new(py, module), PyString::new(py, name));
            Record { module, name, contents: node(py, reader, made)? }.rebuild()
        }
        Token::Pickle(pickle, attachments) => {
            let options = PyDict::new(py);
            options.set_item("buffers", PyTuple::new(py, items(attachments)?)?)?;
            hook(py, "loads")?.call((PyBytes::new(py, pickle),), Some(&options))
        }
    }
}
