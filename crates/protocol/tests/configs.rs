//! config.pbtxt as people write it, and as they get it wrong.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tensorferry_protocol::config::{Config, Remark};

const CLEAN: &str = r#"name: "m"
backend: "python"
max_batch_size: 4
input: { name: "a [#" data_type: TYPE_FP32 dims: 2 dims: -1 optional: true }
input: { name: "b" data_type: TYPE_STRING dims: 1 }
parameters: { key: "k" value: { string_value: "x [y] # \"z [" } }
"#;

fn check(text: &str) -> Result<String, Remark> {
    let mut config = Config::parse("m", text)?;
    config.choose_backend(|file| file == "model.py")?;
    config.signature().map(|_| config.json())
}

#[test]
fn every_way_to_write_a_config_gives_the_same_one() {
    let usual = r#"
        # It's "quoted" [
        name: 'm'; max_batch_size: 0x4,
        input # here
        [
          { name: "a" " [#", data_type: 11, dims: [ 2, -1 ], optional: True },
          < name: "b" data_type: TYPE_STRING dims: [1] >
        ]
        parameters [{ key: "k", value { string_value: 'x [y] # "z [' } }] # the end"#;
    let saved = [
        usual.into(),
        format!("\u{feff}{usual}"),
        usual.replace('\n', "\r\n"),
        usual.replace('\n', "\r"),
        usual.replace("the end", &String::from_utf8_lossy(b"caf\xe9")),
        usual.replace("  ", "\t"),
        format!("backend: \"Python\" {usual}"),
        usual.replace("  ", "\u{a0}"),
    ];
    for text in saved {
        assert_eq!(check(&text), Ok(check(CLEAN).unwrap()), "{text}");
    }
    assert!(check(CLEAN).unwrap().contains(r#""x [y] # \"z [""#));
}

#[test]
fn a_parameter_may_be_any_text() {
    for (written, meant) in [
        (r"a\ud83d\uDE00\u00e9\u00e9", "a😀éé"),
        (r"\\ud83d\\ude00\\\ud83d\ude00", r"\ud83d\ude00\😀"),
        ("${unfilled} {{ “–\u{200b}” }}", "${unfilled} {{ “–\u{200b}” }}"),
    ] {
        let text = format!(r#"parameters {{ key: "k" value {{ string_value: "{written}" }} }}"#);
        assert_eq!(Config::parse("m", &text).unwrap().parameter("k"), Some(meant));
    }
}

#[test]
fn a_backend_a_platform_or_a_file_implies_the_others() {
    let cases = [
        ("", "", "python  model.py"),
        ("", "model.onnx model.py", "python  model.py"),
        ("", "model.onnx model.pt", "onnxruntime onnxruntime_onnx model.onnx"),
        ("", "model.pt2", "pytorch torch_aoti model.pt2"),
        (
            "backend: 'python' platform: 'pytorch_libtorch'",
            "model.pt",
            "python pytorch_libtorch model.py",
        ),
        ("platform: 'pytorch_libtorch'", "model.py model.pt", "pytorch pytorch_libtorch model.pt"),
        ("platform: 'torch_aoti'", "model.pt model.pt2", "pytorch torch_aoti model.pt2"),
        (
            "backend: 'PyTorch' runtime: 'model.py'",
            "model.py model.pt",
            "pytorch pytorch_libtorch model.py",
        ),
        ("backend: 'tensorflow'", "", "tensorflow tensorflow_savedmodel model.savedmodel"),
        ("default_model_filename: 'a.ONNX'", "model.py", "onnxruntime onnxruntime_onnx a.ONNX"),
        ("backend: 'pytorch' default_model_filename: 'a.ts'", "", "pytorch pytorch_libtorch a.ts"),
        ("backend: 'mine'", "model.onnx", "mine  "),
    ];
    for (text, files, expected) in cases {
        let mut config = Config::parse("m", text).unwrap();
        config.choose_backend(|file| files.split(' ').any(|it| it == file)).unwrap();
        let it = config.settings;
        assert_eq!(
            [it.backend, it.platform, it.default_model_filename].join(" "),
            expected,
            "{text}"
        );
    }
}

#[test]
fn an_error_gives_its_line_and_cause() {
    let port = |fields: &str| format!("output [\n{{ name: \"y\" {fields} }}]");
    let cases = [
        ("\nmax_batch: 1".into(), 2, "'max_batch' not found"),
        ("max_batch_size: \"8\"".into(), 1, "expected an integer"),
        ("input [\n{ name: \"x }]".into(), 2, "string"),
        ("input [\n{ name: \"x\"\n".into(), 2, "end of input"),
        ("# platform\nplatform: \"caffe2\"".into(), 2, "'caffe2' is not supported"),
        (String::from_utf8_lossy(b"\nname: \"caf\xe9\"").into(), 2, "not UTF-8"),
        (String::from_utf8_lossy(b"\xff\xfen\0a\0").into(), 1, "not UTF-8"),
        ("\nname: “m”".into(), 2, "U+201C (“) is no quote here; use \" (column 7 of `name: “m”`)"),
        ("name: \"m”".into(), 1, "U+201D"),
        ("input [{ dims: [–1] }]".into(), 1, "U+2013 (–) is no minus sign here; use - (column 17"),
        ("max_\u{200b}batch_size: 1".into(), 1, "U+200B is invisible; delete it (column 5"),
        (port("").replace('y', "y\u{200b}"), 2, "U+200B is invisible"),
        ("\nmax_batch_size: ${size}".into(), 2, "template"),
        ("output { name: \"${name}\" }".into(), 1, "template"),
        ("max_batch_size: {{ size }}".into(), 1, "template"),
        ("max_batch_size = 1".into(), 1, "U+003D (=) is not allowed here (column 16"),
        ("max_batch_size 1 2".into(), 1, "(in `max_batch_size 1 2`)"),
        ("\nmax_batch_size: -1".into(), 2, "negative"),
        ("instance_group {\ncount: 999 }".into(), 2, "from 1 to 256"),
        ("instance_group { kind: KIND_CPU\ngpus: 0 }".into(), 2, "cannot have gpus"),
        ("dynamic_batching {\npreferred_batch_size: 2 }".into(), 2, "max_batch_size"),
        (port("data_type: FP32"), 2, "'FP32' was not found"),
        (port("dims: 1"), 2, "must specify 'data_type'"),
        (port("data_type: TYPE_FP32"), 2, "must specify 'dims'"),
        (port("data_type: TYPE_FP32 dims: 0"), 2, "1 or more"),
        (port("data_type: TYPE_FP32 dims: [4294967296, 4294967296]"), 2, "overflows"),
        (
            port("data_type: TYPE_FP32 dims: [4, -1] reshape { shape: [-1, 4] }"),
            2,
            "different size",
        ),
        (port("data_type: TYPE_FP32 dims: 1 }\n,{ name: \"y\""), 3, "declared twice"),
    ];
    for (text, line, cause) in cases {
        let error = check(&text).unwrap_err();
        assert!(error.line == Some(line) && error.cause.contains(cause), "{text}: {error:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_config_is_taken_or_refused_on_one_of_its_lines(
        edits in prop::collection::vec((0..CLEAN.len(), 0..4usize, "[\\[\\]{}<>:,#\"'\\\\\n 0-9aéu“$-]{0,3}"), 1..4),
    ) {
        let mut text = CLEAN.to_owned();
        for (at, len, with) in edits {
            text.replace_range(text.floor_char_boundary(at)..text.floor_char_boundary(at + len), &with);
        }
        if let Err(Remark { line: Some(line), .. }) = check(&text) {
            prop_assert!((1..=text.split('\n').count()).contains(&line));
        }
    }
}
