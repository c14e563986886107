//! The requests and answers of `/v1/embeddings`.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use serde_json::{Map, Value, json};

use super::{Error, Fields, INPUT_TOKENS, Result, ask_for, output, token_count};
use crate::types::json::Writer;
use crate::types::tensor::show;
use crate::{Code, DataType, Port, Request, Response, Signature, Tensor, invalid};

/// OpenAI's limit.
const MOST_TEXTS: usize = 2048;

/// The text input and the vector output of a model that embeds.
pub(super) fn ports(signature: &Signature) -> Option<(&Port, &Port)> {
    let required = Vec::from_iter(signature.inputs.iter().filter(|it| !it.optional));
    let outputs = Vec::from_iter(signature.outputs.iter().filter(|it| it.name != INPUT_TOKENS));
    let ([input], [output]) = (&required[..], &outputs[..]) else { return None };
    let is_float = matches!(
        output.datatype,
        DataType::Fp16 | DataType::Bf16 | DataType::Fp32 | DataType::Fp64
    );
    let fits = input.datatype == DataType::Bytes && is_float && !signature.decoupled;
    fits.then_some((*input, *output))
}

/// One request for embeddings, which the model gets in batches.
pub struct Embeddings {
    /// The outputs to ask the model for. The last is the vector.
    pub outputs: Vec<String>,
    input: String,
    texts: Vec<String>,
    batch_size: usize,
    is_base64: bool,
    dimensions: Option<usize>,
    /// What goes with every batch.
    rest: Map<String, Value>,
}

impl Embeddings {
    /// From the fields of the request.
    pub fn new(signature: &Signature, mut fields: Fields) -> Result<Self> {
        let Some((input, output)) = ports(signature) else {
            let cause = invalid!(
                "model '{}' does not embed text: it needs one input of TYPE_STRING and one output \
                 that is a vector of floats",
                signature.model
            );
            return Err(Error(cause, Some("model".into())));
        };
        let texts = fields.texts("input", MOST_TEXTS)?;
        if texts.is_empty() {
            return Err(Error::of_field("input", "is required, and must not be empty"));
        }
        let is_base64 = match fields.take::<String>("encoding_format")?.as_deref() {
            None | Some("float") => false,
            Some("base64") => true,
            Some(_) => return Err(Error::of_field("encoding_format", "must be float or base64")),
        };
        let dimensions = fields.take::<usize>("dimensions")?;
        let mut rest = fields.0;
        rest.extend(dimensions.map(|count| ("dimensions".into(), count.into())));
        let mut outputs = ask_for(signature, &[INPUT_TOKENS], &mut rest);
        outputs.push(output.name.clone());
        // Any other input has one value, and so is a batch of one.
        let is_alone = rest.keys().all(|name| signature.input(name).is_none());
        let batch_size = if is_alone { signature.max_batch_size.max(1) } else { 1 };
        Ok(Self {
            outputs,
            input: input.name.clone(),
            texts,
            batch_size,
            is_base64,
            dimensions,
            rest,
        })
    }

    /// How many requests the model gets.
    pub fn batches(&self) -> usize {
        self.texts.len().div_ceil(self.batch_size)
    }

    fn batch(&self, index: usize) -> &[String] {
        self.texts.chunks(self.batch_size).nth(index).unwrap_or_default()
    }

    /// The body of `generate` for one batch.
    pub fn body(&self, index: usize) -> String {
        let mut body = self.rest.clone();
        body.insert(self.input.clone(), json!(self.batch(index)));
        Value::Object(body).to_string()
    }

    /// Makes each text a row. `generate` would put them all in the last free dimension.
    pub fn shape<D>(&self, request: &mut Request<D>) {
        for input in request.inputs.iter_mut().filter(|it| it.name == self.input) {
            let count = input.count();
            input
                .shape
                .iter_mut()
                .enumerate()
                .for_each(|(axis, len)| *len = if axis == 0 { count } else { 1 });
        }
    }

