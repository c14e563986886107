//! A model's `config.pbtxt`: reading it, filling in its defaults, and checking it.
//!
//! ```
//! use tensorferry_protocol::config::Config;
//!
//! let error = Config::parse("double", "backend: \"python\"\nmax_batch: 8").unwrap_err();
//! assert_eq!(error.line, Some(2));
//! ```

mod backend;
mod characters;
mod ensemble;
mod scheduling;
mod state;
mod support;
mod text;
mod validity;

use std::sync::LazyLock;

use miette::Diagnostic;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, SerializeOptions};

pub use self::backend::model_files;
pub use self::ensemble::{Binding, Plan, Step};
pub use self::state::State;
use crate::Signature;
use crate::schema::model_config::SchedulingChoice;
use crate::schema::model_metrics::metric_control::MetricOptions;
use crate::schema::model_optimization_policy::PinnedMemoryBuffer;
use crate::schema::model_version_policy::{Latest, PolicyChoice};
use crate::schema::{DESCRIPTORS, ModelConfig, ModelDynamicBatching, ModelInstanceGroup};

/// Something wrong with a config, or worth a warning.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{cause}")]
pub struct Remark {
    /// Counted from 1. `None` if the file does not mention the setting.
    pub line: Option<usize>,
    /// What is wrong.
    pub cause: String,
}

/// A config with Triton's defaults filled in.
#[derive(Clone, Debug)]
pub struct Config {
    /// The settings.
    pub settings: ModelConfig,
    text: String,
}

fn descriptor(message: &str) -> MessageDescriptor {
    static POOL: LazyLock<DescriptorPool> =
        LazyLock::new(|| DescriptorPool::decode(DESCRIPTORS).expect("the build made them"));
    POOL.get_message_by_name(&format!("inference.{message}")).expect("it is in the schema")
}

/// A message of the schema, called `name` there, as the JSON that Triton makes of it.
pub fn to_json(name: &str, message: &impl Message) -> String {
    let mut dynamic = DynamicMessage::new(descriptor(name));
    dynamic.transcode_from(message).expect("both come from one schema");
    let options = SerializeOptions::new()
        .skip_default_fields(false)
        .use_proto_field_name(true)
        .stringify_64_bit_integers(false);
    let json = dynamic.serialize_with_options(serde_json::value::Serializer, &options);
    json.expect("every field has a JSON form").to_string()
}

impl Config {
    /// Reads the config of the model in the folder `name`, and refuses what cannot be served. The
    /// text is empty if there is no file. Inputs and outputs are checked by [`Self::signature`],
    /// since the model may yet complete them.
    pub fn parse(name: &str, text: &str) -> Result<Self, Remark> {
        let written = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        characters::check(&written)?;
        let text = text::tidy(&written);
        let parsed = DynamicMessage::parse_text_format(descriptor("ModelConfig"), &text);
        let parsed = parsed.map_err(|error| {
            let offset = error.labels().into_iter().flatten().map(|label| label.offset()).max();
            let before = &text.as_bytes()[..offset.unwrap_or(text.trim_end().len())];
            let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
            let shown = characters::excerpt(written.lines().nth(line - 1).unwrap_or_default());
            Remark { line: Some(line), cause: format!("{error} (in `{shown}`)") }
        })?;
        Self::checked(name, &parsed, text)
    }

    /// As [`Self::parse`], from the JSON that a load request brings.
    pub fn from_json(name: &str, json: &str) -> Result<Self, Remark> {
        let mut reader = serde_json::Deserializer::from_str(json.trim_start_matches('\u{feff}'));
        let parsed = DynamicMessage::deserialize(descriptor("ModelConfig"), &mut reader);
        let parsed = parsed.and_then(|parsed| reader.end().map(|()| parsed)).map_err(|error| {
            Remark { line: None, cause: format!("its config is not valid: {error}") }
        })?;
        Self::checked(name, &parsed, String::new())
    }

    fn checked(name: &str, parsed: &DynamicMessage, text: String) -> Result<Self, Remark> {
        let settings = parsed.transcode_to().expect("both come from one schema");
        let mut config = Self { settings, text };
        config.normalize_backend();
        config.check_backend()?;
        config.check_supported()?;
        config.check_settings(name)?;
        config.check_ensemble()?;
        config.fill_in(name);
        Ok(config)
    }

