//! Requests and responses into Python objects, and back.

use std::{ptr, slice};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyList, PyString};
use tensorferry_core::{DType, Device, Layout, Tensor};
use tensorferry_ipc::Flavor;
use tensorferry_protocol::{
    self as protocol, Code, DataType, Parameter, Parameters, Request, Response, TraceContext,
};
use tensorferry_server::{INLINE_BYTES, Payload, datatype_of, dtype_of};

use super::aliases::AliasTracker;
use crate::interop::framework::{as_tensor, to_framework};
use crate::support::errors::{OrRaise, invalid};

pub type Outcome = protocol::Result<Response<Payload>>;

/// A response in the form that [`outcome`] takes, if there is one, and whether it is the last.
pub type Arrival<'py> = (Option<Bound<'py, PyAny>>, bool);

/// The tensors that are not inline.
pub fn tensors(all: &mut [protocol::Tensor<Payload>]) -> impl Iterator<Item = &mut Tensor> {
    all.iter_mut().filter_map(|it| match &mut it.data {
        Payload::Tensor(tensor) => Some(tensor),
        Payload::Inline(_) => None,
    })
}

/// The outputs of a response that are not inline.
pub fn outputs(outcome: &mut Option<Outcome>) -> impl Iterator<Item = &mut Tensor> {
    outcome.iter_mut().flatten().flat_map(|response| tensors(&mut response.outputs))
}

pub fn received<'py>(
    py: Python<'py>,
    aliases: &AliasTracker,
    mut all: Vec<protocol::Tensor<Payload>>,
) -> PyResult<Bound<'py, PyList>> {
    aliases.receive(tensors(&mut all));
    let list = PyList::empty(py);
    all.into_iter().try_for_each(|tensor| list.append(described(py, tensor)?))?;
    Ok(list)
}

/// A response or an error as Python takes it, and whether it is the request's last.
pub fn arrival<'py>(
    py: Python<'py>,
    aliases: &AliasTracker,
    outcome: Option<Outcome>,
    last: bool,
) -> PyResult<Arrival<'py>> {
    let parts = outcome.map(|outcome| match outcome {
        Err(failure) => {
            ((), py.None(), (failure.code as usize, failure.message)).into_bound_py_any(py)
        }
        Ok(Response { parameters, outputs }) => {
            let named = (!parameters.is_empty()).then(|| PyDict::new(py));
            for ((key, value), named) in parameters.iter().zip(named.iter().cycle()) {
                named.set_item(key, parameter(py, value)?)?;
            }
            (received(py, aliases, outputs)?, named, py.None()).into_bound_py_any(py)
        }
    });
    Ok((parts.transpose()?, last))
}

/// The name, the type's number, and the elements: an array, a `Tensor` if NumPy cannot hold them,
/// or for `BYTES` a flat list and the shape.
fn described(py: Python<'_>, input: protocol::Tensor<Payload>) -> PyResult<Bound<'_, PyAny>> {
    let protocol::Tensor { name, datatype, shape, data } = input;
    let Some(dtype) = dtype_of(datatype) else {
        let bytes = match &data {
            Payload::Inline(bytes) => bytes,
            // SAFETY: the block was filled before it was sent, and no model ever sees it.
            Payload::Tensor(tensor) => unsafe { tensor.as_slice() }.or_raise(py)?,
        };
        let strings = PyList::empty(py);
        for string in protocol::strings(&name, bytes) {
            strings.append(PyBytes::new(py, string.map_err(|it| invalid(py, it.message))?))?;
        }
        return (&name, datatype.number(), (strings, shape)).into_bound_py_any(py);
    };
    let tensor = match data {
        Payload::Tensor(tensor) if tensor.shape() == shape => tensor,
        Payload::Tensor(tensor) => {
            let reshaped = Layout::contiguous(&shape, dtype).or_raise(py)?;
            tensor.view(&shape, reshaped.strides(), 0).or_raise(py)?
        }
        Payload::Inline(bytes) => {
            let tensor = Tensor::empty(&shape, dtype, Device::cpu()).or_raise(py)?;
            let len = bytes.len().min(tensor.nbytes());
            // SAFETY: both have `len` bytes on the host, and the tensor is new.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), tensor.data_ptr(), len) };
            tensor
        }
    };
    let fits_numpy = dtype != DType::BFloat16 && tensor.device().is_host();
    let flavor = if fits_numpy { Flavor::NumPy } else { Flavor::Native };
    (name, datatype.number(), to_framework(py, tensor, flavor)?).into_bound_py_any(py)
}

pub fn parameter<'py>(py: Python<'py>, value: &Parameter) -> PyResult<Bound<'py, PyAny>> {
    match value {
        Parameter::Bool(value) => value.into_bound_py_any(py),
        Parameter::Int(value) => value.into_bound_py_any(py),
        Parameter::UInt(value) => value.into_bound_py_any(py),
        Parameter::Float(value) => value.into_bound_py_any(py),
        Parameter::Text(value) | Parameter::Json(value) => value.into_bound_py_any(py),
    }
}

