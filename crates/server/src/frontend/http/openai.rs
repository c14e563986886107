//! OpenAI's routes, under `/v1`.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, FuturesUnordered};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use hyper::HeaderMap;
use opentelemetry_sdk::trace::{IdGenerator, RandomIdGenerator};
use percent_encoding::percent_decode_str;
use serde_json::json;
use tensorferry_protocol::http::Elements;
use tensorferry_protocol::openai::{self, Completion, Embeddings, Error, Fields, Transcript};
use tensorferry_protocol::{Code, Request, generate, invalid};

use super::inference::start_from_json;
use super::request_body::RequestBody;
use super::response_body::{EVENTS, JSON, Response, ResponseBody, respond};
use crate::base::{Api, Charge, block_if_large, run_blocking};
use crate::model::{Call, Model};
use crate::scheduler::Event;
use crate::service::Service;

/// A body can take this many times its size once it is parsed.
const BODY_GROWTH: usize = 32;

/// How many batches of one request for embeddings a model has at a time.
const MAX_OPEN_BATCHES: usize = 64;

type Result<T> = std::result::Result<T, Error>;

pub enum Route {
    Models,
    Model(String),
    Completions,
    Chat,
    Embeddings,
}

impl Route {
    /// From the parts of a path after `/v1`.
    pub fn parse(parts: &[&str]) -> Option<Self> {
        Some(match *parts {
            ["models"] => Self::Models,
            ["models", name] => Self::Model(percent_decode_str(name).decode_utf8_lossy().into()),
            ["completions"] => Self::Completions,
            ["chat", "completions"] => Self::Chat,
            ["embeddings"] => Self::Embeddings,
            _ => return None,
        })
    }

    pub fn api(&self) -> Api {
        if matches!(self, Self::Models | Self::Model(_)) { Api::Metadata } else { Api::Inference }
    }

    pub async fn answer(
        self,
        service: &Arc<Service>,
        headers: &HeaderMap,
        upload: RequestBody<'_>,
    ) -> Response {
        let answer = match self {
            Self::Models => list(service).await,
            Self::Model(name) => match service.resolve(&name, "").await {
                Ok(model) => Ok(respond(200, JSON, describe(&model).to_string())),
                Err(failure) => Err(failure.into()),
            },
            _ => self.infer(service, headers, upload).await,
        };
        answer.unwrap_or_else(|error| respond(error.status(), JSON, error.to_json().to_string()))
    }

    async fn infer(
        self,
        service: &Service,
        headers: &HeaderMap,
        upload: RequestBody<'_>,
    ) -> Result<Response> {
        let busy = upload.busy;
        let (body, mut charge) = (upload.decoded(headers).await?.rest().await?, Charge::default());
        service.shared.budget.reserve(&mut charge, BODY_GROWTH * body.len())?;
        let (fields, name) = block_if_large(body.len(), || Fields::parse(&body))?;
        let model = service.resolve(&name, "").await?;
        if let Self::Embeddings = self {
            return embed(model, headers, fields).await;
        }
        let completion = block_if_large(body.len(), || match self {
            Self::Chat => Completion::of_chat(&model.signature, fields, |it| render(&model, it)),
            _ => Completion::of_prompt(&model.signature, fields),
        })?;
        let (is_streamed, mut calls) = (completion.is_streamed, Vec::new());
        for choice in 0..completion.choices() {
            let json = completion.body(&model.signature, choice);
            calls.push(start(&model, headers, &json, &completion.outputs, |_| ())?);
        }
        drop(charge);
        busy.set_stream(calls[0].location());
        let id = u128::from_be_bytes(RandomIdGenerator::default().new_trace_id().to_bytes());
        let transcript = Transcript::new(completion, &name, id, seconds(SystemTime::now()));
        let choices = Choices::new(model, transcript, calls);
        if is_streamed { choices.stream().await } else { choices.collect().await }
    }
}

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

fn describe(model: &Model) -> serde_json::Value {
    openai::model(&model.signature.model, seconds(model.loaded_at))
}

/// On demand, what a model can do is not known until it is loaded, so those are listed too.
async fn list(service: &Arc<Service>) -> Result<Response> {
    service.started().await?;
    let mut loaded = service.loaded_models();
    loaded.dedup_by(|a, b| a.signature.model == b.signature.model);
    let service = service.clone();
    let unloaded = run_blocking(move || Ok(service.loadable_models())).await?;
    let usable = loaded.iter().filter(|it| openai::serves(&it.signature)).map(|it| describe(it));
    let data = Vec::from_iter(usable.chain(unloaded.iter().map(|name| openai::model(name, 0))));
    Ok(respond(200, JSON, json!({ "object": "list", "data": data }).to_string()))
}

