//! The framing of gRPC, and the messages inside it.

use std::io::Write;

use bytes::Bytes;
use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use prost::Message;
use tensorferry_protocol::schema::infer_parameter::ParameterChoice;
use tensorferry_protocol::schema::model_infer_request::InferInputTensor;
use tensorferry_protocol::schema::{InferParameter, InferTensorContents, ModelInferRequest};
use tensorferry_protocol::{Result, control, grpc};
use tensorferry_server::read_grpc_body;

use crate::http::{EVERY_TYPE, check_paths};
use crate::{Target, is_accepted};

/// A byte that chooses the encoding and the limit, one for the size of the chunks, and the body.
pub const FRAMING: Target = Target {
    name: "grpc_framing",
    // Deflate expands up to a thousandfold, into a buffer that doubles, and it is read twice.
    growth: 6000,
    seeds: || {
        let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
        let mut deflate = ZlibEncoder::new(Vec::new(), Compression::fast());
        gzip.write_all(&[7; 64]).and(deflate.write_all(&[7; 64])).unwrap();
        vec![
            [vec![0, 2], frame(0, b"first"), frame(0, b""), frame(0, b"third")].concat(),
            [vec![1, 0], frame(1, &gzip.finish().unwrap()), frame(0, b"plain")].concat(),
            [vec![130, 9], frame(1, &deflate.finish().unwrap())].concat(),
        ]
    },
    check: |input| {
        let [choice, chunk_len, body @ ..] = input else { return false };
        let encoding = ["identity", "gzip", "deflate"][usize::from(choice & 127) % 3];
        let limit = if *choice < 128 { 1 << 30 } else { 64 };
        let read = |chunk_len| {
            let (messages, end) = read_grpc_body(encoding, body.chunks(chunk_len), limit);
            (messages, end.map_err(|status| status.code()))
        };
        let whole = read(usize::MAX);
        assert_eq!(read(usize::from(*chunk_len) + 1), whole, "the chunks made a difference");
        let (messages, end) = whole;
        assert!(messages.iter().all(|message| message.len() <= limit));
        if encoding == "identity" {
            let framed: Vec<_> = messages.iter().flat_map(|message| frame(0, message)).collect();
            assert!(body.starts_with(&framed));
            assert_eq!(end.is_ok(), framed.len() == body.len());
        }
        end.is_ok()
    },
};

fn frame(flag: u8, message: &[u8]) -> Vec<u8> {
    [&[flag][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

/// A `ModelInferRequest`, which we measure before prost decodes it.
pub const MESSAGE: Target = Target {
    name: "grpc_message",
    growth: 512,
    seeds: || {
        let input = |datatype: &str, contents| InferInputTensor {
            name: datatype.into(),
            datatype: datatype.into(),
            shape: vec![2],
            contents,
            ..<_>::default()
        };
        let contents = InferTensorContents {
            bool_contents: vec![true, false],
            int_contents: vec![-1, 100],
            uint64_contents: vec![u64::MAX, 0],
            fp32_contents: vec![0.5, 2.0],
            bytes_contents: vec!["a".into(), "".into()],
            ..<_>::default()
        };
        let typed = ["BOOL", "INT8", "UINT64", "FP32", "BYTES"].map(|datatype| ModelInferRequest {
            inputs: vec![input(datatype, Some(contents.clone()))],
            ..<_>::default()
        });
        let parameter = InferParameter { parameter_choice: Some(ParameterChoice::Int64Param(5)) };
        let raw = ModelInferRequest {
            parameters: [("sequence_id".into(), parameter)].into(),
            inputs: vec![input("BYTES", None), input("FP16", None)],
            raw_input_contents: vec!["\x01\0\0\0a\0\0\0\0".into(), "abcd".into()],
            ..<_>::default()
        };
        typed.iter().chain([&raw]).map(Message::encode_to_vec).collect()
    },
    check: |message| {
        let bytes = Bytes::copy_from_slice(message);
        let load = grpc::parse(bytes.clone()).and_then(control::Overrides::from_grpc);
        is_accepted(load.map(|(_, overrides)| check_paths(overrides)));
        is_accepted(infer(bytes))
    },
};

fn infer(bytes: Bytes) -> Result<()> {
    let measured = grpc::typed_size(&bytes, usize::MAX);
    let message: ModelInferRequest = grpc::parse(bytes)?;
    let contents = message.inputs.iter().filter_map(|input| input.contents.as_ref());
    assert_eq!(measured, Ok(contents.map(decoded_size).sum()));
    let (mut request, _) = grpc::decode(message)?;
    EVERY_TYPE.admit(&mut request)?;
    request.inputs.iter().try_for_each(|input| input.check_elements("m", &input.data))
}

fn decoded_size(contents: &InferTensorContents) -> usize {
    size_of_val(&*contents.bool_contents)
        + size_of_val(&*contents.int_contents)
        + size_of_val(&*contents.int64_contents)
        + size_of_val(&*contents.uint_contents)
        + size_of_val(&*contents.uint64_contents)
        + size_of_val(&*contents.fp32_contents)
        + size_of_val(&*contents.fp64_contents)
        + size_of_val(&*contents.bytes_contents)
}
