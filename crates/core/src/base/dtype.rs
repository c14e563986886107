//! Element types.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

macro_rules! dtypes {
    ($($variant:ident $name:literal $code:literal $bits:literal $lanes:literal,)*) => {
        /// The type of a tensor's elements, in native byte order.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl DType {
            /// Every element type.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name that NumPy and torch use.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// DLPack's type code, bits and lanes.
            #[doc(hidden)]
            pub const fn to_dlpack(self) -> (u8, u8, u16) {
                match self { $(Self::$variant => ($code, $bits, $lanes),)* }
            }

            /// The inverse of [`Self::to_dlpack`].
            #[doc(hidden)]
            pub const fn from_dlpack(code: u8, bits: u8, lanes: u16) -> Option<Self> {
                match (code, bits, lanes) {
                    $(($code, $bits, $lanes) => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

dtypes! {
    Bool "bool" 6 8 1,
    Int8 "int8" 0 8 1,
    Int16 "int16" 0 16 1,
    Int32 "int32" 0 32 1,
    Int64 "int64" 0 64 1,
    UInt8 "uint8" 1 8 1,
    UInt16 "uint16" 1 16 1,
    UInt32 "uint32" 1 32 1,
    UInt64 "uint64" 1 64 1,
    Float16 "float16" 2 16 1,
    Float32 "float32" 2 32 1,
    Float64 "float64" 2 64 1,
    BFloat16 "bfloat16" 4 16 1,
    Complex32 "complex32" 5 32 1,
    Complex64 "complex64" 5 64 1,
    Complex128 "complex128" 5 128 1,
    Float8E3M4 "float8_e3m4" 7 8 1,
    Float8E4M3 "float8_e4m3" 8 8 1,
    Float8E4M3B11Fnuz "float8_e4m3b11fnuz" 9 8 1,
    Float8E4M3Fn "float8_e4m3fn" 10 8 1,
    Float8E4M3Fnuz "float8_e4m3fnuz" 11 8 1,
    Float8E5M2 "float8_e5m2" 12 8 1,
    Float8E5M2Fnuz "float8_e5m2fnuz" 13 8 1,
    Float8E8M0Fnu "float8_e8m0fnu" 14 8 1,
    Float4E2M1FnX2 "float4_e2m1fn_x2" 17 4 2,
}

impl DType {
    /// Bytes in one element.
    pub const fn size(self) -> usize {
        let (_, bits, lanes) = self.to_dlpack();
        bits as usize * lanes as usize / 8
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL.iter().copied().find(|dtype| dtype.name() == name).ok_or_else(|| {
            let known: Vec<_> = Self::ALL.iter().map(|dtype| dtype.name()).collect();
            Error::Invalid(format!("unknown dtype {name:?}; use one of {}", known.join(", ")))
        })
    }
}

/// A Rust type that a tensor's elements can be read as.
pub trait Element: sealed::Sealed + Copy + Default + Send + Sync + 'static {
    /// The matching element type.
    const DTYPE: DType;
}

mod sealed {
    /// Unsafe code relies on an element having its dtype's size and no invalid bit pattern.
    pub trait Sealed {}
}

macro_rules! elements {
    ($($type:ty: $variant:ident),*) => {
        $(impl sealed::Sealed for $type {})*
        $(impl Element for $type { const DTYPE: DType = DType::$variant; })*
    };
}

elements!(i8: Int8, i16: Int16, i32: Int32, i64: Int64, f32: Float32, f64: Float64);
elements!(u8: UInt8, u16: UInt16, u32: UInt32, u64: UInt64);
