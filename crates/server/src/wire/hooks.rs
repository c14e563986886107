//! The steps of a model's life that the server asks a worker to run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::json;
use tensorferry_protocol::Result;

/// A step of the model's life. The worker answers it with a [`HookOutput`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Hook {
    /// Imports the model's code.
    Load(ImportArguments),
    /// Runs `auto_complete_config` on this config, which is in Triton's JSON form.
    Complete(String),
    /// Runs `initialize` with these arguments.
    Initialize(BTreeMap<String, String>),
    /// Says that the warm-up is over.
    Loaded,
    /// Runs `finalize`. The worker then exits.
    Finalize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ImportArguments {
    pub version_folder: String,
    /// The code to import: the model's own, or its backend's.
    pub file: String,
    pub model_file: String,
    pub cache_folder: Option<String>,
    pub backend_config: BTreeMap<String, String>,
    pub model_name: String,
    /// The device backend's name and the device's number.
    pub device: Option<(String, i32)>,
    pub is_device_optional: bool,
    /// Whether the code is only to be read, and not run.
    pub check_only: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum HookOutput {
    Imported(OptionalHooks),
    /// The completed config, in Triton's JSON form.
    Config(String),
    /// The settings of the model's `tokenizer`, in the form of `tokenizer_config.json`.
    Tokenizer(String),
    Done,
}

/// Which of the optional hooks a model's class has.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct OptionalHooks {
    pub auto_complete_config: bool,
    pub is_ready: bool,
}

impl Hook {
    /// The name of the method that runs it in the worker.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Load(_) => "load",
            Self::Complete(_) => "complete",
            Self::Initialize(_) => "initialize",
            Self::Loaded => "loaded",
            Self::Finalize => "finalize",
        }
    }

    /// That method's argument, as JSON.
    pub fn argument(self) -> String {
        match self {
            Self::Load(arguments) => json!(arguments).to_string(),
            Self::Complete(config) => config,
            Self::Initialize(arguments) => json!(arguments).to_string(),
            Self::Loaded | Self::Finalize => "null".into(),
        }
    }
}

impl HookOutput {
    /// Reads what the method of this name returned.
    pub fn from_json(name: &str, json: String) -> Result<Self, String> {
        match name {
            "load" => serde_json::from_str(&json).map(Self::Imported).map_err(|it| it.to_string()),
            "complete" => Ok(Self::Config(json)),
            "loaded" if json != "null" => Ok(Self::Tokenizer(json)),
            _ => Ok(Self::Done),
        }
    }
}
