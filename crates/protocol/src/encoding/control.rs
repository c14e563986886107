//! The requests that operate the server: load, unload, and the settings of log and trace.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;

use crate::schema::log_settings_request::setting_value::ParameterChoice as Setting;
use crate::schema::model_repository_parameter::ParameterChoice as Choice;
use crate::schema::{LogSettingsRequest, RepositoryModelLoadRequest, RepositoryModelUnloadRequest};
use crate::types::MOST_ITEMS;
use crate::types::json::{Reader, Scalar};
use crate::types::message::push_item;
use crate::{Parameter, Parameters, Result, invalid};

const WITH_STEPS: &str = "unload_dependents";

/// What a load request gives in place of what is in the repository.
#[derive(Debug, Default)]
pub struct Overrides {
    /// A model's config, as JSON.
    pub config: Option<String>,
    /// All the model's files. Each path is relative, and stays inside the folder it is joined to.
    pub files: Vec<(String, Bytes)>,
}

impl Overrides {
    /// From the body of an HTTP request, where files are in base64.
    pub fn from_json(json: &[u8], deepest: usize) -> Result<Self> {
        let mut overrides = Self::default();
        parameters(json, deepest, |key, value| {
            let value = match value {
                Parameter::Text(mut text) if key.starts_with("file:") => {
                    // Many encoders break lines.
                    text.retain(|letter| !letter.is_ascii_whitespace());
                    let bytes = BASE64_STANDARD.decode(text);
                    let bytes =
                        bytes.map_err(|error| invalid!("'{key}' is not base64: {error}"))?;
                    Some(Choice::BytesParam(bytes.into()))
                }
                Parameter::Text(text) => Some(Choice::StringParam(text)),
                _ => None,
            };
            overrides.add(key, value)
        })?;
        Ok(overrides)
    }

    /// From a gRPC request, with the model's name.
    pub fn from_grpc(request: RepositoryModelLoadRequest) -> Result<(String, Self)> {
        let mut overrides = Self::default();
        for (key, value) in request.parameters {
            overrides.add(&key, value.parameter_choice)?;
        }
        Ok((request.model_name, overrides))
    }

    fn add(&mut self, key: &str, value: Option<Choice>) -> Result<()> {
        match (key, key.strip_prefix("file:"), value) {
            ("config", _, Some(Choice::StringParam(json))) => {
                self.config = Some(json).filter(|json| !json.is_empty());
            }
            ("config", ..) => return Err(invalid!("parameter 'config' must be a string of JSON")),
            (_, Some(path), Some(Choice::BytesParam(bytes))) => {
                let is_plain = |part| matches!(part, Component::Normal(_));
                if path.is_empty() || !Path::new(path).components().all(is_plain) {
                    return Err(invalid!("'{key}' is not a path inside the model's folder"));
                }
                if self.files.len() == MOST_ITEMS {
                    return Err(invalid!("a load request may have at most {MOST_ITEMS} files"));
                }
                self.files.push((path.into(), bytes));
            }
            (_, Some(_), _) => return Err(invalid!("parameter '{key}' must be a file's bytes")),
            _ => return Err(invalid!("load takes 'config' and 'file:PATH', not '{key}'")),
        }
        Ok(())
    }
}

fn parameters(
    json: &[u8],
    deepest: usize,
    mut each: impl FnMut(&str, Parameter) -> Result<()>,
) -> Result<()> {
    if json.is_empty() {
        return Ok(());
    }
    Reader::document(json, deepest, |key, reader| match key {
        "parameters" => reader.parameters(&mut each),
        _ => reader.skip(),
    })
}

/// Whether an HTTP request to unload an ensemble is for its steps too.
pub fn unloads_steps_json(json: &[u8], deepest: usize) -> Result<bool> {
    let mut with_steps = false;
    parameters(json, deepest, |key, value| match key {
        WITH_STEPS => value.flag(key).map(|flag| with_steps = flag),
        _ => Ok(()),
    })?;
    Ok(with_steps)
}

/// Reads it from a gRPC request.
pub fn unloads_steps_grpc(request: &RepositoryModelUnloadRequest) -> Result<bool> {
    match request.parameters.get(WITH_STEPS).and_then(|it| it.parameter_choice.as_ref()) {
        None => Ok(false),
        Some(Choice::BoolParam(flag)) => Ok(*flag),
        Some(_) => Err(invalid!("parameter '{WITH_STEPS}' must be true or false")),
    }
}

/// The log settings that an HTTP request changes.
pub fn log_changes_json(json: &[u8], deepest: usize) -> Result<Parameters> {
    let mut changes = Vec::new();
    if !json.is_empty() {
        Reader::document(json, deepest, |key, reader| {
            if changes.len() == MOST_ITEMS {
                return Err(invalid!("a request may have at most {MOST_ITEMS} settings"));
            }
            if !reader.skip_null()? {
                changes.push((key.into(), reader.parameter(key)?));
            }
            Ok(())
        })?;
    }
    Ok(changes)
}

/// Reads it from a gRPC request.
pub fn log_changes_grpc(request: LogSettingsRequest) -> Parameters {
    let parameter = |setting| match setting {
        Setting::BoolParam(flag) => Parameter::Bool(flag),
        Setting::Uint32Param(number) => Parameter::Int(number.into()),
        Setting::StringParam(text) => Parameter::Text(text),
    };
    let settings = request.settings.into_iter();
    settings.filter_map(|(key, value)| Some((key, parameter(value.parameter_choice?)))).collect()
}

/// Trace settings by name. Each is a list of texts, and an empty one clears the setting.
pub type TraceValues = BTreeMap<String, Vec<String>>;

/// The trace settings that an HTTP request changes.
pub fn trace_changes_json(json: &[u8], deepest: usize) -> Result<TraceValues> {
    let mut changes = TraceValues::new();
    if json.is_empty() {
        return Ok(changes);
    }
    Reader::document(json, deepest, |key, reader| {
        if changes.len() == MOST_ITEMS {
            return Err(invalid!("a request may have at most {MOST_ITEMS} settings"));
        }
        let values = changes.entry(key.into()).or_default();
        let mut value = |reader: &mut Reader| match reader.scalar()? {
            Scalar::Null => Ok(()),
            Scalar::Bool(_) => Err(invalid!("setting '{key}' must be a string")),
            Scalar::Number(text) => push_item(values, "values", text.into()),
            Scalar::Text(text) => push_item(values, "values", text.into()),
        };
        if reader.peek() == Some(b'[') { reader.array(value) } else { value(reader) }
    })?;
    Ok(changes)
}
