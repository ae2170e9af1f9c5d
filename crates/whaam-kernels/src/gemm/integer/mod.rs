//! Exact products of 8-bit integers, on the processor's integer dot products.
//!
//! Each row on the left is shifted to start at zero, and each code on the right is read with a sign.
//! Sums over rows and columns undo both afterwards. As with bf16, the steps that share a lane are far
//! apart, so that joining them moves nothing across lanes.

mod dot;

use std::ops::Range;

use dot::{Dot, LARGEST_SMALL};

use super::ahead::Ahead;
use super::blocked::BLOCK_LEN;
use super::pack::{Matrix, Packed};
use super::quantized::{Coded, ROWS_AHEAD};
use super::tile::{Panel, ROWS, Start};
use super::{Output, Sizes};
use crate::gemm::epilogue;
use crate::reduce::Kind;
use crate::simd::isa::{Target, prefetch};
use crate::{Disjoint, Isa, Workers};

/// The most columns and rows of one task.
const TASK: [usize; 2] = [1024, 32 * ROWS];

/// Turns the lanes of bytes in the first half of each piece into twice as many of words.
#[inline(always)]
fn bytes_to_words(pieces: &mut [f32], len: usize, extend: impl Fn(u16) -> [u16; 2]) {
    for piece in pieces.chunks_exact_mut(len) {
        let (even, odd) = bytemuck::cast_slice_mut::<_, u16>(piece).split_at_mut(len);
        even.iter_mut().zip(odd).for_each(|(even, odd)| [*even, *odd] = extend(*even));
    }
}

/// One product, cut into tasks that each pack their columns over the whole depth.
#[derive(Clone, Copy, Debug)]
pub(super) struct IntegerProduct {
    sizes: Sizes,
    /// The lanes of bytes that the depth takes.
    lanes: usize,
    /// The lanes that a packed tile has room for.
    room: usize,
    task_columns: usize,
}

impl IntegerProduct {
    /// `None` if the processor has no kernel, or one tile would not fit the cache.
    pub fn new(sizes: Sizes, isa: Isa, threads: usize) -> Option<Self> {
        let (lanes, width) = (sizes.depth.div_ceil(4), isa.sweep_columns());
        let room = if Dot::fastest(isa)? == Dot::Bytes { lanes } else { 2 * lanes };
        let widest = (BLOCK_LEN / room).min(TASK[0]) / width * width;
        let across = sizes
            .columns
            .div_ceil(widest.max(1))
            .next_multiple_of(threads.div_ceil(sizes.rows.div_ceil(TASK[1])));
        let task_columns = sizes.columns.div_ceil(across).next_multiple_of(width);
        (widest > 0).then_some(Self { sizes, lanes, room, task_columns })
    }

    /// Each row of the left operand takes its lanes, its minimum and its sum.
    pub fn temporary_len(&self) -> usize {
        self.sizes.rows * (self.lanes + 2)
    }

    #[inline(always)]
    fn pack_left<T: Target>(&self, t: T, row: &[f32], out: &mut [f32]) {
        // Adding this to a small whole number leaves it in the low bits.
        const ROUNDER: f32 = 8_388_608.0;
        let (lowest, (lanes, totals)) = (Kind::Min.of_row(t, row), out.split_at_mut(self.lanes));
        totals.copy_from_slice(&[lowest, Kind::Sum.of_row(t, row)]);
        lanes.fill(0.0);
        for (part, values) in row.chunks(self.lanes).enumerate() {
            for (lane, x) in lanes.iter_mut().zip(values) {
                *lane = f32::from_bits(
                    lane.to_bits() | ((x + (ROUNDER - lowest)).to_bits() & 0xFF) << (part * 8),
                );
            }
        }
    }

