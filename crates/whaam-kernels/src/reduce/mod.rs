//! Sums, maxima and minima of floats over the middle axis of `[outer, len, inner]`.
//!
//! If `inner` is 1, each result comes from one contiguous row, whose lanes are combined at the end.
//! Otherwise the vectors run along `inner`, and whole rows are combined with each other.

pub mod sequential;

use fearless_simd::prelude::*;

use crate::parallel::{MAX_PARTS, TASK_ELEMENTS};
use crate::shape::{chunk_range, chunks_of, part_range};
use crate::simd::{Target, math};
use crate::{AxisSplit, Disjoint, Floats, Isa, Workers};

/// How many columns one task takes, so that its running results stay in the first-level cache.
const TASK_COLUMNS: usize = 2048;
/// So many rows are combined in registers before they join the running results. That saves loads
/// and stores, and makes a sum more accurate.
const ROWS_AT_ONCE: usize = 8;

/// What a reduction computes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// The sum.
    Sum,
    /// The maximum, which is NaN if any element is.
    Max,
    /// The minimum, which is NaN if any element is.
    Min,
}

impl Kind {
    /// The result for no elements, which changes nothing when it is combined with another.
    #[inline(always)]
    fn identity(self) -> f32 {
        match self {
            Self::Sum => 0.0,
            Self::Max => f32::NEG_INFINITY,
            Self::Min => f32::INFINITY,
        }
    }

    #[inline(always)]
    fn combine<T: Target>(self, a: T::Vector, b: T::Vector) -> T::Vector {
        match self {
            Self::Sum => a + b,
            Self::Max => math::maximum::<T>(a, b),
            Self::Min => -math::maximum::<T>(-a, -b),
        }
    }

    /// Reduces one row, inside another kernel's vectorised code. `self` should be a constant.
    #[inline(always)]
    pub(crate) fn of_row_inline<T: Target>(self, simd: T, row: &[f32]) -> f32 {
        // Four independent accumulators hide the latency of combining.
        let mut accumulators = [simd.splat(self.identity()); 4];
        let mut blocks = row.chunks_exact(4 * T::LANES);
        for block in &mut blocks {
            for (index, accumulator) in accumulators.iter_mut().enumerate() {
                let vector = simd.load_whole(block, index * T::LANES);
                *accumulator = self.combine::<T>(*accumulator, vector);
            }
        }
        let [a, b, c, d] = accumulators;
        let mut result = self.combine::<T>(self.combine::<T>(a, b), self.combine::<T>(c, d));

        let rest = blocks.remainder();
        for_vectors!(T, rest.len(), |at, lanes| {
            result = self.combine::<T>(result, simd.load_or(rest, at, lanes, self.identity()))
        });

        match self {
            Self::Sum => result.reduce_sum(),
            Self::Max | Self::Min if result.is_nan().any_true() => f32::NAN,
            Self::Max => result.reduce_max(),
            Self::Min => -(-result).reduce_max(),
        }
    }

    /// Reduces one row.
    pub(crate) fn of_row(self, isa: Isa, row: &[f32]) -> f32 {
        let mut result = [0.0];
        self.of_rows_of_width(isa, row, row.len(), &mut result);
        result[0]
    }

    /// Reduces each of the equally long rows of `x` to one element of `out`.
    pub fn of_rows(self, isa: Isa, x: &[f32], out: &mut [f32]) {
        self.of_rows_of_width(isa, x, x.len() / out.len(), out);
    }

    #[inline]
    fn of_rows_of_width(self, isa: Isa, x: &[f32], width: usize, out: &mut [f32]) {
        vectorized!(isa, |simd| for (index, result) in out.iter_mut().enumerate() {
            let row = &x[index * width..][..width];
            // Each arm gets a loop of its own, in which the kind is a constant.
            *result = match self {
                Self::Sum => Self::Sum.of_row_inline(simd, row),
                Self::Max => Self::Max.of_row_inline(simd, row),
                Self::Min => Self::Min.of_row_inline(simd, row),
            };
        });
    }

    /// Combines the first `row_count` rows of `x`, which are `stride` apart, into the row `out`.
    fn of_columns(self, isa: Isa, x: &[f32], row_count: usize, stride: usize, out: &mut [f32]) {
        out.fill(self.identity());
        vectorized!(isa, |simd| match self {
            Self::Sum => Self::Sum.combine_rows(simd, x, row_count, stride, out),
            Self::Max => Self::Max.combine_rows(simd, x, row_count, stride, out),
            Self::Min => Self::Min.combine_rows(simd, x, row_count, stride, out),
        });
    }

    /// Like [`of_columns`](Self::of_columns), a few widened rows at a time.
    fn of_narrow_columns(
        self,
        isa: Isa,
        piece: NarrowPiece<'_>,
        scratch: &mut [f32],
        out: &mut [f32],
    ) {
        let NarrowPiece { x, start, row_count, stride } = piece;
        let width = out.len();
        out.fill(self.identity());
        for rows in chunks_of(0..row_count, (2 * TASK_COLUMNS / width).max(ROWS_AT_ONCE - 1)) {
            // The results so far are one more row.
            let (so_far, widened) = scratch[..(rows.len() + 1) * width].split_at_mut(width);
            so_far.copy_from_slice(out);
            if width == stride {
                x.copy_to(isa, start + rows.start * stride, widened);
            } else {
                for (row, floats) in rows.clone().zip(widened.chunks_exact_mut(width)) {
                    x.copy_to(isa, start + row * stride, floats);
                }
            }
            if width == 1 {
                self.of_rows_of_width(isa, scratch, rows.len() + 1, out);
            } else {
                self.of_columns(isa, scratch, rows.len() + 1, width, out);
            }
        }
    }

