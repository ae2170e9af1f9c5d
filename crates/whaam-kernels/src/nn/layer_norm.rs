//! Layer normalisation and its gradient, over rows as wide as the scale.
//!
//! Each row becomes `(x - mean) / deviation * scale + bias`. Where it is not centred the mean counts
//! as zero, which makes it RMS normalisation.

use fearless_simd::prelude::*;

use crate::parallel::{MAX_PARTS, TASK_ELEMENTS};
use crate::reduce::{Kind, sum_parts};
use crate::shape::{chunk_range, part_range};
use crate::simd::Target;
use crate::{Disjoint, Floats, FloatsMut, SCRATCH_LEN, Workers};

/// The widest rows that may be stored in 16 bits. Each passes through scratch memory.
pub const MAX_NARROW_WIDTH: usize = SCRATCH_LEN / 3;

/// The attributes of the normalisation.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// What is added to the variance.
    pub epsilon: f32,
    /// Whether the mean is subtracted.
    pub is_centred: bool,
}

/// What [`forward`] reads.
pub struct Inputs<'a> {
    /// The rows.
    pub x: Floats<'a>,
    /// One factor for each column.
    pub scale: &'a [f32],
    /// One term for each column.
    pub bias: &'a [f32],
}

/// What [`forward`] writes.
pub struct Outputs<'a> {
    /// The normalised rows.
    pub y: FloatsMut<'a>,
    /// Each row's mean.
    pub means: &'a mut [f32],
    /// Each row's `1 / sqrt(variance + epsilon)`.
    pub inverse_deviations: &'a mut [f32],
}

/// What [`backward`] needs of the forward pass.
pub struct Saved<'a> {
    /// The rows before normalisation.
    pub x: Floats<'a>,
    /// One factor for each column.
    pub scale: &'a [f32],
    /// Each row's mean.
    pub means: &'a [f32],
    /// Each row's inverse deviation.
    pub inverse_deviations: &'a [f32],
}

/// What [`backward`] writes.
pub struct Gradients<'a> {
    /// The gradient of the rows.
    pub dx: FloatsMut<'a>,
    /// The gradient of the scale.
    pub dscale: &'a mut [f32],
    /// The gradient of the bias.
    pub dbias: &'a mut [f32],
}

#[derive(Clone, Copy)]
struct RowStatistics {
    mean: f32,
    inverse_deviation: f32,
}

/// Uses the corrected two-pass algorithm, which stays accurate where the mean dwarfs the deviation.
#[inline(always)]
fn row_statistics<T: Target>(simd: T, settings: Settings, x: &[f32]) -> RowStatistics {
    let width = x.len() as f32;
    let rough_mean =
        if settings.is_centred { Kind::Sum.of_row_inline(simd, x) / width } else { 0.0 };

    let mut differences = simd.splat(0.0);
    let mut squares = simd.splat(0.0);
    for_vectors!(T, x.len(), |at, lanes| {
        // Lanes past the end hold the mean, so that they add nothing.
        let difference = simd.load_or(x, at, lanes, rough_mean) - rough_mean;
        differences += difference;
        squares = difference.mul_add(difference, squares)
    });

    // The differences would add up to zero if the first mean had no rounding error.
    let correction = if settings.is_centred { differences.reduce_sum() / width } else { 0.0 };
    let variance = squares.reduce_sum() / width - correction * correction;
    RowStatistics {
        mean: rough_mean + correction,
        inverse_deviation: 1.0 / (variance + settings.epsilon).sqrt(),
    }
}

#[inline(always)]
fn forward_row<T: Target>(
    simd: T,
    settings: Settings,
    x: &[f32],
    Inputs { scale, bias, .. }: &Inputs<'_>,
    y: &mut [f32],
) -> RowStatistics {
    let statistics = row_statistics(simd, settings, x);
    for_vectors!(T, y.len(), |at, lanes| {
        let normalised = (simd.load(x, at, lanes) - statistics.mean) * statistics.inverse_deviation;
        let result = normalised.mul_add(simd.load(scale, at, lanes), simd.load(bias, at, lanes));
        simd.store(result, y, at, lanes)
    });
    statistics
}

/// Normalises each row, and keeps its statistics for [`backward`].
pub fn forward(
    workers: &mut Workers<'_>,
    settings: Settings,
    inputs: Inputs<'_>,
    outputs: Outputs<'_>,
) {
    let isa = workers.isa;
    let width = inputs.scale.len();
    let means = Disjoint::new(outputs.means);
    let inverse_deviations = Disjoint::new(outputs.inverse_deviations);
    let y = &outputs.y;
    let rows_per_task = TASK_ELEMENTS.div_ceil(width);
    workers.for_each(means.len().div_ceil(rows_per_task), &|task, scratch| {
        let (x_buffer, y_buffer) = scratch.split_at_mut(MAX_NARROW_WIDTH);
        for row in chunk_range(task, rows_per_task, means.len()) {
            let elements = row * width..(row + 1) * width;
            let x = inputs.x.read(isa, elements.clone(), x_buffer);
            // SAFETY: each row is visited once.
            unsafe {
                let statistics = y.write(isa, elements, y_buffer, |y| {
                    vectorized!(isa, |simd| forward_row(simd, settings, x, &inputs, y))
                });
                means.part(row, 1)[0] = statistics.mean;
                inverse_deviations.part(row, 1)[0] = statistics.inverse_deviation;
            }
        }
    });
}

