//! What one step of an LSTM or a GRU does to a run of hidden units, after its product.

use fearless_simd::prelude::*;

use crate::simd::isa::Target;
use crate::simd::math::{sigmoid, tanh};

/// Activates the gates i, o, f and c in place, and computes `[h, c]` from the earlier c.
#[inline(always)]
pub(super) fn lstm<T: Target>(
    t: T,
    gates: [&mut [f32]; 4],
    earlier: &[f32],
    [h, c]: [&mut [f32]; 2],
) {
    let [input, output, forget, candidate] = gates;
    for_vectors!(T, h.len(), |at, lanes| {
        let i = sigmoid(t, t.load(input, at, lanes));
        let o = sigmoid(t, t.load(output, at, lanes));
        let f = sigmoid(t, t.load(forget, at, lanes));
        let g = tanh(t, t.load(candidate, at, lanes));
        t.store(i, input, at, lanes);
        t.store(o, output, at, lanes);
        t.store(f, forget, at, lanes);
        t.store(g, candidate, at, lanes);
        t.store(f.mul_add(t.load(earlier, at, lanes), i * g), c, at, lanes)
    });
    // In one loop, the chain from the gates to h would be too long for iterations to overlap.
    for_vectors!(T, h.len(), |at, lanes| {
        t.store(t.load(output, at, lanes) * tanh(t, t.load(c, at, lanes)), h, at, lanes)
    });
}

/// Computes the gates' gradients, and turns `[dh, dc]` into what reaches the earlier states without
/// a product.
#[inline(always)]
pub(super) fn lstm_grad<T: Target>(
    t: T,
    gates: [&[f32]; 4],
    [dhs, dcs, c, earlier]: [&[f32]; 4],
    [dh, dc]: [&mut [f32]; 2],
    [dinput, doutput, dforget, dcandidate]: [&mut [f32]; 4],
) {
    let one = t.splat(1.0);
    for_vectors!(T, dc.len(), |at, lanes| {
        let (i, o) = (t.load(gates[0], at, lanes), t.load(gates[1], at, lanes));
        let (f, g) = (t.load(gates[2], at, lanes), t.load(gates[3], at, lanes));
        let squashed = tanh(t, t.load(c, at, lanes));
        let dhidden = t.load(dh, at, lanes) + t.load(dhs, at, lanes);
        let dcell = (dhidden * o)
            .mul_add(one - squashed * squashed, t.load(dc, at, lanes) + t.load(dcs, at, lanes));
        t.store(dcell * g * i * (one - i), dinput, at, lanes);
        t.store(dhidden * squashed * o * (one - o), doutput, at, lanes);
        t.store(dcell * t.load(earlier, at, lanes) * f * (one - f), dforget, at, lanes);
        t.store(dcell * i * (one - g * g), dcandidate, at, lanes);
        t.store(t.splat(0.0), dh, at, lanes);
        t.store(dcell * f, dc, at, lanes)
    });
}

/// Takes the sums for z and r, the recurrent term of the candidate, and its input term. Activates
/// the first two and the last in place, and computes h.
#[inline(always)]
pub(super) fn gru<T: Target>(
    t: T,
    gates: [&mut [f32]; 4],
    [input, earlier]: [&[f32]; 2],
    h: &mut [f32],
) {
    let [update, reset, recurrent, candidate] = gates;
    for_vectors!(T, h.len(), |at, lanes| {
        let (z, r) = (sigmoid(t, t.load(update, at, lanes)), sigmoid(t, t.load(reset, at, lanes)));
        let n = tanh(t, r.mul_add(t.load(recurrent, at, lanes), t.load(input, at, lanes)));
        t.store(z, update, at, lanes);
        t.store(r, reset, at, lanes);
        t.store(n, candidate, at, lanes);
        t.store(z.mul_add(t.load(earlier, at, lanes) - n, n), h, at, lanes)
    });
}

/// Computes the gradients of the four terms, and turns `dh` into what reaches the earlier h without
/// a product.
#[inline(always)]
pub(super) fn gru_grad<T: Target>(
    t: T,
    gates: [&[f32]; 4],
    [dhs, earlier]: [&[f32]; 2],
    dh: &mut [f32],
    [dupdate, dreset, drecurrent, dinput]: [&mut [f32]; 4],
) {
    let one = t.splat(1.0);
    for_vectors!(T, dh.len(), |at, lanes| {
        let (z, r) = (t.load(gates[0], at, lanes), t.load(gates[1], at, lanes));
        let (recurrent, n) = (t.load(gates[2], at, lanes), t.load(gates[3], at, lanes));
        let dhidden = t.load(dh, at, lanes) + t.load(dhs, at, lanes);
        let dsum = dhidden * (one - z) * (one - n * n);
        t.store(dhidden * (t.load(earlier, at, lanes) - n) * z * (one - z), dupdate, at, lanes);
        t.store(dsum * recurrent * r * (one - r), dreset, at, lanes);
        t.store(dsum * r, drecurrent, at, lanes);
        t.store(dsum, dinput, at, lanes);
        t.store(dhidden * z, dh, at, lanes)
    });
}
