//! The routes that operate the server: the repository, statistics, and the settings of log and trace.

use std::sync::Arc;

use hyper::Method;
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use tensorferry_protocol::config::to_json;
use tensorferry_protocol::control::{
    Overrides, log_changes_json, trace_changes_json, unloads_steps_json,
};
use tensorferry_protocol::{Result, http};

use super::request_body::RequestBody;
use super::response_body::{JSON, Response, respond};
use crate::base::run_blocking;
use crate::service::Service;

pub enum Operation {
    Index,
    Load(String),
    Unload(String),
    LogSettings,
    /// Those of a model, or with no name those of the server.
    TraceSettings(String),
}

impl Operation {
    /// From the parts of a path after `/v2/repository`.
    pub fn parse(parts: &[&str]) -> Option<Self> {
        let decoded = |name| percent_decode_str(name).decode_utf8_lossy().into_owned();
        match *parts {
            ["index"] => Some(Self::Index),
            ["models", name, "load"] => Some(Self::Load(decoded(name))),
            ["models", name, "unload"] => Some(Self::Unload(decoded(name))),
            _ => None,
        }
    }
}

pub async fn operate(
    service: &Arc<Service>,
    operation: Operation,
    head: &Parts,
    upload: RequestBody<'_>,
) -> Result<Response> {
    if matches!(operation, Operation::Load(_) | Operation::Unload(_)) {
        service.permit_control()?;
    }
    if !matches!(operation, Operation::Index | Operation::LogSettings) {
        service.started().await?;
    }
    let mut body = upload.decoded(&head.headers).await?.rest().await?;
    if head.method == Method::GET {
        body.clear();
    }
    let max_depth = service.shared.options.max_json_depth;
    let service = service.clone();
    let work = move || match operation {
        Operation::Index => Ok(index(&service, http::decode_index(&body, max_depth)?)),
        Operation::Load(name) => {
            service.load(&name, Overrides::from_json(&body, max_depth)?)?;
            Ok(String::new())
        }
        Operation::Unload(name) => {
            service.unload(&name, unloads_steps_json(&body, max_depth)?)?;
            Ok(String::new())
        }
        Operation::LogSettings => {
            Ok(json!(service.shared.log.change(log_changes_json(&body, max_depth)?)?).to_string())
        }
        Operation::TraceSettings(model) => {
            let settings =
                service.trace_settings(&model, &trace_changes_json(&body, max_depth)?)?;
            let member = |(key, values): (String, Vec<_>)| {
                let value = if key == "trace_level" { json!(values) } else { json!(values[0]) };
                (key, value)
            };
            Ok(settings.into_iter().map(member).collect::<Value>().to_string())
        }
    };
    Ok(respond(200, JSON, run_blocking(work).await?))
}

fn index(service: &Service, only_ready: bool) -> String {
    let rows = service.index(only_ready).into_iter().map(|it| {
        let members = [
            ("name", it.name),
            ("version", it.version),
            ("state", it.state),
            ("reason", it.reason),
        ];
        members.into_iter().filter(|(_, value)| !value.is_empty()).collect::<Value>()
    });
    rows.collect::<Value>().to_string()
}

pub async fn statistics(service: &Service, name: &str, version: &str) -> Result<Response> {
    service.started().await?;
    let statistics = service.statistics(name, version)?;
    Ok(respond(200, JSON, to_json("ModelStatisticsResponse", &statistics)))
}
