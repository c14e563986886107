//! The bodies of HTTP requests.

use std::path::{Component, Path};
use std::sync::LazyLock;

use bytes::Bytes;
use serde_json::Value;
use tensorferry_protocol::config::Config;
use tensorferry_protocol::http::{self, Elements, Format, Source};
use tensorferry_protocol::{
    DataType, Origin, Response, Result, Signature, Tensor, classify, control, generate, invalid,
    shared_memory,
};

use crate::{Target, is_accepted, owned};

const DEEPEST: usize = 100;
pub const ORIGIN: Origin = Origin { model: "m", version: "1", request_id: "" };

/// A model with an optional input and an output of each type, named after it.
pub static EVERY_TYPE: LazyLock<Signature> = LazyLock::new(|| {
    let ports = |datatype: &DataType| {
        let port = format!("name: '{datatype}' data_type: {} dims: -1", datatype.number());
        format!("input {{ {port} optional: true }} output {{ {port} }}")
    };
    signature(&DataType::ALL.iter().map(ports).collect::<String>())
});

static BATCHED: LazyLock<Signature> = LazyLock::new(|| {
    signature(
        "max_batch_size: 4
         input { name: 'x' data_type: TYPE_INT16 dims: [-1, 2] reshape { shape: [-1, 1, 2] } }",
    )
});

fn signature(config: &str) -> Signature {
    Config::parse("m", config).unwrap().signature().unwrap()
}

/// The syntax of JSON, with `serde_json` as the second opinion, and the bodies that hold no tensor.
pub const JSON: Target = Target {
    name: "json",
    growth: 256,
    seeds: || {
        owned(&[
            r#"{"a": [0, -1.5e+3, true, null, {"é\n": "\ud83d\ude00"}], "ready": false}"#,
            r#"{"parameters": {"config": "{}", "file:1/model.py": "cGFz\ncw=="}}"#,
            r#"{"parameters": {"unload_dependents": true}}"#,
            r#"{"log_verbose_level": 18446744073709551615, "log_file": "", "a": -Infinity}"#,
            r#"{"key": "/a", "offset": 0, "byte_size": 8, "raw_handle": {"b64": "AA=="}, "device_id": 0}"#,
        ])
    },
    check: |json| {
        let wrapped = [br#"{"a":"#, json, b"}"].concat();
        let ours = http::decode_index(&wrapped, DEEPEST);
        match (serde_json::from_slice::<Value>(&wrapped), &ours) {
            (Ok(value), Err(failure)) => {
                assert!(value.get("ready").is_some() || failure.message.contains("nesting depth"));
            }
            (Err(error), Ok(_)) => {
                assert!(has_extension(json) || error.to_string().contains("out of range"));
            }
            _ => {}
        }
        is_accepted(control::unloads_steps_json(json, DEEPEST));
        is_accepted(control::log_changes_json(json, DEEPEST));
        is_accepted(shared_memory::decode_system("r", json, DEEPEST));
        is_accepted(shared_memory::decode_cuda("r", json, DEEPEST));
        is_accepted(control::Overrides::from_json(json, DEEPEST).map(check_paths));
        is_accepted(ours)
    },
};

/// Whether it may have one of the numbers that Python adds to JSON.
fn has_extension(json: &[u8]) -> bool {
    json.windows(3).any(|word| word == b"NaN" || word == b"Inf")
}

pub fn check_paths(overrides: control::Overrides) {
    for (file, _) in overrides.files {
        let path = Path::new("/model").join(file);
        assert!(
            path.starts_with("/model") && !path.components().any(|it| it == Component::ParentDir)
        );
    }
}

/// The body of `infer`: its JSON, a zero byte, and its binary tensors.
pub const INFER: Target = Target {
    name: "infer",
    growth: 256,
    seeds: || {
        owned(&[
            r#"{"id": "7", "inputs": [{"name": "x", "datatype": "INT16", "shape": [1, 1, 2], "data": [[1], [-2]]}],
                "parameters": {"sequence_id": 5, "sequence_start": true, "priority": 1, "a": 0.5}}"#,
            r#"{"inputs": [{"name": "FP32", "datatype": "FP32", "shape": [3], "data": [0.1, 3e38, NaN]},
                {"name": "BYTES", "datatype": "BYTES", "shape": [2], "data": ["é", ""]},
                {"name": "BOOL", "datatype": "BOOL", "shape": [1], "data": true}]}"#,
            r#"{"inputs": [{"name": "UINT8", "datatype": "UINT8", "shape": [1], "parameters":
                {"shared_memory_region": "r", "shared_memory_byte_size": 1, "shared_memory_offset": 0}}],
                "outputs": [{"name": "y", "parameters": {"classification": 2, "binary_data": true}}]}"#,
            concat!(
                r#"{"inputs": [{"name": "BYTES", "datatype": "BYTES", "shape": [2], "parameters": {"binary_data_size": 10}},
                    {"name": "FP64", "datatype": "FP64", "shape": [1], "parameters": {"binary_data_size": 8}}]}"#,
                "\0\x02\0\0\0ab\0\0\0\0abcdefgh"
            ),
            "\0abcdefgh",
        ])
    },
    check: |body| {
        let mut parts = body.splitn(2, |&byte| byte == 0);
        is_accepted(infer(parts.next().unwrap(), parts.next().unwrap_or_default()))
    },
};

