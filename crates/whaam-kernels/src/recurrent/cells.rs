//! The elementwise part of one step of an LSTM or a GRU, for some hidden units of one sequence.
//!
//! ```text
//! LSTM    i, o, f = sigmoid(..)    g = tanh(..)    c = f * previous_c + i * g    h = o * tanh(c)
//! GRU     z, r = sigmoid(..)       n = tanh(r * recurrent + input)    h = z * previous_h + (1 - z) * n
//! ```
//!
//! The forward functions leave the gates activated, because the derivatives of the sigmoid and of tanh
//! are cheap from their results: `y * (1 - y)` and `1 - y * y`.

use fearless_simd::prelude::*;

use super::GATES;
use crate::simd::Target;
use crate::simd::math::{precise_sigmoid, sigmoid, tanh};

/// The two terms of each gate, before its activation.
#[derive(Clone, Copy)]
pub(super) struct Terms<'a> {
    pub from_input: [&'a [f32]; GATES],
    /// The matmul of the previous `h`. It gives nothing to a GRU's last gate.
    pub from_h: [&'a [f32]; GATES],
}

impl Terms<'_> {
    #[inline(always)]
    fn sum<T: Target>(&self, simd: T, gate: usize, at: usize, lanes: usize) -> T::Vector {
        simd.load(self.from_h[gate], at, lanes) + simd.load(self.from_input[gate], at, lanes)
    }
}

/// Writes the activated gates, `h` and `c`.
#[inline(always)]
pub(super) fn lstm<T: Target>(
    simd: T,
    terms: Terms<'_>,
    previous_c: &[f32],
    [input, output, forget, candidate]: [&mut [f32]; GATES],
    h: &mut [f32],
    c: &mut [f32],
) {
    for_vectors!(T, h.len(), |at, lanes| {
        let i = precise_sigmoid(simd, terms.sum(simd, 0, at, lanes));
        let o = precise_sigmoid(simd, terms.sum(simd, 1, at, lanes));
        let f = precise_sigmoid(simd, terms.sum(simd, 2, at, lanes));
        let g = tanh(simd, terms.sum(simd, 3, at, lanes));
        simd.store(i, input, at, lanes);
        simd.store(o, output, at, lanes);
        simd.store(f, forget, at, lanes);
        simd.store(g, candidate, at, lanes);
        simd.store(f.mul_add(simd.load(previous_c, at, lanes), i * g), c, at, lanes)
    });
    // In one loop, the chain from the gates to h would be too long for iterations to overlap.
    for_vectors!(T, h.len(), |at, lanes| {
        let o = simd.load(output, at, lanes);
        simd.store(o * tanh(simd, simd.load(c, at, lanes)), h, at, lanes)
    });
}

/// What the gradient of one LSTM step reads.
pub(super) struct LstmStep<'a> {
    pub gates: [&'a [f32]; GATES],
    pub previous_c: &'a [f32],
    pub c: &'a [f32],
    /// The gradient that this step's h gets as an output of the layer.
    pub dh_output: &'a [f32],
    /// The same for c.
    pub dc_output: &'a [f32],
}

/// Writes the gradients of the gates before their activations.
///
/// `dh` and `dc` hold what the later steps pass back to this one. They are replaced by what this one
/// passes back, but for the part of `dh` that goes through the recurrent weight.
#[inline(always)]
pub(super) fn lstm_grad<T: Target>(
    simd: T,
    step: LstmStep<'_>,
    dh: &mut [f32],
    dc: &mut [f32],
    [dinput, doutput, dforget, dcandidate]: [&mut [f32]; GATES],
) {
    let [input, output, forget, candidate] = step.gates;
    let one = simd.splat(1.0);
    for_vectors!(T, dc.len(), |at, lanes| {
        let i = simd.load(input, at, lanes);
        let o = simd.load(output, at, lanes);
        let f = simd.load(forget, at, lanes);
        let g = simd.load(candidate, at, lanes);
        let tanh_c = tanh(simd, simd.load(step.c, at, lanes));

        let dh_total = simd.load(dh, at, lanes) + simd.load(step.dh_output, at, lanes);
        let dc_direct = simd.load(dc, at, lanes) + simd.load(step.dc_output, at, lanes);
        let dc_total = (dh_total * o).mul_add(one - tanh_c * tanh_c, dc_direct);
        let previous_c = simd.load(step.previous_c, at, lanes);

        simd.store(dc_total * g * i * (one - i), dinput, at, lanes);
        simd.store(dh_total * tanh_c * o * (one - o), doutput, at, lanes);
        simd.store(dc_total * previous_c * f * (one - f), dforget, at, lanes);
        simd.store(dc_total * i * (one - g * g), dcandidate, at, lanes);
        simd.store(simd.splat(0.0), dh, at, lanes);
        simd.store(dc_total * f, dc, at, lanes)
    });
}

/// Writes the two activated gates, the candidate's recurrent part, the candidate `n`, and `h`.
#[inline(always)]
pub(super) fn gru<T: Target>(
    simd: T,
    terms: Terms<'_>,
    previous_h: &[f32],
    [update, reset, recurrent, candidate]: [&mut [f32]; GATES],
    h: &mut [f32],
) {
    for_vectors!(T, h.len(), |at, lanes| {
        let z = sigmoid(simd, terms.sum(simd, 0, at, lanes));
        let r = sigmoid(simd, terms.sum(simd, 1, at, lanes));
        let recurrent_part = terms.sum(simd, 2, at, lanes);
        let n = tanh(simd, r.mul_add(recurrent_part, simd.load(terms.from_input[3], at, lanes)));
        simd.store(z, update, at, lanes);
        simd.store(r, reset, at, lanes);
        simd.store(recurrent_part, recurrent, at, lanes);
        simd.store(n, candidate, at, lanes);
        simd.store(z.mul_add(simd.load(previous_h, at, lanes) - n, n), h, at, lanes)
    });
}

/// Like [`lstm_grad`] for a GRU. `dh_output` is the gradient that h gets as an output of the layer.
#[inline(always)]
pub(super) fn gru_grad<T: Target>(
    simd: T,
    [update, reset, recurrent, candidate]: [&[f32]; GATES],
    previous_h: &[f32],
    dh_output: &[f32],
    dh: &mut [f32],
    [dupdate, dreset, drecurrent, dinput]: [&mut [f32]; GATES],
) {
    let one = simd.splat(1.0);
    for_vectors!(T, dh.len(), |at, lanes| {
        let z = simd.load(update, at, lanes);
        let r = simd.load(reset, at, lanes);
        let recurrent = simd.load(recurrent, at, lanes);
        let n = simd.load(candidate, at, lanes);
        let previous_h = simd.load(previous_h, at, lanes);

        let dh_total = simd.load(dh, at, lanes) + simd.load(dh_output, at, lanes);
        // The gradient of the sum that tanh turns into n.
        let dsum = dh_total * (one - z) * (one - n * n);

        simd.store(dh_total * (previous_h - n) * z * (one - z), dupdate, at, lanes);
        simd.store(dsum * recurrent * r * (one - r), dreset, at, lanes);
        simd.store(dsum * r, drecurrent, at, lanes);
        simd.store(dsum, dinput, at, lanes);
        simd.store(dh_total * z, dh, at, lanes)
    });
}