    /// The answer, from the response to each batch.
    pub fn encode(&self, model: &str, responses: &[Response<Bytes>]) -> Result<Bytes> {
        let (mut writer, mut index) = (Writer::default(), 0);
        writer.open(b'{');
        writer.key("object").value("list");
        writer.key("model").value(model);
        writer.key("data").open(b'[');
        for (batch, response) in responses.iter().enumerate() {
            let (floats, len) = self.vectors(response, self.batch(batch).len())?;
            for vector in floats.chunks(len) {
                writer.open(b'{');
                writer.key("object").value("embedding");
                writer.key("index").value(index);
                self.write(writer.key("embedding"), vector);
                writer.close(b'}');
                index += 1;
            }
        }
        writer.close(b']');
        let add = |sum: u64, response| sum.checked_add(token_count(response, INPUT_TOKENS)?);
        if let Some(count) = responses.iter().try_fold(0, add) {
            writer.key("usage").value(json!({ "prompt_tokens": count, "total_tokens": count }));
        }
        writer.close(b'}');
        Ok(writer.0.into())
    }

    /// The elements of a response's `rows` vectors, and the length of each.
    fn vectors(&self, response: &Response<Bytes>, rows: usize) -> Result<(Vec<f32>, usize)> {
        let name = &self.outputs[self.outputs.len() - 1];
        let unfit = |what| Code::Internal.because(format_args!("the model's '{name}' {what}"));
        let tensor = output(response, name).ok_or_else(|| unfit("is missing".into()))?;
        let floats = floats(tensor).ok_or_else(|| unfit(format!("is {}", tensor.datatype)))?;
        let len = floats.len() / rows;
        let row =
            if rows > 1 { tensor.shape.strip_prefix(&[rows]) } else { Some(&tensor.shape[..]) };
        if len == 0 || row.is_none_or(|row| row.iter().filter(|&&len| len > 1).count() > 1) {
            let shape = show(&tensor.shape);
            return Err(
                unfit(format!("has shape {shape}, which is not one vector for each text")).into()
            );
        }
        if !self.is_base64 && !floats.iter().all(|it| it.is_finite()) {
            return Err(unfit("has a NaN or an infinity, which JSON cannot hold".into()).into());
        }
        if self.dimensions.is_some_and(|wanted| wanted != len) {
            return Err(Error::of_field(
                "dimensions",
                format_args!("must be {len} for this model"),
            ));
        }
        Ok((floats, len))
    }

    fn write(&self, writer: &mut Writer, vector: &[f32]) {
        if self.is_base64 {
            let bytes = Vec::from_iter(vector.iter().flat_map(|it| it.to_le_bytes()));
            return writer.value(BASE64_STANDARD.encode(bytes));
        }
        writer.open(b'[');
        vector.iter().for_each(|&element| writer.float(element.into()));
        writer.close(b']');
    }
}

fn floats(Tensor { datatype, data, .. }: &Tensor<Bytes>) -> Option<Vec<f32>> {
    let halves = || data.as_chunks().0.iter().map(|it| u32::from(u16::from_le_bytes(*it)));
    Some(match datatype {
        DataType::Fp16 => halves().map(widen).collect(),
        DataType::Bf16 => halves().map(|bits| f32::from_bits(bits << 16)).collect(),
        DataType::Fp32 => data.as_chunks().0.iter().map(|it| f32::from_le_bytes(*it)).collect(),
        DataType::Fp64 => {
            data.as_chunks().0.iter().map(|it| f64::from_le_bytes(*it) as f32).collect()
        }
        _ => return None,
    })
}

/// The value of an FP16 with these bits.
fn widen(half: u32) -> f32 {
    let (sign, magnitude) = ((half & 0x8000) << 16, (half & 0x7fff) << 13);
    if half & 0x7c00 == 0x7c00 {
        return f32::from_bits(sign | magnitude | 0x7f80_0000);
    }
    // The factor is the difference of the two exponents' biases.
    f32::from_bits(sign | magnitude) * 2f32.powi(112)
}
