//! The messages of `ModelInfer` and `ModelStreamInfer`.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use bytes::Bytes;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use crate::encoding::footprint;
pub use crate::encoding::footprint::typed_size;
use crate::schema::infer_parameter::ParameterChoice;
use crate::schema::model_infer_request::InferInputTensor;
use crate::schema::model_infer_response::InferOutputTensor;
use crate::schema::{
    InferParameter, InferTensorContents, ModelInferRequest, ModelInferResponse,
    ModelStreamInferResponse,
};
use crate::types::extras::TensorParameters;
use crate::types::tensor::push_string;
use crate::{DataType, Origin, Parameter, Request, Response, Result, Tensor, invalid};

/// Field numbers, from grpc_service.proto.
pub const RAW_INPUTS: u32 = 7;
const RAW_OUTPUTS: u32 = 6;
const INFER_RESPONSE: u32 = 2;

/// Elements of this size are written from where they lie.
pub const UNCOPIED_BYTES: usize = 16 << 10;

const WANTS_EMPTY_FINAL: &str = "triton_enable_empty_final_response";

/// Decodes any message of the service.
pub fn parse<M: Message + Default>(bytes: Bytes) -> Result<M> {
    footprint::check(&bytes)?;
    M::decode(bytes).map_err(footprint::malformed)
}

/// What comes before the elements of an input or an output that has `len` bytes.
pub fn raw_prefix(field: u32, len: usize) -> Vec<u8> {
    let mut prefix = Vec::with_capacity(8);
    encode_key(field, WireType::LengthDelimited, &mut prefix);
    encode_varint(len as u64, &mut prefix);
    prefix
}

/// Reads a request of `len` bytes from its `start`, if all that follows its description is its
/// inputs' elements, in sizes that their shapes tell. Also returns where those begin.
pub fn parse_head(start: &Bytes, len: usize) -> Option<(ModelInferRequest, usize)> {
    let head = start.slice(..footprint::offset_of(start, RAW_INPUTS)?);
    typed_size(&head, 0).ok()?;
    let message: ModelInferRequest = parse(head.clone()).ok()?;
    let total = message.inputs.iter().try_fold(head.len(), |total, it| {
        let input = Tensor::input(String::new(), &it.datatype, &it.shape, ()).ok()?;
        let bytes = input.count() * input.datatype.size().filter(|_| it.parameters.is_empty())?;
        total.checked_add(raw_prefix(RAW_INPUTS, bytes).len() + bytes)
    });
    (total == Some(len)).then_some((message, head.len()))
}

/// The request, and whether the client wants to hear of an end that comes with no response.
pub fn decode(message: ModelInferRequest) -> Result<(Request<Bytes>, bool)> {
    let mut request = Request { id: message.id, ..Request::default() };
    let mut wants_empty_final = false;
    each_parameter(message.parameters, |name, value| match name {
        WANTS_EMPTY_FINAL => value.flag(name).map(|flag| wants_empty_final = flag),
        _ => request.set_parameter(name, value),
    })?;
    for output in message.outputs {
        tensor_parameters(output.parameters)?.of_output(&output.name, &mut request.extras)?;
        request.outputs.push(output.name);
    }
    let (mut inputs, buffers) = (0, message.raw_input_contents.len());
    let mut raw = message.raw_input_contents.into_iter();
    for mut input in message.inputs {
        let parameters = tensor_parameters(mem::take(&mut input.parameters))?;
        // One in shared memory has no entry among the raw contents.
        let is_shared = parameters.of_input(&input.name, &mut request.extras)?;
        inputs += usize::from(!is_shared);
        request.inputs.push(decode_input(input, if is_shared { None } else { raw.next() })?);
    }
    if buffers != 0 && buffers != inputs {
        return Err(invalid!("the request has {inputs} inputs but {buffers} raw_input_contents"));
    }
    Ok((request, wants_empty_final))
}

