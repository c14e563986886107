//! A model's config, as text or as JSON.

use std::sync::Arc;

use tensorferry_protocol::config::{Config, Remark};

use crate::http::EVERY_TYPE;
use crate::{Target, owned};

const SEEDS: [&str; 5] = [
    r#"name: "m" backend: "python" max_batch_size: 8  # A comment.
    input [{ name: "a" data_type: TYPE_FP32 dims: [-1, 4] reshape: { shape: [-1, 2, 2] } optional: True }]
    output { name: 'b' data_type: TYPE_STRING dims: 1 label_filename: "labels.txt" }
    instance_group [{ count: 2 kind: KIND_CPU }] version_policy { specific { versions: [1, 2] } }
    parameters { key: "k" value { string_value: "é\ud83d\ude00\x41\101" } }"#,
    r#"max_batch_size: 4 input { name: "a" data_type: TYPE_UINT8 dims: [3] }
    dynamic_batching { preferred_batch_size: [2, 4] priority_levels: 2 default_priority_level: 1
      priority_queue_policy { key: 1 value { timeout_action: DELAY max_queue_size: 1 } } }
    model_warmup { name: "w" batch_size: 1 inputs { key: "a" value { data_type: TYPE_UINT8 dims: 3 zero_data: true } } }"#,
    r#"max_batch_size: 2 sequence_batching { oldest { max_candidate_sequences: 4 } control_input [
      { name: "START" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1.5] } },
      { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }]
      state { input_name: "s" output_name: "t" data_type: TYPE_FP32 dims: [2, -1]
        initial_state { data_type: TYPE_FP32 dims: [2, 0] data_file: "f" } } } backend: "pytorch" "#,
    r#"platform: "ensemble" input { name: "x" data_type: TYPE_INT8 dims: -1 }
    output { name: "y" data_type: TYPE_INT8 dims: -1 } ensemble_scheduling { step [
      { model_name: "a" model_version: -1 input_map { key: "INT8" value: "x" } output_map { key: "INT8" value: "z" } },
      { model_name: "b" model_version: 1 input_map { key: "INT8" value: "z" } output_map { key: "INT8" value: "y" } }] }"#,
    r#"{"max_batch_size": 2, "input": [{"name": "a", "data_type": "TYPE_BOOL", "dims": ["1"]}],
    "sequence_batching": {"direct": {"minimum_slot_utilization": 0.5}}}"#,
];

pub const CONFIG: Target = Target {
    name: "config",
    growth: 1024,
    seeds: || owned(&SEEDS),
    check: |bytes| {
        let text = String::from_utf8_lossy(bytes);
        let parse = if text.starts_with('{') { Config::from_json } else { Config::parse };
        let Err(remark) = parse("m", &text).and_then(load) else { return true };
        let lines = 1..=text.split(['\n', '\r']).count();
        assert!(remark.line.is_none_or(|line| lines.contains(&line)), "{remark:?}");
        false
    },
};

/// What the server does with a config that parsed.
fn load(mut config: Config) -> Result<(), Remark> {
    // A worker is given this JSON, and hands it back after `auto_complete_config`.
    let json = config.json();
    let mut completed = config.clone();
    completed.complete(&json).unwrap();
    assert_eq!(completed.json(), json);

    config.choose_backend(|file| file == "model.onnx")?;
    config.ignored();
    config.choose_versions(vec![1, 3])?;
    config.signature()?;
    if config.ensembling().is_some() {
        let step = Arc::new(EVERY_TYPE.clone());
        config.plan(|_, _| Ok(step.clone()))?;
    }
    Ok(())
}
