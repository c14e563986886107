//! The steps that take a worker from its start to its first request.

use std::mem;
use std::path::Path;
use std::sync::Arc;

use tensorferry_protocol::config::Config;
use tensorferry_protocol::{Signature, Tensor};

use super::warmup::Warmup;
use super::worker::{Worker, WorkerFactory};
use crate::base::{Level, TempDir};
use crate::lifecycle::files::backend::Backend;
use crate::lifecycle::files::snapshot::Snapshot;
use crate::lifecycle::files::source::Source;
use crate::process::{Environment, Instance, LoadError, Wait, Wanted};
use crate::wire::{Hook, HookOutput, ImportArguments, OptionalHooks, Payload};

/// All that it takes to start a worker for one version of a model.
pub struct WorkerSpec {
    pub factory: WorkerFactory,
    pub environment: Arc<Environment>,
    pub source: Arc<Source>,
    pub snapshot: Snapshot,
    pub backend: Backend,
    /// Where a built-in backend keeps the one copy of the weights that all workers map.
    pub cache: Option<TempDir>,
    /// For warm-ups. It is known once the config is complete.
    pub initial_state: Vec<Tensor<Payload>>,
    pub version: i64,
}

impl WorkerSpec {
    /// Starts more workers for a loaded model, from the files that it was loaded from.
    pub fn spawn(
        &self,
        instances: &[Instance],
        config: &Config,
        signature: &Signature,
        wanted: Wanted,
    ) -> Result<Vec<Worker>, LoadError> {
        let (name, original) = (&config.settings.name, &self.source.folder);
        self.snapshot.start(|folder| {
            if folder != original {
                let (original, copy) = (original.display(), folder.display());
                let message = format_args!(
                    "{original} has changed, so '{}' restarts from what was loaded, in {copy}",
                    instances[0].name
                );
                self.factory.shared.log.write(Level::Warning, message);
            }
            let launch = Launch { spec: self, name, folder, wanted };
            let (workers, _) = launch.start(instances, config)?;
            launch.prepare(&workers, instances, config, signature).map(|_| workers)
        })
    }
}

/// One attempt to start workers.
pub struct Launch<'a> {
    pub spec: &'a WorkerSpec,
    /// The model's name.
    pub name: &'a str,
    /// The model's own folder, or a copy of it.
    pub folder: &'a Path,
    pub wanted: Wanted<'a>,
}

