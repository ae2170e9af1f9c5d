//! Element types: all that ONNX has, with their names and sizes, and the Rust types that match them.
//!
//! Unlike in an ONNX file, types of fewer than 8 bits are not packed. Each number takes one byte.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use super::minifloat::Minifloat;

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
    /// Powers of two, which scale blocks of other narrow floats.
    F8E8M0,
    F6E2M3,
    F6E3M2,
    F4E2M1,
    U4,
    I4,
    U2,
    I2,
    Complex64,
    Complex128,
    /// UTF-8 text.
    String,
    /// Any number of tensors. Like the next two, it is the one element of a tensor of rank 0.
    Sequence,
    /// One value or none.
    Optional,
    /// A vector of keys and a vector of values.
    Map,
}

/// What kind of thing an element is.
#[derive(Clone, Copy, PartialEq)]
enum Class {
    Bool,
    Unsigned,
    Signed,
    Float,
    Complex,
    Text,
    Container,
}

/// The facts about one type.
struct Facts {
    dtype: DType,
    numpy_name: &'static str,
    class: Class,
    bits: u32,
}

const fn facts(dtype: DType, numpy_name: &'static str, class: Class, bits: u32) -> Facts {
    Facts { dtype, numpy_name, class, bits }
}

/// One row for each type, in the order of the variants, so that a type is the index of its row.
/// Strings and containers count 8 bits, for the placeholder byte that a tensor keeps for each.
const FACTS: [Facts; 31] = [
    facts(DType::Bool, "bool", Class::Bool, 8),
    facts(DType::U8, "uint8", Class::Unsigned, 8),
    facts(DType::U16, "uint16", Class::Unsigned, 16),
    facts(DType::U32, "uint32", Class::Unsigned, 32),
    facts(DType::U64, "uint64", Class::Unsigned, 64),
    facts(DType::I8, "int8", Class::Signed, 8),
    facts(DType::I16, "int16", Class::Signed, 16),
    facts(DType::I32, "int32", Class::Signed, 32),
    facts(DType::I64, "int64", Class::Signed, 64),
    facts(DType::F16, "float16", Class::Float, 16),
    facts(DType::BF16, "bfloat16", Class::Float, 16),
    facts(DType::F32, "float32", Class::Float, 32),
    facts(DType::F64, "float64", Class::Float, 64),
    facts(DType::F8E4M3FN, "float8_e4m3fn", Class::Float, 8),
    facts(DType::F8E4M3FNUZ, "float8_e4m3fnuz", Class::Float, 8),
    facts(DType::F8E5M2, "float8_e5m2", Class::Float, 8),
    facts(DType::F8E5M2FNUZ, "float8_e5m2fnuz", Class::Float, 8),
    facts(DType::F8E8M0, "float8_e8m0fnu", Class::Float, 8),
    facts(DType::F6E2M3, "float6_e2m3fn", Class::Float, 6),
    facts(DType::F6E3M2, "float6_e3m2fn", Class::Float, 6),
    facts(DType::F4E2M1, "float4_e2m1fn", Class::Float, 4),
    facts(DType::U4, "uint4", Class::Unsigned, 4),
    facts(DType::I4, "int4", Class::Signed, 4),
    facts(DType::U2, "uint2", Class::Unsigned, 2),
    facts(DType::I2, "int2", Class::Signed, 2),
    facts(DType::Complex64, "complex64", Class::Complex, 64),
    facts(DType::Complex128, "complex128", Class::Complex, 128),
    facts(DType::String, "string", Class::Text, 8),
    facts(DType::Sequence, "sequence", Class::Container, 8),
    facts(DType::Optional, "optional", Class::Container, 8),
    facts(DType::Map, "map", Class::Container, 8),
];

impl DType {
    /// The name that NumPy gives this type, such as `float32`.
    pub fn name(self) -> &'static str {
        FACTS[self as usize].numpy_name
    }

    /// The type with this NumPy name.
    pub fn from_name(name: &str) -> Option<Self> {
        FACTS.iter().find(|facts| facts.numpy_name == name).map(|facts| facts.dtype)
    }

    fn class(self) -> Class {
        FACTS[self as usize].class
    }

    /// The size of one number in bytes. Narrower numbers take the low bits of one byte each.
    pub fn size(self) -> usize {
        self.bits().div_ceil(8) as usize
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        self.class() == Class::Float
    }

    /// Whether this is a signed or unsigned integer type.
    pub fn is_integer(self) -> bool {
        matches!(self.class(), Class::Signed | Class::Unsigned)
    }
}

// `whaam` exports this type, but these methods are for the inner crates only.
#[doc(hidden)]
impl DType {
    /// Whether this is f16 or bf16.
    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// The number of bits that hold one element.
    pub fn bits(self) -> u32 {
        FACTS[self as usize].bits
    }

    /// Whether arithmetic and back ends know it: a real number or a truth value.
    pub fn is_plain(self) -> bool {
        self.is_float() || self.is_integer() || self == Self::Bool
    }

    /// Whether it is a sequence, an optional or a map.
    pub fn is_container(self) -> bool {
        self.class() == Class::Container
    }

    /// Whether its elements are [`Object`](crate::Object)s and not bytes.
    pub fn is_object(self) -> bool {
        self == Self::String || self.is_container()
    }

    /// Whether a gradient can pass through a value of this type.
    pub fn is_differentiable(self) -> bool {
        self.is_float() || self.is_container()
    }

    /// The smallest and the largest value of an integer type, or of truth values.
    pub fn integer_range(self) -> (i128, i128) {
        let count = 1_i128 << self.bits().min(64);
        match self.class() {
            Class::Signed => (-count / 2, count / 2 - 1),
            Class::Unsigned => (0, count - 1),
            _ => (0, 1),
        }
    }

    /// The largest finite number, if this is a signed float of at most 8 bits.
    pub fn largest_minifloat(self) -> Option<f64> {
        if self == Self::F8E8M0 {
            return None;
        }
        Minifloat::of(self).map(Minifloat::largest)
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

#[cfg(test)]
mod tests {
    #[test]
    fn each_type_is_the_index_of_its_facts() {
        for (index, facts) in super::FACTS.iter().enumerate() {
            assert_eq!(facts.dtype as usize, index, "{}", facts.numpy_name);
        }
    }
}
