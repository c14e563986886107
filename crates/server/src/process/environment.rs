//! The Python that runs a model: the server's own, or the one that `EXECUTION_ENV_PATH` names.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, TryLockError, Weak};
use std::time::Duration;
use std::{env, thread};

use flate2::bufread::MultiGzDecoder;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process_group};

use super::wait::Wait;
use crate::base::{Options, TempDir, locked};

/// The model's parameter that names its environment.
pub const ENV_PATH_PARAMETER: &str = "EXECUTION_ENV_PATH";

const CHECK_INTERVAL: Duration = Duration::from_millis(5);

/// The path that a value of [`ENV_PATH_PARAMETER`] stands for.
pub fn path(setting: &str, model_folder: &Path) -> PathBuf {
    setting.replace("$$TRITON_MODEL_DIRECTORY", &model_folder.to_string_lossy()).into()
}

pub struct Environment {
    python: PathBuf,
    script: PathBuf,
    /// The folder of an environment that is not the server's.
    prefix: Option<PathBuf>,
    _unpacked: Option<TempDir>,
}

type Opened = Result<Arc<Environment>, String>;

/// An environment that models use, and when its file last changed.
type Known = (Weak<Environment>, (i64, i64));

/// Opens each environment once, however many models name it. One that failed, or has been replaced
/// since, is opened anew.
#[derive(Default)]
pub struct Environments(Mutex<HashMap<PathBuf, Arc<Mutex<Known>>>>);

impl Environments {
    pub fn open(&self, options: &Options, path: Option<&Path>, wait: &Wait) -> Opened {
        let script = options.worker_script.clone();
        let Some(path) = path else {
            let python = options.python.clone();
            return Ok(Arc::new(Environment { python, script, prefix: None, _unpacked: None }));
        };
        let explain =
            |cause| format!("{ENV_PATH_PARAMETER} {} cannot be used: {cause}", path.display());
        let path = fs::canonicalize(path).map_err(|error| explain(error.to_string()))?;
        let file = fs::metadata(&path).map_err(|error| explain(error.to_string()))?;
        let changed = (file.ctime(), file.ctime_nsec());
        let cell = locked(&self.0).entry(path.clone()).or_default().clone();
        let mut known = loop {
            match cell.try_lock() {
                Ok(known) => break known,
                Err(TryLockError::Poisoned(known)) => break known.into_inner(),
                Err(TryLockError::WouldBlock) => wait.check().map_err(|it| it.to_string())?,
            }
            thread::sleep(CHECK_INTERVAL);
        };
        if let Some(environment) = known.0.upgrade().filter(|_| known.1 == changed) {
            return Ok(environment);
        }
        let environment = Arc::new(Environment::open(path, script, wait).map_err(explain)?);
        *known = (Arc::downgrade(&environment), changed);
        Ok(environment)
    }
}

impl Environment {
    fn open(path: PathBuf, script: PathBuf, wait: &Wait) -> Result<Self, String> {
        let unpacked = (!path.is_dir()).then(|| unpack(&path)).transpose().map_err(|error| {
            let source = std::error::Error::source(&error).map(|it| format!(": {it}"));
            format!("it cannot be unpacked as a .tar.gz: {error}{}", source.unwrap_or_default())
        })?;
        let prefix = unpacked.as_ref().map_or(path, |temp_dir| temp_dir.path.clone());
        let python = prefix.join("bin/python");
        if !python.exists() {
            return Err("it has no bin/python".into());
        }
        let environment = Self { python, script, prefix: Some(prefix), _unpacked: unpacked };
        environment.check(wait).map(|()| environment)
    }

    /// Has the environment's Python say whether it can be a worker.
    fn check(&self, wait: &Wait) -> Result<(), String> {
        let start = || {
            // A pipe would have to be read while we wait.
            let output = File::from(memfd_create("check", MemfdFlags::CLOEXEC)?);
            let mut command = self.command();
            command.arg("check").stdout(Stdio::null()).stderr(output.try_clone()?);
            io::Result::Ok((command.spawn()?, output))
        };
        let (mut child, mut output) =
            start().map_err(|error| format!("its bin/python does not start: {error}"))?;
        let status = loop {
            if let Some(status) = child.try_wait().map_err(|error| error.to_string())? {
                break status;
            }
            if let Err(cause) = wait.check() {
                let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
                let _ = child.wait();
                return Err(cause.to_string());
            }
            thread::sleep(CHECK_INTERVAL);
        };
        if status.success() {
            return Ok(());
        }
        let mut stderr = Vec::new();
        let _ = output.rewind().and_then(|()| output.read_to_end(&mut stderr));
        let stderr = String::from_utf8_lossy(&stderr);
        let silent = || format!("its bin/python ended with {status}");
        Err(stderr.trim().lines().last().map_or_else(silent, String::from))
    }

    /// The command that runs the worker's script.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.python);
        if let Some(prefix) = &self.prefix {
            if prefix.join("conda-meta").is_dir() {
                command = Command::new("bash");
                command.args(["-c", ACTIVATE, "bash"]).arg(&self.python);
                command.env("CONDA_PREFIX", prefix).env_remove("VIRTUAL_ENV");
            } else {
                command.env("VIRTUAL_ENV", prefix);
            }
            command.env("PATH", prepend(prefix.join("bin"), "PATH"));
            command.env_remove("PYTHONPATH").env_remove("PYTHONHOME").env("PYTHONNOUSERSITE", "1");
        }
        // In a group of its own it does not get the terminal's Ctrl-C, and its children can be
        // found.
        command.arg(&self.script).stdin(Stdio::null()).process_group(0);
        command
    }
}

/// What activating a conda environment does besides setting `PATH`, and what Triton adds.
const ACTIVATE: &str = r#"
for script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do [ ! -r "$script" ] || . "$script"; done
export LD_LIBRARY_PATH="$CONDA_PREFIX/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
exec "$@"
"#;

fn prepend(folder: PathBuf, variable: &str) -> OsString {
    let mut value = folder.into_os_string();
    value.extend(env::var_os(variable).into_iter().flat_map(|rest| [":".into(), rest]));
    value
}

fn unpack(archive: &Path) -> io::Result<TempDir> {
    let temp_dir = TempDir::new()?;
    let mut archive = tar::Archive::new(MultiGzDecoder::new(BufReader::new(File::open(archive)?)));
    for entry in archive.entries()? {
        let mut entry = entry?;
        // `unpack_in` also refuses to write through a link that leads outside.
        if entry.path()?.is_absolute() || !entry.unpack_in(&temp_dir.path)? {
            let name = entry.path()?.display().to_string();
            return Err(io::Error::other(format!("'{name}' lies outside the archive's folder")));
        }
    }
    Ok(temp_dir)
}
