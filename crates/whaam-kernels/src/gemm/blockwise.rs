//! Matmuls by a block-quantised weight that lies as ONNX's MatMulNBits stores it, in both directions.
//!
//! The codes of each output feature are one row of bytes. Training reads them right there, so that it
//! shares them with the model that it will export. As in `quantized.rs`, a task decodes a block into
//! its cache where it would pack one. `gemm/mod.rs` defines the terms.

use std::ops::Range;

use super::blocking::{Blocking, Constraints};
use super::matrix::Matrix;
use super::operands::Operands;
use super::pack::{Packed, Strip};
use super::sparse::{has_only_signs, run_live_rows};
use super::{BlockStrides, Output, Sizes};
use crate::simd::Target;
use crate::{Isa, Workers};

/// The most columns in a tile, on any instruction set.
const MAX_TILE_COLUMNS: usize = 64;
/// The codes of a row are decoded this many at a time. Tiles and blocks hold whole groups.
const GROUP: usize = 8;

/// How a weight of `[outputs, inputs]` is stored. Its codes have no sign, and fill each byte from the
/// low bits up.
#[derive(Clone, Copy, Debug)]
pub struct BlockwiseCoding {
    /// The size of a code: 2, 4 or 8.
    pub bits: usize,
    /// How many inputs share a scale and a zero. It is a multiple of 16.
    pub block: usize,
    /// The bytes of one output's codes.
    pub row_len: usize,
    /// Where the scales are. A column of these strides is an output.
    pub scale_strides: BlockStrides,
    /// Where the zeros are.
    pub zero_strides: BlockStrides,
}

/// The data of a weight, which is `(codes - zeros) * scales`.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "the formula covers these")]
pub struct BlockwiseWeight<'a> {
    pub codes: &'a [u8],
    pub scales: &'a [f32],
    pub zeros: &'a [f32],
}

/// Which of the weight's axes a matmul sums over.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SumOver {
    /// As the layer itself does.
    Inputs,
    /// As the gradient of the layer's input does.
    Outputs,
}

/// The plan of a matmul of a row-major matrix and such a weight.
#[derive(Clone, Debug)]
pub struct BlockwiseMatMul {
    blocking: Blocking,
    coding: BlockwiseCoding,
    sum_over: SumOver,
}

/// The rows of the left operand that count as zeros, and so cost nothing.
pub struct SkippedRows<'a> {
    /// One for each row, which is zero for those. Without flags, the rows of zeros are looked for.
    pub flags: Option<&'a [u8]>,
    /// Temporary memory, with an element for each row.
    pub list: &'a mut [u32],
}

impl BlockwiseMatMul {
    /// Plans one matmul for `threads`. It needs no temporary memory.
    pub fn new(
        sizes: Sizes,
        coding: BlockwiseCoding,
        sum_over: SumOver,
        isa: Isa,
        threads: usize,
    ) -> Self {
        assert!(coding.block.is_multiple_of(2 * GROUP) && isa.tile_columns().is_multiple_of(GROUP));
        let constraints =
            Constraints { copies_left: false, copies_right: true, may_split_sums: false };
        Self { blocking: Blocking::new(sizes, constraints, isa, threads), coding, sum_over }
    }

    /// Multiplies `left` by `weight`.
    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        left: &[f32],
        weight: BlockwiseWeight<'_>,
        skipped: Option<SkippedRows<'_>>,
        output: Output<'_>,
    ) {
        let operands = BlockwiseOperands { plan: self, left, weight };
        let Some(SkippedRows { flags, list }) = skipped else {
            return self.blocking.run(workers, &operands, output);
        };
        let depth = self.blocking.sizes.depth;
        let is_live = |row: usize| match flags {
            Some(flags) => flags[row] != 0,
            None => !has_only_signs(&left[row * depth..][..depth], f32::to_bits),
        };
        run_live_rows(workers, &self.blocking, &operands, &is_live, list, output);
    }
}

/// A plan, with the data of one run.
struct BlockwiseOperands<'a> {
    plan: &'a BlockwiseMatMul,
    left: &'a [f32],
    weight: BlockwiseWeight<'a>,
}

