//! Which models are loaded: at the start, on request, or as their folders change.
//!
//! `load_op` makes one change, under the locks of `keyed_lock` and in the sequence of `order`.
//! `poll` follows the folders, and `on_demand` and `eviction` follow the requests.

mod eviction;
mod health;
mod keyed_lock;
mod load_op;
mod on_demand;
mod order;
mod poll;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tensorferry_protocol::control::Overrides;
use tensorferry_protocol::schema::repository_index_response::ModelIndex;
use tensorferry_protocol::{Code, Result, invalid};

use self::keyed_lock::KeyedLock;
use self::load_op::{LoadOp, ModelRecord, Sources};
use self::on_demand::OnDemand;
use super::files::layout;
use super::files::source::{Source, discover};
use super::loader::Loader;
use super::workers::pool::Pools;
use super::workers::worker::WorkerFactory;
use crate::base::{Charge, Level, Mode, Shared, locked};
use crate::model::{Demand, Host, Model, READY, Repository, repository};
use crate::pipeline::{DeadlockDetector, SequenceGate};
use crate::process::{Environments, Spawner, Wanted};
use crate::shm::Regions;
use crate::stats::Metrics;

/// A config in JSON can take this many times its size while it is parsed.
const CONFIG_GROWTH: usize = 128;

/// Owns the repository, and makes every change to it.
pub struct ModelManager {
    pub repository: Arc<Repository>,
    shared: Arc<Shared>,
    regions: Arc<Regions>,
    metrics: Arc<Metrics>,
    spawner: Arc<Spawner>,
    deadlocks: Arc<DeadlockDetector>,
    gate: SequenceGate,
    pub pools: Pools,
    environments: Environments,
    records: Mutex<BTreeMap<String, ModelRecord>>,
    names: KeyedLock,
    on_demand: OnDemand,
    latest_generation: AtomicU64,
    has_started: AtomicBool,
}

impl ModelManager {
    pub fn new(
        shared: Arc<Shared>,
        regions: Arc<Regions>,
        metrics: Arc<Metrics>,
        spawner: Spawner,
    ) -> Arc<Self> {
        Arc::new(Self {
            repository: Arc::default(),
            on_demand: OnDemand::new(&shared.options),
            shared,
            regions,
            metrics,
            spawner: Arc::new(spawner),
            deadlocks: Arc::default(),
            gate: SequenceGate::default(),
            pools: Pools::default(),
            environments: Environments::default(),
            records: Mutex::default(),
            names: KeyedLock::default(),
            latest_generation: AtomicU64::new(0),
            has_started: AtomicBool::new(false),
        })
    }

    /// Loads the models that the server starts with. One that fails is kept, with the reason.
    pub fn start(self: &Arc<Self>) -> Result<(), String> {
        let options = &self.shared.options;
        let (folders, mut sources) = (discover(options)?, Sources::new());
        let misplaced = || {
            let nested = || folders.values().flatten().find_map(|it| layout::nested_model(it));
            let roots = options.model_repository.iter().flat_map(std::path::absolute);
            roots.filter_map(|it| layout::why_no_repository(&it)).next().or_else(nested)
        };
        for link in options.model_repository.iter().flat_map(|root| layout::dangling_links(root)) {
            let warning = format_args!("{} is skipped: it is a link to nothing", link.display());
            self.shared.log.write(Level::Warning, warning);
        }
        if folders.is_empty() {
            if let Some(cause) = misplaced() {
                return Err(cause);
            }
            if options.model_control_mode == Mode::None {
                self.shared.log.write(Level::Warning, "--model-repository holds no model's folder");
            }
        }
        for name in options.load_model.clone().unwrap_or_else(|| folders.keys().cloned().collect())
        {
            let absent = || {
                let hint = misplaced().map(|cause| format!(": {cause}")).unwrap_or_default();
                format!("--load-model names '{name}', which is in no model repository{hint}")
            };
            let folder = folders.get(&name).ok_or_else(absent)?.clone()?;
            let source = Source::in_repository(options, &name, &folder);
            sources.insert(name, Arc::new(source));
        }
        let seen =
            sources.iter().map(|(name, it)| (name.clone(), Ok(it.fingerprint.clone()))).collect();
        let op = LoadOp { manager: self, requester: None };
        let failures = op.load(sources.clone(), &folders);
        // A warm-up may have called a model that was still loading.
        sources.retain(|name, source| failures.contains_key(name) && source.warms_up());
        op.load(sources, &folders);
        self.has_started.store(true, Relaxed);
        if options.model_control_mode == Mode::Poll {
            let (manager, period) =
                (self.clone(), Duration::from_secs_f64(options.repository_poll_secs));
            self.shared.shutdown.spawn("poll", move || poll::run(&manager, period, seen))?;
        }
        if options.model_idle_secs.is_some() || options.model_memory_limit.is_some() {
            self.shared.runtime.spawn(eviction::watch(self.clone()));
        }
        Ok(())
    }

