//! All that a front end can ask of the server, whatever its protocol.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tensorferry_protocol::control::{Overrides, TraceValues};
use tensorferry_protocol::schema::repository_index_response::ModelIndex;
use tensorferry_protocol::schema::{
    ModelMetadataResponse, ModelStatisticsResponse, ServerMetadataResponse,
};
use tensorferry_protocol::{Code, Result, invalid};
use tokio::sync::watch;

use crate::base::{Meter, Shared, locked};
use crate::lifecycle::control::ModelManager;
use crate::model::{Demand, Host, Model, host};
use crate::process::Spawner;
use crate::shm::Regions;
use crate::stats::Metrics;

/// A script stops asking once the server is ready. A proxy goes on, at an interval between these.
const PROBE_INTERVALS: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(60)];

/// How far the load of the first models is.
#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    Loading,
    Done,
    Abandoned,
}

pub struct Service {
    pub shared: Arc<Shared>,
    pub regions: Arc<Regions>,
    pub metrics: Arc<Metrics>,
    /// The arena's bytes that request bodies hold ahead of their arrival.
    pub preallocated: Meter,
    pub start: watch::Sender<Start>,
    /// When it first and last said that it was ready.
    said_ready: Mutex<Option<(Instant, Instant)>>,
    manager: Arc<ModelManager>,
}

impl Service {
    /// Also returns the manager, for the caller to start and to close.
    pub fn new(shared: Arc<Shared>, spawner: Spawner) -> (Arc<Self>, Arc<ModelManager>) {
        let (regions, metrics) =
            (Arc::new(Regions::new(&shared.options)), Arc::<Metrics>::default());
        let manager = ModelManager::new(shared.clone(), regions.clone(), metrics.clone(), spawner);
        let (preallocated, said_ready) = Default::default();
        let start = watch::Sender::new(Start::Done);
        let service = Self { shared, regions, metrics, preallocated, start, said_ready, manager };
        let manager = service.manager.clone();
        (Arc::new(service), manager)
    }

    /// Waits for the models that the server starts with. The ports are open before they are there.
    pub async fn started(&self) -> Result<()> {
        match self.start.subscribe().wait_for(|&start| start != Start::Loading).await.as_deref() {
            Ok(Start::Done) => Ok(()),
            _ => {
                Err(Code::Unavailable
                    .because("the server is stopping before it has loaded its models"))
            }
        }
    }

    /// The model that takes requests for this name. An empty `version` means the highest. In
    /// on-demand mode it waits for the load.
    pub async fn resolve(&self, name: &str, version: &str) -> Result<Arc<Model>> {
        match self.manager.resolve(name, version) {
            Ok(model) => Ok(model),
            Err(_) => {
                self.started().await?;
                self.manager.clone().acquire(name.into(), version.into(), Demand::Client).await
            }
        }
    }

    pub fn loaded_model(&self, name: &str, version: &str) -> Option<Arc<Model>> {
        self.manager.resolve(name, version).ok()
    }

    pub fn loaded_models(&self) -> Vec<Arc<Model>> {
        self.manager.repository.models(None)
    }

    pub async fn is_ready(&self) -> bool {
        if *self.start.borrow() != Start::Done || self.shared.shutdown.is_leaving() {
            return false;
        }
        let repository = &self.manager.repository;
        // On demand, one request for a broken model must not take the server out of service.
        let is_ready = !self.shared.options.strict_readiness
            || self.manager.is_on_demand()
            || repository.all_are_ready() && repository.all_pass_probes().await;
        if is_ready {
            let now = Instant::now();
            locked(&self.said_ready).get_or_insert((now, now)).1 = now;
        }
        is_ready
    }

    /// Whether something keeps asking if the server is ready.
    pub fn is_probed(&self) -> bool {
        let [least, most] = PROBE_INTERVALS;
        locked(&self.said_ready)
            .is_some_and(|(first, last)| last - first > least && last.elapsed() < most)
    }

    /// The models that a request would load. It must not run on a network thread.
    pub fn loadable_models(&self) -> Vec<String> {
        let rows = if self.manager.is_on_demand() { self.manager.index(false) } else { Vec::new() };
        let mut names = Vec::from_iter(rows.into_iter().map(|row| row.name));
        names.dedup();
        names.retain(|name| self.manager.repository.serving_versions(name).is_none());
        names
    }

    /// Changes the trace settings of a model, or with no name those of the server.
    pub fn trace_settings(&self, model: &str, changes: &TraceValues) -> Result<TraceValues> {
        if !model.is_empty() && !self.loadable_models().iter().any(|it| it == model) {
            self.manager.resolve(model, "")?;
        }
        self.shared.tracer.change(model, changes)
    }

    pub async fn is_model_ready(&self, name: &str, version: &str) -> bool {
        !self.shared.shutdown.is_leaving()
            && host::is_ready(self.manager.clone(), name, version).await
    }

    pub fn metadata(&self) -> ServerMetadataResponse {
        let extensions = [
            "binary_tensor_data",
            "classification",
            "generate",
            "logging",
            "model_configuration",
            "model_repository",
            "model_repository(unload_dependents)",
            "parameters",
            "schedule_policy",
            "sequence",
            "statistics",
            "trace",
        ];
        let sharing = ["cuda_shared_memory", "system_shared_memory"];
        let sharing = sharing.into_iter().filter(|_| self.shared.options.allow_client_shm);
        ServerMetadataResponse {
            name: "tensorferry".into(),
            version: env!("CARGO_PKG_VERSION").into(),
            extensions: extensions.into_iter().chain(sharing).map(String::from).collect(),
        }
    }

    pub async fn model_metadata(&self, name: &str, version: &str) -> Result<ModelMetadataResponse> {
        let model = self.resolve(name, version).await?;
        let all = || self.manager.repository.models(Some(name));
        let models = if version.is_empty() { all() } else { vec![model.clone()] };
        Ok(model.signature.metadata(models.iter().map(|it| it.version.clone()).collect()))
    }

    /// An empty `name` means every model, and an empty `version` every version.
    pub fn statistics(&self, name: &str, version: &str) -> Result<ModelStatisticsResponse> {
        let mut models = self.manager.repository.models(Some(name).filter(|it| !it.is_empty()));
        if !name.is_empty() {
            if models.is_empty() {
                return Err(invalid!("requested model '{name}' is not available"));
            }
            models.retain(|model| version.is_empty() || model.version == version);
            if models.is_empty() {
                return Err(invalid!(
                    "requested model version is not available for model '{name}'"
                ));
            }
        }
        let of =
            |it: &Arc<Model>| it.counters.totals().statistics(&it.signature.model, &it.version);
        Ok(ModelStatisticsResponse { model_stats: models.iter().map(of).collect() })
    }

    /// Refuses loads and unloads, unless the control mode allows them.
    pub fn permit_control(&self) -> Result<()> {
        self.manager.permit()
    }

    /// Returns once the model serves. It must not run on a network thread.
    pub fn load(&self, name: &str, overrides: Overrides) -> Result<()> {
        self.manager.clone().load(name, overrides, None)
    }

    /// Returns once the model takes no more requests. It must not run on a network thread.
    pub fn unload(&self, name: &str, with_steps: bool) -> Result<()> {
        self.manager.clone().unload(name, with_steps, None)
    }

    /// The state of each model that is loaded or could be. It must not run on a network thread.
    pub fn index(&self, only_ready: bool) -> Vec<ModelIndex> {
        self.manager.index(only_ready)
    }
}
