//! The methods that operate the server: the repository, statistics, and the settings of log and trace.

use bytes::Bytes;
use prost::Message;
use serde_json::Value;
use tensorferry_protocol::control::{Overrides, log_changes_grpc, unloads_steps_grpc};
use tensorferry_protocol::grpc::parse;
use tensorferry_protocol::schema::log_settings_response::SettingValue;
use tensorferry_protocol::schema::log_settings_response::setting_value::ParameterChoice;
use tensorferry_protocol::schema::trace_setting_response;
use tensorferry_protocol::{Code, Result, invalid, schema};

use super::regions;
use crate::base::Api;
use crate::service::Service;

/// A message of many small entries takes many times its size once it is decoded.
const MAX_MESSAGE_BYTES: usize = 4 << 20;

pub const REFLECTION: &str = "/grpc.reflection.";

/// The group of a method, for its key. An unknown method is in none, and does nothing.
pub fn api(method: &str) -> Option<Api> {
    Some(match method {
        "ServerLive" | "ServerReady" | "ModelReady" | "/grpc.health.v1.Health/Check" => Api::Health,
        "ServerMetadata" | "ModelMetadata" => Api::Metadata,
        "ModelInfer" | "ModelStreamInfer" => Api::Inference,
        "ModelConfig" => Api::ModelConfig,
        "ModelStatistics" => Api::Statistics,
        "TraceSetting" => Api::Trace,
        "LogSettings" => Api::Logging,
        _ if method.starts_with(REFLECTION) => Api::Metadata,
        _ if method.starts_with("Repository") => Api::ModelRepository,
        _ if method.contains("SharedMemory") => Api::SharedMemory,
        _ => return None,
    })
}

/// Returns the encoded response. It may wait for files and workers.
pub fn operate(service: &Service, method: &str, bytes: Bytes) -> Result<Vec<u8>> {
    let may_have_files =
        method == "RepositoryModelLoad" && service.shared.options.allow_model_upload;
    if bytes.len() > MAX_MESSAGE_BYTES && !may_have_files {
        return Err(invalid!(
            "{method} takes at most {MAX_MESSAGE_BYTES} bytes, unless it brings a model's files and \
             the server has --allow-model-upload"
        ));
    }
    Ok(match method {
        "RepositoryIndex" => {
            let schema::RepositoryIndexRequest { ready, .. } = parse(bytes)?;
            schema::RepositoryIndexResponse { models: service.index(ready) }.encode_to_vec()
        }
        "RepositoryModelLoad" => {
            let (name, overrides) = Overrides::from_grpc(parse(bytes)?)?;
            service.load(&name, overrides)?;
            schema::RepositoryModelLoadResponse {}.encode_to_vec()
        }
        "RepositoryModelUnload" => {
            let request: schema::RepositoryModelUnloadRequest = parse(bytes)?;
            service.unload(&request.model_name, unloads_steps_grpc(&request)?)?;
            schema::RepositoryModelUnloadResponse {}.encode_to_vec()
        }
        "ModelStatistics" => {
            let schema::ModelStatisticsRequest { name, version } = parse(bytes)?;
            service.statistics(&name, &version)?.encode_to_vec()
        }
        "LogSettings" => {
            let settings = service.shared.log.change(log_changes_grpc(parse(bytes)?))?;
            let settings = settings.into_iter().map(|(key, value)| (key, setting(value))).collect();
            schema::LogSettingsResponse { settings }.encode_to_vec()
        }
        "TraceSetting" => {
            let schema::TraceSettingRequest { settings, model_name } = parse(bytes)?;
            let changes = settings.into_iter().map(|(key, it)| (key, it.value)).collect();
            let settings = service.trace_settings(&model_name, &changes)?.into_iter();
            let settings =
                settings.map(|(key, value)| (key, trace_setting_response::SettingValue { value }));
            schema::TraceSettingResponse { settings: settings.collect() }.encode_to_vec()
        }
        _ if api(method) == Some(Api::SharedMemory) => {
            regions::answer(&service.regions, method, bytes)?
        }
        _ => return Err(Code::Unsupported.because(format_args!("{method} is not supported"))),
    })
}

fn setting(value: Value) -> SettingValue {
    let parameter_choice = match value {
        Value::Bool(flag) => Some(ParameterChoice::BoolParam(flag)),
        Value::String(text) => Some(ParameterChoice::StringParam(text)),
        number => number.as_u64().map(|it| ParameterChoice::Uint32Param(it as u32)),
    };
    SettingValue { parameter_choice }
}
