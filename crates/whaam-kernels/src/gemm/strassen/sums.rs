//! Sums two quadrants of an operand, into the layout that the micro-kernel reads.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{Quadrant, StrassenTask, Terms};
use crate::gemm::matrix::Matrix;
use crate::gemm::microkernel::PANEL_ROWS;
use crate::gemm::pack::{Packed, Strip, TRANSPOSED_STEP, pack_rows_into};
use crate::shape::chunks_of;
use crate::simd::{LINE_FLOATS, Target, prefetch};

/// The steps that are summed together, so that reads are long and writes fill whole cache lines.
const BAND: usize = 4;
/// How many steps ahead an operand is prefetched.
const STEPS_AHEAD: usize = 2 * BAND;

/// The memory from the same element of two quadrants on, whose sum is `first + factor * second`.
/// A quadrant that stands alone is both, with a factor of zero.
#[derive(Clone, Copy)]
struct Runs<'a> {
    first: &'a [f32],
    second: &'a [f32],
    factor: f32,
}

impl Terms {
    #[inline(always)]
    fn runs<'a>(self, run_in: impl Fn(Quadrant) -> &'a [f32]) -> Runs<'a> {
        let first = run_in(self.first);
        match self.second {
            Some(second) => Runs { first, second: run_in(second), factor: self.sign },
            None => Runs { first, second: first, factor: 0.0 },
        }
    }
}

impl Runs<'_> {
    /// The number of elements that both have.
    #[inline(always)]
    fn len(self) -> usize {
        self.first.len().min(self.second.len())
    }

    /// Fills `out` with the sum.
    #[inline(always)]
    fn sum<T: Target>(self, simd: T, out: &mut [f32]) {
        let first = &self.first[..out.len()];
        let second = &self.second[..out.len()];
        for_vectors!(T, out.len(), |at, lanes| {
            let sum =
                simd.load(second, at, lanes).mul_add(self.factor, simd.load(first, at, lanes));
            simd.store(sum, out, at, lanes)
        });
    }

    #[inline(always)]
    fn prefetch(self, at: usize) {
        prefetch(self.first.as_ptr().wrapping_add(at));
        prefetch(self.second.as_ptr().wrapping_add(at));
    }
}

