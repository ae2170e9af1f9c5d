//! Exact products of 8-bit integers, on the processor's integer dot products.
//!
//! Each row on the left is shifted to start at zero, and each code on the right is read with a sign.
//! Sums over rows and columns undo both afterwards. As with bf16, the steps that share a lane are far
//! apart, so that joining them moves nothing across lanes.

use std::ops::Range;

use super::blocked::BLOCK_LEN;
use super::pack::{Matrix, Packed};
use super::quantized::{Coded, ROWS_AHEAD};
use super::tile::{Panel, ROWS, Start};
use super::{Output, Sizes};
use crate::isa::{Target, Token, prefetch};
use crate::reduce::Kind;
use crate::{Disjoint, Isa, Team, epilogue};

/// The most columns and rows of one task.
const TASK: [usize; 2] = [1024, 32 * ROWS];

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use fearless_simd::prelude::*;

    use crate::gemm::tile::with_dot_product;
    use crate::isa::Target;

    #[derive(Clone, Copy)]
    pub struct Integers<T>(pub T);

    with_dot_product!(Integers<fearless_simd::Avx512>, |t, right, left, sum| {
        // SAFETY: the token proves AVX-512 with VNNI.
        unsafe {
            let (right, left) =
                (_mm512_castps_si512(right.into()), _mm512_castps_si512(left.into()));
            _mm512_castsi512_ps(_mm512_dpbusd_epi32(_mm512_castps_si512(sum.into()), left, right))
                .simd_into(t)
        }
    });

    with_dot_product!(Integers<fearless_simd::Avx2>, |t, right, left, sum| {
        // SAFETY: the token proves AVX2.
        unsafe {
            let products = _mm256_madd_epi16(
                _mm256_castps_si256(right.into()),
                _mm256_castps_si256(left.into()),
            );
            _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(sum.into()), products))
                .simd_into(t)
        }
    });
}

/// How many steps share a lane, if `isa` has such dot products.
fn steps_per_lane(isa: Isa) -> Option<usize> {
    match isa.token {
        #[cfg(target_arch = "x86_64")]
        Token::Avx512(_) => Some(4),
        #[cfg(target_arch = "x86_64")]
        Token::Avx2(_) => Some(2),
        Token::Portable(_) => None,
        #[allow(unreachable_patterns, reason = "the tokens depend on the target")]
        _ => None,
    }
}

#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables, reason = "there is no kernel"))]
fn multiply(isa: Isa, panel: &Panel<'_>) {
    #[cfg(target_arch = "x86_64")]
    use fearless_simd::Simd as _;
    match isa.token {
        #[cfg(target_arch = "x86_64")]
        Token::Avx512(t) => t.vectorize(
            #[inline(always)]
            || panel.multiply_with(x86::Integers(t)),
        ),
        #[cfg(target_arch = "x86_64")]
        Token::Avx2(t) => t.vectorize(
            #[inline(always)]
            || panel.multiply_with(x86::Integers(t)),
        ),
        _ => unreachable!("the kernel is chosen only where it is available"),
    }
}

/// One product, cut into tasks that each pack their columns over the whole depth.
#[derive(Clone, Copy, Debug)]
pub(super) struct IntegerProduct {
    sizes: Sizes,
    /// The bits that one step has in a lane, and the lanes that the depth takes.
    bits: usize,
    lanes: usize,
    task_columns: usize,
}

impl IntegerProduct {
    /// `None` if the processor has no kernel, or one tile would not fit the cache.
    pub fn new(sizes: Sizes, isa: Isa, threads: usize) -> Option<Self> {
        let (steps, width) = (steps_per_lane(isa)?, isa.tile_columns());
        let lanes = sizes.depth.div_ceil(steps);
        let widest = (BLOCK_LEN / lanes).min(TASK[0]) / width * width;
        let across = sizes
            .columns
            .div_ceil(widest.max(1))
            .next_multiple_of(threads.div_ceil(sizes.rows.div_ceil(TASK[1])));
        let task_columns = sizes.columns.div_ceil(across).next_multiple_of(width);
        (widest > 0).then_some(Self { sizes, bits: 32 / steps, lanes, task_columns })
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
                    lane.to_bits()
                        | ((x + (ROUNDER - lowest)).to_bits() & 0xFF) << (part * self.bits),
                );
            }
        }
    }

    /// Also adds up each column.
    #[inline(always)]
    fn pack_right<T: Target>(
        &self,
        t: T,
        coded: &Coded<'_>,
        columns: Range<usize>,
        packed: &mut [f32],
        sums: &mut [i32],
    ) {
        let bits = self.bits;
        let (width, flip, mask) = (
            t.tile_columns(),
            u8::from(!coded.coding.is_signed) << 7,
            u32::MAX >> (32 - self.bits),
        );
        for lane in 0..self.lanes {
            for first in (0..columns.len()).step_by(width) {
                let (mut joined, len) = ([0_u32; 64], width.min(columns.len() - first));
                for (part, step) in (lane..self.sizes.depth).step_by(self.lanes).enumerate() {
                    let codes = &coded.codes[step * self.sizes.columns + columns.start + first..];
                    prefetch(codes.as_ptr().wrapping_add(ROWS_AHEAD * self.sizes.columns).cast());
                    let mut join = |len: usize| {
                        for ((joined, sum), &code) in joined[..len]
                            .iter_mut()
                            .zip(&mut sums[first..][..len])
                            .zip(&codes[..len])
                        {
                            let signed = i32::from((code ^ flip) as i8);
                            (*joined, *sum) =
                                (*joined | (signed as u32 & mask) << (part * bits), *sum + signed);
                        }
                    };
                    // A whole tile has a length that the compiler knows.
                    if len == width { join(width) } else { join(len) }
                }
                packed[first * self.lanes + lane * width..][..width]
                    .iter_mut()
                    .zip(&joined)
                    .for_each(|(out, &bits)| *out = f32::from_bits(bits));
            }
        }
    }

    pub fn run(
        &self,
        team: &mut Team<'_>,
        coded: &Coded<'_>,
        Output { epilogue, temporary, out, .. }: Output<'_>,
    ) {
        let (isa, Sizes { rows, columns, depth, .. }, stride) =
            (team.isa, self.sizes, self.lanes + 2);
        team.for_chunks(temporary, 16 * stride, |at, chunk| {
            let pairs =
                coded.left[at / stride * depth..].chunks(depth).zip(chunk.chunks_mut(stride));
            vectorized!(isa, |t| for (row, out) in pairs {
                self.pack_left(t, row, out);
            });
        });
        let (left, out, across) =
            (&*temporary, Disjoint::new(out), columns.div_ceil(self.task_columns));
        team.for_each(across * rows.div_ceil(TASK[1]), &|task, scratch| {
            let (top, first) = (task / across * TASK[1], task % across * self.task_columns);
            let (own, (epilogue_room, packed)) = (
                first..columns.min(first + self.task_columns),
                scratch.split_at_mut(epilogue::SCRATCH),
            );
            let (mut sums, mut zeros, mut scales) = ([0; TASK[0]], [0; TASK[0]], [0.0; TASK[0]]);
            vectorized!(isa, |t| self.pack_right(t, coded, own.clone(), packed, &mut sums));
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
                let (count, operands) = (
                    ROWS.min(rows - start),
                    (
                        Matrix::row_major(left, stride).from(start, 0),
                        Packed::new(isa, packed, self.lanes),
                    ),
                );
                multiply(
                    isa,
                    &Panel::new(isa, operands, [count, self.lanes, own.len()], |row| {
                        (result(start + row), Start::Zero)
                    })
                    .fetching(&[]),
                );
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