fn each_parameter(
    parameters: BTreeMap<String, InferParameter>,
    mut each: impl FnMut(&str, Parameter) -> Result<()>,
) -> Result<()> {
    parameters.into_iter().try_for_each(|(name, value)| {
        let value = match value.parameter_choice {
            Some(ParameterChoice::BoolParam(value)) => Parameter::Bool(value),
            Some(ParameterChoice::Int64Param(value)) => Parameter::Int(value),
            Some(ParameterChoice::Uint64Param(value)) => value.into(),
            Some(ParameterChoice::DoubleParam(value)) => Parameter::Float(value),
            Some(ParameterChoice::StringParam(value)) => Parameter::Text(value),
            None => return Err(invalid!("parameter '{name}' has no value")),
        };
        each(&name, value)
    })
}

fn tensor_parameters(given: BTreeMap<String, InferParameter>) -> Result<TensorParameters> {
    let mut parameters = TensorParameters::default();
    each_parameter(given, |name, value| parameters.take(name, value)).map(|()| parameters)
}

fn decode_input(input: InferInputTensor, raw: Option<Bytes>) -> Result<Tensor<Bytes>> {
    let tensor = Tensor::input(input.name, &input.datatype, &input.shape, ())?;
    let bytes = match (raw, input.contents.filter(|it| it.encoded_len() > 0)) {
        (raw, None) => raw.unwrap_or_default(),
        (None, Some(contents)) => pack(&tensor, &contents)?.into(),
        (Some(_), Some(_)) => {
            return Err(invalid!(
                "contents field must not be specified when using raw_input_contents for '{}'",
                tensor.name
            ));
        }
    };
    Ok(tensor.with(bytes))
}

/// Typed contents as raw bytes.
fn pack(input: &Tensor<()>, contents: &InferTensorContents) -> Result<Vec<u8>> {
    let (name, datatype, mut bytes) = (&input.name, input.datatype, Vec::new());
    macro_rules! each {
        ($field:ident, $type:ty) => {
            for &value in &contents.$field {
                let narrow = <$type>::try_from(value)
                    .map_err(|_| invalid!("input '{name}' has {value}, which is no {datatype}"))?;
                bytes.extend_from_slice(&narrow.to_le_bytes());
            }
        };
    }
    match datatype {
        DataType::Bool => each!(bool_contents, u8),
        DataType::UInt8 => each!(uint_contents, u8),
        DataType::UInt16 => each!(uint_contents, u16),
        DataType::UInt32 => each!(uint_contents, u32),
        DataType::UInt64 => each!(uint64_contents, u64),
        DataType::Int8 => each!(int_contents, i8),
        DataType::Int16 => each!(int_contents, i16),
        DataType::Int32 => each!(int_contents, i32),
        DataType::Int64 => each!(int64_contents, i64),
        DataType::Fp32 => each!(fp32_contents, f32),
        DataType::Fp64 => each!(fp64_contents, f64),
        DataType::Bytes => {
            contents.bytes_contents.iter().try_for_each(|it| push_string(&mut bytes, it))?;
        }
        DataType::Fp16 | DataType::Bf16 => {
            return Err(invalid!("input '{name}' is {datatype}, which needs raw_input_contents"));
        }
    }
    Ok(bytes)
}

fn parameter(value: Parameter) -> InferParameter {
    let choice = match value {
        Parameter::Bool(value) => ParameterChoice::BoolParam(value),
        Parameter::Int(value) => ParameterChoice::Int64Param(value),
        Parameter::UInt(value) => ParameterChoice::Uint64Param(value),
        Parameter::Float(value) => ParameterChoice::DoubleParam(value),
        Parameter::Text(value) | Parameter::Json(value) => ParameterChoice::StringParam(value),
    };
    InferParameter { parameter_choice: Some(choice) }
}

