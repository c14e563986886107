//! From one model's folder to its running versions.

use std::sync::Arc;

use tensorferry_protocol::Signature;
use tensorferry_protocol::config::{Config, Remark};

use super::files::backend::Backend;
use super::files::snapshot::Snapshot;
use super::files::source::Source;
use super::files::{initial_state, labels, layout, tokenizer};
use super::workers::launch::{Launch, WorkerSpec};
use super::workers::pool::{Pools, Resize};
use super::workers::worker::WorkerFactory;
use crate::base::{Level, TempDir};
use crate::model::{Labels, Model, ModelParts, Repository, Unstarted, Versions, WorkerPool};
use crate::pipeline::{Ensemble, SequenceGate};
use crate::process::{
    ENV_PATH_PARAMETER, Environments, Instance, LoadError, Wait, Wanted, environment, instances,
};
use crate::scheduler::Scheduler;
use crate::shm::Regions;

/// Makes models. It does not list them in the repository.
pub struct Loader<'a> {
    pub factory: WorkerFactory,
    pub repository: &'a Arc<Repository>,
    pub regions: &'a Arc<Regions>,
    pub environments: &'a Environments,
    pub gate: &'a SequenceGate,
    pub pools: &'a Pools,
    pub source: &'a Arc<Source>,
    pub wanted: Wanted<'a>,
}