fn infer(json: &[u8], mut binary: &[u8]) -> Result<()> {
    if json.is_empty() {
        let (request, _) = http::decode_raw(&BATCHED, Bytes::copy_from_slice(binary))?;
        return request.inputs[0].check_elements("m", binary);
    }
    let (request, _) = http::decode(json, DEEPEST)?;
    check_json(request.parameters_json().as_bytes());
    for signature in [&EVERY_TYPE, &BATCHED] {
        let mut admitted = request.clone();
        if is_accepted(signature.admit(&mut admitted)) {
            assert!(
                admitted
                    .inputs
                    .iter()
                    .map(Tensor::count)
                    .eq(request.inputs.iter().map(Tensor::count))
            );
        }
    }
    for input in request.inputs.iter().filter(|it| request.shared_input(&it.name).is_none()) {
        check_round_trip(match input.data {
            Source::Json(elements) => parse_elements(input.clone().with(elements), json)?,
            Source::Binary(len) => {
                let bytes = binary.split_off(..len).ok_or_else(|| invalid!("too short"))?;
                input.check_elements("m", bytes)?;
                input.clone().with(Bytes::copy_from_slice(bytes))
            }
        });
    }
    Ok(())
}

fn parse_elements(input: Tensor<Elements>, json: &[u8]) -> Result<Tensor<Bytes>> {
    let len = input.parsed_len()?;
    assert!(len <= 4 * json.len());
    let mut bytes = vec![0; len];
    let mut room = bytes.as_mut_slice();
    input.parse_into(&mut room)?;
    assert!(room.is_empty(), "a model would see what the block held before");
    input.check_elements("m", &bytes).unwrap();
    Ok(input.with(bytes.into()))
}

fn check_json(json: &[u8]) {
    http::decode_index(&[br#"{"a":"#, json, b"}"].concat(), 2 * DEEPEST).unwrap();
}

/// A tensor that is sent back as JSON reads as the same.
fn check_round_trip(tensor: Tensor<Bytes>) {
    if let Ok(classes) = classify(tensor.clone(), true, 2, &[]) {
        classes.check_elements("m", &classes.data).unwrap();
    }
    let response = Response { parameters: Vec::new(), outputs: vec![tensor.clone()] };
    let Ok((json, _)) = http::encode(ORIGIN, response, &Format::default()) else {
        return assert!(matches!(
            tensor.datatype,
            DataType::Fp16 | DataType::Bf16 | DataType::Bytes
        ));
    };
    let json = str::from_utf8(&json).unwrap().replacen("outputs", "inputs", 1);
    let input = http::decode(json.as_bytes(), DEEPEST).unwrap().0.inputs.remove(0);
    let Source::Json(elements) = input.data else { panic!("it was sent as JSON") };
    let again = parse_elements(input.with(elements), json.as_bytes()).unwrap();
    // JSON has one NaN and one true.
    assert!(again == tensor || json.contains("NaN") || tensor.datatype == DataType::Bool);
}

/// The body of `generate`.
pub const GENERATE: Target = Target {
    name: "generate",
    growth: 256,
    seeds: || {
        owned(&[
            r#"{"id": "7", "BYTES": "é\u2028", "FP64": [1, 2.5e-300], "BOOL": true, "INT8": [], "a": null}"#,
            r#"{"x": [1, 2, 3, 4], "parameters": {"UINT64": 18446744073709551615, "b": {"c": [1, "d "]}}}"#,
        ])
    },
    check: |json| {
        is_accepted(generate(&BATCHED, json));
        is_accepted(generate(&EVERY_TYPE, json))
    },
};

fn generate(signature: &Signature, json: &[u8]) -> Result<()> {
    let mut request = generate::decode(signature, json, DEEPEST)?;
    check_json(request.parameters_json().as_bytes());
    signature.admit(&mut request)?;
    let outputs = request.inputs.into_iter().map(|input| parse_elements(input, json));
    let response = Response { parameters: Vec::new(), outputs: outputs.collect::<Result<_>>()? };
    response.outputs.iter().cloned().for_each(check_round_trip);
    let event = generate::encode_event(ORIGIN, &Ok(response));
    let line = str::from_utf8(&event).unwrap().strip_suffix("\n\n").unwrap();
    assert!(!line.contains(['\n', '\r', '\u{85}', '\u{2028}', '\u{2029}']));
    check_json(line.strip_prefix("data: ").unwrap().as_bytes());
    Ok(())
}
