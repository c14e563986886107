//! One version of one model, loaded.

pub mod call;
pub mod delivery;
pub mod repository;
pub mod share;

use std::collections::HashSet;
use std::iter::successors;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use tensorferry::Device;
use tensorferry_protocol::config::Config;
use tensorferry_protocol::sequence::START;
use tensorferry_protocol::{Origin, Request, Response, Result, Signature, Span, Tensor};

use self::call::{Call, Event};
use self::delivery::Labels;
use self::share::host_bytes;
use crate::base::log::Level;
use crate::base::memory::{Charge, Meter};
use crate::base::sync::{block_if_large, locked};
use crate::base::throttle::Throttle;
use crate::pipeline::ensemble::Ensemble;
use crate::run::Context;
use crate::scheduler::Scheduler;
use crate::stats::counters::Counters;
use crate::wire::messages::{Answer, Progress};
use crate::wire::payload::{INLINE_BYTES, Payload};

/// Triton's limit on a model's `is_ready`.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

/// A model could make up a new output name for each response.
const MAX_WARNINGS: usize = 256;

pub struct Model {
    pub context: Arc<Context>,
    pub config: Config,
    pub signature: Arc<Signature>,
    pub version: String,
    pub scheduler: Arc<Scheduler>,
    pub counters: Arc<Counters>,
    /// The arena's bytes that wait for its workers or for its clients.
    pub share: Meter,
    /// The same for the server's heap.
    pub heap: Meter,
    pub refusal_log: Throttle,
    /// How many instances it has.
    pub instance_count: usize,
    /// The backend on whose devices it takes inputs, if it takes any off the host.
    pub input_backend: Option<&'static str>,
    pub ensemble: Option<Arc<Ensemble>>,
    pub labels: Labels,
    /// What it replaced in a reload, which has the state of the sequences that were under way.
    predecessor: Mutex<Option<Arc<Model>>>,
    has_is_ready: bool,
    /// The outputs that have been warned of.
    warned: Mutex<HashSet<String>>,
}

impl Model {
    pub fn new(
        context: Arc<Context>,
        (config, signature): (Config, Signature),
        version: String,
        instance_count: usize,
        has_is_ready: bool,
    ) -> Self {
        let signature = Arc::new(signature);
        let predecessor = context.repository.model(&signature.model, &version);
        let counters = predecessor.as_ref().map(|it| it.counters.clone()).unwrap_or_default();
        let can_go_on = |old: &Arc<Self>| {
            let has_sequences = old.config.sequences().is_some() && config.sequences().is_some();
            has_sequences && old.signature == signature
        };
        Self {
            scheduler: Arc::new(Scheduler::new(
                &config,
                signature.clone(),
                instance_count,
                context.clone(),
            )),
            share: Meter::default(),
            heap: context.budget.meter.part(),
            refusal_log: Throttle::default(),
            predecessor: Mutex::new(predecessor.ok().filter(can_go_on)),
            labels: Labels::new(),
            counters,
            warned: Mutex::default(),
            instance_count,
            input_backend: None,
            ensemble: None,
            context,
            config,
            signature,
            version,
            has_is_ready,
        }
    }

    pub fn origin<'a>(&'a self, request_id: &'a str) -> Origin<'a> {
        Origin { model: &self.signature.model, version: &self.version, request_id }
    }

    /// Checks a request whose elements have all been read, and starts it.
    pub fn call(self: Arc<Self>, mut request: Request<Bytes>) -> Result<Call> {
        self.signature.admit(&mut request)?;
        let (mut request, inputs) = request.take_inputs();
        let large = inputs.iter().map(|input| input.data.len()).filter(|&len| len > INLINE_BYTES);
        let mut charge = Charge::default();
        self.reserve(&mut charge, large.sum())?;
        for input in inputs {
            if let Some(span) = request.shared_input(&input.name) {
                request.inputs.push(self.read_shared(input, span)?);
                continue;
            }
            // Copying is far quicker than parsing.
            request.inputs.push(block_if_large(input.data.len() / 32, || {
                Payload::of_input(&self.context.arena, &self.signature.model, input)
            })?);
        }
        Call::start(self, request)
    }

    /// Reads an input out of the client's shared memory.
    pub fn read_shared<D>(&self, input: Tensor<D>, span: &Span) -> Result<Tensor<Payload>> {
        self.context.regions.slice(span.clone())?.read(self, input.with(()))
    }

    /// Whether an input may stay on that device.
    pub fn takes_inputs_on(&self, device: Device) -> bool {
        device.is_host()
            || self.ensemble.is_some()
            || self.input_backend == Some(device.device_type().name())
    }

