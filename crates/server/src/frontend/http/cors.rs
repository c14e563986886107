//! Lets the pages of named origins call the server from a browser.

use hyper::header::{self, HeaderValue};
use hyper::{Method, Request};

use super::response_body::{Response, respond};

/// The request's origin, if it is one of those that are allowed.
pub fn allowed_origin<B>(allowed: &[String], request: &Request<B>) -> Option<HeaderValue> {
    let is_allowed = |origin: &&HeaderValue| allowed.iter().any(|it| it == "*" || *origin == it);
    allowed.first().and_then(|_| request.headers().get(header::ORIGIN)).filter(is_allowed).cloned()
}

/// The answer to a browser that asks what it may send. It sends no key with the question.
pub fn preflight<B>(request: &Request<B>) -> Option<Response> {
    if request.method() != Method::OPTIONS {
        return None;
    }
    let mut response = respond(204, "text/plain", "");
    let headers = response.headers_mut();
    headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST"));
    headers.insert(header::ACCESS_CONTROL_MAX_AGE, 600.into());
    let wanted = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    headers.extend(wanted.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names)));
    Some(response)
}

pub fn allow(response: &mut Response, origin: Option<HeaderValue>) {
    let headers = response.headers_mut();
    headers.insert(header::VARY, HeaderValue::from_static("Origin"));
    if let Some(origin) = origin {
        let exposed = HeaderValue::from_static("Inference-Header-Content-Length");
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, exposed);
    }
}
