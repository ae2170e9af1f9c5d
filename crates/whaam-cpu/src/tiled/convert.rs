//! Moves elements between memory, where each tensor has its type and its strides, and registers,
//! where they are contiguous `f32` or `i64`. So the routines need not exist for every type.

use std::convert::identity;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use whaam_ir::DType;
use whaam_kernels::{Disjoint, Walk, from_bf16};

use super::Operand;

/// Defines all loads and stores from one table, so that the types' cases cannot drift apart. A row
/// has a `DType`, its Rust type in memory, and the functions into and out of a register.
macro_rules! conversions {
    ($($dtype:ident as $stored:ty { load: $load:expr, store: $store:expr })+) => {
        /// The output's buffer. All threads share it, and each tile touches only its elements.
        pub(super) enum OutputBuffer<'a> {
            $($dtype(Disjoint<'a, $stored>),)+
        }

        impl<'a> OutputBuffer<'a> {
            pub fn new(dtype: DType, buffer: &'a mut [u8]) -> Self {
                match dtype {
                    $(DType::$dtype => Self::$dtype(Disjoint::new(cast_slice_mut(buffer))),)+
                    _ => unreachable!("no routine gives {dtype}"),
                }
            }

            /// Writes `register` to the elements of `walk` from `first` on.
            ///
            /// # Safety
            ///
            /// Nothing else may use those elements meanwhile.
            pub unsafe fn store(&self, walk: &Walk, first: usize, register: &mut [u8]) {
                match self {
                    // SAFETY: the caller vouches for it.
                    $(Self::$dtype(buffer) => unsafe {
                        walk.exchange(buffer, first, cast_slice_mut(register), |element, value| {
                            *element = $store(*value)
                        })
                    },)+
                }
            }

            /// Fills `register` with the elements of `walk` from `first` on.
            ///
            /// # Safety
            ///
            /// Nothing else may use those elements meanwhile.
            pub unsafe fn load(&self, walk: &Walk, first: usize, register: &mut [u8]) {
                match self {
                    // SAFETY: the caller vouches for it.
                    $(Self::$dtype(buffer) => unsafe {
                        walk.exchange(buffer, first, cast_slice_mut(register), |element, value| {
                            *value = $load(*element)
                        })
                    },)+
                }
            }
        }

        /// Fills `register` with the elements of `input`, which lies in `buffer`, from `first` on.
        pub(super) fn load(input: &Operand, buffer: &[u8], first: usize, register: &mut [u8]) {
            match input.dtype {
                $(DType::$dtype => {
                    let elements: &[$stored] = cast_slice(buffer);
                    input.walk.read(elements, first, cast_slice_mut(register), $load)
                })+
                _ => load_narrow_integers(input, buffer, first, register),
            }
        }
    };
}

conversions! {
    F32 as f32 { load: identity::<f32>, store: identity::<f32> }
    F16 as f16 { load: f16::to_f32, store: f16::from_f32 }
    // Only a Cast gives bf16, and it has rounded the value already.
    BF16 as u16 { load: from_bf16, store: |value: f32| (value.to_bits() >> 16) as u16 }
    Bool as u8 { load: |byte: u8| f32::from(byte.min(1)), store: |value: f32| u8::from(value != 0.0) }
    I64 as i64 { load: identity::<i64>, store: identity::<i64> }
    I32 as i32 { load: i64::from, store: |value: i64| value as i32 }
    I16 as i16 { load: i64::from, store: |value: i64| value as i16 }
    I8 as i8 { load: i64::from, store: |value: i64| value as i8 }
    U32 as u32 { load: i64::from, store: |value: i64| value as u32 }
    U16 as u16 { load: i64::from, store: |value: i64| value as u16 }
    U8 as u8 { load: i64::from, store: |value: i64| value as u8 }
}

/// Loads integers of fewer than 8 bits, each of which takes the low bits of a byte.
fn load_narrow_integers(input: &Operand, buffer: &[u8], first: usize, register: &mut [u8]) {
    // Wrapping the byte into the type's range extends its sign, if it has one.
    let range = IntegerRange::of(input.dtype);
    input.walk.read(buffer, first, cast_slice_mut(register), |byte| range.wrap(byte.into()));
}

/// The values of an integer type. There are a power of two of them.
#[derive(Clone, Copy)]
pub(crate) struct IntegerRange {
    lowest: i64,
    highest: i64,
}

impl IntegerRange {
    pub fn of(dtype: DType) -> Self {
        let (lowest, highest) = dtype.integer_range();
        Self { lowest: lowest as i64, highest: highest as i64 }
    }

    /// The value in the range that has the same low bits as `value`.
    #[inline]
    pub fn wrap(self, value: i64) -> i64 {
        let mask = self.highest.wrapping_sub(self.lowest);
        (value.wrapping_sub(self.lowest) & mask).wrapping_add(self.lowest)
    }
}