/// What an `InferenceResponse` gives for itself: its outputs, its parameters, and its error's code
/// and message. Outputs that are not `wanted`, which is sorted, are left out.
pub fn outcome(parts: &Bound<PyAny>, wanted: &[String]) -> PyResult<Outcome> {
    type Error<'py> = Option<(usize, Bound<'py, PyString>)>;
    let (tensors, parameters, error): (Bound<PyList>, Option<Bound<PyDict>>, Error) =
        parts.extract()?;
    if let Some((code, message)) = error {
        let code = Code::ALL.get(code).unwrap_or(&Code::Unknown);
        return Ok(Err(code.because(message.to_string_lossy())));
    }
    Ok(Ok(Response { parameters: named_values(parameters)?, outputs: sent(&tensors, wanted)? }))
}

/// The `OutgoingRequest` of `_calls.py`.
#[derive(FromPyObject)]
struct OutgoingRequest<'py> {
    id: String,
    inputs: Bound<'py, PyList>,
    outputs: Vec<String>,
    parameters: Option<Bound<'py, PyDict>>,
    correlation_id: Option<Bound<'py, PyAny>>,
    flags: u32,
    timeout_microseconds: u64,
    trace: Option<TraceContext>,
}

/// Converts an `OutgoingRequest`.
pub fn request(request: &Bound<PyAny>) -> PyResult<Request<Payload>> {
    let request: OutgoingRequest = request.extract()?;
    Ok(Request {
        id: request.id,
        parameters: named_values(request.parameters)?,
        correlation_id: request.correlation_id.as_ref().map(value).transpose()?,
        flags: request.flags,
        timeout_microseconds: request.timeout_microseconds,
        trace: request.trace.map(Box::new),
        inputs: sent(&request.inputs, &[])?,
        outputs: request.outputs,
        ..Request::default()
    })
}

fn sent(tensors: &Bound<PyList>, wanted: &[String]) -> PyResult<Vec<protocol::Tensor<Payload>>> {
    let mut sent = Vec::with_capacity(tensors.len());
    for tensor in tensors {
        let (name, data, shape): (String, Bound<PyAny>, _) = tensor.extract()?;
        if wanted.is_empty() || wanted.binary_search(&name).is_ok() {
            sent.push(output(name, &data, shape)?);
        }
    }
    Ok(sent)
}

fn named_values(named: Option<Bound<PyDict>>) -> PyResult<Parameters> {
    named.iter().flatten().map(|(key, it)| Ok((key.extract()?, value(&it)?))).collect()
}

fn value(value: &Bound<PyAny>) -> PyResult<Parameter> {
    if let Ok(flag) = value.cast::<PyBool>() {
        Ok(Parameter::Bool(flag.is_true()))
    } else if value.is_instance_of::<PyString>() {
        value.extract().map(Parameter::Text)
    } else if value.is_instance_of::<PyFloat>() {
        value.extract().map(Parameter::Float)
    } else {
        value.extract().map(Parameter::Int).or_else(|_| value.extract().map(Parameter::UInt))
    }
}

/// `data` is an array or a `Tensor`. With a `shape`, it is the wire form of a `BYTES` tensor.
fn output(
    name: String,
    data: &Bound<PyAny>,
    shape: Option<Vec<usize>>,
) -> PyResult<protocol::Tensor<Payload>> {
    let py = data.py();
    let unfit = || invalid(py, format!("tensor '{name}' is of no type that Triton has"));
    let (datatype, shape, data) = if let Some(shape) = shape {
        let bytes = data.cast::<PyBytes>()?.as_bytes().to_vec();
        let data = match bytes.len() {
            ..=INLINE_BYTES => Payload::Inline(bytes.into()),
            len => Payload::Tensor(Tensor::from_vec(bytes, &[len]).or_raise(py)?),
        };
        (DataType::Bytes, shape, data)
    } else {
        let (tensor, _) = as_tensor(data)?.ok_or_else(unfit)?;
        (datatype_of(tensor.dtype()).ok_or_else(unfit)?, tensor.shape().to_vec(), payload(tensor))
    };
    Ok(protocol::Tensor { name, datatype, shape, data })
}

fn payload(tensor: Tensor) -> Payload {
    let is_plain = tensor.device() == Device::cpu() && tensor.layout().is_contiguous();
    match tensor.nbytes() {
        0 => Payload::Inline(<_>::default()),
        len @ ..=INLINE_BYTES if is_plain => {
            // SAFETY: the elements are `len` adjacent bytes on the host, and are copied at once.
            Payload::Inline(
                unsafe { slice::from_raw_parts(tensor.data_ptr(), len) }.to_vec().into(),
            )
        }
        _ => Payload::Tensor(tensor),
    }
}
