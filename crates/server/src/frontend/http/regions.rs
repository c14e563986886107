//! The routes of the shared-memory extensions.

use hyper::HeaderMap;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use tensorferry_protocol::{Result, shared_memory};
use tokio::task::block_in_place;

use super::request_body::RequestBody;
use super::response_body::{JSON, Response, respond};
use crate::service::Service;
use crate::shm::{Extension, RegionStatus};

pub struct RegionRoute {
    extension: Extension,
    /// Empty for all regions.
    name: String,
    action: Action,
}

#[derive(PartialEq)]
enum Action {
    Status,
    Register,
    Unregister,
}

impl RegionRoute {
    /// From the parts of a path after `/v2`.
    pub fn parse(parts: &[&str]) -> Option<Self> {
        let (extension, name, action) = match *parts {
            [extension, action] => (extension, "", action),
            [extension, "region", name, action] if !name.is_empty() => (extension, name, action),
            _ => return None,
        };
        let extension = match extension {
            "systemsharedmemory" => Extension::System,
            "cudasharedmemory" => Extension::Cuda,
            _ => return None,
        };
        let action = match action {
            "status" => Action::Status,
            "register" => Action::Register,
            "unregister" => Action::Unregister,
            _ => return None,
        };
        Some(Self { extension, name: percent_decode_str(name).decode_utf8_lossy().into(), action })
    }

    pub fn only_reads(&self) -> bool {
        self.action == Action::Status
    }

    pub async fn answer(
        self,
        service: &Service,
        headers: &HeaderMap,
        upload: RequestBody<'_>,
    ) -> Result<Response> {
        let Self { extension, name, action } = self;
        let (regions, max_depth) = (&service.regions, service.shared.options.max_json_depth);
        let body = upload.decoded(headers).await?.rest().await?;
        match (action, extension) {
            (Action::Status, _) => {
                let rows: Value = regions.status(extension, &name)?.into_iter().map(row).collect();
                return Ok(respond(200, JSON, rows.to_string()));
            }
            (Action::Unregister, _) => block_in_place(|| regions.unregister(extension, &name)),
            (Action::Register, Extension::System) => block_in_place(|| {
                regions.register_system(shared_memory::decode_system(&name, &body, max_depth)?)
            })?,
            (Action::Register, Extension::Cuda) => block_in_place(|| {
                regions.register_cuda(shared_memory::decode_cuda(&name, &body, max_depth)?)
            })?,
        }
        Ok(respond(200, JSON, ""))
    }
}

fn row(status: RegionStatus) -> Value {
    match status {
        RegionStatus::System(it) => {
            json!({"name": it.name, "key": it.key, "offset": it.offset, "byte_size": it.byte_size})
        }
        RegionStatus::Cuda(it) => {
            json!({"name": it.name, "device_id": it.device_id, "byte_size": it.byte_size})
        }
    }
}
