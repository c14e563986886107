//! The HTTP routes.

pub mod compression;
mod cors;
mod inference;
mod openai;
mod operations;
mod regions;
pub mod request_body;
mod response_body;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue, WWW_AUTHENTICATE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use tensorferry_protocol::config::to_json;
use tensorferry_protocol::{self as protocol, Result};

use self::operations::{Operation, operate};
use self::regions::RegionRoute;
use self::request_body::RequestBody;
use self::response_body::{JSON, Response, error, respond};
use super::access_log::AccessEntry;
use super::connection::{Activity, Busy, Command, Protocol, track};
use super::metrics;
use super::tls::Connection;
use crate::base::{Api, Missing, run_blocking};
use crate::service::Service;

const TEXT: &str = "text/plain";

/// Serves the HTTP port or the metrics port.
pub async fn serve(
    connection: Connection,
    peer: SocketAddr,
    protocol: Protocol,
    service: Arc<Service>,
    activity: Arc<Activity>,
) {
    let handler = service_fn(|request| {
        let (service, busy) = (service.clone(), activity.begin_request());
        async move {
            let entry = (protocol == Protocol::Http)
                .then(|| AccessEntry::new(&service.shared, peer, &request))
                .flatten();
            let mut response = match protocol {
                Protocol::Metrics => answer_metrics(service.clone(), request.uri().path()).await,
                _ => answer(&service, request, &busy).await,
            };
            if service.shared.shutdown.is_leaving() {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(track(response, busy, entry))
        }
    });
    let mut builder = http1::Builder::new();
    // Some clients look headers up by their exact case.
    builder.auto_date_header(false).title_case_headers(true);
    let mut connection = builder.serve_connection(TokioIo::new(connection), handler);
    loop {
        match activity.run(&mut connection).await {
            // hyper never frees a buffer that a large body has grown, so start it afresh.
            Err(Command::Shrink) => {
                let parts = connection.into_parts();
                if !parts.read_buf.trim_ascii().is_empty() {
                    return;
                }
                connection = builder.serve_connection(parts.io, parts.service);
            }
            _ => return,
        }
    }
}

async fn answer_metrics(service: Arc<Service>, path: &str) -> Response {
    let (content_type, page): (_, fn(&Service) -> _) = match path {
        "/metrics" | "/metrics/" => ("text/plain; charset=utf-8", metrics::text),
        "/v2/health/live" => return respond(200, TEXT, ""),
        "/top" => (JSON, metrics::top),
        _ => return error(404, "Not Found"),
    };
    match run_blocking(move || page(&service)).await {
        Ok(text) => respond(200, content_type, text),
        Err(failure) => error(500, &failure.message),
    }
}

async fn answer(service: &Arc<Service>, request: Request<Incoming>, busy: &Busy) -> Response {
    let origins = &service.shared.options.http_allow_origin;
    let origin = cors::allowed_origin(origins, &request);
    let mut response = match origin.as_ref().and_then(|_| cors::preflight(&request)) {
        Some(response) => response,
        None => {
            let routed = route(service, request, busy).await;
            routed.unwrap_or_else(|it| error(it.code.http_status(), &it.message))
        }
    };
    if !origins.is_empty() {
        cors::allow(&mut response, origin);
    }
    response
}

enum Route<'a> {
    Live,
    Ready,
    Metadata,
    Statistics,
    Operation(Operation),
    Regions(RegionRoute),
    /// The model's name as it is in the path, its version, and what is wanted of it.
    Model(&'a str, &'a str, Action),
    OpenAi(openai::Route),
}

#[derive(Clone, Copy)]
enum Action {
    Metadata,
    Ready,
    Config,
    Statistics,
    Infer,
    Generate,
    GenerateStream,
}

impl<'a> Route<'a> {
    fn parse(path: &'a str) -> Option<Self> {
        let parts: Vec<_> = path.split('/').take(8).collect();
        if let Some(rest) = parts.strip_prefix(&["", "v1"]) {
            return openai::Route::parse(rest).map(Self::OpenAi);
        }
        let (name, version, rest) = match *parts.strip_prefix(&["", "v2"])? {
            [] => return Some(Self::Metadata),
            ["health", "live"] => return Some(Self::Live),
            ["health", "ready"] => return Some(Self::Ready),
            ["models", "stats"] => return Some(Self::Statistics),
            ["logging"] => return Some(Self::Operation(Operation::LogSettings)),
            ["repository", ref rest @ ..] => return Operation::parse(rest).map(Self::Operation),
            ["systemsharedmemory" | "cudasharedmemory", ..] => {
                return RegionRoute::parse(&parts[2..]).map(Self::Regions);
            }
            ["trace", "setting"] => {
                return Some(Self::Operation(Operation::TraceSettings(String::new())));
            }
            ["models", name, "versions", version, ref rest @ ..] => {
                version.parse::<u64>().ok()?;
                (name, version, rest)
            }
            ["models", name, ref rest @ ..] => (name, "", rest),
            _ => return None,
        };
        let action = match rest {
            [] => Action::Metadata,
            ["ready"] => Action::Ready,
            ["config"] => Action::Config,
            ["infer"] => Action::Infer,
            ["generate"] => Action::Generate,
            ["generate_stream"] => Action::GenerateStream,
            ["stats"] => Action::Statistics,
            ["trace", "setting"] => {
                let name = percent_decode_str(name).decode_utf8_lossy().into();
                return Some(Self::Operation(Operation::TraceSettings(name)));
            }
            _ => return None,
        };
        Some(Self::Model(name, version, action))
    }

