//! The element types of the protocol.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Result, invalid};

macro_rules! datatypes {
    ($($variant:ident $name:literal $size:expr,)*) => {
        /// The type of a tensor's elements, little-endian on the wire.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum DataType {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl DataType {
            /// Every type, in the order of their numbers.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name in requests and responses.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// Bytes in one element. Those of `BYTES` each have their own length.
            pub const fn size(self) -> Option<usize> {
                match self { $(Self::$variant => $size,)* }
            }
        }
    };
}

datatypes! {
    Bool "BOOL" Some(1),
    UInt8 "UINT8" Some(1),
    UInt16 "UINT16" Some(2),
    UInt32 "UINT32" Some(4),
    UInt64 "UINT64" Some(8),
    Int8 "INT8" Some(1),
    Int16 "INT16" Some(2),
    Int32 "INT32" Some(4),
    Int64 "INT64" Some(8),
    Fp16 "FP16" Some(2),
    Fp32 "FP32" Some(4),
    Fp64 "FP64" Some(8),
    Bytes "BYTES" None,
    Bf16 "BF16" Some(2),
}

impl DataType {
    /// The type's number in a model's config and in `triton_python_backend_utils`.
    pub fn number(self) -> i32 {
        self as i32 + 1
    }

    /// The inverse of [`Self::number`].
    pub fn from_number(number: i32) -> Option<Self> {
        Self::ALL.iter().copied().find(|it| it.number() == number)
    }

    pub(crate) fn of_input(input: &str, name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|it| it.name() == name).ok_or_else(|| {
            let known: Vec<_> = Self::ALL.iter().map(|it| it.name()).collect();
            invalid!("invalid datatype for input {input}: '{name}' is none of {}", known.join(", "))
        })
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
