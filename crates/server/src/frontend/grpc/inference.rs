//! From a request's message to its call. Large inputs go from the socket straight into the arena.

use std::sync::Arc;

use bytes::Bytes;
use hyper::HeaderMap;
use tensorferry_protocol::grpc::{self, RAW_INPUTS};
use tensorferry_protocol::schema::ModelInferRequest;
use tensorferry_protocol::{Code, Failure, Request, Result, invalid};
use tonic::Status;

use super::messages::{Messages, Pieces};
use super::status;
use crate::base::{Charge, block_if_large};
use crate::frontend::connection::Protocol;
use crate::frontend::headers;
use crate::frontend::upload::{Upload, read_binary};
use crate::model::{Call, Model};
use crate::service::Service;
use crate::wire::{INLINE_BYTES, Payload};

/// A request that has been received.
pub enum Received {
    Whole(Bytes),
    /// Its model's name and its id, and the request with its inputs in the arena.
    Placed(String, String, Box<Result<Placed>>),
}

pub struct Placed {
    model: Arc<Model>,
    request: Request<Payload>,
    wants_empty_final: bool,
    charge: Charge,
}

pub struct Started {
    pub call: Call,
    pub is_decoupled: bool,
    pub wants_empty_final: bool,
}

/// A failure, with the model's name and the request's id if they could be read.
pub struct Refusal(pub Failure, pub String, pub String);

pub async fn receive(
    service: &Service,
    messages: &mut Messages,
) -> Result<Option<Received>, Status> {
    let (limit, budget) = (service.shared.options.grpc_max_input_size, &service.shared.budget);
    let Some(prefix @ (flag, len)) = messages.prefix(budget).await? else { return Ok(None) };
    if flag == 0 && (INLINE_BYTES..=limit).contains(&len) {
        let mut pieces = messages.pieces(len, budget);
        if let Some((head, head_len)) = grpc::parse_head(&pieces.peek().await.map_err(status)?, len)
            && let Some(model) = service.loaded_model(&head.model_name, &head.model_version)
        {
            let (name, id) = (head.model_name.clone(), head.id.clone());
            pieces.next(head_len).await.map_err(status)?;
            let placed = place(service, model, head, &mut pieces).await;
            // A stream goes on after a request that was refused.
            while pieces.left > 0 {
                if pieces.next(usize::MAX).await.map_err(status)?.is_empty() {
                    return Err(Status::internal("the request ends in the middle of a message"));
                }
            }
            return Ok(Some(Received::Placed(name, id, Box::new(placed))));
        }
    }
    messages.message(prefix, limit, budget).await.map(|bytes| Some(Received::Whole(bytes)))
}

async fn place(
    service: &Service,
    model: Arc<Model>,
    head: ModelInferRequest,
    pieces: &mut Pieces<'_>,
) -> Result<Placed> {
    let (mut request, wants_empty_final) = grpc::decode(head)?;
    model.signature.admit(&mut request)?;
    let ((mut request, inputs), mut charge) = (request.take_inputs(), Charge::default());
    for input in inputs {
        let len = input.count() * input.datatype.size().unwrap_or(0);
        let prefix = grpc::raw_prefix(RAW_INPUTS, len);
        if pieces.take(prefix.len()).await? != prefix {
            let (name, model) = (&input.name, &model.signature.model);
            return Err(invalid!(
                "input byte size mismatch for input '{name}' for model '{model}'. Expected {len}"
            ));
        }
        request
            .inputs
            .push(read_binary(service, &model, &mut charge, input.with(()), len, pieces).await?);
    }
    Ok(Placed { model, request, wants_empty_final, charge })
}

impl Received {
    /// Unless the client takes a `stream`, a decoupled model is refused.
    pub async fn start(
        self,
        service: &Service,
        headers: &HeaderMap,
        stream: bool,
    ) -> Result<Started, Box<Refusal>> {
        let (mut name, mut id) = <(String, String)>::default();
        let check = |model: &Model| match model.signature.decoupled {
            true if !stream => Err(Code::Unsupported.because(
                "ModelInfer RPC doesn't support models with decoupled transaction policy; use \
                 ModelStreamInfer",
            )),
            is_decoupled => Ok(is_decoupled),
        };
        let started = async {
            match self {
                Self::Whole(bytes) => {
                    let (message, _charge) = parse(bytes, service)?;
                    if stream {
                        (name, id) = (message.model_name.clone(), message.id.clone());
                    }
                    let model =
                        service.resolve(&message.model_name, &message.model_version).await?;
                    let (is_decoupled, (mut request, wants_empty_final)) =
                        (check(&model)?, grpc::decode(message)?);
                    headers::apply(&model, &mut request, headers, Protocol::Grpc);
                    Ok(Started { call: model.call(request)?, is_decoupled, wants_empty_final })
                }
                Self::Placed(its_name, its_id, placed) => {
                    (name, id) = (its_name, its_id);
                    let Placed { model, mut request, wants_empty_final, charge: _charge } =
                        (*placed)?;
                    let is_decoupled = check(&model)?;
                    headers::apply(&model, &mut request, headers, Protocol::Grpc);
                    Ok(Started {
                        call: Call::start(model, request)?,
                        is_decoupled,
                        wants_empty_final,
                    })
                }
            }
        };
        started.await.map_err(|failure| Box::new(Refusal(failure, name, id)))
    }
}

/// The charge is for typed contents, which are decoded and then packed.
fn parse(bytes: Bytes, service: &Service) -> Result<(ModelInferRequest, Charge)> {
    // Raw contents are not even copied.
    block_if_large(bytes.len() / 32, || {
        let mut charge = Charge::default();
        let size = grpc::typed_size(&bytes, service.shared.options.grpc_max_input_size)?;
        service.shared.budget.reserve(&mut charge, 2 * size)?;
        Ok((grpc::parse(bytes)?, charge))
    })
}