impl Loader<'_> {
    /// `unchanged` gives the loaded model of a version that need not be loaded again.
    pub fn load(&self, unchanged: impl Fn(i64) -> Option<Arc<Model>>) -> Result<Versions, String> {
        let (shared, folder) = (&*self.factory.shared, &self.source.folder);
        let mut config = self.source.config.clone()?;
        let explain = |remark| self.source.explain(remark);
        let (present, skipped) =
            layout::versions(folder).map_err(|error| format!("{}: {error}", folder.display()))?;
        skipped.iter().for_each(|warning| shared.log.write(Level::Warning, warning));
        if config.ensembling().is_some() {
            self.warn_of_ignored(&config);
            let labels = labels::read(&config, folder)?;
            return self.load_ensemble(config, labels, present).map_err(explain);
        }
        if present.is_empty() {
            return Err(layout::why_no_version(folder));
        }
        let versions = config.choose_versions(present).map_err(explain)?;
        let highest = folder.join(versions[versions.len() - 1].to_string());
        config.choose_backend(|file| highest.join(file).exists()).map_err(explain)?;
        let backend = Backend::find(&config, &shared.options).map_err(explain)?;
        self.warn_of_ignored(&config);
        let mut instances = instances::place(&mut config, &shared.options).map_err(explain)?;
        if shared.options.check_only {
            instances.truncate(1);
        }
        if let Some(remark) = config.absent_version(&versions) {
            shared.log.write(Level::Warning, explain(remark));
        }
        let path = config.parameter(ENV_PATH_PARAMETER).map(|it| environment::path(it, folder));
        let wait = Wait::new(shared, self.wanted, &config.settings.name, ENV_PATH_PARAMETER.into());
        let environment = (self.environments.open(&shared.options, path.as_deref(), &wait))
            .map_err(|cause| explain(config.remark(&[ENV_PATH_PARAMETER], cause)))?;
        let start = |version| {
            (self.wanted)()?;
            let spec = WorkerSpec {
                factory: self.factory.clone(),
                environment: environment.clone(),
                source: self.source.clone(),
                snapshot: Snapshot::take(folder, version, path.clone()),
                // Without it, each worker has weights of its own.
                cache: matches!(backend, Backend::BuiltIn(_))
                    .then(TempDir::new)
                    .and_then(Result::ok),
                backend: backend.clone(),
                initial_state: Vec::new(),
                version,
            };
            self.load_version(spec, config.clone(), &instances)
        };
        let start_with_retries = |version| {
            for _ in 0..shared.options.model_load_retry_count {
                match start(version) {
                    Err(LoadError::Failed(cause)) => {
                        let name = &config.settings.name;
                        let warning = format_args!(
                            "trying again to load '{name}' version {version}: {cause}"
                        );
                        shared.log.write(Level::Warning, warning);
                    }
                    outcome => return outcome,
                }
            }
            start(version)
        };
        let load = |version| unchanged(version).map_or_else(|| start_with_retries(version), Ok);
        Ok(versions
            .into_iter()
            .map(|it| (it, load(it).map_err(|error| error.to_string())))
            .collect())
    }

    /// Gives the loaded versions the source's numbers of instances, all of them or none. False if
    /// they need more of a change than that.
    pub fn resize(&self, models: &[Arc<Model>]) -> Result<bool, LoadError> {
        let mut config = self.source.config.clone()?;
        let instances = instances::place(&mut config, &self.factory.shared.options);
        let instances = instances.map_err(|remark| self.source.explain(remark))?;
        let mut resizes = Vec::new();
        for model in models {
            let Some(pool) = self.pools.of(model) else { return Ok(false) };
            let Some(resize) = pool.prepare_resize(&config, &instances, self.wanted)? else {
                return Ok(false);
            };
            resizes.push(resize);
        }
        resizes.into_iter().try_for_each(Resize::apply)?;
        Ok(true)
    }

    fn warn_of_ignored(&self, config: &Config) {
        for remark in config.ignored() {
            self.factory.shared.log.write(Level::Warning, self.source.explain(remark));
        }
    }

    /// The steps have been loaded. `present` are the versions that have folders.
    fn load_ensemble(
        &self,
        mut config: Config,
        own_labels: Labels,
        present: Vec<i64>,
    ) -> Result<Versions, Remark> {
        // Its folder would be empty, and git and many archives keep no such folder.
        let versions =
            config.choose_versions(if present.is_empty() { vec![1] } else { present })?;
        let ensemble =
            Arc::new(Ensemble::new(&mut config, &*self.factory.host, self.gate.clone())?);
        let signature = Arc::new(config.signature()?);
        let mut labels = ensemble.labels();
        labels.extend(own_labels);
        let parts = |version| ModelParts {
            config: config.clone(),
            signature: signature.clone(),
            version,
            labels: labels.clone(),
            input_backend: None,
            chat_template: (tokenizer::chat_template(&config, &self.source.folder, version, None))
                .map(Arc::new)
                .or_else(|| ensemble.models.iter().find_map(|step| step.chat_template.clone())),
            executor: Box::new(ensemble.clone()),
        };
        Ok(versions.into_iter().map(|it| (it, Ok(self.model(parts(it))))).collect())
    }

    fn load_version(
        &self,
        mut spec: WorkerSpec,
        mut config: Config,
        instances: &[Instance],
    ) -> Result<Arc<Model>, LoadError> {
        let (name, folder) = (config.settings.name.clone(), &*self.source.folder);
        let launch = Launch { spec: &spec, name: &name, folder, wanted: self.wanted };
        let (workers, hooks) = launch.import(instances, &mut config)?;
        let signature = Arc::new(config.signature().map_err(|it| self.source.explain(it))?);
        self.check_whole(&config, &signature)?;
        let labels = labels::read(&config, folder)?;
        let shared = self.factory.shared.clone();
        let states = config.states().map_err(|it| self.source.explain(it))?;
        let states = initial_state::read(states, &name, folder, &shared.arena)?;
        spec.initial_state = states.initial.clone();
        let launch = Launch { spec: &spec, name: &name, folder, wanted: self.wanted };
        let tokenizer = launch.prepare(&workers, instances, &config, &signature)?;
        spec.snapshot.exclude_written();

        let check_only = shared.options.check_only;
        let scheduler = Arc::new(Scheduler::new(&config, signature.clone(), states, shared));
        let executor =
            Box::new(WorkerPool { scheduler: scheduler.clone(), has_is_ready: hooks.is_ready });
        let input_backend = match config.parameter("FORCE_CPU_ONLY_INPUT_TENSORS") {
            Some("no") => instances.iter().find_map(|it| Some(it.device?.0)),
            _ => None,
        };
        let version = spec.version;
        let chat_template =
            tokenizer::chat_template(&config, folder, version, tokenizer.as_deref()).map(Arc::new);
        let parts = ModelParts {
            config,
            signature,
            version,
            labels,
            input_backend,
            chat_template,
            executor,
        };
        if check_only {
            return Ok(self.model(ModelParts { executor: Box::new(Unstarted), ..parts }));
        }
        let model = self.model(parts);
        let workers = workers.into_iter().zip(instances.iter().cloned());
        self.pools.start(&model, scheduler, self.repository.clone(), spec, workers)?;
        Ok(model)
    }

    fn model(&self, parts: ModelParts) -> Arc<Model> {
        Model::new(&self.factory.shared, self.repository, self.regions, parts)
    }

    /// A missing config is valid, and so is one that an interrupted copy has cut between settings.
    fn check_whole(&self, config: &Config, signature: &Signature) -> Result<(), String> {
        let (log, source) = (&self.factory.shared.log, &self.source);
        let explain = |cause: &str| source.explain(config.remark(&[], cause));
        let is_bare = |it: &Signature| it.inputs.is_empty() && it.outputs.is_empty();
        if let Some(stray) = &source.stray_config {
            let cause =
                explain(&format!("there is no such file, and {} is not read", stray.display()));
            if is_bare(signature) {
                return Err(format!("{cause}; rename or move it"));
            }
            log.write(Level::Warning, cause);
        }
        if !signature.outputs.is_empty() {
            return Ok(());
        }
        let lost = match self.repository.model(&signature.model, "") {
            Ok(old) if is_bare(signature) && !is_bare(&old.signature) => "input or output",
            Ok(old) if !old.signature.outputs.is_empty() => "output",
            _ => {
                log.write(
                    Level::Warning,
                    explain("the model has no output, so it can return none"),
                );
                return Ok(());
            }
        };
        Err(explain(&format!(
            "it no longer has any {lost}, as if it were cut short; if that is meant, unload it first"
        )))
    }
}
