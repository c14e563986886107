//! The server inside another program, which gives it tensors and not bytes.

use std::sync::{Arc, Mutex};

use tensorferry::Arena;
use tensorferry_protocol::{Code, Request, Result};
use tokio::runtime::Runtime;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use crate::base::options::Options;
use crate::base::sync::locked;
use crate::model::call::Call;
use crate::run::{self, Context, Ports, Signals};
use crate::wire::payload::Payload;

/// A server that catches no signal and prints nothing but its log. Any thread may use it.
pub struct Embedded {
    context: Arc<Context>,
    stops: UnboundedSender<()>,
    /// Taken by the thread that runs it.
    unstarted: Mutex<Option<(Runtime, UnboundedReceiver<()>)>>,
}

impl Embedded {
    /// Its workers will join `arena`.
    pub fn new(options: Options, arena: Arena) -> Result<Self, String> {
        let (runtime, context) = run::prepare(options, Some(arena))?;
        let (stops, told) = mpsc::unbounded_channel();
        Ok(Self { context, stops, unstarted: Mutex::new(Some((runtime, told))) })
    }

    /// Loads the models, gives `on_ready` the open ports, and serves until [`Self::stop`].
    pub fn run(&self, on_ready: impl FnOnce(Ports)) -> Result<(), String> {
        let (runtime, told) = locked(&self.unstarted).take().ok_or("the server has run already")?;
        run::run_on(runtime, &self.context, || Ok(Signals::Told(told)), on_ready)
    }

    /// As a signal to the program: the first drains, and the second kills the workers.
    pub fn stop(&self) {
        let _ = self.stops.send(());
    }

    /// The arena of the server and its workers.
    pub fn arena(&self) -> &Arena {
        &self.context.arena
    }

    /// Starts a request. Unless the caller takes a `stream`, a decoupled model is refused.
    pub fn call(
        &self,
        (name, version): (&str, &str),
        request: Request<Payload>,
        stream: bool,
    ) -> Result<Call<Payload>> {
        let model = self.context.repository.model(name, version)?;
        if model.signature.decoupled && !stream {
            let cause = format!("model '{name}' is decoupled, so it needs stream(), not infer()");
            return Err(Code::Unsupported.because(cause));
        }
        model.pass(request)
    }

    /// What the server's `ready` route says, or that of a model with a name and a version.
    pub fn is_ready(&self, model: Option<(String, String)>) -> bool {
        let (context, (answer, answered)) = (self.context.clone(), std::sync::mpsc::channel());
        self.context.runtime.spawn(async move {
            answer.send(match model {
                Some((name, version)) => context.repository.is_model_ready(&name, &version).await,
                None => context.is_ready().await,
            })
        });
        // There is no answer once the server has stopped.
        answered.recv().unwrap_or(false)
    }
}
