//! Element types.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::tensor::minifloat::Minifloat;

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

/// Each type with its NumPy name, its class and its number of bits, in the order of the variants.
const FACTS: [(DType, &str, Class, u32); 31] = [
    (DType::Bool, "bool", Class::Bool, 8),
    (DType::U8, "uint8", Class::Unsigned, 8),
    (DType::U16, "uint16", Class::Unsigned, 16),
    (DType::U32, "uint32", Class::Unsigned, 32),
    (DType::U64, "uint64", Class::Unsigned, 64),
    (DType::I8, "int8", Class::Signed, 8),
    (DType::I16, "int16", Class::Signed, 16),
    (DType::I32, "int32", Class::Signed, 32),
    (DType::I64, "int64", Class::Signed, 64),
    (DType::F16, "float16", Class::Float, 16),
    (DType::BF16, "bfloat16", Class::Float, 16),
    (DType::F32, "float32", Class::Float, 32),
    (DType::F64, "float64", Class::Float, 64),
    (DType::F8E4M3FN, "float8_e4m3fn", Class::Float, 8),
    (DType::F8E4M3FNUZ, "float8_e4m3fnuz", Class::Float, 8),
    (DType::F8E5M2, "float8_e5m2", Class::Float, 8),
    (DType::F8E5M2FNUZ, "float8_e5m2fnuz", Class::Float, 8),
    (DType::F8E8M0, "float8_e8m0fnu", Class::Float, 8),
    (DType::F6E2M3, "float6_e2m3fn", Class::Float, 6),
    (DType::F6E3M2, "float6_e3m2fn", Class::Float, 6),
    (DType::F4E2M1, "float4_e2m1fn", Class::Float, 4),
    (DType::U4, "uint4", Class::Unsigned, 4),
    (DType::I4, "int4", Class::Signed, 4),
    (DType::U2, "uint2", Class::Unsigned, 2),
    (DType::I2, "int2", Class::Signed, 2),
    (DType::Complex64, "complex64", Class::Complex, 64),
    (DType::Complex128, "complex128", Class::Complex, 128),
    (DType::String, "string", Class::Text, 8),
    (DType::Sequence, "sequence", Class::Container, 8),
    (DType::Optional, "optional", Class::Container, 8),
    (DType::Map, "map", Class::Container, 8),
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

    fn class(self) -> Class {
        FACTS[self as usize].2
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

#[doc(hidden)]
impl DType {
    pub fn bits(self) -> u32 {
        FACTS[self as usize].3
    }

    /// Whether arithmetic and back ends know it: a real number or a truth value.
    pub fn is_plain(self) -> bool {
        self.is_float() || self.is_integer() || self == Self::Bool
    }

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
        Minifloat::of(self).filter(|_| self != Self::F8E8M0).map(Minifloat::largest)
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