    /// The group whose key it needs.
    fn api(&self) -> Api {
        match self {
            Self::Live | Self::Ready | Self::Model(.., Action::Ready) => Api::Health,
            Self::Metadata | Self::Model(.., Action::Metadata) => Api::Metadata,
            Self::Model(.., Action::Config) => Api::ModelConfig,
            Self::Statistics | Self::Model(.., Action::Statistics) => Api::Statistics,
            Self::Model(.., Action::Infer | Action::Generate | Action::GenerateStream) => {
                Api::Inference
            }
            Self::Operation(Operation::LogSettings) => Api::Logging,
            Self::Operation(Operation::TraceSettings(_)) => Api::Trace,
            Self::Operation(_) => Api::ModelRepository,
            Self::Regions(_) => Api::SharedMemory,
            Self::OpenAi(route) => route.api(),
        }
    }

    fn allows(&self, method: &Method) -> bool {
        match self {
            Self::OpenAi(route) if route.api() == Api::Inference => method == Method::POST,
            Self::Regions(route) if !route.only_reads() => method == Method::POST,
            Self::Operation(Operation::LogSettings | Operation::TraceSettings(_)) => {
                method == Method::GET || method == Method::POST
            }
            Self::Operation(_)
            | Self::Model(.., Action::Infer | Action::Generate | Action::GenerateStream) => {
                method == Method::POST
            }
            _ => method == Method::GET,
        }
    }
}

async fn route(
    service: &Arc<Service>,
    request: Request<Incoming>,
    busy: &Busy,
) -> Result<Response> {
    let (head, body) = request.into_parts();
    let options = &service.shared.options;
    let upload = RequestBody::new(body, service, busy);
    let refuse = |status, code, message: &str| match head.uri.path().starts_with("/v1/") {
        true => {
            respond(status, JSON, protocol::openai::error(status, message, code, None).to_string())
        }
        false => error(status, message),
    };
    let Some(route) = Route::parse(head.uri.path()) else {
        return Ok(refuse(404, None, "Not Found"));
    };
    match (options.http_keys.check(route.api(), &head.headers), &route) {
        (Ok(()), _) => {}
        (Err(Missing::Bearer), _) | (Err(_), Route::OpenAi(_)) => {
            let mut response =
                refuse(401, Some("invalid_api_key"), "The API key is missing or wrong");
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            return Ok(response);
        }
        (Err(Missing::Header(header)), _) => {
            return Ok(error(403, &format!("This API is restricted, expecting header '{header}'")));
        }
    }
    if !route.allows(&head.method) {
        return Ok(refuse(405, None, "Method Not Allowed"));
    }
    let (name, version, action) = match route {
        Route::Model(name, version, action) => (name, version, action),
        Route::Live => return Ok(respond(200, TEXT, "")),
        Route::Ready => {
            return Ok(respond(if service.is_ready().await { 200 } else { 400 }, TEXT, ""));
        }
        Route::Metadata => {
            return Ok(respond(200, JSON, to_json("ServerMetadataResponse", &service.metadata())));
        }
        Route::Statistics => return operations::statistics(service, "", "").await,
        Route::Operation(operation) => {
            return Box::pin(operate(service, operation, &head, upload)).await;
        }
        Route::Regions(route) => return route.answer(service, &head.headers, upload).await,
        // Its state is large, and would be moved about with every request.
        Route::OpenAi(route) => {
            return Ok(Box::pin(route.answer(service, &head.headers, upload)).await);
        }
    };
    let name = &percent_decode_str(name).decode_utf8_lossy();
    let model = || service.resolve(name, version);
    match action {
        Action::Infer => inference::infer(model().await?, &head.headers, upload).await,
        Action::Generate => inference::generate(model().await?, &head.headers, upload).await,
        Action::GenerateStream => {
            inference::generate_stream(model().await?, &head.headers, upload).await
        }
        Action::Statistics => operations::statistics(service, name, version).await,
        Action::Config => {
            Ok(respond(200, JSON, to_json("ModelConfig", &model().await?.settings())))
        }
        Action::Metadata => {
            let metadata = service.model_metadata(name, version).await?;
            Ok(respond(200, JSON, to_json("ModelMetadataResponse", &metadata)))
        }
        Action::Ready if service.is_model_ready(name, version).await => Ok(respond(200, TEXT, "")),
        Action::Ready => Ok(error(400, "Model version not ready")),
    }
}
