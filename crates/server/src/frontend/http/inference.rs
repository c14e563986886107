//! `infer`, `generate` and `generate_stream`.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use hyper::HeaderMap;
use hyper::header::{CONTENT_ENCODING, HeaderName, HeaderValue};
use tensorferry_protocol::http::{self, Elements, Format, Source};
use tensorferry_protocol::{Code, Failure, Request, Result, generate, invalid};

use super::compression::Encoding;
use super::request_body::{RequestBody, too_large};
use super::response_body::{EVENTS, JSON, Response, ResponseBody, append_event, error, respond};
use crate::base::{Charge, block_if_large};
use crate::frontend::connection::Protocol;
use crate::frontend::headers;
use crate::frontend::upload::{Upload, missing_bytes, read_binary};
use crate::model::{Call, Model};

/// How many bytes of a body are JSON. The rest are tensors.
static JSON_LENGTH: HeaderName = HeaderName::from_static("inference-header-content-length");

pub async fn infer(
    model: Arc<Model>,
    headers: &HeaderMap,
    upload: RequestBody<'_>,
) -> Result<Response> {
    if model.signature.decoupled {
        return Err(http::refuse_decoupled());
    }
    let (mut call, format) = start(model, headers, upload.decoded(headers).await?).await?;
    let response = call.only_response().await?;
    let as_json = response.outputs.iter().filter(|output| !format.is_binary(&output.name));
    let json_bytes = as_json.map(|output| output.data.len()).sum();
    let (json, mut pieces) =
        block_if_large(json_bytes, || http::encode(call.origin(), response, &format))?;
    let json_length = (!pieces.is_empty()).then_some(json.len());
    pieces.insert(0, json);
    let encoding = Encoding::for_response(headers);
    if let Some(encoding) = encoding {
        let bytes = pieces.iter().map(Bytes::len).sum();
        pieces = vec![block_if_large(bytes, || encoding.compress(&pieces))];
    }
    pieces[0] = call.charge_heap(pieces[0].len()).attach(std::mem::take(&mut pieces[0]));
    let mut response =
        respond(200, json_length.map_or(JSON, |_| "application/octet-stream"), pieces);
    let headers = response.headers_mut();
    headers.extend(json_length.map(|length| (JSON_LENGTH.clone(), length.into())));
    headers.extend(encoding.map(|it| (CONTENT_ENCODING, HeaderValue::from_static(it.name()))));
    Ok(response)
}

async fn start(
    model: Arc<Model>,
    headers: &HeaderMap,
    mut upload: RequestBody<'_>,
) -> Result<(Call, Format)> {
    let json = match json_length(headers)? {
        None => upload.rest().await?,
        Some(0) => {
            let (mut request, format) = http::decode_raw(&model.signature, upload.rest().await?)?;
            headers::apply(&model, &mut request, headers, Protocol::Http);
            return Ok((model.call(request)?, format));
        }
        Some(len) => {
            Some(upload.take(len).await?).filter(|json| json.len() == len).ok_or_else(|| {
                invalid!(
                    "Inference-Header-Content-Length is {len}, which is more than the whole body"
                )
            })?
        }
    };
    let name = &model.signature.model;
    let decode = || http::decode(&json, model.shared.options.max_json_depth);
    let (mut request, format) = block_if_large(json.len(), decode)?;
    model.signature.admit(&mut request)?;
    check_sizes(&request, name, &upload)?;

    let ((mut request, inputs), mut charge) = (request.take_inputs(), Charge::default());
    for input in inputs {
        if let Some(span) = request.shared_input(&input.name) {
            request.inputs.push(model.read_shared(input, span)?);
            continue;
        }
        request.inputs.push(match input.data {
            Source::Binary(len) => {
                read_binary(upload.service, &model, &mut charge, input.with(()), len, &mut upload)
                    .await?
            }
            Source::Json(elements) => {
                block_if_large(json.len(), || model.read_json(&mut charge, input.with(elements)))?
            }
        });
    }
    if !upload.take(1).await?.is_empty() {
        return Err(extra_bytes(name));
    }
    headers::apply(&model, &mut request, headers, Protocol::Http);
    Ok((Call::start(model, request)?, format))
}

