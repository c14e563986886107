//! One line of the log for each HTTP request and gRPC call, once its response has ended.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use hyper::{HeaderMap, Method, Request, Response, Uri};
use serde_json::{Map, json};

use crate::base::{Level, Log, Shared};

/// Dropping it writes the line.
pub struct AccessEntry {
    log: Arc<Log>,
    peer: SocketAddr,
    method: Method,
    uri: Uri,
    since: Instant,
    /// `None` if the client left before it had one.
    status: Option<u16>,
    grpc_status: Option<u16>,
    pub bytes: usize,
}

impl AccessEntry {
    pub fn new<B>(shared: &Shared, peer: SocketAddr, request: &Request<B>) -> Option<Box<Self>> {
        (shared.options.access_log || shared.log.is_verbose()).then(|| {
            let (log, method, uri) =
                (shared.log.clone(), request.method().clone(), request.uri().clone());
            let (since, status, grpc_status) = (Instant::now(), None, None);
            Box::new(Self { log, peer, method, uri, since, status, grpc_status, bytes: 0 })
        })
    }

    pub fn note_response<B>(&mut self, response: &Response<B>) {
        self.status = Some(response.status().as_u16());
        self.note_trailers(response.headers());
    }

    /// A gRPC call that fails at once has them in its headers.
    pub fn note_trailers(&mut self, trailers: &HeaderMap) {
        self.grpc_status =
            trailers.get("grpc-status").and_then(|it| it.to_str().ok()?.parse().ok());
    }
}

impl Drop for AccessEntry {
    fn drop(&mut self) {
        let Self { peer, method, bytes, grpc_status, .. } = &*self;
        // A query may hold a secret. 499 is nginx's code for a client that left.
        let (path, status) = (self.uri.path(), self.status.unwrap_or(499));
        let milliseconds = self.since.elapsed().as_micros() as f64 / 1e3;
        let grpc = grpc_status.map(|code| format!(" grpc-status {code}")).unwrap_or_default();
        let line =
            format_args!("{peer} {method} {path:.1024} {status}{grpc} {bytes} B {milliseconds} ms");
        self.log.write_with(Level::Info, line, || {
            let members = [
                ("peer", json!(peer)),
                ("method", json!(method.as_str())),
                ("path", json!(format!("{path:.1024}"))),
                ("status", json!(status)),
                ("grpc_status", json!(grpc_status)),
                ("bytes", json!(bytes)),
                ("duration_ms", json!(milliseconds)),
            ];
            Map::from_iter(members.map(|(name, value)| (name.into(), value)))
        });
    }
}
