//! Tensors whose elements may be stored in 16 bits. Kernels always compute in f32, so they widen a
//! piece at a time into memory that stays in cache, and round their results on the way back.

use std::ops::Range;

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use crate::{Disjoint, Isa};

/// A type of float with 16 bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NarrowType {
    /// IEEE 754's half precision.
    F16,
    /// The upper half of an f32.
    Bf16,
}

impl NarrowType {
    /// Converts `bits` to the equally many `floats`.
    pub(crate) fn widen(self, isa: Isa, bits: &[u16], floats: &mut [f32]) {
        match self {
            Self::F16 => bits.reinterpret_cast::<f16>().convert_to_f32_slice(floats),
            Self::Bf16 => {
                vectorized!(isa, |_simd| for (float, &bits) in floats.iter_mut().zip(bits) {
                    *float = from_bf16(bits);
                })
            }
        }
    }
}

/// The bf16 with these bits. Unlike the conversions of `half`, this and [`to_bf16`] have no branch,
/// so loops over them are vectorised.
#[inline(always)]
pub fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// The bits of the nearest bf16, with ties to even.
#[inline(always)]
pub fn to_bf16(value: f32) -> u16 {
    // Rounding would carry some NaNs into the sign, so all become the standard one.
    let bits = if value.is_nan() { f32::NAN } else { value }.to_bits();
    let lowest_kept_bit = (bits >> 16) & 1;
    ((bits + lowest_kept_bit + 0x7FFF) >> 16) as u16
}

/// Rounds `floats` to the equally many bf16 in `bits`.
pub(crate) fn narrow_to_bf16(isa: Isa, floats: &[f32], bits: &mut [u16]) {
    vectorized!(isa, |_simd| for (bits, &float) in bits.iter_mut().zip(floats) {
        *bits = to_bf16(float);
    });
}

/// A tensor that a kernel reads.
#[derive(Clone, Copy)]
pub enum Floats<'a> {
    /// In single precision.
    F32(&'a [f32]),
    /// In 16 bits.
    Narrow(NarrowType, &'a [u16]),
}

impl<'a> Floats<'a> {
    pub(crate) fn len(self) -> usize {
        match self {
            Self::F32(floats) => floats.len(),
            Self::Narrow(_, bits) => bits.len(),
        }
    }

    /// These elements as f32: where they lie, or else widened into the start of `buffer`.
    #[inline]
    pub(crate) fn read<'b>(self, isa: Isa, range: Range<usize>, buffer: &'b mut [f32]) -> &'b [f32]
    where
        'a: 'b,
    {
        match self {
            Self::F32(floats) => &floats[range],
            Self::Narrow(narrow_type, bits) => {
                let floats = &mut buffer[..range.len()];
                narrow_type.widen(isa, &bits[range], floats);
                floats
            }
        }
    }

    /// Fills `target` with the elements from `start` on.
    #[inline]
    pub(crate) fn copy_to(self, isa: Isa, start: usize, target: &mut [f32]) {
        let range = start..start + target.len();
        match self {
            Self::F32(floats) => target.copy_from_slice(&floats[range]),
            Self::Narrow(narrow_type, bits) => narrow_type.widen(isa, &bits[range], target),
        }
    }
}

/// A tensor of which a kernel's tasks write different parts.
pub enum FloatsMut<'a> {
    /// In single precision.
    F32(Disjoint<'a, f32>),
    /// Rounded to bf16.
    Bf16(Disjoint<'a, u16>),
}

impl FloatsMut<'_> {
    /// Lets `compute` write these elements as f32: where they lie, or else in `buffer`, from where
    /// they are rounded.
    ///
    /// # Safety
    ///
    /// Nothing else may use those elements meanwhile.
    #[inline]
    pub(crate) unsafe fn write<R>(
        &self,
        isa: Isa,
        range: Range<usize>,
        buffer: &mut [f32],
        compute: impl FnOnce(&mut [f32]) -> R,
    ) -> R {
        let floats = match self {
            // SAFETY: the caller has these elements to itself.
            Self::F32(tensor) => unsafe { tensor.part(range.start, range.len()) },
            Self::Bf16(_) => &mut buffer[..range.len()],
        };
        let result = compute(floats);
        if let Self::Bf16(tensor) = self {
            // SAFETY: as above.
            narrow_to_bf16(isa, floats, unsafe { tensor.part(range.start, range.len()) });
        }
        result
    }
}
