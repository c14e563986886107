//! OpenAI's API, on models with the inputs and outputs that Triton's own front end expects.
//!
//! Each request becomes one or more bodies of [`crate::generate`], which puts every field in the
//! input of its name or else among the parameters.

mod completion;
mod embedding;
mod fields;
mod transcript;

use bytes::Bytes;
use serde_json::{Map, Value, json};

pub use self::completion::Completion;
pub use self::embedding::Embeddings;
pub use self::fields::Fields;
pub use self::transcript::Transcript;
use crate::{Code, DataType, Failure, Parameter, Response, Signature, Tensor, generate};

const TEXT_INPUT: &str = "text_input";
const TEXT_OUTPUT: &str = "text_output";

/// What a model may report, as an output or as a response's parameter.
const FINISH_REASON: &str = "finish_reason";
const INPUT_TOKENS: &str = "num_input_tokens";
const OUTPUT_TOKENS: &str = "num_output_tokens";

/// A failure, and the field of the request that caused it.
#[derive(Debug)]
pub struct Error(pub Failure, pub Option<String>);

type Result<T> = std::result::Result<T, Error>;

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self(failure, None)
    }
}

impl Error {
    fn of_field(field: &str, problem: impl std::fmt::Display) -> Self {
        Self(crate::invalid!("'{field}' {problem}"), Some(field.into()))
    }

    /// The HTTP status. Clients would retry a 501.
    pub fn status(&self) -> u16 {
        if self.0.code == Code::Unsupported { 400 } else { self.0.code.http_status() }
    }

    /// The body that reports it.
    pub fn to_json(&self) -> Value {
        let code = (self.0.code == Code::NotFound).then_some("model_not_found");
        error(self.status(), &self.0.message, code, self.1.as_deref())
    }
}

/// The body of an error with this status.
pub fn error(status: u16, message: &str, code: Option<&str>, field: Option<&str>) -> Value {
    let kind = if status < 500 { "invalid_request_error" } else { "server_error" };
    json!({ "error": { "message": message, "type": kind, "param": field, "code": code } })
}

/// A value as one server-sent event.
pub fn event(value: &Value) -> String {
    generate::escape_line_ends(format!("data: {value}\n\n"))
}

/// Whether a model can serve any of the routes.
pub fn serves(signature: &Signature) -> bool {
    completion::generates_text(signature) || embedding::ports(signature).is_some()
}

/// A model's entry in `/v1/models`.
pub fn model(name: &str, created: u64) -> Value {
    json!({ "id": name, "object": "model", "created": created, "owned_by": "tensorferry" })
}

/// Sets those of a model's `return_NAME` inputs that it has, and gives the outputs to ask for.
fn ask_for(signature: &Signature, reports: &[&str], body: &mut Map<String, Value>) -> Vec<String> {
    let switches = reports.iter().map(|name| format!("return_{name}"));
    body.extend(switches.filter(|it| signature.input(it).is_some()).map(|it| (it, true.into())));
    reports.iter().filter_map(|name| Some(signature.output(name)?.name.clone())).collect()
}

fn output<'a>(response: &'a Response<Bytes>, name: &str) -> Option<&'a Tensor<Bytes>> {
    response.outputs.iter().find(|it| it.name == name)
}

fn parameter<'a>(response: &'a Response<Bytes>, name: &str) -> Option<&'a Parameter> {
    response.parameters.iter().find(|it| it.0 == name).map(|it| &it.1)
}

/// The number of tokens that a response reports under this name, for its whole batch.
fn token_count(response: &Response<Bytes>, name: &str) -> Option<u64> {
    let Some(Tensor { datatype, data, .. }) = output(response, name) else {
        return parameter(response, name)?.count(name).ok();
    };
    let add = |sum: u64, count: i64| sum.checked_add(count.try_into().ok()?);
    match datatype {
        DataType::Int32 | DataType::UInt32 => {
            data.as_chunks().0.iter().map(|it| i32::from_le_bytes(*it).into()).try_fold(0, add)
        }
        DataType::Int64 | DataType::UInt64 => {
            data.as_chunks().0.iter().map(|it| i64::from_le_bytes(*it)).try_fold(0, add)
        }
        _ => None,
    }
}
