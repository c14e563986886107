//! A named tensor, and whether some bytes are its elements.

use std::fmt::Display;
use std::iter;

use bytes::BufMut;
use serde::{Deserialize, Serialize};

use crate::types::MOST_ITEMS;
use crate::{DataType, Result, invalid};

/// An input or an output. `D` holds its elements, or says where they are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs)]
pub struct Tensor<D> {
    pub name: String,
    pub datatype: DataType,
    pub shape: Vec<usize>,
    pub data: D,
}

impl<D> Tensor<D> {
    /// An input as a client described it. Its size in bytes is known to fit an `isize`.
    pub fn input(name: String, datatype: &str, shape: &[i64], data: D) -> Result<Self> {
        let datatype = DataType::of_input(&name, datatype)?;
        if shape.len() > MOST_ITEMS {
            return Err(invalid!("input '{name}' has {} dimensions", shape.len()));
        }
        if shape.iter().any(|&len| len < 0) {
            return Err(invalid!("input '{name}' has a negative size in shape {}", show(shape)));
        }
        // NumPy refuses huge dimensions even beside a zero.
        let item = datatype.size().unwrap_or(size_of::<usize>()) as i64;
        if shape.iter().try_fold(item, |bytes, &len| bytes.checked_mul(len.max(1))).is_none() {
            return Err(invalid!("the size of input '{name}' overflows: shape {}", show(shape)));
        }
        Ok(Self { name, datatype, shape: shape.iter().map(|&len| len as usize).collect(), data })
    }

    /// The same description with other data.
    pub fn with<T>(self, data: T) -> Tensor<T> {
        Tensor { name: self.name, datatype: self.datatype, shape: self.shape, data }
    }

    /// The same description with its data converted.
    pub fn try_map<T, E>(self, convert: impl FnOnce(D) -> Result<T, E>) -> Result<Tensor<T>, E> {
        let Self { name, datatype, shape, data } = self;
        Ok(Tensor { name, datatype, shape, data: convert(data)? })
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape.iter().fold(1, |count, &len| count.saturating_mul(len))
    }

    /// Whether `len` bytes can be the elements of this input.
    pub fn check_len(&self, model: &str, len: usize) -> Result<()> {
        let least = self.count().saturating_mul(self.datatype.size().unwrap_or(PREFIX));
        let bound = match self.datatype.size() {
            Some(_) if len != least => "",
            None if len < least => "at least ",
            _ => return Ok(()),
        };
        Err(invalid!(
            "input byte size mismatch for input '{}' for model '{model}'. \
             Expected {bound}{least}, got {len}",
            self.name
        ))
    }

    /// Whether `bytes` are the elements of this input.
    pub fn check_elements(&self, model: &str, bytes: &[u8]) -> Result<()> {
        self.check_len(model, bytes.len())?;
        if self.datatype != DataType::Bytes {
            return Ok(());
        }
        let (name, expected) = (&self.name, self.count());
        match strings(name, bytes).try_fold(0, |count, it| it.map(|_| count + 1))? {
            count if count == expected => Ok(()),
            count => Err(invalid!(
                "expected {expected} string elements for inference input '{name}', got {count}"
            )),
        }
    }
}

/// Each element of a `BYTES` tensor follows its length.
const PREFIX: usize = size_of::<u32>();

/// The elements of the `BYTES` tensor `name`. It ends after the first error.
pub fn strings<'a>(name: &str, mut bytes: &'a [u8]) -> impl Iterator<Item = Result<&'a [u8]>> {
    iter::from_fn(move || {
        let all = Some(std::mem::take(&mut bytes)).filter(|all| !all.is_empty())?;
        let Some((len, rest)) = all.split_first_chunk::<PREFIX>() else {
            return Some(Err(invalid!("incomplete string length for inference input '{name}'")));
        };
        let len = u32::from_le_bytes(*len) as usize;
        let Some((element, rest)) = rest.split_at_checked(len) else {
            return Some(Err(invalid!(
                "incomplete string data for inference input '{name}', expecting string of length \
                 {len} but only {} bytes available",
                rest.len()
            )));
        };
        bytes = rest;
        Some(Ok(element))
    })
}

pub(crate) fn push_string(bytes: &mut (impl BufMut + ?Sized), element: &[u8]) -> Result<()> {
    let len = u32::try_from(element.len()).map_err(|_| invalid!("a string is over 4 GiB long"))?;
    bytes.put_u32_le(len);
    bytes.put_slice(element);
    Ok(())
}

/// A shape as Triton prints it.
pub(crate) fn show(shape: &[impl Display]) -> String {
    format!("[{}]", shape.iter().map(ToString::to_string).collect::<Vec<_>>().join(","))
}
