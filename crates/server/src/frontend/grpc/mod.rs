//! The gRPC service. hyper does the HTTP/2.

mod inference;
mod messages;
mod operations;
mod regions;
mod response_body;
mod stream;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::Stream;
use hyper::HeaderMap;
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use prost::Message;
use tensorferry_protocol::grpc::{self, parse};
use tensorferry_protocol::{Code, Failure, Result, schema};
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::Service as _;

use self::inference::Received;
use self::messages::Messages;
pub use self::messages::read_grpc_body;
use self::response_body::{Outgoing, ResponseBody, copied_bytes};
use self::stream::InferStream;
use super::access_log::AccessEntry;
use super::connection::{Activity, Busy, Command, track};
use super::tls::Connection;
use crate::base::{Missing, run_blocking};
use crate::service::Service;

/// Clients drop a status whose trailers are over 8 KiB, and a byte can take three there.
const MAX_STATUS_BYTES: usize = 2048;

const MAX_STREAMS: u32 = 4096;

const SERVING: u32 = 1;
const NOT_SERVING: u32 = 2;

pub async fn serve(
    connection: Connection,
    peer: SocketAddr,
    service: Arc<Service>,
    activity: Arc<Activity>,
) {
    let handler = service_fn(|request| {
        let (service, busy) = (service.clone(), activity.begin_request());
        async move {
            let entry = AccessEntry::new(&service.shared, peer, &request);
            let response = route(service, request, &busy).await.unwrap_or_else(Status::into_http);
            Ok::<_, Infallible>(track(response, busy, entry))
        }
    });
    let options = &service.shared.options;
    let ping_interval = Some(options.grpc_keepalive_time).filter(|&time| time > 0);
    let mut connection = pin!(
        http2::Builder::new(TokioExecutor::new())
            .max_concurrent_streams(MAX_STREAMS)
            // Cancelling many requests at once is ordinary here.
            .max_pending_accept_reset_streams(MAX_STREAMS as usize)
            .initial_stream_window_size(4 << 20)
            .initial_connection_window_size(64 << 20)
            // An idle connection keeps a buffer of about this size.
            .max_frame_size(64 << 10)
            .timer(TokioTimer::new())
            .keep_alive_interval(ping_interval.map(Duration::from_millis))
            .keep_alive_timeout(Duration::from_millis(options.grpc_keepalive_timeout))
            .auto_date_header(false)
            .serve_connection(TokioIo::new(connection), handler)
    );
    loop {
        match activity.run(&mut connection).await {
            Err(Command::Drain) => connection.as_mut().graceful_shutdown(),
            Err(Command::Shrink) => {}
            _ => return,
        }
    }
}

async fn route(
    service: Arc<Service>,
    request: hyper::Request<Incoming>,
    busy: &Busy,
) -> Result<hyper::Response<Body>, Status> {
    let (head, body) = request.into_parts();
    let method = Method { service, uri: head.uri, headers: head.headers };
    let (options, budget) = (&method.service.shared.options, &method.service.shared.budget);
    match operations::api(method.name()).map(|api| options.grpc_keys.check(api, &method.headers)) {
        Some(Err(Missing::Header(header))) => {
            let cause = format!("This protocol is restricted, expecting header '{header}'");
            return Err(Status::unavailable(cause));
        }
        Some(Err(Missing::Bearer)) => {
            return Err(Status::unauthenticated("The API key is missing or wrong"));
        }
        _ => {}
    }
    if method.name().starts_with(operations::REFLECTION) {
        let mut request = hyper::Request::new(body);
        (*request.uri_mut(), *request.headers_mut()) = (method.uri, method.headers);
        return reflect(request).await.map_err(|error| Status::from_error(error.into()));
    }
    let messages = Messages::new(&method.headers, body)?;
    if method.name() == "ModelStreamInfer" {
        return Ok(respond(InferStream::new(method.service, messages, method.headers)));
    }
    let answer = if method.name() == "ModelInfer" {
        let received = messages.only(async |it| inference::receive(&method.service, it).await);
        method.infer(busy.await_body(received).await?).await
    } else {
        let message = messages.only(async |it| it.next(options.grpc_max_input_size, budget).await);
        method.answer(busy.await_body(message).await?).await
    };
    let answer = answer.map_err(status)?;
    Ok(respond(futures_util::stream::iter([Ok(answer)])))
}

