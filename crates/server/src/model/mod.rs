//! One version of one model, loaded, and the requests to it.

mod cached;
pub mod call;
mod chat_template;
pub mod delivery;
pub mod executor;
pub mod host;
mod inputs;
mod outputs;
mod record;
pub mod repository;
pub mod share;

use std::collections::HashSet;
use std::iter::successors;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Instant, SystemTime};

use tensorferry_protocol::config::Config;
use tensorferry_protocol::schema::{ModelConfig, ModelInstanceGroup};
use tensorferry_protocol::sequence::START;
use tensorferry_protocol::{Origin, Request, Signature};

use self::cached::ModelCache;
pub use self::call::Call;
pub use self::chat_template::ChatTemplate;
pub use self::delivery::Labels;
pub use self::executor::{Executor, Location, Submitted, Unstarted, WorkerPool};
pub use self::host::{Demand, Host};
pub use self::repository::{InUse, READY, Repository, Versions};
pub use self::share::Usage;
use crate::base::{Meter, Shared, Throttle, locked};
use crate::scheduler::Scheduler;
use crate::shm::Regions;
use crate::stats::Counters;
use crate::wire::Payload;

pub struct Model {
    pub shared: Arc<Shared>,
    /// As it was loaded. See [`Self::settings`].
    pub config: Config,
    pub instance_groups: Mutex<Vec<ModelInstanceGroup>>,
    pub loaded_at: SystemTime,
    pub cache: Option<ModelCache>,
    pub chat_template: Option<Arc<Result<ChatTemplate, String>>>,
    pub signature: Arc<Signature>,
    pub version: String,
    pub executor: Box<dyn Executor>,
    pub counters: Arc<Counters>,
    pub labels: Labels,
    /// The backend on whose devices it takes inputs, if it takes any off the host.
    pub input_backend: Option<&'static str>,
    regions: Arc<Regions>,
    /// The models that it shares memory with.
    repository: Weak<Repository>,
    /// The arena's bytes that wait for its workers or for its clients.
    share: Meter,
    /// The bytes of the server's heap that wait for its workers or for its clients.
    heap: Meter,
    refusal_log: Throttle,
    /// What it replaced in a reload, which has the state of the sequences that were under way.
    predecessor: Mutex<Option<Arc<Model>>>,
    /// The outputs that have been warned of.
    warned: Mutex<HashSet<String>>,
    last_used: Mutex<Instant>,
}

/// What tells one model from another.
pub struct ModelParts {
    pub config: Config,
    pub signature: Arc<Signature>,
    pub version: i64,
    pub labels: Labels,
    pub input_backend: Option<&'static str>,
    pub chat_template: Option<Arc<Result<ChatTemplate, String>>>,
    pub executor: Box<dyn Executor>,
}

impl Model {
    /// It takes over the counters and the sequences of the same version in `repository`.
    pub fn new(
        shared: &Arc<Shared>,
        repository: &Arc<Repository>,
        regions: &Arc<Regions>,
        parts: ModelParts,
    ) -> Arc<Self> {
        let ModelParts {
            config,
            signature,
            version,
            labels,
            input_backend,
            chat_template,
            executor,
        } = parts;
        let version = version.to_string();
        let predecessor = repository.model(&signature.model, &version).ok();
        let can_go_on = |old: &Arc<Self>| {
            let has_sequences = old.config.sequences().is_some() && config.sequences().is_some();
            has_sequences && old.signature == signature
        };
        let counters = predecessor.as_ref().map(|it| it.counters.clone());
        let counters = counters.unwrap_or_else(|| Arc::new(Counters::new(&shared.options)));
        if signature.decoupled && shared.options.histogram_latencies {
            counters.time_first_responses(&config);
        }
        Arc::new(Self {
            instance_groups: Mutex::new(config.settings.instance_group.clone()),
            loaded_at: SystemTime::now(),
            cache: ModelCache::new(shared, &config, &signature),
            chat_template,
            shared: shared.clone(),
            regions: regions.clone(),
            repository: Arc::downgrade(repository),
            counters,
            predecessor: Mutex::new(predecessor.filter(can_go_on)),
            share: Meter::default(),
            heap: shared.budget.meter.part(),
            refusal_log: Throttle::default(),
            warned: Mutex::default(),
            last_used: Mutex::new(shared.clock.now()),
            config,
            signature,
            version,
            labels,
            input_backend,
            executor,
        })
    }

    /// Whether it is the model of this name, or has that among its steps at any depth.
    pub fn includes(&self, name: &str) -> bool {
        self.signature.model == name || self.executor.steps().iter().any(|step| step.includes(name))
    }

    /// Its config, with the instances that it has now.
    pub fn settings(&self) -> ModelConfig {
        let instance_group = locked(&self.instance_groups).clone();
        ModelConfig { instance_group, ..self.config.settings.clone() }
    }

    pub fn origin<'a>(&'a self, request_id: &'a str) -> Origin<'a> {
        Origin { model: &self.signature.model, version: &self.version, request_id }
    }

    /// When its last request ended, or else when it was loaded.
    pub fn last_used(&self) -> Instant {
        *locked(&self.last_used)
    }

    /// The scheduler of its own workers. An ensemble has none.
    pub fn scheduler(&self) -> Option<&Scheduler> {
        self.executor.scheduler()
    }

    /// Whether it has a worker, and none says that it is not ready.
    pub async fn is_ready(&self) -> bool {
        self.executor.is_ready().await
    }

    /// This model, unless the request goes on with a sequence that began before a reload.
    fn holder_of_sequence(self: Arc<Self>, request: &Request<Payload>) -> Arc<Self> {
        let Some(id) = &request.correlation_id else { return self };
        let before = |model: &Arc<Self>| locked(&model.predecessor).clone();
        let mut earlier = successors(before(&self), before);
        if request.flags & START != 0 {
            // Or a client that starts over with one id, and never ends, would keep the old code.
            for old in earlier {
                old.scheduler().inspect(|scheduler| scheduler.close_sequence(id));
            }
            return self;
        }
        earlier.find(|old| old.scheduler().is_some_and(|it| it.holds_sequence(id))).unwrap_or(self)
    }

    /// Lets go of the predecessor once no sequence of its own is left, and none can begin.
    pub fn release_predecessor(&self) {
        let mut predecessor = locked(&self.predecessor);
        let is_over = |old: &mut Arc<Self>| {
            Arc::strong_count(old) == 1 && !old.scheduler().is_some_and(Scheduler::has_sequences)
        };
        if let Some(old) = predecessor.take_if(is_over) {
            *predecessor = locked(&old.predecessor).take();
        }
    }
}
