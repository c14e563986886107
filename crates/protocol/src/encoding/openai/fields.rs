//! The fields of a request. Each is taken by what acts on it, so none is overlooked.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{Error, Result};
use crate::invalid;

/// They change nothing about a result.
const IGNORED: [&str; 10] = [
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
];

/// The fields that are yet to be taken. One that is `null` counts as left out.
pub struct Fields(pub(super) Map<String, Value>);

impl Fields {
    /// Reads a body, and takes the model's name from it.
    pub fn parse(json: &[u8]) -> Result<(Self, String)> {
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        let mut fields = serde_json::from_slice(json)
            .map(Self)
            .map_err(|error| invalid!("the body is not a JSON object: {error}"))?;
        fields.0.retain(|name, value| !value.is_null() && !IGNORED.contains(&name.as_str()));
        let model = fields.require("model")?;
        Ok((fields, model))
    }

    pub(super) fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.0.remove(name).map(serde_json::from_value).transpose();
        value.map_err(|error| Error::of_field(name, format_args!("is not valid: {error}")))
    }

    pub(super) fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| Error::of_field(name, "is required"))
    }

    /// A field that is one text or a list of at most `most`.
    pub(super) fn texts(&mut self, name: &str, most: usize) -> Result<Vec<String>> {
        let values = match self.take(name)? {
            None => Vec::new(),
            Some(Value::Array(values)) => values,
            Some(value) => vec![value],
        };
        let text = |value| match value {
            Value::String(text) => Ok(text),
            _ => Err(Error::of_field(name, "must be text or a list of texts, and not token ids")),
        };
        let texts = values.into_iter().map(text).collect::<Result<Vec<_>>>()?;
        if texts.len() > most {
            return Err(Error::of_field(name, format_args!("may have at most {most} items")));
        }
        Ok(texts)
    }

    /// Takes a field that cannot be honoured, and fails unless its value changes nothing.
    pub(super) fn refuse(&mut self, name: &str, harmless: &[Value]) -> Result<()> {
        match self.0.remove(name) {
            Some(value) if !harmless.contains(&value) => {
                Err(Error::of_field(name, "is not supported by this server"))
            }
            _ => Ok(()),
        }
    }

    /// Checks the range of a number that stays for the model.
    pub(super) fn check_range(&self, name: &str, least: f64, most: f64) -> Result<()> {
        match self.0.get(name).map(Value::as_f64) {
            Some(number) if !number.is_some_and(|it| (least..=most).contains(&it)) => {
                Err(Error::of_field(name, format_args!("must be a number from {least} to {most}")))
            }
            _ => Ok(()),
        }
    }
}
