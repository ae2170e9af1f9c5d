//! Views of attention's operands and results, which all have heads of rows.

use fearless_simd::prelude::*;
use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use crate::floats::from_bf16;
use crate::simd::row::scale_row;
use crate::simd::{LINE_FLOATS, Target, prefetch_to_l2};
use crate::{Disjoint, Floats, NarrowType};

/// One head of one example.
#[derive(Clone, Copy, Default)]
pub(super) struct Head {
    pub example: usize,
    pub index: usize,
}

impl Head {
    /// Head number `flat_index`, counting through examples that each have `heads`.
    pub fn nth(flat_index: usize, heads: usize) -> Self {
        Self { example: flat_index / heads, index: flat_index % heads }
    }

    /// The head that is `count` further on. It need not exist, if it is only prefetched.
    #[inline(always)]
    pub fn after(self, count: usize) -> Self {
        Self { index: self.index + count, ..self }
    }

    #[inline(always)]
    pub fn row(self, position: usize) -> Row {
        Row { head: self, position }
    }
}

/// One query or key of one head.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub head: Head,
    pub position: usize,
}

impl Row {
    /// Where it starts in a tensor with these strides for examples, heads and positions.
    #[inline(always)]
    pub fn offset(self, [example_stride, head_stride, position_stride]: [usize; 3]) -> usize {
        self.head.example * example_stride
            + self.head.index * head_stride
            + self.position * position_stride
    }
}

/// A tensor `[batch, heads, positions, width]` whose last axis is contiguous.
#[derive(Clone, Copy)]
pub struct Heads<'a, T = f32> {
    /// The elements, from the first on.
    pub data: &'a [T],
    /// The strides of the other three axes. Zero repeats the tensor along an axis.
    pub strides: [usize; 3],
}

impl<'a, T> Heads<'a, T> {
    /// The elements from the start of `row` on.
    #[inline(always)]
    pub(super) fn starting_at(self, row: Row) -> &'a [T] {
        &self.data[row.offset(self.strides)..]
    }
}

/// [`Heads`] of floats that may be stored in 16 bits.
#[derive(Clone, Copy)]
pub struct FloatHeads<'a> {
    /// The elements, from the first on.
    pub data: Floats<'a>,
    /// The strides of examples, heads and positions.
    pub strides: [usize; 3],
}

impl FloatHeads<'_> {
    /// Writes the `width` elements of `row`, times `factor`, to `target`. That must have room for
    /// whole vectors.
    #[inline(always)]
    pub(super) fn copy_row<T: Target>(
        self,
        simd: T,
        row: Row,
        width: usize,
        factor: f32,
        target: &mut [f32],
    ) {
        let start = row.offset(self.strides);
        match self.data {
            Floats::F32(floats) => {
                let source = &floats[start..][..width];
                for_vectors!(T, width, |at, lanes| {
                    simd.store_whole(simd.load(source, at, lanes) * factor, target, at)
                });
            }
            Floats::Narrow(NarrowType::Bf16, bits) => {
                let source = &bits[start..][..width];
                for_vectors!(T, width, |at, lanes| {
                    let bits = &source[at..][..lanes];
                    let vector = T::Vector::from_fn(
                        simd.token(),
                        #[inline(always)]
                        |lane| from_bf16(*bits.get(lane).unwrap_or(&0)),
                    );
                    simd.store_whole(vector * factor, target, at)
                });
            }
            Floats::Narrow(NarrowType::F16, bits) => {
                let target = &mut target[..width];
                bits[start..][..width].reinterpret_cast::<f16>().convert_to_f32_slice(target);
                scale_row(simd, target, factor);
            }
        }
    }

    /// Starts to load `row`, which need not exist. The rows of one head lie too far apart for the
    /// processor to do that by itself.
    #[inline(always)]
    pub(super) fn prefetch(self, row: Row, width: usize) {
        let (address, size) = match self.data {
            Floats::F32(floats) => (floats.as_ptr().addr(), size_of::<f32>()),
            Floats::Narrow(_, bits) => (bits.as_ptr().addr(), size_of::<u16>()),
        };
        let start = address + row.offset(self.strides) * size;
        for offset in (0..width * size).step_by(LINE_FLOATS * size_of::<f32>()) {
            prefetch_to_l2(start + offset);
        }
    }
}

/// A result `[batch, positions, heads, width]`, of which different tasks write different rows.
pub(super) struct HeadsMut<'a> {
    data: Disjoint<'a, f32>,
    strides: [usize; 3],
    width: usize,
}

impl<'a> HeadsMut<'a> {
    pub fn new(data: &'a mut [f32], positions: usize, heads: usize, width: usize) -> Self {
        let strides = [positions * heads * width, width, heads * width];
        Self { data: Disjoint::new(data), strides, width }
    }

    /// # Safety
    ///
    /// Nothing else may use the row while the result lives.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "tasks share the tensor, and not its rows")]
    pub unsafe fn row(&self, row: Row) -> &mut [f32] {
        // SAFETY: the caller has this row to itself.
        unsafe { self.data.part(row.offset(self.strides), self.width) }
    }

    #[inline(always)]
    pub fn prefetch(&self, row: Row) {
        let start = self.data.as_ptr().wrapping_add(row.offset(self.strides));
        for offset in (0..self.width).step_by(LINE_FLOATS) {
            prefetch_to_l2(start.wrapping_add(offset).addr());
        }
    }
}