    #[inline(always)]
    fn combine_rows<T: Target>(
        self,
        simd: T,
        x: &[f32],
        row_count: usize,
        stride: usize,
        out: &mut [f32],
    ) {
        for first_row in (0..row_count).step_by(ROWS_AT_ONCE) {
            for_vectors!(T, out.len(), |at, lanes| {
                let mut block = simd.load(x, first_row * stride + at, lanes);
                for row in first_row + 1..row_count.min(first_row + ROWS_AT_ONCE) {
                    block = self.combine::<T>(block, simd.load(x, row * stride + at, lanes));
                }
                simd.store(self.combine::<T>(simd.load(out, at, lanes), block), out, at, lanes)
            });
        }
    }
}

/// Some rows of a tensor of 16-bit floats, which are `stride` apart from `start` on.
struct NarrowPiece<'a> {
    x: Floats<'a>,
    start: usize,
    row_count: usize,
    stride: usize,
}

/// The plan of a reduction of `[outer, len, inner]` to `[outer, inner]`.
#[derive(Clone, Copy, Debug)]
pub struct Reduce {
    kind: Kind,
    shape: AxisSplit,
    /// The number of parts that the middle axis is cut into. With few results, that is the only way
    /// to occupy many threads. The parts' results are reduced in a second pass.
    parts: usize,
}

impl Reduce {
    /// Plans a reduction.
    pub fn new(kind: Kind, shape: AxisSplit) -> Self {
        let AxisSplit { outer, len, inner } = shape;
        let tasks_without_parts = (outer * inner.div_ceil(TASK_COLUMNS)).max(1);
        let worthwhile_parts = (len * inner.min(TASK_COLUMNS) / TASK_ELEMENTS).min(len / 32);
        let parts = (MAX_PARTS / tasks_without_parts).min(worthwhile_parts).max(1);
        Self { kind, shape, parts }
    }

    /// Plans the reduction of `parts` equally long partial results to one of `len`.
    fn of_partials(kind: Kind, parts: usize, len: usize) -> Self {
        Self { kind, shape: AxisSplit { outer: 1, len: parts, inner: len }, parts: 1 }
    }

    /// The number of floats of temporary memory that [`run`](Self::run) needs.
    pub fn temporary_len(&self) -> usize {
        if self.parts == 1 { 0 } else { self.parts * self.shape.outer * self.shape.inner }
    }

    /// Reduces `x` into `out`.
    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        x: Floats<'_>,
        temporary: &mut [f32],
        out: &mut [f32],
    ) {
        if self.parts == 1 {
            return self.run_parts(workers, x, out);
        }
        self.run_parts(workers, x, temporary);
        let result_len = self.shape.outer * self.shape.inner;
        let partials = Floats::F32(temporary);
        Self::of_partials(self.kind, self.parts, result_len).run_parts(workers, partials, out);
    }

    /// Writes one result for each part, as `[parts, outer, inner]`.
    fn run_parts(&self, workers: &mut Workers<'_>, x: Floats<'_>, out: &mut [f32]) {
        let isa = workers.isa;
        let Self { kind, shape: AxisSplit { outer, len, inner }, parts } = *self;
        let out = Disjoint::new(out);

        // A piece is one block of columns of one row of `out`. Small pieces share a task.
        let column_blocks = inner.div_ceil(TASK_COLUMNS);
        let piece_count = parts * outer * column_blocks;
        let piece_elements = len / parts * inner.min(TASK_COLUMNS);
        let pieces_per_task = TASK_ELEMENTS.div_ceil(piece_elements.max(1));

        workers.for_each(piece_count.div_ceil(pieces_per_task), &|task, scratch| {
            for piece in chunk_range(task, pieces_per_task, piece_count) {
                let out_row = piece / column_blocks;
                let columns = chunk_range(piece % column_blocks, TASK_COLUMNS, inner);
                let rows = part_range(out_row / outer, parts, len);
                let start = (out_row % outer * len + rows.start) * inner + columns.start;
                // SAFETY: each piece has its own columns of one row of `out`.
                let out = unsafe { out.part(out_row * inner + columns.start, columns.len()) };
                let Floats::F32(floats) = x else {
                    let piece = NarrowPiece { x, start, row_count: rows.len(), stride: inner };
                    kind.of_narrow_columns(isa, piece, scratch, out);
                    continue;
                };
                let x = floats.get(start..).unwrap_or_default();
                if inner == 1 {
                    kind.of_rows_of_width(isa, x, rows.len(), out);
                } else {
                    kind.of_columns(isa, x, rows.len(), inner, out);
                }
            }
        });
    }
}

/// Adds up the first `parts` slices of `partials`, each as long as `out`.
pub(crate) fn sum_parts(
    workers: &mut Workers<'_>,
    partials: &[f32],
    parts: usize,
    out: &mut [f32],
) {
    Reduce::of_partials(Kind::Sum, parts, out.len()).run_parts(workers, Floats::F32(partials), out);
}

/// Writes the position of the first maximum of each row of `x`. NaN counts as the largest value.
pub fn arg_max(workers: &mut Workers<'_>, x: &[f32], width: usize, out: &mut [i64]) {
    let isa = workers.isa;
    workers.for_chunks(out, TASK_ELEMENTS.div_ceil(width.max(1)), |first_row, out| {
        for (row, result) in x[first_row * width..].chunks_exact(width).zip(out) {
            let largest = Kind::Max.of_row(isa, row);
            let position = row.iter().position(|&value| value == largest || value.is_nan());
            *result = position.unwrap_or(0) as i64;
        }
    });
}
