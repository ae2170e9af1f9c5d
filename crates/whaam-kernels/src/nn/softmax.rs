//! Softmax, cross-entropy and their gradients, over rows of `width` elements.
//!
//! All subtract a row's maximum before they exponentiate, so that nothing overflows. An input of
//! `None` is found in `out` and overwritten.

use fearless_simd::prelude::*;

use super::optional_row;
use crate::floats::narrow_to_bf16;
use crate::parallel::TASK_ELEMENTS;
use crate::reduce::Kind;
use crate::shape::position;
use crate::simd::row::{dot, scale_row};
use crate::simd::{Target, math};
use crate::{Disjoint, Isa, Workers};

/// Writes `softmax(x) * factor` for one row.
fn scaled_softmax(isa: Isa, x: Option<&[f32]>, factor: f32, out: &mut [f32]) {
    vectorized!(isa, |simd| {
        let sum = exponentiate(simd, x, out);
        scale_row(simd, out, factor / sum);
    });
}

/// Writes `exp(x - max(x))`, and returns its sum.
#[inline(always)]
fn exponentiate<T: Target>(simd: T, x: Option<&[f32]>, out: &mut [f32]) -> f32 {
    let largest = Kind::Max.of_row_inline(simd, x.unwrap_or(out));
    let mut sum = simd.splat(0.0);
    for_vectors!(T, out.len(), |at, lanes| {
        // Lanes past the end get a weight of zero.
        let x = simd.load_or(x.unwrap_or(out), at, lanes, f32::NEG_INFINITY);
        let weight = math::exp_weight(simd, x - largest);
        sum += weight;
        simd.store(weight, out, at, lanes)
    });
    sum.reduce_sum()
}

/// Writes `softmax(x)`. If it `is_guarded`, a row that would be NaN becomes zeros, as is wanted
/// where a mask rules out every element.
pub fn softmax(
    workers: &mut Workers<'_>,
    width: usize,
    is_guarded: bool,
    x: Option<&[f32]>,
    out: &mut [f32],
) {
    let isa = workers.isa;
    workers.for_rows(out, width, |row, out| {
        scaled_softmax(isa, optional_row(x, row, width), 1.0, out);
        // A NaN anywhere reaches the whole row through its sum.
        if is_guarded && out[0].is_nan() {
            out.fill(0.0);
        }
    });
}

#[inline(always)]
fn softmax_grad_row<T: Target>(simd: T, y: &[f32], dy: Option<&[f32]>, out: &mut [f32]) {
    let mean_dy = dot(simd, y, dy.unwrap_or(out));
    if mean_dy.is_nan() && dy.unwrap_or(out).iter().all(|&dy| dy == 0.0) {
        return out.fill(0.0);
    }
    for_vectors!(T, y.len(), |at, lanes| {
        let dx = simd.load(y, at, lanes) * (simd.load(dy.unwrap_or(out), at, lanes) - mean_dy);
        simd.store(dx, out, at, lanes)
    });
}

/// Writes `y * (dy - sum(y * dy))`. A row of NaN that gets no gradient gives zeros, so that a fully
/// masked row which the model discards does not spoil the weights.
pub fn softmax_grad(
    workers: &mut Workers<'_>,
    width: usize,
    y: &[f32],
    dy: Option<&[f32]>,
    out: &mut [f32],
) {
    let isa = workers.isa;
    workers.for_rows(out, width, |row, out| {
        let y = &y[row * width..][..width];
        let dy = optional_row(dy, row, width);
        vectorized!(isa, |simd| softmax_grad_row(simd, y, dy, out));
    });
}

/// `log(sum(exp(logits))) - logits[class]`.
///
/// The largest logit adds exactly 1 to the shifted sum. That term is kept out, and `ln_1p` puts it
/// back, because it would swamp the small loss of a confident prediction.
#[inline(always)]
fn cross_entropy_row<T: Target>(simd: T, logits: &[f32], class: usize) -> f32 {
    let largest = Kind::Max.of_row_inline(simd, logits);
    let zero = simd.splat(0.0);
    let mut smaller_terms = zero;
    let mut largest_count = zero;
    for_vectors!(T, logits.len(), |at, lanes| {
        let shifted = simd.load_or(logits, at, lanes, f32::NEG_INFINITY) - largest;
        let is_largest = shifted.simd_eq(zero);
        smaller_terms += is_largest.select(zero, math::exp_weight(simd, shifted));
        largest_count += is_largest.select(simd.splat(1.0), zero)
    });
    let sum_less_one = smaller_terms.reduce_sum() + (largest_count.reduce_sum() - 1.0);
    sum_less_one.ln_1p() - (logits[class] - largest)
}

/// Writes the loss of each row of `logits`. A label that names no class gives zero.
pub fn cross_entropy(
    workers: &mut Workers<'_>,
    width: usize,
    logits: &[f32],
    labels: &[i64],
    out: &mut [f32],
) {
    let isa = workers.isa;
    workers.for_chunks(out, TASK_ELEMENTS.div_ceil(width.max(1)), |first_row, losses| {
        for (row, loss) in (first_row..).zip(losses) {
            let logits = &logits[row * width..][..width];
            *loss = match position(labels[row], width) {
                Some(class) => vectorized!(isa, |simd| cross_entropy_row(simd, logits, class)),
                None => 0.0,
            };
        }
    });
}

/// Writes `(softmax(logits) - one_hot(labels)) * dloss`. A label that names no class gives zeros.
pub fn cross_entropy_grad(
    workers: &mut Workers<'_>,
    width: usize,
    logits: Option<&[f32]>,
    labels: &[i64],
    dloss: &[f32],
    out: &mut [f32],
) {
    let isa = workers.isa;
    workers.for_rows(out, width, |row, out| match position(labels[row], width) {
        Some(class) => {
            scaled_softmax(isa, optional_row(logits, row, width), dloss[row], out);
            out[class] -= dloss[row];
        }
        None => out.fill(0.0),
    });
}

/// What [`cross_entropy_and_grad`] has one of for each row.
pub struct LossRows<'a> {
    /// The classes. One that does not exist gives zeros.
    pub labels: &'a [i64],
    /// The gradients of the losses.
    pub dlosses: &'a [f32],
    /// Where the losses go.
    pub losses: &'a mut [f32],
}

/// Writes each row's loss and replaces its logits by their gradient, while the row is in cache.
/// `rounded` gets that gradient in bf16.
pub fn cross_entropy_and_grad(
    workers: &mut Workers<'_>,
    width: usize,
    logits: &mut [f32],
    rounded: Option<&mut [u16]>,
    LossRows { labels, dlosses, losses }: LossRows<'_>,
) {
    let isa = workers.isa;
    let losses = Disjoint::new(losses);
    let rounded = rounded.map(Disjoint::new);
    workers.for_rows(logits, width, |row, logits| {
        // SAFETY: each row is visited once.
        let loss = unsafe { &mut losses.part(row, 1)[0] };
        if let Some(class) = position(labels[row], width) {
            *loss = vectorized!(isa, |simd| cross_entropy_row(simd, logits, class));
            scaled_softmax(isa, None, dlosses[row], logits);
            logits[class] -= dlosses[row];
        } else {
            *loss = 0.0;
            logits.fill(0.0);
        }
        if let Some(rounded) = &rounded {
            // SAFETY: as above.
            narrow_to_bf16(isa, logits, unsafe { rounded.part(row * width, width) });
        }
    });
}