impl Launch<'_> {
    /// Starts a worker for each instance, waits for their imports, and lets the model complete its
    /// config.
    pub fn import(
        &self,
        instances: &[Instance],
        config: &mut Config,
    ) -> Result<(Vec<Worker>, OptionalHooks), LoadError> {
        let (mut workers, hooks) = self.start(instances, config)?;
        if hooks.auto_complete_config && self.spec.factory.shared.options.auto_complete {
            if let Backend::BuiltIn(_) = self.spec.backend {
                self.complete(&workers[0], config)?;
            } else {
                // As under Triton, the process that ran a model's own hook serves no request.
                let used = mem::replace(&mut workers[0], self.spawn(&instances[0], config)?);
                self.complete(&used, config)?;
                self.imported(&workers[0])?;
            }
        }
        Ok((workers, hooks))
    }

    fn start(
        &self,
        instances: &[Instance],
        config: &Config,
    ) -> Result<(Vec<Worker>, OptionalHooks), LoadError> {
        let workers = instances.iter().map(|instance| self.spawn(instance, config));
        let workers = workers.collect::<Result<Vec<_>, _>>()?;
        let hooks = workers.iter().map(|it| self.imported(it)).collect::<Result<Vec<_>, _>>()?[0];
        Ok((workers, hooks))
    }

    fn complete(&self, worker: &Worker, config: &mut Config) -> Result<(), LoadError> {
        worker.start_hook(Hook::Complete(config.json()))?;
        if let HookOutput::Config(json) = self.finish_hook(worker, "auto_complete_config")? {
            config.complete(&json).map_err(|remark| self.spec.source.explain(remark))?;
        }
        Ok(())
    }

    /// Starts a worker, which goes on to import the model.
    fn spawn(&self, instance: &Instance, config: &Config) -> Result<Worker, String> {
        let folder = self.folder.join(self.spec.version.to_string());
        let (file, backend) =
            (folder.join(&config.settings.default_model_filename), &config.settings.backend);
        let code = match &self.spec.backend {
            Backend::Python if !file.is_file() => {
                return Err(format!("Python model file not found in '{}'", file.display()));
            }
            Backend::BuiltIn(_) if !file.exists() => {
                return Err(format!(
                    "{} does not exist, and backend '{backend}' needs it",
                    file.display()
                ));
            }
            Backend::Python => &file,
            Backend::BuiltIn(code) | Backend::Custom(code) => code,
        };
        let worker = self.spec.factory.start(&self.spec.environment, self.name, instance)?;
        // A backend's own settings come last, so that they win.
        let settings = self.spec.factory.shared.options.backend_config.iter();
        let settings = ["", backend].map(|name| settings.clone().filter(move |it| it.0 == name));
        let arguments = ImportArguments {
            version_folder: folder.to_string_lossy().into(),
            file: code.to_string_lossy().into(),
            model_file: file.to_string_lossy().into(),
            cache_folder: self.spec.cache.as_ref().map(|it| it.path.to_string_lossy().into()),
            backend_config: settings
                .into_iter()
                .flatten()
                .map(|it| (it.1.clone(), it.2.clone()))
                .collect(),
            model_name: self.name.into(),
            device: instance.device.map(|(backend, index)| (backend.into(), index)),
            is_device_optional: instance.is_device_optional,
            check_only: self.spec.factory.shared.options.check_only,
        };
        worker.start_hook(Hook::Load(arguments)).map(|()| worker)
    }

    fn imported(&self, worker: &Worker) -> Result<OptionalHooks, LoadError> {
        match self.finish_hook(worker, "the import of its code")? {
            HookOutput::Imported(hooks) => Ok(hooks),
            _ => Ok(OptionalHooks::default()),
        }
    }

    /// Initializes the workers side by side, then warms each up. Returns the settings of the
    /// model's tokenizer, if it has one.
    pub fn prepare(
        &self,
        workers: &[Worker],
        instances: &[Instance],
        config: &Config,
        signature: &Signature,
    ) -> Result<Option<String>, LoadError> {
        for (worker, instance) in workers.iter().zip(instances) {
            let device = instance.device.as_ref().map_or(0, |it| it.1);
            let arguments = [
                ("model_config", config.json()),
                ("model_instance_kind", instance.kind.into()),
                ("model_instance_name", instance.name.clone()),
                ("model_instance_device_id", device.to_string()),
                ("model_repository", self.folder.to_string_lossy().into()),
                ("model_version", self.spec.version.to_string()),
                ("model_name", self.name.into()),
            ];
            worker
                .start_hook(Hook::Initialize(arguments.map(|(key, it)| (key.into(), it)).into()))?;
        }
        for worker in workers {
            self.finish_hook(worker, "initialize")?;
        }
        let mut tokenizer = None;
        for worker in workers {
            let (shared, folder) = (&*self.spec.factory.shared, self.folder);
            let wait = &self.wait(worker, "its warm-up");
            let initial_state = &self.spec.initial_state;
            Warmup { shared, config, signature, initial_state, folder, worker, wait }.run()?;
            worker.start_hook(Hook::Loaded)?;
            if let HookOutput::Tokenizer(it) = self.finish_hook(worker, "the end of its warm-up")? {
                tokenizer = Some(it);
            }
        }
        Ok(tokenizer)
    }

    fn wait(&self, worker: &Worker, step: &str) -> Wait<'_> {
        let what =
            format!("{step} (version {}, pid {})", self.spec.version, worker.process.address.pid);
        Wait::new(&self.spec.factory.shared, self.wanted, self.name, what)
    }

    fn finish_hook(&self, worker: &Worker, step: &str) -> Result<HookOutput, LoadError> {
        let wait = self.wait(worker, step);
        let outcome = worker.finish_hook(|| wait.check().is_err());
        wait.check()?;
        Ok(outcome?)
    }
}
