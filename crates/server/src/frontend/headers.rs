//! What a request takes from its client's headers: a trace's context, and parameters.

use hyper::HeaderMap;
use tensorferry_protocol::{Parameter, Request};

use super::connection::Protocol;
use crate::model::Model;

pub fn apply<D>(model: &Model, request: &mut Request<D>, headers: &HeaderMap, protocol: Protocol) {
    let (options, tracer) = (&model.shared.options, &model.shared.tracer);
    request.trace = tracer.sample(&model.signature.model, |name| headers.get(name)?.to_str().ok());
    let (pattern, keys) = match protocol {
        Protocol::Grpc => (&options.grpc_header_forward_pattern, &options.grpc_keys),
        _ => (&options.http_header_forward_pattern, &options.http_keys),
    };
    let Some(pattern) = pattern else { return };
    for name in headers.keys().map(|name| name.as_str()) {
        if pattern.0.is_match(name) && !keys.are_in(name) {
            let values =
                headers.get_all(name).iter().map(|it| String::from_utf8_lossy(it.as_bytes()));
            // A gateway may have set the header, and then a client's body must not overrule it.
            request.parameters.retain(|(other, _)| other != name);
            request
                .parameters
                .push((name.into(), Parameter::Text(Vec::from_iter(values).join(", "))));
        }
    }
}
