//! What a worker asks of the server, from any of its threads and at any step of its life.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;
use tensorferry_protocol::control::Overrides;
use tensorferry_protocol::{Code, Result, invalid};

use crate::lifecycle::control;
use crate::run::Context;
use crate::stats::custom::{MetricHandles, MetricOp};
use crate::wire::channel::Channel;
use crate::wire::messages::Notice;
use crate::wire::payload;

/// The way back to a thread that waits in [`crate::Link::ask`]. If it is dropped unused, that
/// thread gets an error.
pub struct Asker {
    notices: Channel,
    /// `None` if nobody waits.
    ticket: Option<u64>,
}

impl Asker {
    pub fn new(notices: Channel, ticket: Option<u64>) -> Self {
        Self { notices, ticket }
    }

    pub fn answer(mut self, outcome: Result<Value>) {
        self.send(outcome.map(|value| value.to_string()));
    }

    fn send(&mut self, outcome: Result<String>) {
        let Some(ticket) = self.ticket.take() else { return };
        if let Err(error) = self.notices.send_control(&Notice::Answer { ticket, outcome }) {
            // The answer was large, and the arena is full.
            let outcome = Err(payload::failure(error));
            let _ = self.notices.send_control(&Notice::Answer { ticket, outcome });
        }
    }
}

impl Drop for Asker {
    fn drop(&mut self) {
        if self.ticket.is_some() {
            self.send(Err(Code::Unavailable.because("the server gave no answer")));
        }
    }
}

/// The last field of a load or an unload is the asker's name, if it is itself being loaded.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Question {
    /// A model's name, and the body of an HTTP request to load it.
    Load(String, String, Option<String>),
    /// A model's name, and whether its steps go too.
    Unload(String, bool, Option<String>),
    /// A model's name and version.
    IsReady(String, String),
    Metric(MetricOp),
}

/// `question` is JSON. This runs on the thread that relays all that the worker says, in order, so
/// slow work takes `asker` to another.
pub fn hear(context: &Arc<Context>, metrics: &mut MetricHandles, question: &str, asker: Asker) {
    let question = match serde_json::from_str(question) {
        Ok(question) => question,
        Err(error) => return asker.answer(Err(invalid!("the server cannot read that: {error}"))),
    };
    let (runtime, context) = (&context.runtime, context.clone());
    match question {
        Question::Metric(news) => asker.answer(metrics.apply(news)),
        Question::IsReady(name, version) => drop(runtime.spawn(async move {
            asker.answer(Ok(context.repository.is_model_ready(&name, &version).await.into()));
        })),
        Question::Load(name, body, loading) => drop(runtime.spawn_blocking(move || {
            let overrides = Overrides::from_json(body.as_bytes(), context.options.max_json_depth);
            let load = |overrides| control::load(&context, &name, overrides, loading.as_deref());
            asker.answer(overrides.and_then(load).map(Value::from));
        })),
        Question::Unload(name, with_steps, loading) => drop(runtime.spawn_blocking(move || {
            let unloaded = control::unload(&context, &name, with_steps, loading.as_deref());
            asker.answer(unloaded.map(Value::from));
        })),
    }
}
