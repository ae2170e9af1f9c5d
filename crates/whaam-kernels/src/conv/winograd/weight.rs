//! Moves the weight to Winograd's 36 points, and its gradient back from them.
//!
//! The transform treats each pair of channels alike and alone. So it keeps whatever layout the nine
//! taps' matrices have: if they are packed for the micro-kernel, so are the 36 that come out.

use super::transforms::{Transform, Transposed, WeightTransform};
use super::{POINTS, SIDE, TAPS, Winograd};
use crate::conv::Direction;
use crate::gemm::epilogue::Epilogue;
use crate::gemm::matrix::{Matrix, MatrixMut};
use crate::gemm::pack::Packed;
use crate::shape::chunk_range;
use crate::simd::{LINE_FLOATS, Target, prefetch};
use crate::{Disjoint, Workers};

const WINDOW_TAPS: usize = TAPS * TAPS;
/// The rows of one packed tile that a task transforms.
const TASK_ROWS: usize = 64;
/// The elements of each tap that a task transforms back.
const TASK_GRADIENT_LEN: usize = 1024;

impl Winograd {
    /// One tap's matrix of a weight that is not packed, as the right operand. For the input's gradient,
    /// the window is flipped and the channel axes are swapped.
    fn tap_matrix<'a>(&self, weight: &'a [f32], tap: usize) -> Matrix<'a> {
        let depth = self.input.channels;
        let columns = self.output.channels;
        if self.direction == Direction::InputGrad {
            let flipped_tap = WINDOW_TAPS - 1 - tap;
            Matrix::row_major(&weight[flipped_tap * depth * columns..], columns, depth).transposed()
        } else {
            Matrix::row_major(&weight[tap * depth * columns..], depth, columns)
        }
    }

    /// Transforms the weight into the packed right operands.
    pub(super) fn transform_weight(
        &self,
        workers: &mut Workers<'_>,
        weight: &[f32],
        right: &mut [f32],
    ) {
        let isa = workers.isa;
        let depth = self.input.channels;
        let width = self.right.width;
        let row_blocks = depth.div_ceil(TASK_ROWS);
        let tiles = self.output.channels.div_ceil(width);
        let right = Disjoint::new(right);

        workers.for_each(row_blocks * tiles, &|task, scratch| {
            // Tasks are numbered so that neighbours read neighbouring memory.
            let is_row_major = self.direction == Direction::Forward && !self.is_prepacked;
            let row_block = if is_row_major { task / tiles } else { task % row_blocks };
            let tile = if is_row_major { task % tiles } else { task / row_blocks };
            let rows = chunk_range(row_block, TASK_ROWS, depth);
            let columns = chunk_range(tile, width, self.output.channels);

            // The extra line keeps the nine copies in different sets of the cache.
            let tap_scratches = scratch.chunks_exact_mut(TASK_ROWS * width + LINE_FLOATS);
            let mut taps: [&[f32]; WINDOW_TAPS] = [&[]; WINDOW_TAPS];
            for (tap, scratch) in tap_scratches.take(WINDOW_TAPS).enumerate() {
                let packed = if self.is_prepacked {
                    let whole = Packed::new(isa, weight, WINDOW_TAPS * depth, self.output.channels);
                    whole.block(tap * depth + rows.start..tap * depth + rows.end, columns.clone())
                } else {
                    let block = self.tap_matrix(weight, tap).block(rows.clone(), columns.clone());
                    Packed::pack(isa, block, scratch)
                };
                taps[tap] = &packed.data[..rows.len() * width];
            }

            let offset = self.right.offset(rows.start, columns.start);
            let len = rows.len() * width;
            let stride = self.right.stride;
            let first_point = right.checked_ptr(offset, (POINTS - 1) * stride + len);
            // SAFETY: the last point was checked, and each task has its own rows of one tile.
            unsafe {
                vectorized!(isa, |simd| taps_to_points(simd, &taps, len, first_point, stride));
            }
        });
    }

    /// Transforms the sums at the 36 points into the weight's gradient, and runs the epilogue.
    pub(super) fn finish_weight_grad(
        &self,
        workers: &mut Workers<'_>,
        sums: &[f32],
        epilogue: &mut Epilogue<'_>,
        out: &mut [f32],
    ) {
        let isa = workers.isa;
        let tap_len = out.len() / WINDOW_TAPS;
        let out = Disjoint::new(out);
        workers.for_each(tap_len.div_ceil(TASK_GRADIENT_LEN), &|task, scratch| {
            let elements = chunk_range(task, TASK_GRADIENT_LEN, tap_len);
            let len = elements.len();
            let points =
                Matrix::with_row_stride(&sums[elements.start..], POINTS, len, self.results.stride);
            // SAFETY: each task has its own elements of every tap.
            let mut taps =
                unsafe { MatrixMut::in_shared(&out, elements.start, WINDOW_TAPS, len, tap_len) };
            vectorized!(isa, |simd| points_to_taps(simd, points, &mut taps));

            for tap in 0..WINDOW_TAPS {
                // SAFETY: as above, and the epilogue is borrowed exclusively.
                unsafe {
                    epilogue.apply(isa, tap * tap_len + elements.start, taps.row(tap), scratch)
                };
            }
        });
    }
}

/// Transforms `len` elements of each tap into one row for each point, `stride` floats apart.
///
/// A check for each of the 36 stores would show in the time of a layer with many channels.
///
/// # Safety
///
/// The rows from `first_point` on must be writable, and nothing else may use them meanwhile.
#[inline(always)]
unsafe fn taps_to_points<T: Target>(
    simd: T,
    taps: &[&[f32]; WINDOW_TAPS],
    len: usize,
    first_point: *mut f32,
    stride: usize,
) {
    assert!(len.is_multiple_of(T::LANES));
    for at in (0..len).step_by(T::LANES) {
        WeightTransform::apply_to_square(
            simd,
            #[inline(always)]
            |down, across| simd.load_whole(taps[down * TAPS + across], at),
            #[inline(always)]
            |down, across, value| {
                let offset = (down * SIDE + across) * stride + at;
                // SAFETY: a whole vector at `at` lies inside the row, which the caller guarantees.
                unsafe { simd.write(value, first_point.add(offset)) }
            },
        );
    }
}

/// Transforms one row for each point back into one for each tap.
#[inline(always)]
fn points_to_taps<T: Target>(simd: T, points: Matrix<'_>, taps: &mut MatrixMut<'_>) {
    for at in (0..points.columns).step_by(T::LANES) {
        Transposed::<WeightTransform>::apply_to_square(
            simd,
            #[inline(always)]
            |down, across| {
                let offset = (down * SIDE + across) * points.row_stride + at;
                // These are more streams than the processor follows by itself.
                prefetch(points.data.as_ptr().wrapping_add(offset + 2 * LINE_FLOATS));
                simd.load_whole(points.data, offset)
            },
            #[inline(always)]
            |down, across, value| simd.store_whole(value, taps.row(down * TAPS + across), at),
        );
    }
}
