//! Moves elements between memory, where they have their own type, and registers.

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};
use whaam_ir::DType;
use whaam_kernels::Disjoint;

use super::Stream;

/// Defines both directions from one list of `type => how it is stored, load, store`.
macro_rules! conversions {
    ($($dtype:ident => $variant:ident($stored:ty), $load:expr, $store:expr;)+) => {
        /// The output's buffer, of which each tile touches only its own elements.
        pub(super) enum Target<'a> {
            $($variant(Disjoint<'a, $stored>),)+
        }

        impl<'a> Target<'a> {
            pub fn new(dtype: DType, buffer: &'a mut [u8]) -> Self {
                match dtype {
                    $(DType::$dtype => Self::$variant(Disjoint::new(cast_slice_mut(buffer))),)+
                    _ => unreachable!("no routine gives {dtype}"),
                }
            }

            /// Stores the elements from `first` on, or loads them.
            ///
            /// # Safety
            ///
            /// Nothing else may use those elements meanwhile.
            pub unsafe fn exchange(&self, stream: &Stream, first: usize, register: &mut [u8], stores: bool) {
                match (self, stores) {
                    // SAFETY: the caller vouches for it.
                    $((Self::$variant(out), true) => unsafe {
                        stream.walk.exchange(out, first, cast_slice_mut(register), |out, lane| *out = $store(*lane))
                    },
                    // SAFETY: as above.
                    (Self::$variant(out), false) => unsafe {
                        stream.walk.exchange(out, first, cast_slice_mut(register), |out, lane| *lane = $load(*out))
                    },)+
                }
            }
        }

        /// Fills `register` with the elements from `first` on.
        pub(super) fn load(stream: &Stream, first: usize, source: &[u8], register: &mut [u8]) {
            let Stream { walk, dtype, .. } = stream;
            match dtype {
                $(DType::$dtype => walk.read(cast_slice::<_, $stored>(source), first, cast_slice_mut(register), $load),)+
                _ => {
                    let (low, high) = (dtype.integer_range().0 as i64, dtype.integer_range().1 as i64);
                    walk.read(source, first, cast_slice_mut(register), |code| ((i64::from(code) - low) & (high - low)) + low);
                }
            }
        }
    };
}

conversions! {
    F32 => Floats(f32), |x: f32| x, |x: f32| x;
    F16 => Halves(f16), f16::to_f32, f16::from_f32;
    BF16 => BrainFloats(bf16), bf16::to_f32, bf16::from_f32;
    Bool => Truths(u8), |x: u8| f32::from(x.min(1)), |x: f32| u8::from(x != 0.0);
    I64 => I64(i64), |x: i64| x, |x: i64| x;
    I32 => I32(i32), i64::from, |x: i64| x as i32;
    I16 => I16(i16), i64::from, |x: i64| x as i16;
    I8 => I8(i8), i64::from, |x: i64| x as i8;
    U32 => U32(u32), i64::from, |x: i64| x as u32;
    U16 => U16(u16), i64::from, |x: i64| x as u16;
    U8 => U8(u8), i64::from, |x: i64| x as u8;
}
