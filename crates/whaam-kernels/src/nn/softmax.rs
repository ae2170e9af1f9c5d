//! Softmax, cross-entropy and their gradients, over rows of `width`.
//!
//! Where an input is `None`, it is found in `out` and overwritten.

use fearless_simd::prelude::*;

use crate::Workers;
use crate::movement::gather::position;
use crate::parallel::TASK_ELEMENTS;
use crate::reduce::Kind;
use crate::simd::isa::Target;
use crate::simd::math;

/// One row of `input`, unless the input is in the output.
pub(crate) fn row_of(input: Option<&[f32]>, index: usize, width: usize) -> Option<&[f32]> {
    input.map(|input| &input[index * width..][..width])
}

/// Writes `exp(x - max(x))` and returns its sum.
#[inline(always)]
fn exponentiate<T: Target>(t: T, x: Option<&[f32]>, out: &mut [f32]) -> f32 {
    let largest = Kind::Max.of_row(t, x.unwrap_or(out));
    let mut sum = t.splat(0.0);
    for_vectors!(T, out.len(), |at, lanes| {
        let x = t.load_or(x.unwrap_or(out), at, lanes, f32::NEG_INFINITY);
        let weight = math::exp_weight(t, x - largest);
        sum += weight;
        t.store(weight, out, at, lanes)
    });
    sum.reduce_sum()
}

/// Writes `softmax(x) * factor`.
#[inline(always)]
fn scaled_softmax<T: Target>(t: T, x: Option<&[f32]>, factor: f32, out: &mut [f32]) {
    let scale = factor / exponentiate(t, x, out);
    for_vectors!(T, out.len(), |at, lanes| t.store(t.load(out, at, lanes) * scale, out, at, lanes));
}

/// `log(sum(exp(x)))`, as the maximum of `x` and the rest. The maximum's term of 1 is kept out of
/// the sum, where it would swamp a small loss.
#[inline(always)]
fn log_sum_exp<T: Target>(t: T, x: &[f32]) -> (f32, f32) {
    let (largest, zero) = (Kind::Max.of_row(t, x), t.splat(0.0));
    let (mut sum, mut maxima) = (zero, zero);
    for_vectors!(T, x.len(), |at, lanes| {
        let shifted = t.load_or(x, at, lanes, f32::NEG_INFINITY) - largest;
        sum += shifted.simd_eq(zero).select(zero, math::exp_weight(t, shifted));
        maxima += shifted.simd_eq(zero).select(t.splat(1.0), zero)
    });
    (largest, (sum.reduce_sum() + (maxima.reduce_sum() - 1.0)).ln_1p())
}

/// `out = softmax(x)`. If it `is_guarded`, a row of NaN becomes zeros.
pub fn softmax(
    workers: &mut Workers<'_>,
    width: usize,
    is_guarded: bool,
    x: Option<&[f32]>,
    out: &mut [f32],
) {
    let isa = workers.isa;
    workers.for_rows(out, width, |index, out| {
        vectorized!(isa, |t| scaled_softmax(t, row_of(x, index, width), 1.0, out));
        // A NaN anywhere reaches the whole row through its sum.
        if is_guarded && out[0].is_nan() {
            out.fill(0.0);
        }
    });
}

/// `out = y * (dy - sum(y * dy))`, but zeros for a row of NaN that gets no gradient.
pub fn softmax_grad(
    workers: &mut Workers<'_>,
    width: usize,
    y: &[f32],
    dy: Option<&[f32]>,
    out: &mut [f32],
) {
    #[inline(always)]
    fn row<T: Target>(t: T, y: &[f32], dy: Option<&[f32]>, out: &mut [f32]) {
        let mut dot = t.splat(0.0);
        for_vectors!(T, y.len(), |at, lanes| {
            dot = t.load(y, at, lanes).mul_add(t.load(dy.unwrap_or(out), at, lanes), dot)
        });
        let dot = dot.reduce_sum();
        if dot.is_nan() && dy.unwrap_or(out).iter().all(|&dy| dy == 0.0) {
            return out.fill(0.0);
        }
        for_vectors!(T, y.len(), |at, lanes| {
            t.store(
                t.load(y, at, lanes) * (t.load(dy.unwrap_or(out), at, lanes) - dot),
                out,
                at,
                lanes,
            )
        });
    }
    let isa = workers.isa;
    workers.for_rows(out, width, |index, out| {
        vectorized!(isa, |t| row(t, &y[index * width..][..width], row_of(dy, index, width), out));
    });
}

/// The loss of each row. A label that names no class gives zero.
pub fn cross_entropy(
    workers: &mut Workers<'_>,
    width: usize,
    logits: &[f32],
    labels: &[i64],
    out: &mut [f32],
) {
    let isa = workers.isa;
    workers.for_chunks(out, TASK_ELEMENTS.div_ceil(width.max(1)), |first, out| {
        for (index, loss) in (first..).zip(out) {
            let row = &logits[index * width..][..width];
            *loss = position(labels[index], width).map_or(0.0, |class| {
                let (largest, rest) = vectorized!(isa, |t| log_sum_exp(t, row));
                rest - (row[class] - largest)
            });
        }
    });
}

/// `out = (softmax(logits) - one_hot(labels)) * dloss`.
pub fn cross_entropy_grad(
    workers: &mut Workers<'_>,
    width: usize,
    logits: Option<&[f32]>,
    labels: &[i64],
    dloss: &[f32],
    out: &mut [f32],
) {
    let isa = workers.isa;
    workers.for_rows(out, width, |index, out| match position(labels[index], width) {
        Some(class) => {
            vectorized!(isa, |t| scaled_softmax(
                t,
                row_of(logits, index, width),
                dloss[index],
                out
            ));
            out[class] -= dloss[index];
        }
        None => out.fill(0.0),
    });
}
