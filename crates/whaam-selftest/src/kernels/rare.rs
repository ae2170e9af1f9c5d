//! Ops that some back ends leave to the reference.

use fastrand::Rng;
use whaam_ir::{Binary, DType, Op, Reduction, Tensor, Unary};

use super::windows::random_window;
use crate::{Cases, integers, random, randoms};

pub(crate) fn other_functions_in_both_precisions(cases: &mut Cases) {
    use Unary::*;
    cases.add(&randoms(&[&[3, 67]]), |_, x| {
        let functions = [Tan, Asin, Acos, Atan, Sinh, Cosh, Asinh, Acosh, Atanh];
        let all =
            [x[0], x[0].cast(DType::F64)].map(|x| functions.map(|function| x.apply(function)));
        all.as_flattened().into()
    });
}

pub(crate) fn integer_functions_and_random_bits(cases: &mut Cases) {
    use Binary::*;
    let values = [0, 1, -1, 2, 7, -9, 63, 64, 1 << 40, i64::MAX, i64::MIN];
    let inputs =
        [[values.len(), 1], [1, values.len()]].map(|shape| Tensor::new(&values, &shape).unwrap());
    cases.add(&inputs, |_, x| {
        let functions = [Add, Sub, Mul, Div, Rem, Pow, And, Or, Xor, ShiftLeft, ShiftRight, Philox];
        let others = [Unary::Neg, Unary::Abs, Unary::Sign].map(|function| x[0].apply(function));
        [&functions.map(|function| x[0].binary(function, x[1]))[..], &others].concat()
    });
}

pub(crate) fn casts_of_extreme_values(cases: &mut Cases) {
    use DType::*;
    let values = [
        0.0,
        -0.0,
        1e-7,
        1.001_464_8,
        1.011_718_8,
        -2.5,
        300.7,
        65_520.0,
        -3e38,
        f32::INFINITY,
        f32::NAN,
    ];
    cases.add(&[Tensor::new(&values, &[values.len()]).unwrap()], |_, x| {
        let casts = [Bool, U8, I16, I32, U32, I64, F16, BF16, F64].map(|dtype| x[0].cast(dtype));
        // A ratio shows the error of a small value beside a large one.
        [&casts[..], &[casts[6].cast(F32) / x[0], casts[7].cast(F32) / x[0]]].concat()
    });
}

pub(crate) fn running_sums_and_scatters_that_reduce(cases: &mut Cases) {
    let mut rng = Rng::with_seed(10);
    let inputs = [
        random(&mut rng, &[40, 9]),
        integers(&mut rng, &[700], -1..5),
        random(&mut rng, &[700, 9]),
    ];
    cases.add(&inputs, |b, x| {
        let near_one = x[2] * 0.01 + 1.0;
        vec![
            x[0].apply(Op::CumSum(0)),
            x[1].apply(Op::CumSum(0)),
            b.op(Op::Scatter(Reduction::Max), x),
            b.op(Op::Scatter(Reduction::Min), x),
            b.op(Op::Scatter(Reduction::Product), &[x[0], x[1], near_one]),
            near_one.reduce(Reduction::Product, &[1]),
            x[1].reduce(Reduction::Min, &[0]),
            b.op(Op::TopK { axis: 1, count: 3.into(), largest: true }, &[x[0]]),
        ]
    });
}

pub(crate) fn patches_and_their_transpose(cases: &mut Cases) {
    let mut rng = Rng::with_seed(11);
    for rank in 1..4 {
        let window = random_window(&mut rng, rank);
        cases.add(&[random(&mut rng, &[2, 3, 6, 5, 7][..2 + rank])], |b, x| {
            let patches = x[0].apply(Op::Unfold { window: window.clone(), fill: 0.5.into() });
            vec![
                patches,
                b.op(Op::Fold { window: window.clone(), shape: x[0].shape() }, &[patches]),
            ]
        });
    }
}