/// Writes the sums of some steps into a packed right operand of whole tiles, from one step on.
#[inline(always)]
fn sum_into_tiles<T: Target>(
    simd: T,
    band: &[Runs<'_>],
    prefetch_distance: usize,
    [depth, columns]: [usize; 2],
    packed: &mut [f32],
) {
    let width = simd.tile_columns();
    assert!(columns.is_multiple_of(width) && band.iter().all(|runs| runs.len() >= columns));
    for column in (0..columns).step_by(width) {
        let tile = &mut packed[column * depth..][..band.len() * width];
        for (runs, step) in band.iter().zip(tile.chunks_exact_mut(width)) {
            for line in (0..width).step_by(LINE_FLOATS) {
                runs.prefetch(prefetch_distance + column + line);
            }
            for at in (0..width).step_by(T::LANES) {
                // SAFETY: both runs were found to have all the columns.
                let [first, second] =
                    unsafe { [runs.first, runs.second].map(|run| run.as_ptr().add(column + at)) };
                // SAFETY: as above.
                let sum = unsafe { simd.read(second).mul_add(runs.factor, simd.read(first)) };
                simd.store_whole(sum, step, at);
            }
        }
    }
}

/// Writes the sums of some steps into the copied panels of a left operand, from one step on.
#[inline(always)]
fn sum_into_panels(band: &[Runs<'_>], rows: usize, panel_stride: usize, panels: &mut [f32]) {
    // The spare floats of a step cannot be read at the very end of the data.
    let shortest = band.iter().map(|runs| runs.len()).min().unwrap_or(0);
    for (panel, row) in (0..rows).step_by(PANEL_ROWS).enumerate() {
        let steps = &mut panels[panel * panel_stride..][..band.len() * TRANSPOSED_STEP];
        let (steps, _) = steps.as_chunks_mut::<TRANSPOSED_STEP>();
        if row + TRANSPOSED_STEP > shortest {
            sum_end_of_data(band, row..rows.min(row + PANEL_ROWS), steps);
            continue;
        }
        for (runs, step) in band.iter().zip(steps) {
            // SAFETY: even the shortest run was just found to reach that far.
            let read = |run: &[f32]| unsafe {
                run.as_ptr().add(row).cast::<[f32; TRANSPOSED_STEP]>().read()
            };
            let first = read(runs.first);
            let second = read(runs.second);
            for lane in 0..TRANSPOSED_STEP {
                step[lane] = first[lane] + runs.factor * second[lane];
            }
        }
    }
}

#[inline(never)]
fn sum_end_of_data(band: &[Runs<'_>], rows: Range<usize>, steps: &mut [[f32; TRANSPOSED_STEP]]) {
    for (runs, step) in band.iter().zip(steps) {
        for (sum, row) in step.iter_mut().zip(rows.clone()) {
            *sum = runs.first[row] + runs.factor * runs.second[row];
        }
    }
}

/// Calls `visit` with the position of each band in `0..depth`, and the runs of its steps.
#[inline(always)]
fn for_bands<'a>(
    depth: usize,
    runs_of: impl Fn(usize) -> Runs<'a>,
    mut visit: impl FnMut(usize, &[Runs<'a>]),
) {
    let mut band = [Runs { first: &[], second: &[], factor: 0.0 }; BAND];
    for steps in chunks_of(0..depth, BAND) {
        for (runs, step) in band.iter_mut().zip(steps.clone()) {
            *runs = runs_of(step);
        }
        visit(steps.start, &band[..steps.len()]);
    }
}

impl<'a> StrassenTask<'a> {
    #[inline(always)]
    fn left_runs(&self, terms: Terms, row: usize, step: usize) -> Runs<'a> {
        terms.runs(
            #[inline(always)]
            |quadrant| {
                let row = self.rows.starts[quadrant.down] + row;
                self.operands.left_from(row, self.steps.starts[quadrant.across] + step)
            },
        )
    }

    /// `column` counts from the task's first.
    #[inline(always)]
    fn right_runs(&self, terms: Terms, step: usize, column: usize) -> Runs<'a> {
        terms.runs(
            #[inline(always)]
            |quadrant| {
                let step = self.steps.starts[quadrant.down] + step;
                self.operands.right_from(step, self.first_column(quadrant) + column)
            },
        )
    }

    /// These rows and steps of a sum of the left operand's quadrants.
    pub(super) fn left_sum<'s>(
        &self,
        terms: Terms,
        rows: &Range<usize>,
        steps: &Range<usize>,
        scratch: &'s mut [f32],
    ) -> Strip<'s> {
        let left = self.operands.left;
        let depth = steps.len();
        if left.column_stride == 1 {
            let stride = depth.next_multiple_of(LINE_FLOATS) | LINE_FLOATS;
            vectorized!(self.task.isa, |simd| for (index, row) in rows.clone().enumerate() {
                let sums = &mut scratch[index * stride..][..depth];
                self.left_runs(terms, row, steps.start).sum(simd, sums);
            });
            return Strip::in_place(Matrix::with_row_stride(scratch, rows.len(), depth, stride));
        }

        let panel_stride = Strip::transposed_panel_stride(depth);
        vectorized!(self.task.isa, |_simd| for_bands(
            depth,
            #[inline(always)]
            |step| self.left_runs(terms, rows.start, steps.start + step),
            #[inline(always)]
            |step, band| {
                for runs in band {
                    for line in (0..rows.len() + LINE_FLOATS).step_by(LINE_FLOATS) {
                        runs.prefetch(STEPS_AHEAD * left.column_stride + line);
                    }
                }
                let panels = &mut scratch[step * TRANSPOSED_STEP..];
                sum_into_panels(band, rows.len(), panel_stride, panels);
            },
        ));
        Strip::of_transposed_panels(scratch, rows.len(), depth)
    }

    /// These steps and this task's columns of a sum of the right operand's quadrants, in `block`.
    pub(super) fn right_sum<'s>(
        &self,
        terms: Terms,
        steps: &Range<usize>,
        buffer: &mut [f32],
        block: &'s mut [f32],
    ) -> Packed<'s> {
        let isa = self.task.isa;
        let right = self.operands.right;
        let depth = steps.len();
        let width = self.task.columns.len();

        if right.column_stride == 1 {
            vectorized!(isa, |simd| for_bands(
                depth,
                #[inline(always)]
                |step| self.right_runs(terms, steps.start + step, 0),
                #[inline(always)]
                |step, band| {
                    let tiles = &mut block[step * simd.tile_columns()..];
                    sum_into_tiles(
                        simd,
                        band,
                        STEPS_AHEAD * right.row_stride,
                        [depth, width],
                        tiles,
                    );
                },
            ));
        } else {
            // A tile's columns are summed into the buffer, and transposed from there.
            let stride = depth.next_multiple_of(LINE_FLOATS) | LINE_FLOATS;
            for tile in chunks_of(0..width, isa.tile_columns()) {
                vectorized!(isa, |simd| for (index, column) in tile.clone().enumerate() {
                    let runs = self.right_runs(terms, steps.start, column);
                    for line in (0..depth).step_by(LINE_FLOATS) {
                        runs.prefetch(right.column_stride + line);
                    }
                    runs.sum(simd, &mut buffer[index * stride..][..depth]);
                });
                let sums = Matrix::with_row_stride(buffer, tile.len(), depth, stride).transposed();
                pack_rows_into(isa, sums, 0, depth, &mut block[tile.start * depth..]);
            }
        }

        // A step that both halves have counts as zero in the second.
        if self.steps.is_repeat(1, steps.start) {
            let counts = |quadrant: Quadrant| f32::from(quadrant.down == 0);
            for (column, sum) in buffer[..width].iter_mut().enumerate() {
                let Runs { first, second, factor } = self.right_runs(terms, 0, column);
                let second_factor = factor * terms.second.map_or(0.0, counts);
                *sum = counts(terms.first) * first[0] + second_factor * second[0];
            }
            pack_rows_into(isa, Matrix::row_major(buffer, 1, width), 0, depth, block);
        }
        Packed::new(isa, block, depth, width)
    }
}
