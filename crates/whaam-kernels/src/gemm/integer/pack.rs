//! Packs the operands of an integer matmul, four bytes to the place of one float.
//!
//! With `n` lanes, lane `i` holds the steps `i`, `i + n`, `i + 2n` and `i + 3n`. As with bf16, steps
//! that far apart are in the same position of four vectors, so joining them moves nothing across
//! lanes. Steps past the end are zero.
//!
//! A *step* is one term of each sum, and a *tile* is a few vectors of the right operand's columns.
//! `gemm/mod.rs` defines the other terms.

use std::ops::Range;

use super::dot_product::LARGEST_SMALL_CODE;
use super::{IntegerMatMul, MAX_TASK_COLUMNS};
use crate::Isa;
use crate::gemm::quantized::{PREFETCH_ROWS, QuantizedOperands};
use crate::reduce::Kind;
use crate::simd::{Target, prefetch};

const LINE_BYTES: usize = 64;

/// A packed row of the left operand.
pub(super) struct LeftRow<'a> {
    /// The elements less `minimum`, as bytes.
    pub lanes: &'a [f32],
    pub minimum: f32,
    /// The sum of the elements.
    pub sum: f32,
}

impl<'a> LeftRow<'a> {
    /// The floats that a row takes after its lanes.
    pub const EXTRA_LEN: usize = 2;

    /// Reads what [`pack`](Self::pack) wrote.
    #[inline]
    pub fn new(packed: &'a [f32]) -> Self {
        let (lanes, &[minimum, sum]) = packed.split_last_chunk().expect("a row has its extras");
        Self { lanes, minimum, sum }
    }

    /// Packs `row`, whose elements are whole numbers at most 255 apart.
    pub fn pack(isa: Isa, row: &[f32], packed: &mut [f32]) {
        // Adding 2^23 to a small whole number leaves that number in the low bits of the float.
        const TO_LOW_BITS: f32 = 8_388_608.0;

        let minimum = Kind::Min.of_row(isa, row);
        let (lanes, extras) = packed.split_last_chunk_mut().expect("a row has its extras");
        *extras = [minimum, Kind::Sum.of_row(isa, row)];

        lanes.fill(0.0);
        vectorized!(
            isa,
            |_simd| for (byte_index, quarter) in row.chunks(lanes.len()).enumerate() {
                for (lane, value) in lanes.iter_mut().zip(quarter) {
                    let byte = (value + (TO_LOW_BITS - minimum)).to_bits() & 0xFF;
                    *lane = f32::from_bits(lane.to_bits() | byte << (byte_index * 8));
                }
            }
        );
    }
}

impl IntegerMatMul {
    /// Packs these `columns` of the codes as signed bytes, and adds each column to its element of
    /// `sums`. Returns whether all are small enough for `DotProduct::SmallBytes`.
    #[inline(always)]
    pub(super) fn pack_right<T: Target>(
        &self,
        simd: T,
        operands: &QuantizedOperands<'_>,
        columns: Range<usize>,
        packed: &mut [f32],
        sums: &mut [i32],
    ) -> bool {
        let width = simd.tile_columns();
        let len = columns.len();
        let row_len = self.sizes.columns;
        // Flipping its top bit turns an unsigned code into a signed one that is 128 smaller.
        let sign_flip = u8::from(!operands.coding.is_signed) << 7;
        let zero_codes = [sign_flip; MAX_TASK_COLUMNS];

        let mut joined = [0.0; MAX_TASK_COLUMNS];
        let mut largest_shifted = 0;
        for lane in 0..self.lanes {
            let mut rows = [&zero_codes[..len]; 4];
            for (byte_index, row) in rows.iter_mut().enumerate() {
                let step = lane + byte_index * self.lanes;
                if step < self.sizes.depth {
                    *row = &operands.codes[step * row_len + columns.start..][..len];
                }
            }

            for row in rows {
                let later_row = row.as_ptr().wrapping_add(PREFETCH_ROWS * row_len);
                for line in (0..len).step_by(LINE_BYTES) {
                    prefetch(later_row.wrapping_add(line).cast());
                }
                // Shifted like this, the small codes are the lowest unsigned bytes.
                for code in row {
                    let shifted = (code ^ sign_flip).wrapping_add(LARGEST_SMALL_CODE);
                    largest_shifted = u8::max(largest_shifted, shifted);
                }
            }

            for (column, (joined, sum)) in
                joined[..len].iter_mut().zip(&mut sums[..len]).enumerate()
            {
                let mut bits = 0;
                let mut lane_sum = 0;
                for (byte_index, row) in rows.iter().enumerate() {
                    // SAFETY: each row has `len` codes. A check would keep this from being vectorised.
                    let code = unsafe { row.get_unchecked(column) } ^ sign_flip;
                    bits |= u32::from(code) << (byte_index * 8);
                    lane_sum += i32::from(code as i8);
                }
                *joined = f32::from_bits(bits);
                *sum += lane_sum;
            }
            for first in (0..len).step_by(width) {
                let tile_row = &mut packed[first * self.lane_capacity + lane * width..][..width];
                tile_row.copy_from_slice(&joined[first..][..width]);
            }
        }
        largest_shifted <= 2 * LARGEST_SMALL_CODE
    }
}

/// Widens packed tiles of the right operand, each `tile_len` long, for `DotProduct::Words`.
pub(super) fn widen_signed(isa: Isa, tiles: &mut [f32], tile_len: usize) {
    let split = |bytes: u16| [bytes as i8 as u16, (bytes as i16 >> 8) as u16];
    vectorized!(isa, |_simd| bytes_to_words(tiles, tile_len, split));
}

/// Widens rows of the left operand, each `row_len` long, for `DotProduct::Words`.
pub(super) fn widen_unsigned(isa: Isa, rows: &mut [f32], row_len: usize) {
    let split = |bytes: u16| [bytes & 0xFF, bytes >> 8];
    vectorized!(isa, |_simd| bytes_to_words(rows, row_len, split));
}

/// Each piece of `piece_len` floats has bytes in its first half. This turns the even ones into words
/// where they are, and the odd ones into words in the second half. Both operands change alike, so their
/// steps still meet.
#[inline(always)]
fn bytes_to_words(pieces: &mut [f32], piece_len: usize, split: impl Fn(u16) -> [u16; 2]) {
    for piece in pieces.chunks_exact_mut(piece_len) {
        let words: &mut [u16] = bytemuck::cast_slice_mut(piece);
        let (evens, odds) = words.split_at_mut(piece_len);
        for (even, odd) in evens.iter_mut().zip(odds) {
            [*even, *odd] = split(*even);
        }
    }
}