impl BlockwiseOperands<'_> {
    #[inline(always)]
    fn scale(&self, block: usize, output: usize) -> f32 {
        let strides = self.plan.coding.scale_strides;
        self.weight.scales[block * strides.block + output * strides.column]
    }

    #[inline(always)]
    fn zero(&self, block: usize, output: usize) -> f32 {
        let strides = self.plan.coding.zero_strides;
        self.weight.zeros[block * strides.block + output * strides.column]
    }

    /// Decodes a [`Packed`] matrix whose steps are `inputs`, and whose columns are `outputs`.
    ///
    /// A tile's columns lie in different rows of the codes. So one 32-bit word is fetched from each,
    /// and vectors of those words then give several steps.
    #[inline(always)]
    fn decode_transposed<T: Target>(
        &self,
        simd: T,
        inputs: Range<usize>,
        outputs: Range<usize>,
        packed: &mut [f32],
    ) {
        let BlockwiseCoding { bits, block, row_len, .. } = self.plan.coding;
        let width = simd.tile_columns();
        let codes_per_word = 32 / bits;
        let words_per_block = block / codes_per_word;
        let mask = (1 << bits) - 1;
        let (all_words, _) = self.weight.codes.as_chunks::<4>();

        for first in outputs.clone().step_by(width) {
            let tile = first..outputs.end.min(first + width);
            let panel = &mut packed[(first - outputs.start) * inputs.len()..];
            // The scales of the columns past the end stay zero, and so do their values.
            let mut scales = [0.0; MAX_TILE_COLUMNS];
            let mut zeros = [0.0; MAX_TILE_COLUMNS];
            let mut words = [0; MAX_TILE_COLUMNS];

            let first_word = inputs.start / codes_per_word;
            for position in first_word..inputs.end.div_ceil(codes_per_word) {
                if position == first_word || position % words_per_block == 0 {
                    for (column, output) in tile.clone().enumerate() {
                        scales[column] = self.scale(position / words_per_block, output);
                        zeros[column] = self.zero(position / words_per_block, output);
                    }
                }
                for (word, output) in words.iter_mut().zip(tile.clone()) {
                    *word = i32::from_le_bytes(all_words[output * (row_len / 4) + position]);
                }

                let start = position * codes_per_word;
                for input in start.max(inputs.start)..(start + codes_per_word).min(inputs.end) {
                    let shift = (input - start) * bits;
                    let out = &mut panel[(input - inputs.start) * width..][..width];
                    for column in 0..width {
                        let code = (words[column] >> shift) & mask;
                        out[column] = (code as f32 - zeros[column]) * scales[column];
                    }
                }
            }
        }
    }

    /// Decodes a [`Packed`] matrix whose steps are `outputs`, and whose columns are `inputs`.
    #[inline(always)]
    fn decode_rows<T: Target, const BITS: usize>(
        &self,
        simd: T,
        outputs: Range<usize>,
        inputs: Range<usize>,
        packed: &mut [f32],
    ) {
        let BlockwiseCoding { block, row_len, .. } = self.plan.coding;
        let width = simd.tile_columns();
        let first_block = inputs.start / block;

        for (step, output) in outputs.clone().enumerate() {
            // A group of 8 codes takes as many bytes as a code has bits.
            let (groups, _) = self.weight.codes[output * row_len..][..row_len].as_chunks::<BITS>();
            let mut input = inputs.start;
            let mut current_block = first_block;
            while input < inputs.end {
                let scale = self.scale(current_block, output);
                let zero = self.zero(current_block, output);
                current_block += 1;
                let block_end = inputs.end.min(current_block * block);
                for group in &groups[input / GROUP..block_end / GROUP] {
                    let column = input - inputs.start;
                    let panel_start = column / width * width * outputs.len();
                    let out = &mut packed[panel_start + step * width + column % width..][..GROUP];
                    for (value, code) in out.iter_mut().zip(unpacked(*group)) {
                        *value = (code as f32 - zero) * scale;
                    }
                    input += GROUP;
                }
            }

            let filled = inputs.len() % width;
            if filled > 0 {
                let last_panel = &mut packed[(inputs.len() - filled) * outputs.len()..];
                last_panel[step * width..][filled..width].fill(0.0);
            }
        }
    }
}

/// The codes in the bytes of one group.
#[inline(always)]
fn unpacked<const BITS: usize>(group: [u8; BITS]) -> [i32; GROUP] {
    if BITS == 8 {
        return std::array::from_fn(|position| group[position].into());
    }
    let word = i32::from_le_bytes(std::array::from_fn(|at| if at < BITS { group[at] } else { 0 }));
    std::array::from_fn(|position| (word >> (position * BITS)) & ((1 << BITS) - 1))
}

// SAFETY: there is one result, whose rows follow one another.
unsafe impl Operands for BlockwiseOperands<'_> {
    fn left<'s>(
        &'s self,
        _isa: Isa,
        _batch: usize,
        rows: Range<usize>,
        steps: Range<usize>,
        _scratch: &'s mut [f32],
    ) -> Strip<'s> {
        let sizes = self.plan.blocking.sizes;
        Strip::in_place(Matrix::row_major(self.left, sizes.rows, sizes.depth).block(rows, steps))
    }

    fn right<'s>(
        &'s self,
        isa: Isa,
        _batch: usize,
        steps: Range<usize>,
        columns: Range<usize>,
        scratch: &'s mut [f32],
    ) -> Packed<'s> {
        vectorized!(isa, |simd| {
            let steps = steps.clone();
            let columns = columns.clone();
            match (self.plan.sum_over, self.plan.coding.bits) {
                (SumOver::Inputs, _) => self.decode_transposed(simd, steps, columns, scratch),
                (SumOver::Outputs, 2) => self.decode_rows::<_, 2>(simd, steps, columns, scratch),
                (SumOver::Outputs, 4) => self.decode_rows::<_, 4>(simd, steps, columns, scratch),
                (SumOver::Outputs, _) => self.decode_rows::<_, 8>(simd, steps, columns, scratch),
            }
        });
        Packed::new(isa, scratch, steps.len(), columns.len())
    }

    fn row_offset(&self, _batch: usize, row: usize) -> usize {
        row * self.plan.blocking.sizes.columns
    }
}
