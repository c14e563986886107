//! The bodies of `infer` over HTTP: JSON, then the bytes of any tensors that are sent as binary.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use crate::encoding::elements;
pub use crate::encoding::elements::Elements;
use crate::types::extras::TensorParameters;
use crate::types::json::{Reader, Writer};
use crate::types::message::push_item;
use crate::{
    Code, DataType, Extras, Origin, Request, Response, Result, Signature, Tensor, invalid,
};

/// Where an input's elements are.
#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    /// In the JSON.
    Json(Elements<'a>),
    /// In the next so many bytes after it: none, for a [`Request::shared_input`].
    Binary(usize),
}

/// Which outputs the client wants as binary.
#[derive(Debug, Default)]
pub struct Format {
    all: bool,
    /// The outputs that have their own say.
    named: BTreeMap<String, bool>,
    /// Those that go to shared memory, and are only described.
    shared: BTreeSet<String>,
}

impl Format {
    /// Whether the output goes after the JSON.
    pub fn is_binary(&self, output: &str) -> bool {
        self.named.get(output).copied().unwrap_or(self.all)
    }
}

/// Reads the JSON of a request, all but the elements.
pub fn decode(json: &[u8], deepest: usize) -> Result<(Request<Source<'_>>, Format)> {
    let (mut request, mut format, mut has_inputs) = (Request::default(), Format::default(), false);
    Reader::document(json, deepest, |key, reader| match key {
        _ if reader.skip_null()? => Ok(()),
        "id" => reader.string().map(|id| request.id = id.into()),
        "parameters" => reader.parameters(|name, value| match name {
            "binary_data_output" => value.flag(name).map(|binary| format.all = binary),
            _ => request.set_parameter(name, value),
        }),
        "inputs" => {
            has_inputs = true;
            reader.array(|reader| {
                push_item(&mut request.inputs, "inputs", input(reader, &mut request.extras)?)
            })
        }
        "outputs" => reader.array(|reader| {
            let (name, binary, parameters) = output(reader)?;
            if parameters.of_output(&name, &mut request.extras)? {
                format.shared.insert(name.clone());
            }
            format.named.extend(binary.map(|binary| (name.clone(), binary)));
            push_item(&mut request.outputs, "outputs", name)
        }),
        _ => reader.skip(),
    })?;
    if has_inputs { Ok((request, format)) } else { Err(invalid!("the request has no 'inputs'")) }
}

fn input<'a>(
    reader: &mut Reader<'a>,
    extras: &mut Option<Box<Extras>>,
) -> Result<Tensor<Source<'a>>> {
    let (mut name, mut datatype, mut shape, mut json, mut binary) = (None, None, None, None, None);
    let mut parameters = TensorParameters::default();
    reader.object(|key, reader| match key {
        _ if reader.skip_null()? => Ok(()),
        "name" => reader.string().map(|text| name = Some(text)),
        "datatype" => reader.string().map(|text| datatype = Some(text)),
        "shape" => {
            let shape = shape.insert(Vec::new());
            reader.array(|reader| push_item(shape, "dimensions", reader.integer()?))
        }
        "data" => {
            // Only the last is parsed, so any other is checked here.
            json.replace(Elements(*reader))
                .map_or(Ok(()), |Elements(mut earlier)| earlier.skip())?;
            reader.skip_unchecked()
        }
        "parameters" => reader.parameters(|name, value| match name {
            "binary_data_size" => value.count(name).map(|len| binary = Some(len as usize)),
            _ => parameters.take(name, value),
        }),
        _ => reader.skip(),
    })?;
    let name = name.ok_or_else(|| invalid!("an input has no 'name'"))?;
    let datatype = datatype.ok_or_else(|| invalid!("input '{name}' has no 'datatype'"))?;
    let shape = shape.ok_or_else(|| invalid!("input '{name}' has no 'shape'"))?;
    let source = match (json, binary, parameters.of_input(&name, extras)?) {
        (Some(elements), None, false) => Source::Json(elements),
        (None, Some(len), false) => Source::Binary(len),
        (None, None, true) => Source::Binary(0),
        _ => {
            return Err(invalid!(
                "input '{name}' must have one of 'data', 'binary_data_size' and \
                 'shared_memory_region'"
            ));
        }
    };
    Tensor::input(name.into(), &datatype, &shape, source)
}