fn json_length(headers: &HeaderMap) -> Result<Option<usize>> {
    let parse = |value: &HeaderValue| {
        let length = value.to_str().ok().and_then(|text| text.parse().ok());
        length.ok_or_else(|| invalid!("Inference-Header-Content-Length is {value:?}, not a size"))
    };
    headers.get(&JSON_LENGTH).map(parse).transpose()
}

/// Refuses sizes that cannot be right, before anything is allocated for them.
fn check_sizes(request: &Request<Source>, model: &str, upload: &RequestBody) -> Result<()> {
    let mut total = 0usize;
    for input in request.inputs.iter().filter(|it| request.shared_input(&it.name).is_none()) {
        let Source::Binary(len) = input.data else { continue };
        input.check_len(model, len)?;
        total = total.saturating_add(len);
        if let Some(left) = upload.left().filter(|&left| total > left) {
            return Err(missing_bytes(&input.name, model, total - left));
        }
    }
    match upload.left() {
        Some(left) if left > total => Err(extra_bytes(model)),
        _ if total > upload.limit() => Err(too_large(upload.limit())),
        _ => Ok(()),
    }
}

fn extra_bytes(model: &str) -> Failure {
    invalid!("unexpected additional input data for model '{model}'")
}

async fn start_generating(
    model: Arc<Model>,
    headers: &HeaderMap,
    upload: RequestBody<'_>,
) -> Result<Call> {
    let json = upload.decoded(headers).await?.rest().await?;
    let max_depth = model.shared.options.max_json_depth;
    block_if_large(json.len(), || {
        let request = generate::decode(&model.signature, &json, max_depth)?;
        start_from_json(model, headers, request)
    })
}

/// Starts a request whose elements are all still JSON.
pub fn start_from_json(
    model: Arc<Model>,
    headers: &HeaderMap,
    mut request: Request<Elements>,
) -> Result<Call> {
    model.signature.admit(&mut request)?;
    let ((mut request, inputs), mut charge) = (request.take_inputs(), Charge::default());
    for input in inputs {
        request.inputs.push(model.read_json(&mut charge, input)?);
    }
    drop(charge);
    headers::apply(&model, &mut request, headers, Protocol::Http);
    Call::start(model, request)
}

/// On these two routes Triton answers 400 to any error of the model's.
fn generating_status(failure: &Failure) -> u16 {
    if failure.code == Code::Unavailable { 503 } else { 400 }
}

pub async fn generate(
    model: Arc<Model>,
    headers: &HeaderMap,
    upload: RequestBody<'_>,
) -> Result<Response> {
    let mut call = start_generating(model, headers, upload).await?;
    let response = match call.only_response().await {
        Ok(response) => response,
        Err(failure) => return Ok(error(generating_status(&failure), &failure.message)),
    };
    let bytes = response.outputs.iter().map(|output| output.data.len()).sum();
    let json = block_if_large(bytes, || generate::encode(call.origin(), &response))?;
    Ok(respond(200, JSON, vec![call.charge_heap(json.len()).attach(json)]))
}

pub async fn generate_stream(
    model: Arc<Model>,
    headers: &HeaderMap,
    upload: RequestBody<'_>,
) -> Result<Response> {
    let busy = upload.busy;
    let mut call = start_generating(model, headers, upload).await?;
    busy.set_stream(call.location());
    let (mut text, mut status) = (Vec::new(), 200);
    // The first event decides the status.
    if let Some(event) = call.next().await {
        append_event(&mut text, &call, &event);
        if let Some(Err(failure)) = &event.outcome {
            status = generating_status(failure);
        }
    }
    Ok(respond(status, EVENTS, ResponseBody::Events(text, call.into())))
}
