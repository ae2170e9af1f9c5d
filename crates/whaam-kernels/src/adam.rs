//! Adam's update as one sweep over a weight and its moments.

use fearless_simd::prelude::*;

use crate::isa::Target;
use crate::team::TASK_ELEMENTS;
use crate::{Disjoint, Team};

/// Moments that get no gradient decay for ever. Below this they are flushed to zero, long after they
/// stopped mattering and before they turn denormal, which would slow every later step.
const NEGLIGIBLE: f32 = 1e-32;

#[inline(always)]
fn sweep<T: Target>(t: T, coefficients: [f32; 6], gradient: &[f32], [w, m, v]: [&mut [f32]; 3]) {
    let [rate1, rate2, epsilon, step_size, correction, decay] = coefficients;
    let len = gradient.len();
    let (w, m, v, zero) = (&mut w[..len], &mut m[..len], &mut v[..len], t.splat(0.0));
    for_vectors!(T, len, |at, lanes| {
        let (g, first, second) =
            (t.load(gradient, at, lanes), t.load(m, at, lanes), t.load(v, at, lanes));
        let first = (g - first).mul_add(rate1, first);
        let second = g.mul_sub(g, second).mul_add(rate2, second);
        let step = first * step_size / second.sqrt().mul_add(correction, epsilon);
        t.store(t.load(w, at, lanes).mul_sub(decay, step), w, at, lanes);
        t.store(first.abs().simd_lt(NEGLIGIBLE).select(zero, first), m, at, lanes);
        t.store(second.simd_lt(NEGLIGIBLE).select(zero, second), v, at, lanes)
    });
}

/// Updates `[weight, first moment, second moment]` in place. The coefficients are 1 - beta1,
/// 1 - beta2, epsilon, the corrected step size, 1 / sqrt(second correction), and the decay factor.
pub fn update(
    team: &mut Team<'_>,
    coefficients: [f32; 6],
    gradient: &[f32],
    [w, m, v]: [&mut [f32]; 3],
) {
    let (isa, m, v) = (team.isa, Disjoint::new(m), Disjoint::new(v));
    team.for_chunks(w, TASK_ELEMENTS, |at, w| {
        let gradient = &gradient[at..at + w.len()];
        // SAFETY: the moments are cut into the same chunks as the weight.
        let state = unsafe { [m.part(at, w.len()), v.part(at, w.len())] };
        let [m, v] = state;
        vectorized!(isa, |t| sweep(t, coefficients, gradient, [w, m, v]));
    });
}
