//! What the names in a repository mean, and what to say of one that is laid out wrongly.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use tensorferry_protocol::config::model_files;

pub const CONFIG: &str = "config.pbtxt";

/// Where in a model's folder its configs can be.
pub const CONFIGS: [&str; 2] = [CONFIG, "configs"];

/// What file systems, desktops, storage appliances, archivers and Python leave about.
const JUNK: [&str; 12] = [
    "#recycle",
    "#snapshot",
    "$RECYCLE.BIN",
    "@eaDir",
    "@Recycle",
    "System Volume Information",
    "Thumbs.db",
    "__MACOSX",
    "__pycache__",
    "desktop.ini",
    "lost+found",
    "~snapshot",
];

/// Whether a file or folder is no model, and no part of one.
pub fn is_junk(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".") || JUNK.iter().any(|it| name.eq_ignore_ascii_case(it))
}

/// The version that a folder of this name holds. As in Triton, `01` is none.
pub fn version(name: &OsStr) -> Option<i64> {
    name.to_str()?.parse().ok().filter(|number: &i64| *number >= 0 && *name == *number.to_string())
}

/// The versions in a model's folder, and a warning for each entry that only looks like one.
pub fn versions(folder: &Path) -> io::Result<(Vec<i64>, Vec<String>)> {
    let (mut versions, mut skipped) = (Vec::new(), Vec::new());
    for path in entries(folder)? {
        let name = name_of(&path);
        let why = match version(name) {
            Some(version) if path.is_dir() => {
                versions.push(version);
                continue;
            }
            Some(_) => "it is not a folder, or is a link to none",
            None if path.is_dir() && (is_numbered(name) || has_model_file(&path)) => {
                "a version's name is a whole number with no leading zero, such as 2"
            }
            None => continue,
        };
        skipped.push(format!("{} is skipped: {why}", path.display()));
    }
    Ok((versions, skipped))
}

/// Such as `02`, `v2`, `version_2` and `2.0`.
fn is_numbered(name: &OsStr) -> bool {
    let name = name.to_string_lossy().to_lowercase();
    let rest = name.trim_start_matches("version").trim_start_matches(['v', '_', '-', ' ']);
    rest.starts_with(|letter: char| letter.is_ascii_digit())
}

/// Why a folder with no version in it cannot be loaded.
pub fn why_no_version(folder: &Path) -> String {
    if let Some(cause) = folder.parent().and_then(why_no_repository) {
        return cause;
    }
    nested_model(folder).unwrap_or_else(|| {
        let skipped = versions(folder).map(|it| it.1).unwrap_or_default();
        let rule = || {
            "a version is a folder such as 1/, which holds model.py or a file such as model.onnx"
                .into()
        };
        let why = skipped.into_iter().next().unwrap_or_else(rule);
        format!("at least one version must be available in {}; {why}", folder.display())
    })
}

/// What is wrong with `--model-repository`, if it names a model or a version.
pub fn why_no_repository(root: &Path) -> Option<String> {
    let is_version = version(name_of(root)).is_some() && has_model_file(root);
    let model = if is_version { root.parent()? } else { root };
    is_model(model).then(|| {
        format!(
            "{} is a model's own folder; give --model-repository the folder that holds it, {}",
            model.display(),
            model.parent().unwrap_or(model).display()
        )
    })
}

/// What is wrong with `--model-repository`, if this folder in it is itself a repository.
pub fn nested_model(folder: &Path) -> Option<String> {
    let model = entries(folder).ok()?.into_iter().find(|it| is_model(it))?;
    Some(format!(
        "{} is no model, but holds the model '{}'; --model-repository is one level too high, or \
         the model one too deep",
        folder.display(),
        name_of(&model).display()
    ))
}

/// Each may be a model whose volume is not mounted.
pub fn dangling_links(root: &Path) -> impl Iterator<Item = PathBuf> {
    entries(root).unwrap_or_default().into_iter().filter(|it| it.is_symlink() && !it.exists())
}

fn has_model_file(folder: &Path) -> bool {
    model_files().any(|file| folder.join(file).exists())
}

fn is_model(folder: &Path) -> bool {
    let has_code = |it: &PathBuf| version(name_of(it)).is_some() && has_model_file(it);
    folder.join(CONFIG).is_file() || entries(folder).is_ok_and(|all| all.iter().any(has_code))
}

/// A file that was surely meant as the config of a model that has none.
pub fn stray_config(folder: &Path) -> Option<PathBuf> {
    let top = entries(folder).ok()?;
    let versions = top.iter().filter(|it| version(name_of(it)).is_some());
    let deeper = versions.flat_map(|it| entries(it).unwrap_or_default());
    top.iter().cloned().chain(deeper).find(|path| {
        let name = name_of(path).to_string_lossy().to_lowercase();
        [".pbtxt", "config.pb", "config.txt", "config.ptxt"].iter().any(|it| name.contains(it))
    })
}

fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    let mut paths = paths.collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| !is_junk(name_of(path)));
    paths.sort();
    Ok(paths)
}

fn name_of(path: &Path) -> &OsStr {
    path.file_name().unwrap_or_default()
}
