//! Cases for a back end that generates its kernels: vectors of neighbours, norms that share a kernel
//! with the ops around them, sums beside their terms, and small kernels that share a launch.

use fastrand::Rng;
use whaam_ir::{Activation, Builder, Composite, Val};

use crate::values::random_integers;
use crate::{Cases, random, randoms};

/// Lengths that whole vectors fill, beside views whose rows start at any address.
pub(super) fn vectors_in_aligned_and_shifted_views(cases: &mut Cases) {
    let mut rng = Rng::with_seed(21);
    let inputs = [random(&mut rng, &[5, 21, 40]), random_integers(&mut rng, &[2500], -1..21)];
    cases.add(&inputs, |builder, [x, indices]| {
        let aligned = x.narrow(2, 8, 24);
        let shifted = x.narrow(2, 3, 24);
        let rows = x.narrow(0, 1, 1).gather(1, indices);
        vec![
            aligned * shifted.flip(1) + x.narrow(2, 0, 1) - shifted.flip(2),
            builder.concat(&[shifted.narrow(2, 0, 6), aligned, x], 2),
            // More indices than one round of merging can sort.
            x.narrow(0, 0, 1).scatter_add(1, indices, rows.abs()),
        ]
    });
}

/// A norm of a residual sum, and its gradient with another residual and a bias's gradient.
fn residual_norm<'b>(builder: &'b Builder, [x, residual, scale, dy]: [Val<'b>; 4]) -> Vec<Val<'b>> {
    let norm = Composite::LayerNorm { epsilon: 1e-5.into(), centred: true };
    let sum = x + residual;
    let [y, mean, inverse_deviation] = builder.ops(norm, &[sum, scale, scale]);
    // The reversal keeps the gradient out of the norm's kernel.
    let operands = [sum.flip(0), scale, mean.flip(0), inverse_deviation.flip(0), dy * 0.5];
    let [dsum, dscale, dbias] = builder.ops(Composite::LayerNormGrad { centred: true }, &operands);
    let dx = dsum + residual;
    vec![y.apply(Activation::Sigmoid), dx, dscale, dbias, dx.sum_to(&scale.shape())]
}

pub(super) fn norms_with_residuals_and_sums(cases: &mut Cases) {
    // These take a part of a warp, several warps, and more than a block's registers for each row.
    for (rows, width) in [(301, 24), (19, 1160), (3, 4104)] {
        let shape = [2, rows, width];
        cases.add(&randoms(&[&shape, &shape, &[width], &shape]), residual_norm);
    }
}

pub(super) fn sums_beside_their_terms(cases: &mut Cases) {
    for channels in [12, 300] {
        let shape = [5, 9, 11, channels];
        cases.add(&randoms(&[&shape, &shape]), |_, [x, dy]| {
            let images = x.permute(&[0, 3, 1, 2]);
            let of_channels = images.exp() * dy.permute(&[0, 3, 1, 2]).abs();
            let of_lines = (x * dy).abs();
            vec![
                of_channels,
                of_channels.sum(&[0, 2, 3]),
                (of_channels * images).sum(&[0, 2, 3]),
                of_lines,
                of_lines.sum(&[0, 2, 3]),
                (x * x).sum_to(&[]),
            ]
        });
    }
}

/// Two layers and their gradients, with activations that are large enough to be stored in bf16.
pub(super) fn layers_in_bf16(cases: &mut Cases) {
    for hidden in [96, 67] {
        let inputs = randoms(&[&[136, 40], &[40, hidden], &[hidden], &[hidden, 40], &[40]]);
        cases.add(&inputs, |builder, [x, first, bias, second, scale]| {
            let before = x.matmul(first * 0.1) + bias;
            let active = before.apply(Activation::GeluTanh);
            let projected = active.matmul(second * 0.1) + scale;
            let mut results = residual_norm(builder, [projected, x, scale, x]);
            let dactive = results[1].matmul(second.transpose());
            let gelu_grad = Composite::ActivationGrad(Activation::GeluTanh);
            let dbefore = builder.op(gelu_grad, &[before, dactive]);
            let again = (results[0].matmul(first) + bias).apply(Activation::Relu);
            results.extend([
                x.transpose().matmul(dbefore),
                dbefore.sum(&[0]),
                again.matmul(second),
            ]);
            results
        });
    }
}
