//! What a protobuf message would take in memory, learnt before it is decoded. Two bytes of it can
//! become thirty-two.

use bytes::Bytes;
use prost::DecodeError;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use crate::types::MOST_ITEMS;
use crate::{Failure, Result, invalid};

// Field numbers, from grpc_service.proto.
const INPUTS: u32 = 5;
const OUTPUTS: u32 = 6;
const SHAPE: u32 = 3;
const CONTENTS: u32 = 5;
const FP32_CONTENTS: u32 = 6;
const FP64_CONTENTS: u32 = 7;
const BYTES_CONTENTS: u32 = 8;

/// The size of a decoded element of `InferTensorContents`, by field number.
const ELEMENT_SIZES: [usize; 9] = [0, 1, 4, 8, 4, 8, 4, 8, size_of::<Bytes>()];

/// Inputs, outputs and parameters may each be [`MOST_ITEMS`], with fields of their own.
const MOST_FIELDS: usize = 16 * MOST_ITEMS;

pub fn malformed(error: DecodeError) -> Failure {
    invalid!("the request is malformed: {error}")
}

/// Gives `visit` each field's number and, if it has a length, its bytes.
fn each_field(
    mut message: &[u8],
    mut visit: impl FnMut(u32, Option<&[u8]>) -> Result<()>,
) -> Result<()> {
    while !message.is_empty() {
        let (tag, wire_type) = decode_key(&mut message).map_err(malformed)?;
        let mut value = message;
        skip_field(wire_type, tag, &mut message, DecodeContext::default()).map_err(malformed)?;
        let mut bytes = None;
        if wire_type == WireType::LengthDelimited {
            let len = decode_varint(&mut value).map_err(malformed)?;
            bytes = value.get(..len as usize);
        }
        visit(tag, bytes)?;
    }
    Ok(())
}

/// Where the first field with this number begins, if that is in `start`, which may be cut short.
pub fn offset_of(start: &[u8], field: u32) -> Option<usize> {
    let mut rest = start;
    loop {
        let offset = start.len() - rest.len();
        let (tag, wire_type) = decode_key(&mut rest).ok()?;
        if tag == field {
            return Some(offset);
        }
        skip_field(wire_type, tag, &mut rest, DecodeContext::default()).ok()?;
    }
}

/// How many integers a field has, packed or not.
fn integers(packed: Option<&[u8]>) -> usize {
    packed.map_or(1, |bytes| bytes.iter().filter(|&&byte| byte < 0x80).count())
}

/// Refuses a message with very many fields of its own.
pub fn check(message: &[u8]) -> Result<()> {
    let mut fields = 0;
    each_field(message, |_, _| count(&mut fields, 1, MOST_ITEMS))
}

/// The bytes that the typed contents of a `ModelInferRequest` would take. It refuses more than
/// `limit`, and tensors with very many fields.
pub fn typed_size(message: &[u8], limit: usize) -> Result<usize> {
    let (mut fields, mut size) = (0, 0usize);
    let mut elements = |tag, bytes: Option<&[u8]>| {
        let each = ELEMENT_SIZES.get(tag as usize).copied().unwrap_or(0);
        size += match tag {
            FP32_CONTENTS | FP64_CONTENTS => bytes.map_or(each, <[u8]>::len),
            BYTES_CONTENTS => each,
            _ => each * integers(bytes),
        };
        if size <= limit {
            return Ok(());
        }
        Err(invalid!(
            "the request's typed contents would take more than the limit of {limit} bytes; send \
             raw_input_contents, or raise --grpc-max-input-size"
        ))
    };
    each_field(message, |side, tensor| match (side, tensor) {
        (INPUTS | OUTPUTS, Some(tensor)) => each_field(tensor, |tag, bytes| match (side, tag) {
            (INPUTS, CONTENTS) => each_field(bytes.unwrap_or_default(), &mut elements),
            (INPUTS, SHAPE) => count(&mut fields, integers(bytes), MOST_FIELDS),
            _ => count(&mut fields, 1, MOST_FIELDS),
        }),
        _ => Ok(()),
    })?;
    Ok(size)
}

fn count(fields: &mut usize, more: usize, most: usize) -> Result<()> {
    *fields += more;
    if *fields > most { Err(invalid!("a request may have at most {most} fields")) } else { Ok(()) }
}
