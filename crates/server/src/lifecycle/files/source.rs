//! What a model is loaded from: a folder in a repository, or what a load request brought.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};
use std::{fs, io};

use bytes::Bytes;
use tensorferry_protocol::config::{Config, Remark};
use tensorferry_protocol::control::Overrides;
use tensorferry_protocol::schema::ModelConfig;
use tensorferry_protocol::schema::model_config::SchedulingChoice;
use tensorferry_protocol::{Code, Result, invalid};
use walkdir::WalkDir;

use super::layout::{self, CONFIGS, is_junk};
use crate::base::{Options, TempDir};
use crate::process::environment;

/// No config is near this size. A file of weights that got its name would be.
const MAX_CONFIG_BYTES: u64 = 16 << 20;

/// The folder of each model, unless two repositories have its name.
pub type Folders = BTreeMap<String, Result<PathBuf, String>>;

pub fn discover(options: &Options) -> Result<Folders, String> {
    let mut folders = Folders::new();
    for root in &options.model_repository {
        let unreadable =
            |error| format!("cannot read the model repository {}: {error}", root.display());
        for entry in path::absolute(root).and_then(fs::read_dir).map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            let (name, folder) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
            if is_junk(name.as_ref()) || !folder.is_dir() {
                continue;
            }
            let found = folders.remove(&name).map_or(Ok(folder.clone()), |other| {
                Err(format!("model '{name}' is both {} and {}", other?.display(), folder.display()))
            });
            folders.insert(name, found);
        }
    }
    Ok(folders)
}

/// Changes whenever a file of a model does. It reads none of them.
#[derive(Clone, Default, PartialEq)]
pub struct Fingerprint {
    /// Of `config.pbtxt` and of `configs/`.
    configs: u64,
    /// Of the other files outside the versions' folders.
    shared: u64,
    versions: BTreeMap<i64, u64>,
}

impl Fingerprint {
    pub fn of(folder: &Path) -> Self {
        let mut fingerprint = Self::default();
        let walk = WalkDir::new(folder).follow_links(true).min_depth(1).into_iter();
        for entry in walk.filter_entry(|it| !is_junk(it.file_name())).flatten() {
            let mut hasher = DefaultHasher::new();
            entry.path().hash(&mut hasher);
            // A folder's own times move with its junk.
            if let Some(it) = entry.metadata().ok().filter(|it| !it.is_dir()) {
                // Tools that copy files keep the time of modification, but cannot keep this one.
                (it.len(), it.ctime(), it.ctime_nsec()).hash(&mut hasher);
            }
            let top = entry.path().iter().nth_back(entry.depth() - 1);
            *match top.and_then(layout::version) {
                Some(version) => fingerprint.versions.entry(version).or_default(),
                None if top.is_some_and(|it| CONFIGS.iter().any(|name| it == *name)) => {
                    &mut fingerprint.configs
                }
                None => &mut fingerprint.shared,
            } ^= hasher.finish();
        }
        fingerprint
    }
}

pub struct Source {
    pub folder: PathBuf,
    /// As it was when the load was asked for, or why it could not be read.
    pub config: Result<Config, String>,
    /// Where the config is from, for errors.
    config_place: String,
    /// A file that was meant as the config, if there is none.
    pub stray_config: Option<PathBuf>,
    /// Whether the config came with a request.
    pub is_overridden: bool,
    pub fingerprint: Fingerprint,
    _uploaded: Option<TempDir>,
}

impl Source {
    pub fn in_repository(options: &Options, name: &str, folder: &Path) -> Self {
        // First, so that a change from here on is seen as one.
        let fingerprint = Fingerprint::of(folder);
        let chosen = options.model_config_name.as_ref().map(|it| format!("configs/{it}.pbtxt"));
        let chosen =
            chosen.map(|file| folder.join(file)).filter(|it| it.exists() || it.is_symlink());
        let file = chosen.unwrap_or_else(|| folder.join(layout::CONFIG));
        let (config_place, mut stray_config) = (file.display().to_string(), None);
        let text = match (read_text(&file, MAX_CONFIG_BYTES), fs::read_link(&file)) {
            (Err(error), Ok(target)) => {
                Err(format!("{config_place}, a link to {}: {error}", target.display()))
            }
            (Err(error), _) if error.kind() == io::ErrorKind::NotFound => {
                stray_config = layout::stray_config(folder);
                let has_version = layout::versions(folder).is_ok_and(|it| !it.0.is_empty());
                match &stray_config {
                    None if !has_version => Err(layout::why_no_version(folder)),
                    _ if options.auto_complete && has_version => Ok(String::new()),
                    None => Err(format!("{config_place}: {error}")),
                    Some(it) => {
                        Err(format!("{config_place}: {error}; {} is not read", it.display()))
                    }
                }
            }
            (text, _) => text.map_err(|error| format!("{config_place}: {error}")),
        };
        let parse = |text: String| Config::parse(name, &text);
        Self {
            config: text.and_then(|text| parse(text).map_err(|it| locate(&config_place, &it))),
            folder: folder.into(),
            config_place,
            stray_config,
            is_overridden: false,
            fingerprint,
            _uploaded: None,
        }
    }

