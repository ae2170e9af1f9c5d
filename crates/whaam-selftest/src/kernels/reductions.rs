//! Kernels that combine the elements along axes.

use fastrand::Rng;
use whaam_ir::{Composite, Op, Reduction, Unary};

use crate::{Cases, integers, random, randoms};

pub(crate) fn reductions_over_any_axes(cases: &mut Cases) {
    for shape in [[3, 5, 7], [2, 1, 70_001], [1501, 3, 67], [3, 9, 2100]] {
        cases.add(&randoms(&[&shape]), |_, x| {
            let axes: [&[usize]; 5] = [&[0], &[1], &[2], &[0, 2], &[0, 1]];
            let positive = x[0] + 2.0;
            let sums = axes.map(|axes| positive.sum(axes));
            let maxima = axes.map(|axes| x[0].permute(&[2, 0, 1]).reduce(Reduction::Max, axes));
            let others = [
                positive.sum_to(&[]),
                x[0].apply(Op::ArgMax(1)),
                x[0].apply(Unary::Log).apply(Op::ArgMax(2)),
            ];
            [&sums[..], &maxima, &others].concat()
        });
    }
}

pub(crate) fn softmax_and_cross_entropy(cases: &mut Cases) {
    let mut rng = Rng::with_seed(6);
    for (rows, width) in [(1, 1), (5, 10), (300, 197), (3, 20_011)] {
        let inputs = [
            random(&mut rng, &[rows, width]),
            integers(&mut rng, &[rows, 1], -1..width as i64),
            random(&mut rng, &[rows, 1]),
        ];
        cases.add(&inputs, |b, x| {
            let (y, huge) = (x[0].apply(Composite::Softmax), x[0] * 1024.0);
            vec![
                y,
                x[0].greater(0.0).select(x[0], f64::NEG_INFINITY).apply(Composite::Softmax),
                x[0].greater(1.98).select(x[0], f64::NEG_INFINITY).apply(Composite::GuardedSoftmax),
                b.op(Composite::SoftmaxGrad, &[y, x[0]]),
                b.op(Composite::SoftmaxGrad, &[y, -x[0]]),
                b.op(Composite::CrossEntropy, &[huge, x[1]]),
                b.op(Composite::CrossEntropyGrad, &[x[0], x[1], x[2]]),
                b.op(Composite::CrossEntropyGrad, &[huge, x[1], x[2]]),
            ]
        });
    }
}

pub(crate) fn layer_norm_and_its_gradient(cases: &mut Cases) {
    for (rows, width, centred) in [(1, 3, true), (7, 33, true), (1203, 77, true), (40, 21, false)] {
        cases.add(&randoms(&[&[rows, width], &[width], &[width], &[rows, width]]), |b, x| {
            let [y, mean, inverse] =
                b.ops(Composite::LayerNorm { epsilon: 1e-5.into(), centred }, &x[..3]);
            let gradients = [x[3], -x[3]].map(|dy| {
                b.ops::<3>(Composite::LayerNormGrad { centred }, &[x[0], x[1], mean, inverse, dy])
            });
            [&[y, mean, inverse], gradients.as_flattened()].concat()
        });
    }
}

pub(crate) fn groups_with_row_reductions(cases: &mut Cases) {
    for (rows, width) in [(1, 2), (67, 37), (19, 1024), (3, 1025)] {
        cases.add(&randoms(&[&[3, rows, width], &[width, rows, 3], &[rows, 1]]), |_, x| {
            let turned = x[1].permute(&[2, 1, 0]);
            let length = ((x[0] * x[0]).sum(&[2]) + x[2].apply(Unary::Abs)).apply(Unary::Sqrt);
            let largest = (turned * x[2]).reduce(Reduction::Max, &[2]);
            let scaled = -x[0] * 3.0;
            vec![
                turned / length,
                largest * 2.0,
                scaled - (scaled * turned).sum_to(&largest.shape()) / width as f64,
            ]
        });
    }
}
