//! Cases for ops that are rare in models. One back end may have kernels for them, while another
//! leaves them to the reference interpreter.
//!
//! Each case is a graph that runs on the device and is compared with the reference interpreter. Odd
//! sizes are on purpose: they leave a remainder after the last whole vector or tile.

use fastrand::Rng;
use whaam_ir::{Binary, DType, Op, Reduction, Tensor, Unary};

use super::windows::random_window;
use crate::values::{random_integers, vector};
use crate::{Cases, random, randoms};

pub(super) fn other_functions_in_both_precisions(cases: &mut Cases) {
    use Unary::*;
    cases.add(&randoms(&[&[3, 67]]), |_, [singles]| {
        let mut results = Vec::new();
        for x in [singles, singles.cast(DType::F64)] {
            for function in [Tan, Asin, Acos, Atan, Sinh, Cosh, Asinh, Acosh, Atanh] {
                results.push(x.apply(function));
            }
        }
        results
    });
}

pub(super) fn integer_functions_and_random_bits(cases: &mut Cases) {
    use Binary::*;
    let values = [0, 1, -1, 2, 7, -9, 63, 64, 1 << 40, i64::MAX, i64::MIN];
    // A column and a row broadcast to every pair of the values.
    let shapes = [[values.len(), 1], [1, values.len()]];
    let inputs = shapes.map(|shape| Tensor::new(&values, &shape).unwrap());
    cases.add(&inputs, |_, [column, row]| {
        let unary = [Unary::Neg, Unary::Abs, Unary::Sign].map(|function| column.apply(function));
        let binary = [Add, Sub, Mul, Div, Rem, Pow, And, Or, Xor, ShiftLeft, ShiftRight, Philox]
            .map(|function| column.binary(function, row));
        [&binary[..], &unary].concat()
    });
}

pub(super) fn casts_of_extreme_values(cases: &mut Cases) {
    use DType::*;
    let values = vector(&[
        0.0,
        -0.0,
        1e-7,        // Subnormal in float16.
        1.001_464_8, // Halfway between two float16s.
        1.011_718_8, // Halfway between two bfloat16s.
        -2.5,
        300.7,
        65_520.0, // The least value that overflows float16.
        -3e38,
        f32::INFINITY,
        f32::NAN,
    ]);
    cases.add(&[values], |_, [x]| {
        let casts = [Bool, U8, I16, I32, U32, I64, F16, BF16, F64].map(|dtype| x.cast(dtype));
        let [.., float16, bfloat16, _] = casts;
        // A ratio shows the error of a small value beside a large one.
        let ratios = [float16, bfloat16].map(|rounded| rounded.cast(F32) / x);
        [&casts[..], &ratios].concat()
    });
}

pub(super) fn running_sums_and_scatters_that_reduce(cases: &mut Cases) {
    let mut rng = Rng::with_seed(10);
    let inputs = [
        random(&mut rng, &[40, 9]),
        // Many updates meet in each of a few rows, and some are out of range.
        random_integers(&mut rng, &[700], -1..5),
        random(&mut rng, &[700, 9]),
    ];
    cases.add(&inputs, |builder, [x, indices, updates]| {
        // Long products of these neither overflow nor vanish.
        let near_one = updates * 0.01 + 1.0;
        vec![
            x.apply(Op::CumSum(0)),
            indices.apply(Op::CumSum(0)),
            builder.op(Op::Scatter(Reduction::Max), &[x, indices, updates]),
            builder.op(Op::Scatter(Reduction::Min), &[x, indices, updates]),
            builder.op(Op::Scatter(Reduction::Product), &[x, indices, near_one]),
            near_one.reduce(Reduction::Product, &[1]),
            indices.reduce(Reduction::Min, &[0]),
            x.apply(Op::TopK { axis: 1, count: 3.into(), largest: true }),
        ]
    });
}

pub(super) fn patches_and_their_transpose(cases: &mut Cases) {
    let mut rng = Rng::with_seed(11);
    for spatial_rank in 1..=3 {
        let window = random_window(&mut rng, spatial_rank);
        let shape = &[2, 3, 6, 5, 7][..2 + spatial_rank];
        cases.add(&[random(&mut rng, shape)], |_, [x]| {
            let patches = x.apply(Op::Unfold { window: window.clone(), fill: 0.5.into() });
            vec![patches, patches.apply(Op::Fold { window: window.clone(), shape: x.shape() })]
        });
    }
}
