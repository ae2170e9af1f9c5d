//! Cases for the kernels that combine elements along axes: sums, maxima, softmaxes and norms.
//!
//! Each case is a graph that runs on the device and is compared with the reference interpreter. Odd
//! sizes are on purpose: they leave a remainder after the last whole vector or tile.

use fastrand::Rng;
use whaam_ir::{Composite, Op, Reduction};

use crate::values::random_integers;
use crate::{Cases, random, randoms};

pub(super) fn reductions_over_any_axes(cases: &mut Cases) {
    let choices_of_axes: [&[usize]; 5] = [&[0], &[1], &[2], &[0, 2], &[0, 1]];
    for shape in [[3, 5, 7], [2, 1, 70_001], [1501, 3, 67], [3, 9, 2100]] {
        cases.add(&randoms(&[&shape]), |_, [x]| {
            // A sum that cancels would leave a rounding error that is large beside it.
            let positive = x + 2.0;
            let mut results = Vec::new();
            for axes in choices_of_axes {
                results.push(positive.sum(axes));
            }
            for axes in choices_of_axes {
                results.push(x.permute(&[2, 0, 1]).reduce(Reduction::Max, axes));
            }
            results.push(positive.sum_to(&[]));
            results.push(x.apply(Op::ArgMax(1)));
            let with_nans = x.log();
            results.push(with_nans.apply(Op::ArgMax(2)));
            results
        });
    }
}

pub(super) fn softmax_and_cross_entropy(cases: &mut Cases) {
    let mut rng = Rng::with_seed(6);
    for (rows, width) in [(1, 1), (5, 10), (300, 197), (3, 20_011)] {
        let inputs = [
            random(&mut rng, &[rows, width]),
            // A label of -1 names no class.
            random_integers(&mut rng, &[rows, 1], -1..width as i64),
            random(&mut rng, &[rows, 1]),
        ];
        cases.add(&inputs, |builder, [logits, labels, dloss]| {
            let masked_up_to = |limit: f64| logits.greater(limit).select(logits, f64::NEG_INFINITY);
            let y = logits.apply(Composite::Softmax);
            let huge = logits * 1024.0;
            vec![
                y,
                masked_up_to(0.0).apply(Composite::Softmax),
                // Hardly any logit is above this, so whole rows are masked.
                masked_up_to(1.98).apply(Composite::GuardedSoftmax),
                // A kernel may not overwrite an input of the graph, but may overwrite its negation.
                builder.op(Composite::SoftmaxGrad, &[y, logits]),
                builder.op(Composite::SoftmaxGrad, &[y, -logits]),
                builder.op(Composite::CrossEntropy, &[huge, labels]),
                builder.op(Composite::CrossEntropyGrad, &[logits, labels, dloss]),
                builder.op(Composite::CrossEntropyGrad, &[huge, labels, dloss]),
            ]
        });
    }
}

pub(super) fn layer_norm_and_its_gradient(cases: &mut Cases) {
    for (rows, width, centred) in [(1, 3, true), (7, 33, true), (1203, 77, true), (40, 21, false)] {
        let inputs = randoms(&[&[rows, width], &[width], &[width], &[rows, width]]);
        cases.add(&inputs, |builder, [x, scale, bias, dy]| {
            let norm = Composite::LayerNorm { epsilon: 1e-5.into(), centred };
            let [y, mean, inverse_deviation] = builder.ops(norm, &[x, scale, bias]);
            let mut results = vec![y, mean, inverse_deviation];
            // Only the second of these may be overwritten.
            for dy in [dy, -dy] {
                let operands = [x, scale, mean, inverse_deviation, dy];
                results.extend(builder.ops::<3>(Composite::LayerNormGrad { centred }, &operands));
            }
            results
        });
    }
}

/// Formulas that fuse into one kernel, with a reduction of each row in their middle.
pub(super) fn groups_with_row_reductions(cases: &mut Cases) {
    for (rows, width) in [(1, 2), (67, 37), (19, 1024), (3, 1025)] {
        let inputs = randoms(&[&[3, rows, width], &[width, rows, 3], &[rows, 1]]);
        cases.add(&inputs, |_, [x, transposed, column]| {
            let strided = transposed.permute(&[2, 1, 0]);
            let length = ((x * x).sum(&[2]) + column.abs()).sqrt();
            let largest = (strided * column).reduce(Reduction::Max, &[2]);
            let scaled = -x * 3.0;
            vec![
                strided / length,
                largest * 2.0,
                scaled - (scaled * strided).sum_to(&largest.shape()) / width as f64,
            ]
        });
    }
}
