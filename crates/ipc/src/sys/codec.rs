//! The encoding of what is written into blocks, and the error for bytes that make no sense.

use std::fmt::Display;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tensorferry_core::{Error, Result};

pub type Bytes = SmallVec<[u8; 128]>;

pub fn corrupt(what: impl Display) -> Error {
    Error::Arena(format!("the arena's bookkeeping was overwritten: {what}"))
}

/// Where postcard writes. Most of its pieces are one byte, too short to be worth a `memcpy`.
struct Appender<'a>(&'a mut Bytes);

impl postcard::ser_flavors::Flavor for Appender<'_> {
    type Output = ();

    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.0.push(byte);
        Ok(())
    }

    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        match bytes {
            &[byte] => self.0.push(byte),
            _ => self.0.extend_from_slice(bytes),
        }
        Ok(())
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}

pub fn encode(bytes: &mut Bytes, value: &impl Serialize) {
    postcard::serialize_with_flavor(value, Appender(bytes))
        .expect("our own types always serialise into memory");
}

/// Reads what was written as a slice.
pub fn decode_all<T: DeserializeOwned>(bytes: &mut &[u8], mut keep: impl FnMut(T)) -> Result<()> {
    (0..decode::<usize>(bytes)?).try_for_each(|_| decode(bytes).map(&mut keep))
}

#[inline(always)]
pub fn decode<'a, T: Deserialize<'a>>(bytes: &mut &'a [u8]) -> Result<T, Error> {
    let (value, rest) = postcard::take_from_bytes(bytes).map_err(corrupt)?;
    *bytes = rest;
    Ok(value)
}
