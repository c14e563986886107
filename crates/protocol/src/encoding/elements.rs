//! A tensor's elements, between JSON and their bytes.

use bytes::BufMut;

use crate::types::json::{Reader, Scalar, Writer};
use crate::types::tensor::{push_string, show};
use crate::{DataType, Result, Tensor, invalid, strings};

/// Elements that are still JSON: one value, or arrays of them nested in any way.
#[derive(Clone, Copy, Debug)]
pub struct Elements<'a>(pub(crate) Reader<'a>);

/// Appends one element, or returns `None` if the value is not of the type.
type Push<B> = fn(&Scalar, &mut B) -> Option<()>;

fn pusher<B: BufMut>(datatype: DataType) -> Option<Push<B>> {
    macro_rules! number {
        ($type:ty, $fits:expr) => {
            |scalar, bytes| {
                let Scalar::Number(text) = scalar else { return None };
                let value = text.parse::<$type>().ok().filter(|&value| $fits(text, value))?;
                bytes.put_slice(&value.to_le_bytes());
                Some(())
            }
        };
        ($type:ty) => {
            number!($type, |_, _| true)
        };
    }
    // A number too large for the type parses as infinity.
    macro_rules! float {
        ($type:ty) => {
            number!($type, |text: &str, it: $type| !it.is_infinite() || text.contains('I'))
        };
    }
    Some(match datatype {
        DataType::UInt8 => number!(u8),
        DataType::UInt16 => number!(u16),
        DataType::UInt32 => number!(u32),
        DataType::UInt64 => number!(u64),
        DataType::Int8 => number!(i8),
        DataType::Int16 => number!(i16),
        DataType::Int32 => number!(i32),
        DataType::Int64 => number!(i64),
        DataType::Fp32 => float!(f32),
        DataType::Fp64 => float!(f64),
        DataType::Bool => |scalar, bytes| {
            let Scalar::Bool(value) = scalar else { return None };
            bytes.put_u8(u8::from(*value));
            Some(())
        },
        DataType::Bytes => |scalar, bytes| {
            let Scalar::Text(text) = scalar else { return None };
            push_string(bytes, text.as_bytes()).ok()
        },
        DataType::Fp16 | DataType::Bf16 => return None,
    })
}

/// `leaf` reads each value that is no array.
fn each_leaf(reader: &mut Reader, leaf: &mut impl FnMut(&mut Reader) -> Result<()>) -> Result<()> {
    match reader.peek() {
        Some(b'[') => reader.array(|reader| match reader.peek() {
            Some(b'[') => each_leaf(reader, leaf),
            _ => leaf(reader),
        }),
        _ => leaf(reader),
    }
}

impl Tensor<Elements<'_>> {
    /// The size of the parsed elements. It is at most four times that of the JSON, whatever the
    /// shape claims.
    pub fn parsed_len(&self) -> Result<usize> {
        self.pusher::<Vec<u8>>()?;
        match self.datatype.size() {
            // An element takes a digit and a comma at least.
            Some(size) if self.count() <= self.data.0.remaining() / 2 => Ok(self.count() * size),
            size => {
                let mut len = 0;
                self.each_element(|reader| {
                    let scalar = reader.scalar().ok()?;
                    let text = if let Scalar::Text(text) = scalar { text.len() } else { 0 };
                    len += size.unwrap_or(size_of::<u32>() + text);
                    Some(())
                })?;
                Ok(len)
            }
        }
    }

    /// Writes the elements to `bytes`, which has room for [`Self::parsed_len`].
    pub fn parse_into(&self, bytes: &mut impl BufMut) -> Result<()> {
        let (push, is_fp32) = (self.pusher()?, self.datatype == DataType::Fp32);
        self.each_element(|reader| {
            if is_fp32 && let Some(value) = reader.finite_f32() {
                bytes.put_f32_le(value);
                return Some(());
            }
            push(&reader.scalar().ok()?, bytes)
        })
    }

    fn pusher<B: BufMut>(&self) -> Result<Push<B>> {
        let Self { name, datatype, .. } = self;
        pusher(*datatype).ok_or_else(|| {
            invalid!(
                "receiving {datatype} data via JSON is not supported. Please use the binary data \
                 format for input {name}"
            )
        })
    }

    /// Has `take` read as many values as the shape has, or fails. It returns `None` for a wrong one.
    fn each_element(&self, mut take: impl FnMut(&mut Reader) -> Option<()>) -> Result<()> {
        let (name, datatype, expected) = (&self.name, self.datatype, self.count());
        let mismatch = |found: &str| {
            invalid!(
                "Shape does not match true shape of 'data' field: input '{name}' has {found} the \
                 {expected} elements of shape {}",
                show(&self.shape)
            )
        };
        let (mut reader, mut count) = (self.data.0, 0);
        each_leaf(&mut reader, &mut |reader| {
            let mut before = *reader;
            if count < expected && take(reader).is_some() {
                count += 1;
                return Ok(());
            }
            let found = match before.scalar()? {
                _ if count == expected => return Err(mismatch("more than")),
                Scalar::Null => "null",
                Scalar::Bool(_) => "a bool",
                Scalar::Text(_) => "a string",
                Scalar::Number(text) => text,
            };
            Err(invalid!(
                "element {count} of input '{name}' is {found:.40}, which is no {datatype}"
            ))
        })?;
        if count == expected { Ok(()) } else { Err(mismatch(&format!("{count} of"))) }
    }
}

/// Writes an output's elements one after another, with no brackets.
pub fn write(writer: &mut Writer, output: &Tensor<impl AsRef<[u8]>>) -> Result<()> {
    let (name, bytes) = (&output.name, output.data.as_ref());
    macro_rules! each {
        ($type:ty, $write:ident) => {
            for element in bytes.as_chunks().0 {
                writer.$write(<$type>::from_le_bytes(*element).into());
            }
        };
        ($type:ty) => {
            for element in bytes.as_chunks().0 {
                writer.value(<$type>::from_le_bytes(*element));
            }
        };
    }
    // Growing a large buffer again and again would take as long as writing it.
    writer.0.reserve(bytes.len() * if output.datatype == DataType::Fp32 { 5 } else { 1 });
    match output.datatype {
        DataType::Bool => bytes.iter().for_each(|&byte| writer.value(byte != 0)),
        DataType::UInt8 => each!(u8),
        DataType::UInt16 => each!(u16),
        DataType::UInt32 => each!(u32),
        DataType::UInt64 => each!(u64),
        DataType::Int8 => each!(i8),
        DataType::Int16 => each!(i16),
        DataType::Int32 => each!(i32),
        DataType::Int64 => each!(i64),
        DataType::Fp32 => each!(f32, float),
        DataType::Fp64 => each!(f64, float),
        DataType::Bytes => {
            for element in strings(name, bytes) {
                writer.value(str::from_utf8(element?).map_err(|error| {
                    invalid!(
                        "output {name} is not UTF-8 ({error}), so JSON cannot hold it. Please use \
                         the binary data format"
                    )
                })?);
            }
        }
        datatype @ (DataType::Fp16 | DataType::Bf16) => {
            return Err(invalid!(
                "sending {datatype} data via JSON is not supported. Please use the binary data \
                 format for output {name}"
            ));
        }
    }
    Ok(())
}