fn output(reader: &mut Reader) -> Result<(String, Option<bool>, TensorParameters)> {
    let (mut name, mut binary, mut parameters) = (None, None, TensorParameters::default());
    reader.object(|key, reader| match key {
        "name" => reader.string().map(|text| name = Some(text.into_owned())),
        "parameters" => reader.parameters(|name, value| match name {
            "binary_data" => value.flag(name).map(|flag| binary = Some(flag)),
            _ => parameters.take(name, value),
        }),
        _ => reader.skip(),
    })?;
    Ok((name.ok_or_else(|| invalid!("a requested output has no 'name'"))?, binary, parameters))
}

/// The request that a body with no JSON at all stands for: it is the model's only input.
pub fn decode_raw(signature: &Signature, body: Bytes) -> Result<(Request<Bytes>, Format)> {
    let [port] = signature.inputs.as_slice() else {
        return Err(invalid!(
            "a raw binary request needs a model with exactly 1 input, and '{}' has {}",
            signature.model,
            signature.inputs.len()
        ));
    };
    let input = if port.datatype == DataType::Bytes {
        let mut element = Vec::new();
        crate::types::tensor::push_string(&mut element, &body)?;
        port.shapeless(1, element.into())?
    } else {
        port.shapeless(body.len() / port.datatype.size().unwrap_or(1), body)?
    };
    let request = Request { inputs: vec![input], ..Request::default() };
    Ok((request, Format { all: true, ..Format::default() }))
}

/// The JSON of a response, and the binary outputs that follow it.
pub fn encode(
    origin: Origin,
    response: Response<Bytes>,
    format: &Format,
) -> Result<(Bytes, Vec<Bytes>)> {
    let (mut writer, mut tail) = (Writer::default(), Vec::new());
    writer.begin_response(origin, &response.parameters);
    writer.key("outputs").open(b'[');
    for output in response.outputs {
        writer.open(b'{');
        writer.key("name").value(&output.name);
        writer.key("datatype").value(output.datatype.name());
        writer.key("shape").value(&output.shape);
        if format.shared.contains(&output.name) {
            // Its elements are there already.
        } else if format.is_binary(&output.name) {
            writer.key("parameters").open(b'{');
            writer.key("binary_data_size").value(output.data.len());
            writer.close(b'}');
            tail.push(output.data);
        } else {
            writer.key("data").open(b'[');
            elements::write(&mut writer, &output)?;
            writer.close(b']');
        }
        writer.close(b'}');
    }
    writer.close(b']');
    writer.close(b'}');
    Ok((writer.0.into(), tail))
}

/// The body that reports an error.
pub fn encode_error(message: &str) -> String {
    serde_json::json!({ "error": message }).to_string()
}

/// Whether a request for the repository's index asks only for the models that are ready.
pub fn decode_index(json: &[u8], deepest: usize) -> Result<bool> {
    let mut only_ready = false;
    if !json.is_empty() {
        Reader::document(json, deepest, |key, reader| match key {
            "ready" => reader.parameter(key)?.flag(key).map(|flag| only_ready = flag),
            _ => reader.skip(),
        })?;
    }
    Ok(only_ready)
}

/// The answer to an `infer` of a decoupled model.
pub fn refuse_decoupled() -> crate::Failure {
    Code::Unsupported.because(
        "HTTP end point doesn't support models with decoupled transaction policy; use \
         generate_stream or a gRPC stream",
    )
}
