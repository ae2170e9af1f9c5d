//! Element types.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::float8::Float8;

/// The type of a tensor's elements. It displays as NumPy names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the variants are the types' usual names")]
pub enum DType {
    Bool,
    U8,
    U16,
    U32,
    U64,
    I8,
    I16,
    I32,
    I64,
    F16,
    BF16,
    F32,
    F64,
    F8E4M3FN,
    F8E4M3FNUZ,
    F8E5M2,
    F8E5M2FNUZ,
}

/// Each type with its NumPy name and its size in bytes, in the order of the variants.
const FACTS: [(DType, &str, usize); 17] = [
    (DType::Bool, "bool", 1),
    (DType::U8, "uint8", 1),
    (DType::U16, "uint16", 2),
    (DType::U32, "uint32", 4),
    (DType::U64, "uint64", 8),
    (DType::I8, "int8", 1),
    (DType::I16, "int16", 2),
    (DType::I32, "int32", 4),
    (DType::I64, "int64", 8),
    (DType::F16, "float16", 2),
    (DType::BF16, "bfloat16", 2),
    (DType::F32, "float32", 4),
    (DType::F64, "float64", 8),
    (DType::F8E4M3FN, "float8_e4m3fn", 1),
    (DType::F8E4M3FNUZ, "float8_e4m3fnuz", 1),
    (DType::F8E5M2, "float8_e5m2", 1),
    (DType::F8E5M2FNUZ, "float8_e5m2fnuz", 1),
];

impl DType {
    /// The name that NumPy gives this type, such as `float32`.
    pub fn name(self) -> &'static str {
        FACTS[self as usize].1
    }

    /// The type with this NumPy name.
    pub fn from_name(name: &str) -> Option<Self> {
        FACTS.iter().find(|facts| facts.1 == name).map(|facts| facts.0)
    }

    /// The size of one element in bytes.
    pub fn size(self) -> usize {
        FACTS[self as usize].2
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64) || Float8::of(self).is_some()
    }

    /// The largest finite number, if this is an 8-bit float.
    #[doc(hidden)]
    pub fn largest_float8(self) -> Option<f64> {
        Float8::of(self).map(Float8::largest)
    }

    /// Whether this is a signed or unsigned integer type.
    pub fn is_integer(self) -> bool {
        !self.is_float() && self != Self::Bool
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A Rust type that tensors can hold.
pub trait Element: bytemuck::NoUninit + bytemuck::CheckedBitPattern + sealed::Sealed {
    /// The element type that this Rust type stands for.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),+) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

elements!(bool => Bool, u8 => U8, u16 => U16, u32 => U32, u64 => U64);
elements!(i8 => I8, i16 => I16, i32 => I32, i64 => I64);
elements!(f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);
