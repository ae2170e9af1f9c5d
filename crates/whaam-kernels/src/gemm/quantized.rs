//! Matmuls whose right operand is a quantised weight, `(codes - zeros) * scales`.
//!
//! The weight is never stored as floats. Where a task would pack a block, it decodes that block into
//! its cache instead, so memory holds and delivers only the codes. If the left operand is quantised
//! too, the `integer` module multiplies without decoding. A few rows go to `matrix_vector`.
//!
//! The *depth* is the length of each sum, and a *step* is one of its terms. A *task* is one thread's
//! rectangle of the result. `gemm/mod.rs` defines the other terms.

use std::ops::Range;

use super::blocking::{Blocking, Constraints, MAX_TASK_COLUMNS};
use super::integer::IntegerMatMul;
use super::matrix::Matrix;
use super::operands::Operands;
use super::pack::{Packed, Strip};
use super::{Output, Sizes, matrix_vector};
use crate::simd::{MAX_LANES, Target, prefetch};
use crate::{Isa, Workers};

/// How many rows of codes ahead a task prefetches. It reads only a piece of each row, a pattern that
/// the processor would not follow by itself.
pub(super) const PREFETCH_ROWS: usize = 8;

/// The strides of a table with one number for each block and column. A stride of zero shares them.
#[derive(Clone, Copy, Debug)]
pub struct BlockStrides {
    /// The distance between blocks.
    pub block: usize,
    /// The distance between columns.
    pub column: usize,
}

impl BlockStrides {
    #[inline(always)]
    fn offset(self, block: usize, column: usize) -> usize {
        block * self.block + column * self.column
    }
}

/// How a quantised right operand is stored. The codes have one row of bytes for every `8 / bits`
/// steps of the depth, of which the first is in the low bits.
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
    /// Whether both operands are 8-bit integers less a zero point: one for each row on the left, and
    /// one for each column on the right.
    pub is_integral: bool,
}

/// The plan of a matmul of a row-major matrix and a quantised one.
#[derive(Clone, Debug)]
pub struct QuantizedMatMul {
    sizes: Sizes,
    coding: Coding,
    algorithm: Algorithm,
}

#[derive(Clone, Debug)]
enum Algorithm {
    /// Decodes blocks to floats.
    Decoding(Blocking),
    Integer(IntegerMatMul),
    /// Decodes in registers, for very few rows.
    MatrixVector {
        threads: usize,
    },
}

impl QuantizedMatMul {
    /// Plans one matmul for `threads`.
    pub fn new(sizes: Sizes, coding: Coding, isa: Isa, threads: usize) -> Self {
        let algorithm = if coding.is_integral
            && let Some(plan) = IntegerMatMul::new(sizes, isa, threads)
        {
            Algorithm::Integer(plan)
        } else if matrix_vector::is_faster_for(sizes, coding) {
            Algorithm::MatrixVector { threads }
        } else {
            let constraints =
                Constraints { copies_left: false, copies_right: true, may_split_sums: true };
            Algorithm::Decoding(Blocking::new(sizes, constraints, isa, threads))
        };
        Self { sizes, coding, algorithm }
    }

    /// The number of floats of temporary memory that [`run`](Self::run) needs.
    pub fn temporary_len(&self) -> usize {
        match &self.algorithm {
            Algorithm::Decoding(blocking) => blocking.temporary_len(),
            Algorithm::Integer(plan) => plan.temporary_len(),
            Algorithm::MatrixVector { .. } => 0,
        }
    }

    /// Multiplies `left` by `(codes - zeros) * scales`. The addend must be zero.
    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        left: &[f32],
        codes: &[u8],
        scales: &[f32],
        zeros: &[f32],
        output: Output<'_>,
    ) {
        let Self { sizes, coding, .. } = *self;
        let operands = QuantizedOperands { sizes, coding, left, codes, scales, zeros };
        match &self.algorithm {
            Algorithm::Decoding(blocking) => blocking.run(workers, &operands, output),
            Algorithm::Integer(plan) => plan.run(workers, &operands, output),
            &Algorithm::MatrixVector { threads } => {
                matrix_vector::run(workers, threads, &operands, output)
            }
        }
    }
}

/// A plan's sizes, with the data of one run.
pub(super) struct QuantizedOperands<'a> {
    pub sizes: Sizes,
    pub coding: Coding,
    pub left: &'a [f32],
    pub codes: &'a [u8],
    pub scales: &'a [f32],
    pub zeros: &'a [f32],
}

