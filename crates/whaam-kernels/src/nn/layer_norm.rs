//! Layer normalisation over rows as wide as `scale`, and its gradient. Where it is not centred, the
//! mean counts as zero, which makes it RMS normalisation.

use fearless_simd::prelude::*;

use crate::nn::softmax::row_of;
use crate::parallel::{MAX_PARTS, TASK_ELEMENTS};
use crate::reduce::{Kind, sum_parts};
use crate::simd::isa::Target;
use crate::{Disjoint, Workers};

/// The mean of `x` and the inverse of its deviation.
#[inline(always)]
fn statistics<T: Target>(t: T, x: &[f32], (epsilon, is_centred): (f32, bool)) -> (f32, f32) {
    let mean = if is_centred { Kind::Sum.of_row(t, x) / x.len() as f32 } else { 0.0 };
    // A second pass over the centred values stays accurate where the mean dwarfs the deviation.
    let (mut residue, mut squares) = (t.splat(0.0), t.splat(0.0));
    for_vectors!(T, x.len(), |at, lanes| {
        let centred = t.load_or(x, at, lanes, mean) - mean;
        residue += centred;
        squares = centred.mul_add(centred, squares)
    });
    let residue = if is_centred { residue.reduce_sum() / x.len() as f32 } else { 0.0 };
    let variance = squares.reduce_sum() / x.len() as f32 - residue * residue;
    (mean + residue, 1.0 / (variance + epsilon).sqrt())
}

/// Writes `[y, mean, inverse deviation]`.
pub fn forward(
    workers: &mut Workers<'_>,
    Settings { epsilon, is_centred }: Settings,
    Inputs { x, scale, bias }: Inputs<'_>,
    outputs: Outputs<'_>,
) {
    #[inline(always)]
    fn row<T: Target>(
        t: T,
        form: (f32, bool),
        [x, scale, bias]: [&[f32]; 3],
        y: &mut [f32],
    ) -> (f32, f32) {
        let (mean, inverse) = statistics(t, x, form);
        for_vectors!(T, y.len(), |at, lanes| {
            let normal = (t.load(x, at, lanes) - mean) * inverse;
            t.store(normal.mul_add(t.load(scale, at, lanes), t.load(bias, at, lanes)), y, at, lanes)
        });
        (mean, inverse)
    }
    let (isa, width, [y, means, inverses]) =
        (workers.isa, scale.len(), [outputs.y, outputs.means, outputs.inverse_deviations]);
    let (means, inverses) = (Disjoint::new(means), Disjoint::new(inverses));
    workers.for_rows(y, width, |index, y| {
        let x = &x[index * width..][..width];
        let (mean, inverse) =
            vectorized!(isa, |t| row(t, (epsilon, is_centred), [x, scale, bias], y));
        // SAFETY: each row is visited once.
        unsafe { (means.part(index, 1)[0], inverses.part(index, 1)[0]) = (mean, inverse) };
    });
}

fn part_count(rows: usize, width: usize) -> usize {
    (rows * width / TASK_ELEMENTS).min(rows / 16).clamp(1, MAX_PARTS)
}

/// The number of floats of temporary memory that [`backward`] needs.
pub fn temporary_len(rows: usize, width: usize) -> usize {
    2 * part_count(rows, width) * width
}

/// Writes one row of dx, and adds its terms to the gradients of the scale and the bias.
#[inline(always)]
fn backward_row<T: Target>(
    t: T,
    [x, scale]: [&[f32]; 2],
    (mean, inverse, is_centred): (f32, f32, bool),
    dy: Option<&[f32]>,
    [dx, dscale, dbias]: [&mut [f32]; 3],
) {
    let (mut sum, mut weighted) = (t.splat(0.0), t.splat(0.0));
    for_vectors!(T, x.len(), |at, lanes| {
        let normal = (t.load_or(x, at, lanes, mean) - mean) * inverse;
        let dy = t.load(dy.unwrap_or(dx), at, lanes);
        let dnormal = dy * t.load(scale, at, lanes);
        sum += dnormal;
        weighted = dnormal.mul_add(normal, weighted);
        t.store(dy.mul_add(normal, t.load(dscale, at, lanes)), dscale, at, lanes);
        t.store(dy + t.load(dbias, at, lanes), dbias, at, lanes)
    });
    let (shift, slope) = (
        if is_centred { sum.reduce_sum() / x.len() as f32 } else { 0.0 },
        weighted.reduce_sum() / x.len() as f32,
    );
    for_vectors!(T, x.len(), |at, lanes| {
        let normal = (t.load(x, at, lanes) - mean) * inverse;
        let dnormal = t.load(dy.unwrap_or(dx), at, lanes) * t.load(scale, at, lanes);
        t.store(normal.mul_add(-slope, dnormal - shift) * inverse, dx, at, lanes)
    });
}

/// Writes `[dx, dscale, dbias]`. If `dy` is `None`, it is found in dx.
pub fn backward(
    workers: &mut Workers<'_>,
    is_centred: bool,
    Saved { x, scale, means, inverse_deviations: inverses }: Saved<'_>,
    dy: Option<&[f32]>,
    temporary: &mut [f32],
    Gradients { dx, dscale, dbias }: Gradients<'_>,
) {
    let (isa, rows, width) = (workers.isa, means.len(), scale.len());
    let parts = part_count(rows, width);
    temporary.fill(0.0);
    let (dx, partials) = (Disjoint::new(dx), Disjoint::new(temporary));
    workers.for_each(parts, &|part, _| {
        for index in rows * part / parts..rows * (part + 1) / parts {
            // SAFETY: each part has its own rows of dx, and its own row in each half of the partials.
            let outputs = unsafe {
                let partial = |half: usize| partials.part((half * parts + part) * width, width);
                [dx.part(index * width, width), partial(0), partial(1)]
            };
            let (x, statistics) =
                (&x[index * width..][..width], (means[index], inverses[index], is_centred));
            vectorized!(isa, |t| backward_row(
                t,
                [x, scale],
                statistics,
                row_of(dy, index, width),
                outputs
            ));
        }
    });
    sum_parts(workers, temporary, parts, dscale);
    sum_parts(workers, &temporary[parts * width..], parts, dbias);
}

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
    pub x: &'a [f32],
    /// One factor for each column.
    pub scale: &'a [f32],
    /// One term for each column.
    pub bias: &'a [f32],
}

/// What [`forward`] writes.
pub struct Outputs<'a> {
    /// The normalised rows.
    pub y: &'a mut [f32],
    /// Each row's mean.
    pub means: &'a mut [f32],
    /// Each row's inverse deviation.
    pub inverse_deviations: &'a mut [f32],
}

/// What [`backward`] needs of the forward pass.
pub struct Saved<'a> {
    /// The rows.
    pub x: &'a [f32],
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
    pub dx: &'a mut [f32],
    /// That of the scale.
    pub dscale: &'a mut [f32],
    /// That of the bias.
    pub dbias: &'a mut [f32],
}
