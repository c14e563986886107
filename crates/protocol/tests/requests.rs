//! Properties of the parsers for requests, with `serde_json` and `prost` as the second opinion.

use bytes::Bytes;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use prost::Message;
use serde_json::{Value, json};
use tensorferry_protocol::config::Config;
use tensorferry_protocol::http::{self, Elements, Format, Source};
use tensorferry_protocol::schema::ModelInferRequest;
use tensorferry_protocol::schema::model_infer_request::InferInputTensor;
use tensorferry_protocol::{
    Code, DataType, Origin, Response, Result, Signature, Tensor, generate, grpc, strings,
};

const DEEPEST: usize = 100;
const ORIGIN: Origin = Origin { model: "m", version: "1", request_id: "\"\n" };

fn signature(datatype: DataType) -> Signature {
    let number = datatype.number();
    let text = format!("input {{ name: 'x' data_type: {number} dims: -1 }}");
    Config::parse("m", &text).unwrap().signature().unwrap()
}

/// All that the server does with a body of JSON.
fn read(body: &[u8], datatype: DataType) -> Result<Vec<u8>> {
    let (mut request, _) = http::decode(body, DEEPEST)?;
    signature(datatype).admit(&mut request)?;
    let input = &request.inputs[0];
    let Source::Json(elements) = input.data else { return Ok(Vec::new()) };
    parse(input.clone().with(elements)).map(|input| input.data.into())
}

fn parse(input: Tensor<Elements>) -> Result<Tensor<Bytes>> {
    let mut bytes = vec![0; input.parsed_len()?];
    input.parse_into(&mut bytes.as_mut_slice())?;
    input.check_elements("m", &bytes).expect("what was parsed fits its shape");
    Ok(input.with(bytes.into()))
}

fn read_generate(body: &[u8], datatype: DataType) -> Result<Vec<Tensor<Bytes>>> {
    generate::decode(&signature(datatype), body, DEEPEST)?.inputs.into_iter().map(parse).collect()
}

fn wire(texts: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let each = texts.iter().map(AsRef::as_ref);
    each.flat_map(|text| [&(text.len() as u32).to_le_bytes(), text].concat()).collect()
}

fn tensors() -> impl Strategy<Value = Tensor<Bytes>> {
    let tensor = |datatype, count, bytes: Vec<u8>| Tensor {
        name: "x".into(),
        datatype,
        shape: vec![count],
        data: Bytes::from(bytes),
    };
    let elements =
        (prop::collection::vec(any::<u64>(), 0..5), prop::collection::vec("(?s).{0,8}", 0..5));
    let in_json =
        DataType::ALL.iter().copied().filter(|it| !matches!(it, DataType::Fp16 | DataType::Bf16));
    (prop::sample::select(in_json.collect::<Vec<_>>()), elements).prop_map(
        move |(datatype, (words, texts))| {
            let Some(size) = datatype.size() else {
                return tensor(datatype, texts.len(), wire(&texts));
            };
            // JSON has one NaN and one true.
            let plain = |word: u64| match datatype {
                DataType::Bool => word & 1,
                DataType::Fp32 if f32::from_bits(word as u32).is_nan() => f32::NAN.to_bits().into(),
                DataType::Fp64 if f64::from_bits(word).is_nan() => f64::NAN.to_bits(),
                _ => word,
            };
            let bytes =
                words.iter().flat_map(|&word| plain(word).to_le_bytes().into_iter().take(size));
            tensor(datatype, words.len(), bytes.collect())
        },
    )
}

fn values() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        (-1e30..1e30).prop_map(Value::from),
        "(?s).{0,6}".prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 20, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec((".{0,3}", inner), 0..4).prop_map(Value::from_iter),
        ]
    })
}

type Edits = Vec<(prop::sample::Index, usize, Vec<u8>)>;

fn edits() -> impl Strategy<Value = Edits> {
    let byte = prop_oneof![prop::sample::select(&b"[]{}\",:\\ -+.e019u\n"[..]), any::<u8>()];
    prop::collection::vec(
        (any::<prop::sample::Index>(), 0..3usize, prop::collection::vec(byte, 0..3)),
        0..3,
    )
}

fn damage(mut bytes: Vec<u8>, edits: Edits) -> Vec<u8> {
    for (at, len, with) in edits {
        let at = at.index(bytes.len() + 1);
        bytes.splice(at..bytes.len().min(at + len), with);
    }
    bytes
}

/// A response's JSON, turned into a request for the same tensor.
fn as_request(tensor: &Tensor<Bytes>) -> Vec<u8> {
    let response = Response { parameters: Vec::new(), outputs: vec![tensor.clone()] };
    let (json, _) = http::encode(ORIGIN, response, &Format::default()).unwrap();
    str::from_utf8(&json).unwrap().replacen("outputs", "inputs", 1).into()
}

fn as_generate_request(tensor: &Tensor<Bytes>) -> Bytes {
    let response = Response { parameters: Vec::new(), outputs: vec![tensor.clone()] };
    generate::encode(ORIGIN, &response).unwrap()
}

