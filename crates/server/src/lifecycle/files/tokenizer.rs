//! Finding a model's chat template among the files that Hugging Face's tokenizers save.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use tensorferry_protocol::config::Config;

use super::source::read_text;
use crate::model::ChatTemplate;
use crate::process::environment;

const SETTINGS: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";
const MAX_BYTES: u64 = 64 << 20;

/// `from_worker` has the settings of the model's own `tokenizer`, which its files override. An
/// error is for the clients that ask for a chat, and does not stop the load.
pub fn chat_template(
    config: &Config,
    folder: &Path,
    version: i64,
    from_worker: Option<&str>,
) -> Option<Result<ChatTemplate, String>> {
    let named = config.parameter("tokenizer_dir").map(|it| environment::path(it, folder));
    let folders = [Some(folder.join(version.to_string())), Some(folder.into()), named];
    let find = |name| folders.iter().flatten().map(|it| it.join(name)).find(|it| it.exists());
    match settings(from_worker, find(SETTINGS), find(TEMPLATE)) {
        Ok(settings) => ChatTemplate::new(&settings),
        Err(cause) => Some(Err(cause)),
    }
}

fn settings(
    from_worker: Option<&str>,
    settings: Option<PathBuf>,
    template: Option<PathBuf>,
) -> Result<Map<String, Value>, String> {
    let explain =
        |file: &Path, error: &dyn ToString| format!("{}: {}", file.display(), error.to_string());
    let read = |file: &Path| read_text(file, MAX_BYTES).map_err(|error| explain(file, &error));
    let mut all: Map<_, _> =
        from_worker.and_then(|it| serde_json::from_str(it).ok()).unwrap_or_default();
    if let Some(file) = &settings {
        all.append(&mut serde_json::from_str(&read(file)?).map_err(|error| explain(file, &error))?);
    }
    if let Some(file) = &template {
        let source = read(file)?;
        // Jinja would silently leave them out.
        if all.is_empty() && ["bos_token", "eos_token"].iter().any(|it| source.contains(it)) {
            return Err(explain(
                file,
                &format!("it uses special tokens, so it needs {SETTINGS} too"),
            ));
        }
        all.insert("chat_template".into(), source.into());
    }
    Ok(all)
}
