//! Products whose right operand stays quantised. Each task decodes one block at a time into its cache.

use std::ops::Range;

use super::blocked::{BLOCK_DEPTH, BLOCK_LEN, Blocking, Operands};
use super::integer::IntegerProduct;
use super::pack::{Matrix, Packed, Strip};
use super::{Output, Sizes};
use crate::simd::isa::{Target, prefetch};
use crate::{Isa, Workers};

/// The most columns that a task has.
const WIDEST: usize = BLOCK_LEN / (BLOCK_DEPTH / 8);

/// A task reads a piece of each row of codes, which the processor would not fetch early by itself.
pub(super) const ROWS_AHEAD: usize = 8;

/// How a right operand `(codes - zeros) * scales` is stored. The codes have a row of bytes for every
/// `8 / bits` steps of the depth, of which the first is in the low bits.
#[derive(Clone, Copy, Debug)]
pub struct Coding {
    /// The size of a code: 2, 4 or 8.
    pub bits: usize,
    /// Whether codes of 8 bits have a sign.
    pub is_signed: bool,
    /// How many steps share a scale and a zero.
    pub block: usize,
    /// Where the scales are.
    pub scale_strides: BlockStrides,
    /// Where the zeros are.
    pub zero_strides: BlockStrides,
    /// Whether each row on the left is bytes less one zero, and each column on the right too.
    pub is_integral: bool,
}

/// The product of a row-major matrix and a quantised one.
#[derive(Clone, Debug)]
pub struct QuantizedMatMul {
    blocking: Blocking,
    coding: Coding,
    exact: Option<IntegerProduct>,
}

impl QuantizedMatMul {
    /// Plans one product for `threads`.
    pub fn new(sizes: Sizes, coding: Coding, isa: Isa, threads: usize) -> Self {
        let exact = IntegerProduct::new(sizes, isa, threads).filter(|_| coding.is_integral);
        Self { blocking: Blocking::new(sizes, isa, threads, [false, true], true), coding, exact }
    }

    /// The number of floats of temporary memory that [`run`](Self::run) needs.
    pub fn temporary_len(&self) -> usize {
        self.exact.map_or(self.blocking.temporary_len(), |exact| exact.temporary_len())
    }

    /// Multiplies `left` by `(codes - zeros) * scales`.
    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        left: &[f32],
        codes: &[u8],
        scales: &[f32],
        zeros: &[f32],
        output: Output<'_>,
    ) {
        let coded = Coded {
            sizes: self.blocking.sizes,
            coding: self.coding,
            left,
            codes,
            settings: [scales, zeros],
        };
        match self.exact {
            Some(exact) => exact.run(workers, &coded, output),
            None => self.blocking.run(workers, &coded, output),
        }
    }
}

pub(super) struct Coded<'a> {
    sizes: Sizes,
    pub coding: Coding,
    pub left: &'a [f32],
    pub codes: &'a [u8],
    settings: [&'a [f32]; 2],
}

impl Coded<'_> {
    /// A scale on side 0, and a zero on side 1.
    #[inline(always)]
    pub fn setting(&self, side: usize, block: usize, column: usize) -> f32 {
        let strides = [self.coding.scale_strides, self.coding.zero_strides][side];
        self.settings[side][block * strides.block + column * strides.column]
    }

    #[inline(always)]
    fn decode<T: Target>(
        &self,
        t: T,
        depth: Range<usize>,
        columns: Range<usize>,
        packed: &mut [f32],
    ) {
        let Coding { bits, is_signed, block, .. } = self.coding;
        let (width, row_len, padded) = (
            t.tile_columns(),
            self.sizes.columns,
            columns.len().next_multiple_of(t.tile_columns()),
        );
        // Flipping the top bit makes a signed code an unsigned one that is 128 larger.
        let (flip, mask) = (u8::from(is_signed) << 7, u8::MAX >> (8 - bits));
        let mut settings = [[0.0; WIDEST]; 2];
        for step in depth.clone() {
            if step == depth.start || step % block == 0 {
                for (side, offset) in [0.0, f32::from(flip)].into_iter().enumerate() {
                    settings[side].iter_mut().zip(columns.clone()).for_each(|(slot, column)| {
                        *slot = self.setting(side, step / block, column) + offset
                    });
                }
            }
            let (codes, shift) =
                (&self.codes[step * bits / 8 * row_len..][columns.clone()], step * bits % 8);
            for first in (0..padded).step_by(width) {
                let (len, out) = (
                    width.min(codes.len() - first),
                    &mut packed[first * depth.len() + (step - depth.start) * width..][..width],
                );
                prefetch(codes.as_ptr().wrapping_add(first + ROWS_AHEAD * row_len).cast());
                let mut convert = |len: usize| {
                    let (codes, scales, zeros) = (
                        &codes[first..][..len],
                        &settings[0][first..][..len],
                        &settings[1][first..][..len],
                    );
                    for (((out, &code), scale), zero) in
                        out.iter_mut().zip(codes).zip(scales).zip(zeros)
                    {
                        *out = (((i32::from(code ^ flip) >> shift) & i32::from(mask)) as f32
                            - zero)
                            * scale;
                    }
                };
                // A whole tile has a length that the compiler knows.
                if len == width {
                    convert(width);
                } else {
                    convert(len);
                    out[len..].fill(0.0);
                }
            }
        }
    }
}

// SAFETY: the rows of the result follow one another.
unsafe impl Operands for Coded<'_> {
    fn left<'s>(
        &'s self,
        _: Isa,
        _: usize,
        rows: Range<usize>,
        depth: Range<usize>,
        _: &'s mut [f32],
    ) -> Strip<'s> {
        Strip::direct(Matrix::row_major(self.left, self.sizes.depth).from(rows.start, depth.start))
    }

    fn right<'s>(
        &'s self,
        isa: Isa,
        _: usize,
        depth: Range<usize>,
        columns: Range<usize>,
        room: &'s mut [f32],
    ) -> Packed<'s> {
        vectorized!(isa, |t| self.decode(t, depth.clone(), columns, room));
        Packed::new(isa, room, depth.len())
    }

    fn row_offset(&self, _: usize, row: usize) -> usize {
        row * self.sizes.columns
    }
}

/// The strides of a table with one number for each block and column.
#[derive(Clone, Copy, Debug)]
pub struct BlockStrides {
    /// The distance between blocks.
    pub block: usize,
    /// The distance between columns.
    pub column: usize,
}