    /// This model, unless the request goes on with a sequence that began before a reload.
    pub fn holder_of_sequence(self: Arc<Self>, request: &Request<Payload>) -> Arc<Self> {
        let Some(id) = &request.correlation_id else { return self };
        let before = |model: &Arc<Self>| locked(&model.predecessor).clone();
        let mut earlier = successors(before(&self), before);
        if request.flags & START != 0 {
            // Or a client that starts over with one id, and never ends, would keep the old code.
            earlier.for_each(|old| old.scheduler.close_sequence(id));
            return self;
        }
        earlier.find(|old| old.scheduler.holds_sequence(id)).unwrap_or(self)
    }

    /// Lets go of the predecessor once no sequence of its own is left, and none can begin.
    pub fn release_predecessor(&self) {
        let mut predecessor = locked(&self.predecessor);
        let is_over =
            |old: &mut Arc<Self>| Arc::strong_count(old) == 1 && !old.scheduler.has_sequences();
        if let Some(old) = predecessor.take_if(is_over) {
            *predecessor = locked(&old.predecessor).take();
        }
    }

    /// Checks a request from another model or from the server's own process, and starts it.
    pub fn pass(self: Arc<Self>, mut request: Request<Payload>) -> Result<Call<Payload>> {
        self.signature.admit(&mut request)?;
        for input in &mut request.inputs {
            if matches!(&input.data, Payload::Tensor(tensor) if !self.takes_inputs_on(tensor.device()))
            {
                input.data = input.data.duplicate(&self.context.arena, Some(Device::cpu()))?;
            }
        }
        self.check_share(host_bytes(&request.inputs))?;
        Call::start(self, request)
    }

    /// Whether it has a worker, or each of its steps does.
    pub fn has_worker(&self) -> bool {
        match &self.ensemble {
            Some(ensemble) => ensemble.models.iter().all(|step| step.has_worker()),
            None => self.scheduler.has_worker(),
        }
    }

    /// Whether it has a worker, and none says that it is not ready.
    pub async fn is_ready(&self) -> bool {
        if let Some(ensemble) = &self.ensemble {
            let steps = ensemble.models.iter().map(|step| step.is_ready());
            return !Box::pin(futures_util::future::join_all(steps)).await.contains(&false);
        }
        if self.has_is_ready {
            let all_agree = futures_util::future::join_all(self.scheduler.probe());
            let answers = tokio::time::timeout(PROBE_TIMEOUT, all_agree).await;
            if answers.map_or(true, |answers| answers.contains(&Ok(false))) {
                return false;
            }
        }
        self.scheduler.has_worker()
    }

    /// Passes a worker's reply on.
    pub fn deliver(&self, instance: usize, answers: Vec<Answer>, progress: Option<Progress>) {
        let (callers, execution) = self.scheduler.receive(instance, &answers, progress);
        if let Some(it) = execution {
            self.counters.executed(it.batch_size, it.requests, it.queued, it.took);
        }
        for (answer, caller) in answers.into_iter().zip(callers) {
            let Some(caller) = caller.filter(|caller| !caller.has_left()) else { continue };
            let (cost, last) = (answer.cost(), answer.last);
            let present = |response| self.present(response, caller.wants_all_outputs);
            let outcome = answer.outcome.map(|outcome| outcome.map(present));
            let bytes = outcome.iter().flatten().map(|it| host_bytes(&it.outputs)).sum();
            match self.check_backlog(bytes).and_then(|()| self.check_heap(cost)) {
                Ok(()) => {
                    caller.send_charged(Event { outcome, last, cost }, self.share.charge(bytes))
                }
                Err(failure) => {
                    // A stream must not go on with a response missing.
                    self.scheduler.cancel(answer.request);
                    caller.fail(failure);
                }
            }
        }
    }

    /// Triton passes on outputs that are not as declared, and drops those that are not declared.
    fn present(&self, response: Response<Payload>, wants_all: bool) -> Response<Payload> {
        let declared = &self.signature.outputs;
        let mut outputs = Vec::with_capacity(response.outputs.len());
        for mut output in response.outputs {
            let Some(port) = declared.iter().find(|port| port.name == output.name) else {
                self.warn_once(&output.name, "is not in its config, so it is dropped");
                continue;
            };
            if let Err(difference) = port.present(&mut output) {
                self.warn_once(&output.name, &format!("{difference} as its config says"));
            }
            outputs.push(output);
        }
        if wants_all && !self.signature.decoupled && outputs.len() < declared.len() {
            let missing =
                declared.iter().filter(|it| outputs.iter().all(|ours| ours.name != it.name));
            missing.for_each(|port| self.warn_once(&port.name, "is missing from a response"));
        }
        Response { parameters: response.parameters, outputs }
    }

    fn warn_once(&self, output: &str, complaint: &str) {
        let mut warned = locked(&self.warned);
        if warned.len() < MAX_WARNINGS && !warned.contains(output) {
            warned.insert(output.into());
            let message =
                format!("output '{output}' of model '{}' {complaint}", self.signature.model);
            self.context.log.write(Level::Warning, message);
        }
    }
}
