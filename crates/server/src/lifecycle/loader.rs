//! From a model's folder to its running versions.

use std::slice;
use std::sync::Arc;

use tensorferry_protocol::Signature;
use tensorferry_protocol::config::Config;

use super::files::snapshot::Snapshot;
use super::files::source::Source;
use super::files::{labels, layout};
use super::workers::launch::Launch;
use super::workers::supervisor::{StopToken, Supervisor};
use crate::base::log::Level;
use crate::model::Model;
use crate::pipeline::ensemble;
use crate::process::Process;
use crate::process::environment::{self, Environment};
use crate::process::instances::{self, Instance};
use crate::process::wait::{Wait, Wanted};
use crate::run::Context;

/// Each version that the policy chose, loaded or with the reason why not.
pub type Versions = Vec<(i64, Result<Arc<Model>, String>)>;

/// All that it takes to start a worker for one version of a model.
pub struct WorkerSpec {
    pub context: Arc<Context>,
    pub environment: Arc<Environment>,
    pub source: Arc<Source>,
    pub snapshot: Snapshot,
    pub version: i64,
}

/// `unchanged` gives the loaded model of a version that need not be loaded again.
pub fn load(
    context: &Arc<Context>,
    source: &Arc<Source>,
    unchanged: impl Fn(i64) -> Option<Arc<Model>>,
    wanted: Wanted,
) -> Result<Versions, String> {
    let (options, folder) = (&context.options, &source.folder);
    let mut config = source.config.clone()?;
    let explain = |remark| source.explain(remark);
    let (present, skipped) = layout::versions(folder, &config.settings.default_model_filename)
        .map_err(|error| format!("{}: {error}", folder.display()))?;
    for warning in config.ignored().into_iter().map(explain).chain(skipped) {
        context.log.write(Level::Warning, warning);
    }
    if config.ensembling().is_some() {
        let labels = labels::read(&config, folder)?;
        return ensemble::load(context, config, labels, present).map_err(explain);
    }
    if present.is_empty() {
        return Err(layout::why_no_version(folder));
    }
    let instances = instances::place(&mut config, options).map_err(explain)?;
    let versions = config.choose_versions(present).map_err(explain)?;
    if let Some(remark) = config.absent_version(&versions) {
        context.log.write(Level::Warning, explain(remark));
    }
    let path =
        config.parameter(environment::ENV_PATH_PARAMETER).map(|it| environment::path(it, folder));
    let wait =
        Wait::new(context, wanted, &config.settings.name, environment::ENV_PATH_PARAMETER.into());
    let environment = (context.environments.open(options, path.as_deref(), &wait))
        .map_err(|cause| explain(config.remark(&[environment::ENV_PATH_PARAMETER], cause)))?;
    let start = |version| {
        wanted()?;
        let snapshot = Snapshot::take(folder, version, path.clone());
        let (context, environment) = (context.clone(), environment.clone());
        let spec = WorkerSpec { context, environment, source: source.clone(), snapshot, version };
        spec.start(config.clone(), &instances, wanted)
    };
    Ok(versions.into_iter().map(|it| (it, unchanged(it).map_or_else(|| start(it), Ok))).collect())
}

impl WorkerSpec {
    fn start(
        mut self,
        mut config: Config,
        instances: &[Instance],
        wanted: Wanted,
    ) -> Result<Arc<Model>, String> {
        let (context, folder) = (&self.context, &*self.source.folder);
        let explain = |remark| self.source.explain(remark);
        let name = config.settings.name.clone();
        let launch = Launch { spec: &self, name: &name, folder, wanted };
        let spawn = |instance| launch.spawn(instance, &config);
        let mut processes = instances.iter().map(spawn).collect::<Result<Vec<_>, _>>()?;
        let hooks = processes.iter().map(|it| launch.imported(it));
        let hooks = hooks.collect::<Result<Vec<_>, _>>()?;
        if hooks[0].auto_complete_config && context.options.auto_complete {
            // As under Triton, the process that ran the hook serves no request.
            let fresh = spawn(&instances[0])?;
            let used = std::mem::replace(&mut processes[0], fresh);
            config.complete(&launch.complete(&used, &config)?).map_err(explain)?;
            launch.imported(&processes[0])?;
        }
        let signature = config.signature().map_err(explain)?;
        self.check_whole(&config, &signature)?;
        let labels = labels::read(&config, folder)?;
        launch.prepare(&processes, instances, &config, &signature)?;

        self.snapshot.exclude_written();
        let spec = Arc::new(self);
        let context = &spec.context;
        let (version, instance_count) = (spec.version.to_string(), instances.len());
        let mut model = Model::new(
            context.clone(),
            (config, signature),
            version,
            instance_count,
            hooks[0].is_ready,
        );
        if model.config.parameter("FORCE_CPU_ONLY_INPUT_TENSORS") == Some("no") {
            model.input_backend = instances.iter().find_map(|it| Some(it.device?.0));
        }
        model.labels = labels;
        let model = Arc::new(model);
        for (index, (process, instance)) in processes.into_iter().zip(instances).enumerate() {
            model.scheduler.add_worker(index, &process);
            let supervisor = Supervisor::new(&model, spec.clone(), instance.clone(), index);
            context.spawn("supervisor", move || supervisor.run(process))?;
        }
        if model.scheduler.needs_timer() {
            let (scheduler, stop) = (model.scheduler.clone(), StopToken::of(&model));
            let weak = Arc::downgrade(&model);
            let is_over = move || {
                weak.upgrade().inspect(|model| model.release_predecessor());
                stop.is_set()
            };
            context.spawn("clock", move || scheduler.run_timer(is_over))?;
        }
        Ok(model)
    }

    /// A missing config is valid, and so is one that an interrupted copy has cut between settings.
    fn check_whole(&self, config: &Config, signature: &Signature) -> Result<(), String> {
        let (log, source) = (&self.context.log, &self.source);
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
        let lost = match self.context.repository.model(&signature.model, "") {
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

    /// Another worker for an instance of a loaded model, from the files that it was loaded from.
    pub fn respawn(
        &self,
        instance: &Instance,
        config: &Config,
        signature: &Signature,
        wanted: Wanted,
    ) -> Result<Process, String> {
        let (name, original) = (&config.settings.name, &self.source.folder);
        self.snapshot.start(|folder| {
            if folder != original {
                let (original, copy) = (original.display(), folder.display());
                let news = format_args!(
                    "{original} has changed, so '{}' restarts from what was loaded, in {copy}",
                    instance.name
                );
                self.context.log.write(Level::Warning, news);
            }
            let launch = Launch { spec: self, name, folder, wanted };
            let process = launch.spawn(instance, config)?;
            launch.imported(&process)?;
            let (processes, instances) = (slice::from_ref(&process), slice::from_ref(instance));
            launch.prepare(processes, instances, config, signature).map(|()| process)
        })
    }
}