/// Whether a word is read as serde's grammar and the standard library's rounding would have it.
fn is_read_as_fp32(word: &str) -> bool {
    let body =
        format!(r#"{{"inputs":[{{"name":"x","datatype":"FP32","shape":[1],"data":[{word}]}}]}}"#);
    let input = http::decode(body.as_bytes(), DEEPEST).unwrap().0.inputs.remove(0);
    let Source::Json(elements) = input.data else { unreachable!() };
    let expected = serde_json::from_str::<f64>(word).map(|_| word.parse::<f32>().unwrap());
    parse(input.with(elements)).ok().map(|it| it.data.to_vec())
        == expected.ok().filter(|it| it.is_finite()).map(|it| it.to_le_bytes().to_vec())
}

#[test]
fn every_short_word_is_a_float_exactly_if_json_says_so() {
    let mut words = vec![String::new()];
    for _ in 0..5 {
        let longer = |word| "-+.eE019".chars().map(move |next| format!("{word}{next}"));
        words = words.into_iter().flat_map(longer).collect();
        words.iter().for_each(|word| assert!(is_read_as_fp32(word), "{word}"));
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
    fn json_is_taken_exactly_when_serde_takes_it(value in values(), edits in edits()) {
        let body = [br#"{"inputs":[],"other":"#, &damage(value.to_string().into(), edits)[..], b"}"].concat();
        let theirs = serde_json::from_slice::<Value>(&body).map_err(|error| error.to_string());
        // We look at a number's size only when we know its type.
        prop_assume!(!theirs.as_ref().is_err_and(|error| error.contains("out of range")));
        prop_assert_eq!(http::decode(&body, DEEPEST).is_ok(), theirs.is_ok(), "{}", String::from_utf8_lossy(&body));
    }

    #[test]
    fn elements_survive_json_bit_for_bit(tensor in tensors()) {
        prop_assert_eq!(read(&as_request(&tensor), tensor.datatype).unwrap(), &tensor.data[..]);
        prop_assert_eq!(read_generate(&as_generate_request(&tensor), tensor.datatype).unwrap(), [tensor]);
    }

    #[test]
    fn a_float_near_halfway_between_two_is_rounded_once(bits in 0..f32::MAX.to_bits(), digits in 0..120usize) {
        let halfway = f64::midpoint(f32::from_bits(bits).into(), f32::from_bits(bits + 1).into());
        for word in [format!("{halfway:.digits$e}"), format!("-{halfway:.digits$}")] {
            prop_assert!(is_read_as_fp32(&word), "{}", word);
        }
    }

    #[test]
    fn an_event_is_one_line_of_json_whatever_its_text(text in "(?s).*") {
        let failure = Code::Internal.because(&text);
        let event = generate::encode_event(ORIGIN, &Err(failure));
        let line = str::from_utf8(&event).unwrap().strip_suffix("\n\n").unwrap();
        prop_assert!(!line.contains(['\r', '\n']));
        prop_assert_eq!(serde_json::from_str::<Value>(&line["data: ".len()..]).unwrap(), json!({ "error": text }));
    }

    #[test]
    fn damaged_json_is_refused_as_the_clients_fault_or_fits(tensor in tensors(), edits in edits()) {
        let outcome = read(&damage(as_request(&tensor), edits.clone()), tensor.datatype);
        prop_assert!(outcome.err().is_none_or(|it| it.code == Code::InvalidArgument));
        let body = damage(as_generate_request(&tensor).into(), edits);
        let outcome = read_generate(&body, tensor.datatype);
        prop_assert!(outcome.err().is_none_or(|it| it.code == Code::InvalidArgument));
    }

    #[test]
    fn strings_are_accepted_only_if_they_are_all_of_the_bytes(
        texts in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..4), 0..4),
        edits in edits(),
    ) {
        let bytes = damage(wire(&texts), edits.clone());
        match strings("x", &bytes).collect::<Result<Vec<_>>>() {
            Ok(found) => prop_assert_eq!(wire(&found), bytes),
            Err(_) => prop_assert!(!edits.is_empty()),
        }
    }

    #[test]
    fn a_grpc_request_that_is_admitted_has_the_bytes_of_its_shape(
        tensor in tensors(),
        other_len in prop::option::of(any::<i64>()),
        edits in edits(),
    ) {
        let input = InferInputTensor {
            name: "x".into(),
            datatype: tensor.datatype.name().into(),
            shape: vec![other_len.unwrap_or(tensor.count() as i64)],
            ..<_>::default()
        };
        let message = ModelInferRequest { inputs: vec![input], raw_input_contents: vec![tensor.data.clone()], ..<_>::default() };
        let intact = other_len.is_none() && edits.is_empty();
        let admitted = grpc::parse(damage(message.encode_to_vec(), edits).into()).and_then(grpc::decode).and_then(|(mut request, _)| {
            signature(tensor.datatype).admit(&mut request)?;
            let input = request.inputs.remove(0);
            input.check_elements("m", &input.data).map(|()| input)
        });
        match admitted {
            Ok(input) if intact => prop_assert_eq!(input, tensor),
            Ok(input) => prop_assert!(input.data.len() >= input.shape[0] * input.datatype.size().unwrap_or(4)),
            Err(_) => prop_assert!(!intact),
        }
    }
}