/// The gradients of the scale and the bias are sums over all rows. The rows are cut into this many
/// parts, each with sums of its own.
fn part_count(rows: usize, width: usize) -> usize {
    (rows * width / TASK_ELEMENTS).min(rows / 16).clamp(1, MAX_PARTS)
}

/// The number of floats of temporary memory that [`backward`] needs.
pub fn temporary_len(rows: usize, width: usize) -> usize {
    2 * part_count(rows, width) * width
}

/// One row of dx, and the sums that it adds to.
struct RowGradients<'a> {
    dx: &'a mut [f32],
    dscale: &'a mut [f32],
    dbias: &'a mut [f32],
}

/// Writes one row of dx, and adds the row's terms to `dscale` and `dbias`.
///
/// With `n` the normalised row and `dn = dy * scale`, dx is
/// `(dn - mean(dn) - n * mean(dn * n)) / deviation`. Without centring, `mean(dn)` drops out.
#[inline(always)]
fn backward_row<T: Target>(
    simd: T,
    is_centred: bool,
    x: &[f32],
    scale: &[f32],
    RowStatistics { mean, inverse_deviation }: RowStatistics,
    dy: Option<&[f32]>,
    RowGradients { dx, dscale, dbias }: RowGradients<'_>,
) {
    let mut dn_sum = simd.splat(0.0);
    let mut dn_n_sum = simd.splat(0.0);
    for_vectors!(T, x.len(), |at, lanes| {
        let n = (simd.load_or(x, at, lanes, mean) - mean) * inverse_deviation;
        let dy = simd.load(dy.unwrap_or(dx), at, lanes);
        let dn = dy * simd.load(scale, at, lanes);
        dn_sum += dn;
        dn_n_sum = dn.mul_add(n, dn_n_sum);
        simd.store(dy.mul_add(n, simd.load(dscale, at, lanes)), dscale, at, lanes);
        simd.store(dy + simd.load(dbias, at, lanes), dbias, at, lanes)
    });

    let width = x.len() as f32;
    let dn_mean = if is_centred { dn_sum.reduce_sum() / width } else { 0.0 };
    let dn_n_mean = dn_n_sum.reduce_sum() / width;
    for_vectors!(T, x.len(), |at, lanes| {
        let n = (simd.load(x, at, lanes) - mean) * inverse_deviation;
        let dn = simd.load(dy.unwrap_or(dx), at, lanes) * simd.load(scale, at, lanes);
        simd.store(n.mul_add(-dn_n_mean, dn - dn_mean) * inverse_deviation, dx, at, lanes)
    });
}

/// Computes all three gradients. If `dy` is `None`, it is found in `dx`, which must then be of f32.
pub fn backward(
    workers: &mut Workers<'_>,
    is_centred: bool,
    saved: Saved<'_>,
    dy: Option<Floats<'_>>,
    temporary: &mut [f32],
    gradients: Gradients<'_>,
) {
    let isa = workers.isa;
    let scale = saved.scale;
    let rows = saved.means.len();
    let width = scale.len();
    let parts = part_count(rows, width);

    temporary.fill(0.0);
    let (dscale_parts, dbias_parts) = temporary.split_at_mut(parts * width);
    let dx = &gradients.dx;
    let shared_dscale = Disjoint::new(dscale_parts);
    let shared_dbias = Disjoint::new(dbias_parts);
    workers.for_each(parts, &|part, scratch| {
        let (x_buffer, rest) = scratch.split_at_mut(MAX_NARROW_WIDTH);
        let (dy_buffer, dx_buffer) = rest.split_at_mut(MAX_NARROW_WIDTH);
        for row in part_range(part, parts, rows) {
            let elements = row * width..(row + 1) * width;
            let x = saved.x.read(isa, elements.clone(), x_buffer);
            let dy = dy.map(|dy| dy.read(isa, elements.clone(), dy_buffer));
            let statistics = RowStatistics {
                mean: saved.means[row],
                inverse_deviation: saved.inverse_deviations[row],
            };
            // SAFETY: each part has its own rows of dx, and its own sums.
            unsafe {
                let dscale = shared_dscale.part(part * width, width);
                let dbias = shared_dbias.part(part * width, width);
                dx.write(isa, elements, dx_buffer, |dx| {
                    let out = RowGradients { dx, dscale, dbias };
                    vectorized!(isa, |simd| {
                        backward_row(simd, is_centred, x, scale, statistics, dy, out)
                    })
                });
            }
        }
    });

    sum_parts(workers, dscale_parts, parts, gradients.dscale);
    sum_parts(workers, dbias_parts, parts, gradients.dbias);
}