    /// Refuses to load or unload, unless the mode allows it.
    pub fn permit(&self) -> Result<()> {
        if let Mode::Explicit | Mode::OnDemand = self.shared.options.model_control_mode {
            return Ok(());
        }
        Err(Code::Unavailable.because(
            "explicit model load / unload is not allowed if polling is enabled, or with no model \
             control; start the server with --model-control-mode=explicit",
        ))
    }

    /// The state of each model that is loaded or could be.
    pub fn index(&self, only_ready: bool) -> Vec<ModelIndex> {
        // What is loaded can be listed even while the repository cannot be read.
        let on_disk = discover(&self.shared.options).unwrap_or_default();
        let mut rows = self.repository.index(|name| on_disk.contains_key(name));
        let loading = self.names.busy();
        let mut unlisted: BTreeSet<_> = on_disk.keys().chain(&loading).collect();
        rows.iter().for_each(|row| _ = unlisted.remove(&row.name));
        rows.extend(
            unlisted.into_iter().map(|it| ModelIndex { name: it.clone(), ..<_>::default() }),
        );
        for row in rows.iter_mut().filter(|row| row.state != READY && loading.contains(&row.name)) {
            (row.state, row.reason) = ("LOADING".into(), String::new());
        }
        rows.retain(|row| !only_ready || row.state == READY);
        rows.sort_by(|a, b| a.name.cmp(&b.name));
        rows
    }

    /// How many models have had their turn to load, and which have yet to finish theirs.
    pub fn progress(&self) -> (usize, BTreeSet<String>) {
        (locked(&self.records).len(), self.names.busy())
    }

    /// The models that a model in the repository has as its steps.
    pub fn steps_of(&self, name: &str) -> Vec<String> {
        let source = locked(&self.records).get(name).map(|it| it.source.clone());
        source.iter().flat_map(|it| it.steps()).map(String::from).collect()
    }

    /// Forgets the models, and removes the files that load requests brought. The program that the
    /// server is a part of may keep the manager long after the server has stopped.
    pub fn close(&self) {
        self.repository.clear();
        locked(&self.records).clear();
    }

    fn loader<'a>(self: &'a Arc<Self>, source: &'a Arc<Source>, wanted: Wanted<'a>) -> Loader<'a> {
        let factory = WorkerFactory {
            shared: self.shared.clone(),
            host: self.clone(),
            spawner: self.spawner.clone(),
            deadlocks: self.deadlocks.clone(),
            metrics: self.metrics.custom.clone(),
        };
        let Self { repository, regions, environments, gate, pools, .. } = &**self;
        Loader { factory, repository, regions, environments, gate, pools, source, wanted }
    }

    pub fn is_on_demand(&self) -> bool {
        self.shared.options.model_control_mode == Mode::OnDemand
    }

    fn next_generation(&self) -> u64 {
        self.latest_generation.fetch_add(1, Relaxed) + 1
    }

    fn has_started(&self) -> bool {
        self.has_started.load(Relaxed)
    }
}

impl Host for ModelManager {
    fn resolve(&self, name: &str, version: &str) -> Result<Arc<Model>> {
        self.repository.model(name, version)
    }

    fn acquire(
        self: Arc<Self>,
        name: String,
        version: String,
        demand: Demand,
    ) -> BoxFuture<'static, Result<Arc<Model>>> {
        let acquire = async move {
            if !self.is_on_demand() {
                return self.resolve(&name, &version);
            }
            let versions = on_demand::versions(self, name.clone(), demand).await?;
            repository::choose(&name, &versions, &version)
        };
        acquire.boxed()
    }

    fn could_load(self: Arc<Self>, name: String, version: String) -> BoxFuture<'static, bool> {
        let is_unloaded = self.is_on_demand() && self.repository.serving_versions(&name).is_none();
        async move { is_unloaded && on_demand::could_load(self, name, version).await }.boxed()
    }

    fn load(
        self: Arc<Self>,
        name: &str,
        overrides: Overrides,
        requester: Option<&str>,
    ) -> Result<()> {
        self.permit()?;
        let folders =
            discover(&self.shared.options).map_err(|cause| Code::Internal.because(cause))?;
        let (mut charge, len) =
            (Charge::default(), overrides.config.as_ref().map_or(0, String::len));
        self.shared.budget.reserve(&mut charge, CONFIG_GROWTH * len).map_err(|cause| {
            cause
                .code
                .because(format_args!("failed to load '{name}', its config is too large: {cause}"))
        })?;
        let source = Source::requested(&self.shared.options, &folders, name, overrides)?;
        drop(charge);
        let named = Sources::from([(name.into(), Arc::new(source))]);
        match (LoadOp { manager: &self, requester }).load(named, &folders).remove(name) {
            None => Ok(()),
            Some(cause) if self.shared.shutdown.is_stopping() => {
                Err(Code::Unavailable.because(cause))
            }
            Some(cause) => Err(invalid!("load failed for model '{name}': {cause}")),
        }
    }

    fn unload(
        self: Arc<Self>,
        name: &str,
        with_steps: bool,
        requester: Option<&str>,
    ) -> Result<()> {
        self.permit()?;
        let op = LoadOp { manager: &self, requester };
        op.unload(name, with_steps).map_err(|cause| invalid!("{cause}"))
    }
}