/// Describes the service to clients such as `grpcurl`, in either version of the protocol.
async fn reflect(
    request: hyper::Request<Incoming>,
) -> Result<hyper::Response<Body>, tonic_reflection::server::Error> {
    let builder = tonic_reflection::server::Builder::configure();
    let builder = builder.register_encoded_file_descriptor_set(schema::DESCRIPTORS);
    let builder = builder.register_encoded_file_descriptor_set(schema::HEALTH_DESCRIPTORS);
    let Ok(response) = match request.uri().path().contains(".v1alpha.") {
        true => builder.build_v1alpha()?.call(request),
        false => builder.build_v1()?.call(request),
    }
    .await;
    Ok(response)
}

fn respond(
    messages: impl Stream<Item = Result<Outgoing, Status>> + Send + 'static,
) -> hyper::Response<Body> {
    let mut response = hyper::Response::new(Body::new(ResponseBody::new(Box::pin(messages))));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    response
}

struct Method {
    service: Arc<Service>,
    uri: hyper::Uri,
    headers: HeaderMap,
}

impl Method {
    fn name(&self) -> &str {
        let path = self.uri.path();
        path.strip_prefix("/inference.GRPCInferenceService/").unwrap_or(path)
    }

    async fn answer(&self, bytes: Bytes) -> Result<Outgoing> {
        let service = &self.service;
        let encoded = match self.name() {
            "ServerLive" => schema::ServerLiveResponse { live: true }.encode_to_vec(),
            "ServerReady" => {
                schema::ServerReadyResponse { ready: service.is_ready().await }.encode_to_vec()
            }
            // gRPC's own health check, which Kubernetes asks. Its answer is one field, a number.
            "/grpc.health.v1.Health/Check" => {
                if service.is_ready().await { SERVING } else { NOT_SERVING }.encode_to_vec()
            }
            "ServerMetadata" => service.metadata().encode_to_vec(),
            "ModelReady" => {
                let schema::ModelReadyRequest { name, version } = parse(bytes)?;
                let ready = service.is_model_ready(&name, &version).await;
                schema::ModelReadyResponse { ready }.encode_to_vec()
            }
            "ModelMetadata" => {
                let schema::ModelMetadataRequest { name, version } = parse(bytes)?;
                service.model_metadata(&name, &version).await?.encode_to_vec()
            }
            "ModelConfig" => {
                let schema::ModelConfigRequest { name, version } = parse(bytes)?;
                let config = Some(service.resolve(&name, &version).await?.settings());
                schema::ModelConfigResponse { config }.encode_to_vec()
            }
            other => {
                if !matches!(other, "RepositoryIndex" | "LogSettings") {
                    service.started().await?;
                }
                let (service, name) = (service.clone(), other.to_owned());
                run_blocking(move || operations::operate(&service, &name, bytes)).await?
            }
        };
        Ok(Outgoing::Encoded(encoded))
    }

    async fn infer(&self, received: Received) -> Result<Outgoing> {
        let started = received.start(&self.service, &self.headers, false).await;
        let mut call = started.map_err(|refusal| refusal.0)?.call;
        let response = call.only_response().await?;
        let charge = call.charge_heap(copied_bytes(&response));
        Ok(Outgoing::Inference(grpc::encode(call.origin(), response), charge))
    }
}

fn status(failure: Failure) -> Status {
    let code = match failure.code {
        Code::Unknown => tonic::Code::Unknown,
        Code::Internal => tonic::Code::Internal,
        Code::NotFound => tonic::Code::NotFound,
        Code::InvalidArgument => tonic::Code::InvalidArgument,
        Code::Unavailable => tonic::Code::Unavailable,
        Code::Unsupported => tonic::Code::Unimplemented,
        Code::AlreadyExists => tonic::Code::AlreadyExists,
        Code::Cancelled => tonic::Code::Cancelled,
    };
    let mut message = failure.message;
    if message.len() > MAX_STATUS_BYTES {
        message.replace_range(message.floor_char_boundary(MAX_STATUS_BYTES).., "...");
    }
    Status::new(code, message)
}
