//! The steps that take a worker from its start to its first request.

use std::path::Path;

use serde::Deserialize;
use serde_json::json;
use tensorferry_protocol::Signature;
use tensorferry_protocol::config::Config;

use super::warmup::Warmup;
use crate::lifecycle::loader::WorkerSpec;
use crate::process::Process;
use crate::process::instances::Instance;
use crate::process::wait::{Wait, Wanted};

pub struct Launch<'a> {
    pub spec: &'a WorkerSpec,
    /// The model's.
    pub name: &'a str,
    /// The model's own, or a copy of it.
    pub folder: &'a Path,
    pub wanted: Wanted<'a>,
}

/// The optional hooks that a model's class has.
#[derive(Deserialize)]
pub struct Hooks {
    pub auto_complete_config: bool,
    pub is_ready: bool,
}

impl Launch<'_> {
    /// Starts a worker, which goes on to import the model.
    pub fn spawn(&self, instance: &Instance, config: &Config) -> Result<Process, String> {
        let WorkerSpec { context, environment, version, .. } = self.spec;
        let folder = self.folder.join(version.to_string());
        let file = folder.join(&config.settings.default_model_filename);
        if !file.is_file() {
            return Err(format!("Python model file not found in '{}'", file.display()));
        }
        let process = Process::start(context, environment, &instance.name)?;
        let setup = json!({
            "version_folder": folder.to_string_lossy(),
            "file": file.to_string_lossy(),
            "model_name": self.name,
            "device": instance.device,
        });
        process.begin("load", &setup).map(|()| process)
    }

    pub fn imported(&self, process: &Process) -> Result<Hooks, String> {
        let hooks = self.outcome(process, "the import of its code")?;
        serde_json::from_str(&hooks).map_err(|error| error.to_string())
    }

    /// Returns the config as the model has completed it, in JSON.
    pub fn complete(&self, process: &Process, config: &Config) -> Result<String, String> {
        process.begin("complete", &config.json())?;
        self.outcome(process, "auto_complete_config")
    }

    /// Initializes the workers side by side, then warms each up.
    pub fn prepare(
        &self,
        processes: &[Process],
        instances: &[Instance],
        config: &Config,
        signature: &Signature,
    ) -> Result<(), String> {
        for (process, instance) in processes.iter().zip(instances) {
            let device = instance.device.as_ref().map_or(0, |it| it.1);
            let arguments = json!({
                "model_config": config.json(),
                "model_instance_kind": instance.kind,
                "model_instance_name": instance.name,
                "model_instance_device_id": device.to_string(),
                "model_repository": self.folder.to_string_lossy(),
                "model_version": self.spec.version.to_string(),
                "model_name": self.name,
            });
            process.begin("initialize", &arguments)?;
        }
        for process in processes {
            self.outcome(process, "initialize")?;
        }
        for process in processes {
            let (context, folder) = (&*self.spec.context, self.folder);
            let wait = &self.wait(process, "its warm-up");
            Warmup { context, config, signature, folder, process, wait }.run()?;
            process.begin("loaded", &"null")?;
            self.outcome(process, "the end of its warm-up")?;
        }
        Ok(())
    }

    fn wait(&self, process: &Process, step: &str) -> Wait<'_> {
        let what = format!("{step} (version {}, pid {})", self.spec.version, process.pid);
        Wait::new(&self.spec.context, self.wanted, self.name, what)
    }

    fn outcome(&self, process: &Process, step: &str) -> Result<String, String> {
        let wait = self.wait(process, step);
        let outcome = process.outcome(|| wait.check().is_err());
        wait.check().and(outcome)
    }
}
