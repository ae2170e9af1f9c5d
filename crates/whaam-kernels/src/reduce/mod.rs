//! Sums and extremes over the middle axis of `[outer, len, inner]`.

pub mod sequential;

use fearless_simd::prelude::*;

use crate::parallel::{MAX_PARTS, TASK_ELEMENTS};
use crate::simd::isa::Target;
use crate::simd::math;
use crate::{AxisSplit, Disjoint, Isa, Workers};

/// How many columns one task takes, so that its running results stay in the first-level cache.
const TASK_COLUMNS: usize = 2048;

/// What is computed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// The sum.
    Sum,
    /// The maximum, which is NaN if any element is.
    Max,
    /// The minimum, likewise.
    Min,
}

impl Kind {
    fn neutral(self) -> f32 {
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

    /// Reduces one run of elements.
    #[inline(always)]
    pub(crate) fn of_row<T: Target>(self, t: T, row: &[f32]) -> f32 {
        let mut results = [t.splat(self.neutral()); 4];
        let mut blocks = row.chunks_exact(4 * T::LANES);
        for block in &mut blocks {
            for (index, result) in results.iter_mut().enumerate() {
                *result = self.combine::<T>(*result, t.load(block, index * T::LANES, T::LANES));
            }
        }
        let [a, b, c, d] = results;
        let mut result = self.combine::<T>(self.combine::<T>(a, b), self.combine::<T>(c, d));
        for_vectors!(T, blocks.remainder().len(), |at, lanes| {
            result =
                self.combine::<T>(result, t.load_or(blocks.remainder(), at, lanes, self.neutral()))
        });
        match self {
            Self::Sum => result.reduce_sum(),
            _ if result.is_nan().any_true() => f32::NAN,
            Self::Max => result.reduce_max(),
            Self::Min => -(-result).reduce_max(),
        }
    }

    /// Reduces each of the equally long rows of `x` to one element of `out`.
    pub fn of_rows(self, isa: Isa, x: &[f32], out: &mut [f32]) {
        let rows = x.chunks_exact(x.len() / out.len());
        vectorized!(isa, |t| for (row, out) in rows.zip(out) {
            *out = match self {
                Self::Sum => Self::Sum.of_row(t, row),
                Self::Max => Self::Max.of_row(t, row),
                Self::Min => Self::Min.of_row(t, row),
            };
        });
    }

    /// Reduces `count` rows, `stride` apart, into `out`.
    #[inline(always)]
    fn of_columns<T: Target>(
        self,
        t: T,
        rows: &[f32],
        count: usize,
        stride: usize,
        out: &mut [f32],
    ) {
        out.fill(self.neutral());
        for first in (0..count).step_by(8) {
            for_vectors!(T, out.len(), |at, lanes| {
                let mut block = t.load(rows, first * stride + at, lanes);
                for row in first + 1..count.min(first + 8) {
                    block = self.combine::<T>(block, t.load(rows, row * stride + at, lanes));
                }
                t.store(self.combine::<T>(t.load(out, at, lanes), block), out, at, lanes)
            });
        }
    }
}

/// A reduction of `[outer, len, inner]` to `[outer, inner]`.
#[derive(Clone, Copy, Debug)]
pub struct Reduce {
    kind: Kind,
    shape: [usize; 3],
    /// The number of pieces that the middle axis is cut into.
    parts: usize,
}

impl Reduce {
    /// Plans a reduction.
    pub fn new(kind: Kind, AxisSplit { outer, len, inner }: AxisSplit) -> Self {
        let shape = [outer, len, inner];
        let tasks = (outer * inner.div_ceil(TASK_COLUMNS)).max(1);
        let worthwhile = (len * inner.min(TASK_COLUMNS) / TASK_ELEMENTS).min(len / 32);
        Self { kind, shape, parts: (MAX_PARTS / tasks).min(worthwhile).max(1) }
    }

    /// The number of floats of temporary memory that [`run`](Self::run) needs.
    pub fn temporary_len(&self) -> usize {
        if self.parts == 1 { 0 } else { self.parts * self.shape[0] * self.shape[2] }
    }

    /// Reduces `x` into `out`.
    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        x: &[f32],
        temporary: &mut [f32],
        out: &mut [f32],
    ) {
        if self.parts == 1 {
            return self.run_parts(workers, x, out);
        }
        self.run_parts(workers, x, temporary);
        let shape = [1, self.parts, self.shape[0] * self.shape[2]];
        Self { shape, parts: 1, ..*self }.run_parts(workers, temporary, out);
    }

    /// Writes `[parts, outer, inner]`.
    fn run_parts(&self, workers: &mut Workers<'_>, x: &[f32], out: &mut [f32]) {
        let (Self { kind, shape: [outer, len, inner], parts }, isa) = (*self, workers.isa);
        let blocks = inner.div_ceil(TASK_COLUMNS);
        let pieces = parts * outer * blocks;
        let pieces_per_task =
            TASK_ELEMENTS.div_ceil((len / parts * inner.min(TASK_COLUMNS)).max(1));
        let out = Disjoint::new(out);
        workers.for_each(pieces.div_ceil(pieces_per_task), &|task, _| {
            for piece in task * pieces_per_task..pieces.min((task + 1) * pieces_per_task) {
                let (result, column) = (piece / blocks, piece % blocks * TASK_COLUMNS);
                let (part, group) = (result / outer, result % outer);
                let (first, end) = (len * part / parts, len * (part + 1) / parts);
                let rows = x.get((group * len + first) * inner + column..).unwrap_or_default();
                // SAFETY: each piece has its own columns of one row of the result.
                let out =
                    unsafe { out.part(result * inner + column, TASK_COLUMNS.min(inner - column)) };
                vectorized!(isa, |t| match (kind, inner) {
                    (Kind::Sum, 1) => out[0] = Kind::Sum.of_row(t, &rows[..end - first]),
                    (Kind::Max, 1) => out[0] = Kind::Max.of_row(t, &rows[..end - first]),
                    (Kind::Min, 1) => out[0] = Kind::Min.of_row(t, &rows[..end - first]),
                    (Kind::Min, _) => Kind::Min.of_columns(t, rows, end - first, inner, out),
                    (Kind::Sum, _) => Kind::Sum.of_columns(t, rows, end - first, inner, out),
                    (Kind::Max, _) => Kind::Max.of_columns(t, rows, end - first, inner, out),
                });
            }
        });
    }
}

/// Adds up the `parts` equally long pieces of `partials`.
pub(crate) fn sum_parts(
    workers: &mut Workers<'_>,
    partials: &[f32],
    parts: usize,
    out: &mut [f32],
) {
    Reduce { kind: Kind::Sum, shape: [1, parts, out.len()], parts: 1 }
        .run_parts(workers, partials, out);
}

/// The position of the first maximum of each row of `x`. NaN counts as the largest value.
pub fn arg_max(workers: &mut Workers<'_>, x: &[f32], width: usize, out: &mut [i64]) {
    let isa = workers.isa;
    workers.for_chunks(out, TASK_ELEMENTS.div_ceil(width.max(1)), |first, out| {
        for (row, out) in x[first * width..].chunks_exact(width).zip(out) {
            let best = vectorized!(isa, |t| Kind::Max.of_row(t, row));
            *out =
                row.iter().position(|&value| value == best || value.is_nan()).unwrap_or(0) as i64;
        }
    });
}