/// A response as the answer of `ModelInfer`.
pub fn encode(origin: Origin, response: Response<Bytes>) -> ModelInferResponse {
    let describe = |output: Tensor<Bytes>| {
        let described = InferOutputTensor {
            name: output.name,
            datatype: output.datatype.name().into(),
            shape: output.shape.into_iter().map(|len| len as i64).collect(),
            ..InferOutputTensor::default()
        };
        (described, output.data)
    };
    let (outputs, raw_output_contents) = response.outputs.into_iter().map(describe).unzip();
    ModelInferResponse {
        model_name: origin.model.into(),
        model_version: origin.version.into(),
        id: origin.request_id.into(),
        parameters: response.parameters.into_iter().map(|(key, it)| (key, parameter(it))).collect(),
        outputs,
        raw_output_contents,
    }
}

/// A response, an error or a bare end as one message of `ModelStreamInfer`.
pub fn encode_streamed(
    origin: Origin,
    outcome: Option<Result<Response<Bytes>>>,
    last: bool,
) -> ModelStreamInferResponse {
    let nothing = Response { parameters: Vec::new(), outputs: Vec::new() };
    let (response, error_message) = match outcome {
        None => (nothing, String::new()),
        Some(Ok(response)) => (response, String::new()),
        // Clients take an empty message for success.
        Some(Err(failure)) if failure.message.is_empty() => (nothing, "unknown error".into()),
        Some(Err(failure)) => (nothing, failure.message),
    };
    let mut response = encode(origin, response);
    response.parameters.insert("triton_final_response".into(), parameter(Parameter::Bool(last)));
    ModelStreamInferResponse { error_message, infer_response: Some(response) }
}

/// The bytes of a response's body, as pieces. Large outputs are pieces of their own.
#[derive(Default)]
pub struct Frames {
    pieces: VecDeque<Bytes>,
    /// It follows the pieces.
    tail: Vec<u8>,
}

impl Frames {
    /// Whether enough waits to be worth a write of its own.
    pub fn is_full(&self) -> bool {
        !self.pieces.is_empty() || self.tail.len() >= 2 * UNCOPIED_BYTES
    }

    /// Takes the next piece.
    pub fn pop(&mut self) -> Option<Bytes> {
        self.pieces
            .pop_front()
            .or_else(|| (!self.tail.is_empty()).then(|| mem::take(&mut self.tail).into()))
    }

    /// Adds a message that has been encoded.
    pub fn push(&mut self, message: &[u8]) -> Result<()> {
        self.begin(message.len(), message.len())?;
        self.tail.extend_from_slice(message);
        Ok(())
    }

    /// Adds the answer of `ModelInfer`.
    pub fn push_response(&mut self, response: ModelInferResponse) -> Result<()> {
        let len = response.encoded_len();
        self.begin(len, len.min(UNCOPIED_BYTES))?;
        self.write(response);
        Ok(())
    }

    /// Adds a message of `ModelStreamInfer`.
    pub fn push_streamed(&mut self, mut message: ModelStreamInferResponse) -> Result<()> {
        let response = message.infer_response.take().unwrap_or_default();
        let inner = response.encoded_len();
        let prefix = raw_prefix(INFER_RESPONSE, inner);
        let len = message.encoded_len() + prefix.len() + inner;
        self.begin(len, len.min(UNCOPIED_BYTES))?;
        message.encode_raw(&mut self.tail);
        self.tail.extend_from_slice(&prefix);
        self.write(response);
        Ok(())
    }

    fn begin(&mut self, len: usize, room: usize) -> Result<()> {
        let len = u32::try_from(len).map_err(|_| invalid!("the response is over gRPC's 4 GiB"))?;
        self.tail.reserve(5 + room);
        self.tail.push(0);
        self.tail.extend_from_slice(&len.to_be_bytes());
        Ok(())
    }

    fn write(&mut self, mut response: ModelInferResponse) {
        let outputs = mem::take(&mut response.raw_output_contents);
        response.encode_raw(&mut self.tail);
        for elements in outputs {
            encode_key(RAW_OUTPUTS, WireType::LengthDelimited, &mut self.tail);
            encode_varint(elements.len() as u64, &mut self.tail);
            if elements.len() <= UNCOPIED_BYTES {
                self.tail.extend_from_slice(&elements);
            } else {
                self.pieces.extend([mem::take(&mut self.tail).into(), elements]);
            }
        }
    }
}
