//! The server inside another program, which gives it tensors and not bytes.

use std::sync::{Arc, Mutex};

use tensorferry::Arena;
use tensorferry_protocol::{Code, Request, Result};
use tokio::runtime::Runtime;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use crate::base::{Options, Signals, locked, wait_for};
use crate::model::{Call, Model};
use crate::run::{Addresses, Server};
use crate::wire::Payload;

/// A server that catches no signal and prints nothing but its log. Any thread may use it.
pub struct Embedded {
    server: Server,
    stops: UnboundedSender<()>,
    /// Taken by the thread that runs it.
    unstarted: Mutex<Option<(Runtime, UnboundedReceiver<()>)>>,
}

/// A model that stays loaded for as long as this lives.
pub struct ModelHandle(Arc<Model>);

impl ModelHandle {
    /// Starts a request. Unless the caller takes a `stream`, a decoupled model is refused.
    pub fn call(self, mut request: Request<Payload>, stream: bool) -> Result<Call<Payload>> {
        if self.0.signature.decoupled && !stream {
            let name = &self.0.signature.model;
            let cause = format!("model '{name}' is decoupled, so it needs stream(), not infer()");
            return Err(Code::Unsupported.because(cause));
        }
        request.trace = self.0.shared.tracer.sample(&self.0.signature.model, |_| None);
        self.0.call_in_arena(request)
    }
}

impl Embedded {
    /// Its workers will join `arena`.
    pub fn new(options: Options, arena: Arena) -> Result<Self, String> {
        let (server, runtime) = Server::new(options, Some(arena))?;
        let (stops, told) = mpsc::unbounded_channel();
        Ok(Self { server, stops, unstarted: Mutex::new(Some((runtime, told))) })
    }

    /// Loads the models, gives `on_ready` the open ports, and serves until [`Self::stop`].
    pub fn run(&self, on_ready: impl FnOnce(Addresses)) -> Result<(), String> {
        let (runtime, told) = locked(&self.unstarted).take().ok_or("the server has run already")?;
        self.server.run(runtime, || Ok(Signals::Embedded(told)), on_ready)
    }

    /// Acts like a signal to the program: the first call drains, and the second kills the workers.
    pub fn stop(&self) {
        let _ = self.stops.send(());
    }

    /// The arena of the server and its workers.
    pub fn arena(&self) -> &Arena {
        &self.server.service.shared.arena
    }

    /// The model that takes requests for this name, once it is loaded. Any thread may poll this.
    pub async fn resolve(&self, name: &str, version: &str) -> Result<ModelHandle> {
        self.server.service.resolve(name, version).await.map(ModelHandle)
    }

    /// What the server's `ready` route says, or that of a model with a name and a version.
    pub fn is_ready(&self, model: Option<(String, String)>) -> bool {
        let service = self.server.service.clone();
        let is_ready = async move {
            match model {
                Some((name, version)) => service.is_model_ready(&name, &version).await,
                None => service.is_ready().await,
            }
        };
        wait_for(&self.server.service.shared.runtime, is_ready).unwrap_or(false)
    }
}
