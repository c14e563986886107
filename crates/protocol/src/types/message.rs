//! Requests and responses, whatever their encoding.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::types::MOST_ITEMS;
use crate::{Extras, Result, Tensor, invalid};

/// The value of a request's or a response's parameter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs)]
pub enum Parameter {
    Bool(bool),
    Int(i64),
    /// Only for what `Int` cannot hold.
    UInt(u64),
    Float(f64),
    Text(String),
    /// A list or an object, which only `generate` takes.
    Json(String),
}

/// Names and values, in order.
pub type Parameters = Vec<(String, Parameter)>;

impl Parameter {
    pub(crate) fn flag(&self, name: &str) -> Result<bool> {
        match self {
            Self::Bool(value) => Ok(*value),
            _ => Err(invalid!("parameter '{name}' must be true or false")),
        }
    }

    pub(crate) fn count(&self, name: &str) -> Result<u64> {
        match *self {
            Self::Int(value @ 0..) => Ok(value as u64),
            Self::UInt(value) => Ok(value),
            _ => Err(invalid!("parameter '{name}' must be an integer that is not negative")),
        }
    }
}

impl From<u64> for Parameter {
    fn from(value: u64) -> Self {
        value.try_into().map_or(Self::UInt(value), Self::Int)
    }
}

/// The headers of W3C's Trace Context, `traceparent` and `tracestate`. With none, a trace begins.
pub type TraceContext = HashMap<String, String>;

/// One inference request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request<D> {
    /// The client's name for it, which may be empty and need not be unique.
    pub id: String,
    /// Those that are for the model, not for the server.
    pub parameters: Parameters,
    /// The `sequence_id` parameter: an integer or text.
    pub correlation_id: Option<Parameter>,
    /// 1 for `sequence_start`, plus 2 for `sequence_end`.
    pub flags: u32,
    /// The `priority` parameter.
    pub priority: u64,
    /// The `timeout` parameter.
    pub timeout_microseconds: u64,
    /// In the client's order.
    pub inputs: Vec<Tensor<D>>,
    /// The outputs asked for. None means all.
    pub outputs: Vec<String>,
    /// The span that it is part of, if it is traced.
    pub trace: Option<Box<TraceContext>>,
    /// `None` for most requests.
    #[serde(skip)]
    pub extras: Option<Box<Extras>>,
}

impl<D> Default for Request<D> {
    fn default() -> Self {
        Self {
            id: String::new(),
            parameters: Vec::new(),
            correlation_id: None,
            flags: 0,
            priority: 0,
            timeout_microseconds: 0,
            inputs: Vec::new(),
            outputs: Vec::new(),
            trace: None,
            extras: None,
        }
    }
}

impl<D> Request<D> {
    /// The request with no inputs, for them to be put back in another form, and its inputs.
    pub fn take_inputs<T>(self) -> (Request<T>, Vec<Tensor<D>>) {
        let rest = Request {
            id: self.id,
            parameters: self.parameters,
            correlation_id: self.correlation_id,
            flags: self.flags,
            priority: self.priority,
            timeout_microseconds: self.timeout_microseconds,
            inputs: Vec::with_capacity(self.inputs.len()),
            outputs: self.outputs,
            trace: self.trace,
            extras: self.extras,
        };
        (rest, self.inputs)
    }

    /// The parameters as a JSON object, which is how a model gets them.
    pub fn parameters_json(&self) -> String {
        let mut writer = crate::types::json::Writer::default();
        writer.parameters(&self.parameters);
        writer.into_string()
    }

    /// Takes in one of a client's parameters, which may be for the server.
    pub fn set_parameter(&mut self, name: &str, value: Parameter) -> Result<()> {
        match name {
            "sequence_id" if matches!(value, Parameter::Text(_)) => {
                self.correlation_id = Some(value);
            }
            "sequence_id" => self.correlation_id = Some(value.count(name)?.into()),
            "sequence_start" => self.flags |= u32::from(value.flag(name)?),
            "sequence_end" => self.flags |= u32::from(value.flag(name)?) << 1,
            "priority" => self.priority = value.count(name)?,
            "timeout" => self.timeout_microseconds = value.count(name)?,
            _ if name.starts_with("triton_") => {
                return Err(invalid!(
                    "parameter keys starting with 'triton_' are reserved for Triton usage and \
                     should not be specified: '{name}'"
                ));
            }
            _ => push_item(&mut self.parameters, "parameters", (name.into(), value))?,
        }
        Ok(())
    }
}

pub(crate) fn push_item<T>(items: &mut Vec<T>, what: &str, item: T) -> Result<()> {
    if items.len() == MOST_ITEMS {
        return Err(invalid!("a request may have at most {MOST_ITEMS} {what}"));
    }
    items.push(item);
    Ok(())
}

/// One response of a model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs)]
pub struct Response<D> {
    pub parameters: Parameters,
    pub outputs: Vec<Tensor<D>>,
}

/// What every response says of where it comes from.
#[derive(Clone, Copy)]
#[expect(missing_docs)]
pub struct Origin<'a> {
    pub model: &'a str,
    pub version: &'a str,
    pub request_id: &'a str,
}