/// Takes the codes of one step out of their bytes, as numbers without a sign.
#[derive(Clone, Copy)]
struct Unpacker {
    /// Flipping its top bit turns a signed code into an unsigned one that is 128 larger.
    sign_flip: u8,
    shift: usize,
    mask: u8,
}

impl Unpacker {
    /// Writes `(code - zero) * scale` for each of `bytes`.
    #[inline(always)]
    fn decode<T: Target>(
        self,
        simd: T,
        bytes: &[u8],
        zeros: &[f32],
        scales: &[f32],
        out: &mut [f32],
    ) {
        for_vectors!(T, bytes.len(), |at, lanes| {
            // As a local array, this cannot overlap `out`, so the compiler fills it with vectors.
            let mut codes = [0.0; MAX_LANES];
            for (code, &byte) in codes.iter_mut().zip(&bytes[at..at + lanes]) {
                let unsigned = i32::from(byte ^ self.sign_flip);
                *code = ((unsigned >> self.shift) & i32::from(self.mask)) as f32;
            }
            let steps = simd.load_whole(&codes, 0) - simd.load(zeros, at, lanes);
            simd.store(steps * simd.load(scales, at, lanes), out, at, lanes);
        });
    }
}

impl QuantizedOperands<'_> {
    #[inline(always)]
    pub fn scale(&self, block: usize, column: usize) -> f32 {
        self.scales[self.coding.scale_strides.offset(block, column)]
    }

    #[inline(always)]
    pub fn zero(&self, block: usize, column: usize) -> f32 {
        self.zeros[self.coding.zero_strides.offset(block, column)]
    }

    /// Decodes these steps and columns into the layout of a [`Packed`] matrix.
    #[inline(always)]
    fn decode<T: Target>(
        &self,
        simd: T,
        steps: Range<usize>,
        columns: Range<usize>,
        packed: &mut [f32],
    ) {
        let Coding { bits, is_signed, block, .. } = self.coding;
        let width = simd.tile_columns();
        let row_len = self.sizes.columns;
        let sign_flip = u8::from(is_signed) << 7;
        let mask = u8::MAX >> (8 - bits);

        // The current block's numbers are gathered here, so that the inner loop finds them contiguous.
        let mut scales = [0.0; MAX_TASK_COLUMNS];
        let mut zeros = [0.0; MAX_TASK_COLUMNS];
        for step in steps.clone() {
            if step == steps.start || step % block == 0 {
                for (scale, column) in scales.iter_mut().zip(columns.clone()) {
                    // Adding zero makes a scale of -0 positive.
                    *scale = self.scale(step / block, column) + 0.0;
                }
                for (zero, column) in zeros.iter_mut().zip(columns.clone()) {
                    *zero = self.zero(step / block, column) + f32::from(sign_flip);
                }
            }

            let unpacker = Unpacker { sign_flip, shift: step * bits % 8, mask };
            let row = &self.codes[step * bits / 8 * row_len..][columns.clone()];
            for first in (0..row.len()).step_by(width) {
                let bytes = &row[first..];
                prefetch(bytes.as_ptr().wrapping_add(PREFETCH_ROWS * row_len).cast());
                let out =
                    &mut packed[first * steps.len() + (step - steps.start) * width..][..width];
                // For a whole tile the length is a constant, and the loop becomes a few vectors.
                if bytes.len() >= width {
                    unpacker.decode(simd, &bytes[..width], &zeros[first..], &scales[first..], out);
                } else {
                    unpacker.decode(simd, bytes, &zeros[first..], &scales[first..], out);
                    out[bytes.len()..].fill(0.0);
                }
            }
        }
    }
}

// SAFETY: there is one result, whose rows follow one another.
unsafe impl Operands for QuantizedOperands<'_> {
    fn left<'s>(
        &'s self,
        _isa: Isa,
        _batch: usize,
        rows: Range<usize>,
        steps: Range<usize>,
        _scratch: &'s mut [f32],
    ) -> Strip<'s> {
        let matrix = Matrix::row_major(self.left, self.sizes.rows, self.sizes.depth);
        Strip::in_place(matrix.block(rows, steps))
    }

    fn right<'s>(
        &'s self,
        isa: Isa,
        _batch: usize,
        steps: Range<usize>,
        columns: Range<usize>,
        scratch: &'s mut [f32],
    ) -> Packed<'s> {
        vectorized!(isa, |simd| self.decode(simd, steps.clone(), columns.clone(), scratch));
        Packed::new(isa, scratch, steps.len(), columns.len())
    }

    fn row_offset(&self, _batch: usize, row: usize) -> usize {
        row * self.sizes.columns
    }
}