    fn fill_in(&mut self, name: &str) {
        let settings = &mut self.settings;
        let default = |field: &mut String, value: &str| {
            if field.is_empty() {
                *field = value.into();
            }
        };
        default(&mut settings.name, name);
        let policy = &mut settings.version_policy.get_or_insert_default().policy_choice;
        policy.get_or_insert(PolicyChoice::Latest(Latest { num_versions: 1 }));
        if settings.platform == "ensemble" {
            return;
        }
        let optimization = settings.optimization.get_or_insert_default();
        optimization.input_pinned_memory.get_or_insert(PinnedMemoryBuffer { enable: true });
        optimization.output_pinned_memory.get_or_insert(PinnedMemoryBuffer { enable: true });
        if settings.instance_group.is_empty() {
            settings
                .instance_group
                .push(ModelInstanceGroup { name: name.into(), ..<_>::default() });
        }
        for (index, group) in settings.instance_group.iter_mut().enumerate() {
            default(&mut group.name, &format!("{name}_{index}"));
            group.count = group.count.max(1);
        }
        self.fill_in_scheduling();
    }

    /// Takes over what a model's `auto_complete_config` may change from the JSON that it returned.
    pub fn complete(&mut self, json: &str) -> Result<(), Remark> {
        let mut reader = serde_json::Deserializer::from_str(json);
        let completed = DynamicMessage::deserialize(descriptor("ModelConfig"), &mut reader);
        let completed = completed.map_err(|error| Remark {
            line: None,
            cause: format!("auto_complete_config made a config that is not valid: {error}"),
        })?;
        let completed: ModelConfig = completed.transcode_to().expect("both come from one schema");
        let name = self.settings.name.clone();
        self.settings = ModelConfig {
            input: completed.input,
            output: completed.output,
            max_batch_size: completed.max_batch_size,
            scheduling_choice: completed.scheduling_choice,
            model_transaction_policy: completed.model_transaction_policy,
            ..std::mem::take(&mut self.settings)
        };
        self.check_supported()?;
        self.check_settings(&name)?;
        self.check_ensemble()?;
        self.fill_in(&name);
        Ok(())
    }

    /// Checks the finished config.
    pub fn signature(&self) -> Result<Signature, Remark> {
        self.check_finished()?;
        let signature = Signature::new(&self.settings);
        self.states()?;
        self.check_scheduling(&signature).map(|()| signature)
    }

    /// The config as a model and an HTTP client get it.
    pub fn json(&self) -> String {
        to_json("ModelConfig", &self.settings)
    }

    /// The value of one of the model's `parameters`.
    pub fn parameter(&self, key: &str) -> Option<&str> {
        self.settings.parameters.get(key).map(|it| it.string_value.as_str())
    }

    /// The settings for dynamic batching, if it is on.
    pub fn batching(&self) -> Option<&ModelDynamicBatching> {
        match &self.settings.scheduling_choice {
            Some(SchedulingChoice::DynamicBatching(batching)) => Some(batching),
            _ => None,
        }
    }

    /// The buckets that `model_metrics` gives a histogram, rising.
    pub fn buckets(&self, family: &str) -> Option<Vec<f64>> {
        let mut controls = self.settings.model_metrics.as_ref()?.metric_control.iter();
        let control =
            controls.find(|it| it.metric_identifier.as_ref().is_some_and(|it| it.family == family));
        let MetricOptions::HistogramOptions(options) = control?.metric_options.as_ref()?;
        let mut bounds =
            Vec::from_iter(options.buckets.iter().copied().filter(|it| it.is_finite()));
        bounds.sort_by(f64::total_cmp);
        bounds.dedup();
        Some(bounds)
    }

    /// Which of the versions on disk to serve, in rising order.
    pub fn choose_versions(&self, mut present: Vec<i64>) -> Result<Vec<i64>, Remark> {
        present.sort_unstable();
        match self.settings.version_policy.as_ref().and_then(|it| it.policy_choice.as_ref()) {
            Some(PolicyChoice::Latest(latest)) => {
                present.drain(..present.len().saturating_sub(latest.num_versions as usize));
            }
            Some(PolicyChoice::Specific(specific)) => {
                present.retain(|version| specific.versions.contains(version));
                if let Some(remark) = self.absent_version(&present).filter(|_| present.is_empty()) {
                    return Err(remark);
                }
            }
            Some(PolicyChoice::All(_)) | None => {}
        }
        if present.is_empty() {
            let cause = "at least one version must be available under the version policy; a \
                         version is a folder such as 1/";
            return Err(self.remark(&["version_policy"], cause));
        }
        Ok(present)
    }

    /// A remark on the first version that the policy names in vain. The others are still served.
    pub fn absent_version(&self, present: &[i64]) -> Option<Remark> {
        let policy = self.settings.version_policy.as_ref()?.policy_choice.as_ref()?;
        let PolicyChoice::Specific(specific) = policy else { return None };
        let absent = specific.versions.iter().find(|it| !present.contains(it))?;
        Some(self.remark(&["specific"], format!("version {absent} has no folder")))
    }

    /// A remark on the line that has the last of `path`, whose words are looked for in order. The
    /// parser keeps no positions for what it accepts.
    pub fn remark(&self, path: &[&str], cause: impl ToString) -> Remark {
        Remark { line: text::find(&self.text, path), cause: cause.to_string() }
    }
}
