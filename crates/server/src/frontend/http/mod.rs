//! The HTTP routes.

pub mod compression;
mod inference;
mod operations;
mod regions;
pub mod request_body;
mod response_body;

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;

use futures_util::FutureExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use tensorferry_protocol::config::to_json;
use tensorferry_protocol::{Code, Result};

use self::operations::{Operation, operate};
use self::regions::RegionRoute;
use self::request_body::RequestBody;
use self::response_body::{JSON, Response, error, respond};
use super::connection::{Activity, Busy, Command, Tracked};
use super::metrics;
use super::tls::Connection;
use crate::base::{Api, run_blocking};
use crate::service::Service;

const TEXT: &str = "text/plain";

pub async fn serve(connection: Connection, service: Arc<Service>, activity: Arc<Activity>) {
    let answer = |request, busy: Busy| {
        let service = service.clone();
        async move {
            let response = route(&service, request, &busy).await;
            (response.unwrap_or_else(|it| error(it.code.http_status(), &it.message)), busy)
        }
    };
    serve_connection(connection, &activity, answer).await;
}

pub async fn serve_metrics(connection: Connection, service: Arc<Service>, activity: Arc<Activity>) {
    let answer = |request: Request<Incoming>, busy| {
        let service = service.clone();
        async move {
            if !matches!(request.uri().path(), "/metrics" | "/metrics/") {
                return (error(404, "Not Found"), busy);
            }
            match run_blocking(move || metrics::text(&service)).await {
                Ok(text) => (respond(200, "text/plain; charset=utf-8", text), busy),
                Err(failure) => (error(500, &failure.message), busy),
            }
        }
    };
    serve_connection(connection, &activity, answer).await;
}

async fn serve_connection<F: Future<Output = (Response, Busy)>>(
    connection: Connection,
    activity: &Arc<Activity>,
    answer: impl Fn(Request<Incoming>, Busy) -> F,
) {
    let handler = service_fn(|request| {
        answer(request, activity.begin_request())
            .map(|(response, busy)| Ok::<_, Infallible>(response.map(|body| Tracked(body, busy))))
    });
    let mut builder = http1::Builder::new();
    // Some clients look headers up by their exact case.
    builder.auto_date_header(false).title_case_headers(true);
    let mut connection = builder.serve_connection(TokioIo::new(connection), handler);
    loop {
        match activity.run(&mut connection).await {
            Err(Command::Drain) => Pin::new(&mut connection).graceful_shutdown(),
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

enum Route<'a> {
    Live,
    Ready,
    Metadata,
    Statistics,
    Operation(Operation),
    Regions(RegionRoute),
    /// The model's name as it is in the path, its version, and what is wanted of it.
    Model(&'a str, &'a str, Action),
    /// Triton has it, and we do not.
    Unsupported(Api),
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
            ["trace", ..] => return Some(Self::Unsupported(Api::Trace)),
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
            ["trace", "setting"] => return Some(Self::Unsupported(Api::Trace)),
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
            Self::Operation(_) => Api::ModelRepository,
            Self::Regions(_) => Api::SharedMemory,
            Self::Unsupported(api) => *api,
        }
    }

    fn allows(&self, method: &Method) -> bool {
        match self {
            Self::Unsupported(_) => true,
            Self::Regions(route) if !route.only_reads() => method == Method::POST,
            Self::Operation(Operation::LogSettings) => {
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
    let Some(route) = Route::parse(head.uri.path()) else { return Ok(error(404, "Not Found")) };
    if let Some(header) = options.http_keys.missing_key(route.api(), &head.headers) {
        return Ok(error(403, &format!("This API is restricted, expecting header '{header}'")));
    }
    if !route.allows(&head.method) {
        return Ok(error(405, "Method Not Allowed"));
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
        Route::Statistics => return operations::statistics(service, "", ""),
        Route::Operation(operation) => return operate(service, operation, &head, upload).await,
        Route::Regions(route) => return route.answer(service, &head.headers, upload).await,
        Route::Unsupported(_) => {
            return Err(
                Code::Unsupported.because(format_args!("{} is not supported", head.uri.path()))
            );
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
        Action::Statistics => operations::statistics(service, name, version),
        Action::Config => Ok(respond(200, JSON, model().await?.config.json())),
        Action::Metadata => {
            let metadata = service.model_metadata(name, version).await?;
            Ok(respond(200, JSON, to_json("ModelMetadataResponse", &metadata)))
        }
        Action::Ready if service.is_model_ready(name, version).await => Ok(respond(200, TEXT, "")),
        Action::Ready => Ok(error(400, "Model version not ready")),
    }
}