    /// Also adds up each column, and says whether all codes are small.
    #[inline(always)]
    fn pack_right<T: Target>(
        &self,
        t: T,
        coded: &Coded<'_>,
        columns: Range<usize>,
        packed: &mut [f32],
        sums: &mut [i32],
    ) -> bool {
        let (width, flip) = (t.tile_columns(), u8::from(!coded.coding.is_signed) << 7);
        let (zeros, mut joined) = ([flip; TASK[0]], [0.0; TASK[0]]);
        let (len, row_len, mut largest) = (columns.len(), self.sizes.columns, 0);
        for lane in 0..self.lanes {
            let rows: [&[u8]; 4] = std::array::from_fn(|part| match lane + part * self.lanes {
                step if step < self.sizes.depth => {
                    &coded.codes[step * row_len + columns.start..][..len]
                }
                _ => &zeros[..len],
            });
            for row in rows {
                let ahead = row.as_ptr().wrapping_add(ROWS_AHEAD * row_len);
                (0..len).step_by(64).for_each(|line| prefetch(ahead.wrapping_add(line).cast()));
                // Shifted like this, small codes are the lowest bytes.
                let shifted = row.iter().map(|code| (code ^ flip).wrapping_add(LARGEST_SMALL));
                largest = shifted.fold(largest, u8::max);
            }
            for (at, (joined, sum)) in joined[..len].iter_mut().zip(&mut sums[..len]).enumerate() {
                // SAFETY: each row has `len` codes.
                let codes = rows.map(|row| unsafe { row.get_unchecked(at) } ^ flip);
                *sum += codes.iter().map(|&code| i32::from(code as i8)).sum::<i32>();
                let bits = codes.iter().rfold(0, |bits, &code| bits << 8 | u32::from(code));
                *joined = f32::from_bits(bits);
            }
            for first in (0..len).step_by(width) {
                packed[first * self.room + lane * width..][..width]
                    .copy_from_slice(&joined[first..][..width]);
            }
        }
        largest <= 2 * LARGEST_SMALL
    }

    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        coded: &Coded<'_>,
        Output { epilogue, temporary, out, .. }: Output<'_>,
    ) {
        let (isa, Sizes { rows, columns, depth, .. }, stride) =
            (workers.isa, self.sizes, self.lanes + 2);
        workers.for_chunks(temporary, 16 * stride, |at, chunk| {
            let pairs =
                coded.left[at / stride * depth..].chunks(depth).zip(chunk.chunks_mut(stride));
            vectorized!(isa, |t| for (row, out) in pairs {
                self.pack_left(t, row, out);
            });
        });
        let (left, out, across) =
            (&*temporary, Disjoint::new(out), columns.div_ceil(self.task_columns));
        workers.for_each(across * rows.div_ceil(TASK[1]), &|task, scratch| {
            let (top, first) = (task / across * TASK[1], task % across * self.task_columns);
            let (own, (epilogue_room, packed)) = (
                first..columns.min(first + self.task_columns),
                scratch.split_at_mut(epilogue::SCRATCH),
            );
            let (mut sums, mut zeros, mut scales) = ([0; TASK[0]], [0; TASK[0]], [0.0; TASK[0]]);
            let (packed, words) = packed.split_at_mut(BLOCK_LEN);
            let tile_stride = self.room * isa.tile_columns();
            let is_small =
                vectorized!(isa, |t| self.pack_right(t, coded, own.clone(), packed, &mut sums));
            let dot = Dot::fastest(isa)
                .filter(|&dot| is_small || dot == Dot::Bytes)
                .unwrap_or(Dot::Words);
            if dot == Dot::Words {
                let tiles = &mut packed[..own.len().div_ceil(isa.tile_columns()) * tile_stride];
                vectorized!(isa, |_t| bytes_to_words(tiles, tile_stride, |pair| [
                    pair as i8 as u16,
                    (pair as i16 >> 8) as u16
                ]));
            }
            for (at, column) in own.clone().enumerate() {
                (scales[at], zeros[at]) = (
                    coded.setting(0, 0, column),
                    coded.setting(1, 0, column) as i32
                        - if coded.coding.is_signed { 0 } else { 128 },
                );
            }
            for start in (top..rows.min(top + TASK[1])).step_by(ROWS) {
                // SAFETY: these columns of these rows are this task's, and only one slice of a row is in use at a time.
                let result = |row: usize| unsafe { out.part(row * columns + own.start, own.len()) };
                let (count, right) = (ROWS.min(rows - start), Packed { data: packed, tile_stride });
                let (mut strip, mut lanes) =
                    (Matrix::row_major(left, stride).from(start, 0), self.lanes);
                if dot == Dot::Words {
                    let words = &mut words[..count * self.room];
                    for (words, bytes) in words.chunks_mut(self.room).zip(strip.data.chunks(stride))
                    {
                        words[..lanes].copy_from_slice(&bytes[..lanes]);
                    }
                    vectorized!(isa, |_t| bytes_to_words(words, self.room, |pair| [
                        pair & 0xFF,
                        pair >> 8
                    ]));
                    (strip, lanes) = (Matrix::row_major(words, self.room), self.room);
                }
                let target = |row| (result(start + row), Start::Zero);
                let panel = Panel::new(isa, (strip, right), [count, lanes, own.len()], target);
                let mut ahead = Ahead::default();
                (start..start + count).for_each(|row| {
                    ahead.add_row(out.start().wrapping_add(row * columns + own.start).addr())
                });
                // SAFETY: the product was chosen for this instruction set.
                unsafe { dot.multiply(isa, &panel.fetching(&ahead)) };
                for row in start..start + count {
                    let (lowest, total, values) = (
                        left[row * stride + self.lanes],
                        left[row * stride + self.lanes + 1],
                        result(row),
                    );
                    // The last term keeps a NaN.
                    let (lowest, total, poison) = (lowest as i32, total as i32, total * 0.0);
                    vectorized!(isa, |_t| for (((value, sum), zero), scale) in
                        values.iter_mut().zip(&sums).zip(&zeros).zip(&scales)
                    {
                        *value = (value.to_bits() as i32)
                            .wrapping_add(lowest.wrapping_mul(*sum))
                            .wrapping_sub(total.wrapping_mul(*zero))
                            as f32
                            * scale
                            + poison;
                    });
                    // SAFETY: as above.
                    unsafe {
                        epilogue.apply(isa, row * columns + own.start, values, epilogue_room)
                    };
                }
            }
        });
    }
}