fn render(
    model: &Model,
    variables: serde_json::Map<String, serde_json::Value>,
) -> tensorferry_protocol::Result<String> {
    let name = &model.signature.model;
    match model.chat_template.as_deref() {
        Some(Ok(template)) => template.render(variables),
        Some(Err(cause)) => Err(invalid!("the chat template of '{name}' cannot be used: {cause}")),
        None => Err(invalid!(
            "model '{name}' has no chat template; put its tokenizer_config.json, and its \
             chat_template.jinja if it has one, in the model's folder"
        )),
    }
}

fn start(
    model: &Arc<Model>,
    headers: &HeaderMap,
    json: &str,
    outputs: &[String],
    adjust: impl FnOnce(&mut Request<Elements>),
) -> Result<Call> {
    let call = block_if_large(json.len(), || {
        let depth = model.shared.options.max_json_depth;
        let mut request = generate::decode(&model.signature, json.as_bytes(), depth)?;
        request.outputs = outputs.into();
        adjust(&mut request);
        start_from_json(model.clone(), headers, request)
    });
    Ok(call?)
}

async fn embed(model: Arc<Model>, headers: &HeaderMap, fields: Fields) -> Result<Response> {
    let (model, request) = (&model, &Embeddings::new(&model.signature, fields)?);
    let batches = stream::iter(0..request.batches()).map(|batch| async move {
        let mut call =
            start(model, headers, &request.body(batch), &request.outputs, |it| request.shape(it))?;
        Result::Ok(call.only_response().await?)
    });
    let responses: Vec<_> = batches.buffered(MAX_OPEN_BATCHES).try_collect().await?;
    let bytes = responses.iter().flat_map(|it| &it.outputs).map(|it| it.data.len()).sum();
    let json = block_if_large(bytes, || request.encode(&model.signature.model, &responses))?;
    Ok(respond(200, JSON, vec![model.charge_heap(json.len()).attach(json)]))
}

/// The calls of one completion. Dropping it cancels them.
struct Choices {
    model: Arc<Model>,
    transcript: Transcript,
    /// Each gives its next event, and itself back.
    open: FuturesUnordered<Next>,
}

type Next = BoxFuture<'static, (usize, Option<Event>, Call)>;

fn next((index, mut call): (usize, Call)) -> Next {
    async move { (index, call.next().await, call) }.boxed()
}

impl Choices {
    fn new(model: Arc<Model>, transcript: Transcript, calls: Vec<Call>) -> Self {
        Self { model, transcript, open: calls.into_iter().enumerate().map(next).collect() }
    }

    /// Takes in one event, and returns whose it was. `None` once every choice has ended.
    async fn advance(&mut self) -> Result<Option<usize>> {
        let Some((index, event, mut call)) = self.open.next().await else { return Ok(None) };
        let event = event.ok_or_else(|| Code::Internal.because("a request ended twice"))?;
        if self.transcript.add(index, event.outcome.transpose()?.as_ref(), event.last)? {
            call.stop();
        } else {
            self.open.push(next((index, call)));
        }
        Ok(Some(index))
    }

    async fn collect(mut self) -> Result<Response> {
        let (mut charge, mut charged) = (Charge::default(), 0);
        while self.advance().await?.is_some() {
            // A model that never ends must not fill the heap.
            let buffered = self.transcript.buffered();
            self.model.shared.budget.reserve(&mut charge, buffered - charged)?;
            charged = buffered;
        }
        Ok(respond(200, JSON, vec![charge.attach(self.transcript.finish().into())]))
    }

    /// The next events that have anything to say.
    async fn events(&mut self) -> Result<Option<Bytes>> {
        while let Some(index) = self.advance().await? {
            let events = self.transcript.events(index);
            if !events.is_empty() {
                return Ok(Some(self.model.charge_heap(events.len()).attach(events.into())));
            }
        }
        Ok(None)
    }

    /// The first event decides the status. A later error is the stream's last event.
    async fn stream(mut self) -> Result<Response> {
        let first = self.events().await?;
        let rest = stream::unfold(Some(self), |choices| async {
            let mut choices = choices?;
            match choices.events().await {
                Ok(events) => Some((events?, Some(choices))),
                Err(error) => Some((openai::event(&error.to_json()).into(), None)),
            }
        });
        Ok(respond(200, EVENTS, ResponseBody::Stream(stream::iter(first).chain(rest).boxed())))
    }
}