    /// What a load request asks for. It may name any model, so `name` is only looked up.
    pub fn requested(
        options: &Options,
        folders: &Folders,
        name: &str,
        Overrides { config, files }: Overrides,
    ) -> Result<Self> {
        let refuse = |cause: &dyn std::fmt::Display| invalid!("failed to load '{name}', {cause}");
        let in_repository = || match folders.get(name) {
            Some(Ok(folder)) => Ok(Self::in_repository(options, name, folder)),
            Some(Err(cause)) => Err(refuse(cause)),
            None => Err(refuse(&"failed to poll from model repository: none has that name")),
        };
        let forbidden = |what: &str| {
            let cause = format!("failed to load '{name}', {what} needs --allow-model-upload");
            Err(Code::Unsupported.because(cause))
        };
        if !files.is_empty() && !options.allow_model_upload {
            return forbidden("sending files");
        }
        let Some(json) = config else {
            let lone_files = || Err(refuse(&"files must come with a 'config' parameter"));
            return if files.is_empty() { in_repository() } else { lone_files() };
        };
        let config = Config::from_json(name, &json).map_err(|remark| refuse(&remark))?;
        let config_place = "the request's config".into();
        let (folder, fingerprint, uploaded) = if files.is_empty() {
            let ours = in_repository()?;
            // It names a program to run.
            let environment = ours
                .config
                .as_ref()
                .ok()
                .and_then(|it| it.parameter(environment::ENV_PATH_PARAMETER));
            let is_other = config
                .parameter(environment::ENV_PATH_PARAMETER)
                .is_some_and(|it| Some(it) != environment);
            if is_other && !options.allow_model_upload {
                return forbidden("choosing another EXECUTION_ENV_PATH");
            }
            (ours.folder, ours.fingerprint, None)
        } else {
            let (folder, temp_dir) = store(name, &files).map_err(|error| refuse(&error))?;
            (folder, Fingerprint::default(), Some(temp_dir))
        };
        Ok(Self {
            config: Ok(config),
            folder,
            config_place,
            stray_config: None,
            is_overridden: true,
            fingerprint,
            _uploaded: uploaded,
        })
    }

    /// The models that must be loaded before this one.
    pub fn steps(&self) -> Vec<&str> {
        match self.config.as_ref().map(|config| &config.settings.scheduling_choice) {
            Ok(Some(SchedulingChoice::EnsembleScheduling(ensemble))) => {
                ensemble.step.iter().map(|step| step.model_name.as_str()).collect()
            }
            _ => Vec::new(),
        }
    }

    pub fn warms_up(&self) -> bool {
        self.config.as_ref().is_ok_and(|config| !config.settings.model_warmup.is_empty())
    }

    /// Whether both give the same model for `version`, or for every version.
    pub fn matches(&self, other: &Self, version: Option<i64>) -> bool {
        let (ours, theirs) = (&self.fingerprint, &other.fingerprint);
        self.config.as_ref().map(|it| &it.settings) == other.config.as_ref().map(|it| &it.settings)
            && (&self.folder, ours.shared, ours.configs)
                == (&other.folder, theirs.shared, theirs.configs)
            && version
                .map_or(ours == theirs, |it| ours.versions.get(&it) == theirs.versions.get(&it))
    }

    /// Whether it differs in its instance groups, and in nothing else, from `old` or from the
    /// config that was `served` from that.
    pub fn differs_only_in_instances(&self, old: &Self, served: Option<ModelConfig>) -> bool {
        let (Ok(Config { settings: ours, .. }), Ok(written)) = (&self.config, &old.config) else {
            return false;
        };
        let files =
            |it: &Self| (it.folder.clone(), Fingerprint { configs: 0, ..it.fingerprint.clone() });
        let is_resized = |theirs: ModelConfig| {
            ours.instance_group != theirs.instance_group
                && *ours == ModelConfig { instance_group: ours.instance_group.clone(), ..theirs }
        };
        files(self) == files(old)
            && served.into_iter().chain([written.settings.clone()]).any(is_resized)
    }

    /// A remark on the config, with its file and line.
    pub fn explain(&self, remark: Remark) -> String {
        locate(&self.config_place, &remark)
    }
}

fn locate(file: &str, remark: &Remark) -> String {
    let line = remark.line.map(|line| format!(":{line}")).unwrap_or_default();
    format!("{file}{line}: {remark}")
}

/// A file's text, with `\n` for each line end and U+FFFD for what is not UTF-8. A byte order mark
/// may declare UTF-16.
pub fn read_text(file: &Path, largest: u64) -> io::Result<String> {
    let metadata = fs::metadata(file)?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    if metadata.len() > largest {
        return Err(io::Error::other(format!("the file is over {} MiB", largest >> 20)));
    }
    Ok(encoding_rs::UTF_8.decode(&fs::read(file)?).0.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Writes a model into a new private folder. That holds no link, so no path leads out of it.
fn store(name: &str, files: &[(String, Bytes)]) -> Result<(PathBuf, TempDir), String> {
    if name.is_empty() || name.contains('/') || is_junk(name.as_ref()) {
        return Err("that cannot be the name of a model's folder".into());
    }
    let temp_dir = TempDir::new().map_err(|error| format!("no folder for its files: {error}"))?;
    let folder = temp_dir.path.join(name);
    for (path, bytes) in files {
        let file = folder.join(path);
        (file.parent().map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| fs::write(&file, bytes))
            .map_err(|error| format!("cannot write '{path}': {error}"))?;
    }
    Ok((folder, temp_dir))
}
