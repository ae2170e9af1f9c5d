//! Kernels that work on each element alone.

use fastrand::Rng;
use whaam_ir::{Activation, Binary, Composite, DType, Op, Tensor, Unary};

use crate::{Cases, integers, random, randoms};

const ACTIVATIONS: [fn() -> Activation; 6] = [
    || Activation::Relu,
    || Activation::Clamp((-1.0).into(), 0.5.into()),
    || Activation::Sigmoid,
    || Activation::Silu,
    || Activation::Gelu,
    || Activation::GeluTanh,
];

pub(crate) fn unary_functions_on_ordinary_and_extreme_values(cases: &mut Cases) {
    use Unary::*;
    let extremes = [0.0, -0.0, 1e-20, -0.29, 0.31, 0.5, 9.0, -30.0, 100.0, -200.0, f32::NAN];
    let inputs =
        [randoms(&[&[1061]]).remove(0), Tensor::new(&extremes, &[extremes.len()]).unwrap()];
    let functions =
        [Neg, Abs, Sign, Floor, Ceil, Round, Sqrt, Exp, Expm1, Log, Log1p, Sin, Cos, Tanh, Erf];
    let ops =
        functions.map(Op::from).into_iter().chain(ACTIVATIONS.map(|function| function().into()));
    for op in ops {
        cases.add(&inputs, |_, x| x.iter().map(|x| x.apply(op.clone())).collect());
    }
    for function in ACTIVATIONS {
        cases.add(&inputs, |b, x| {
            x.iter().map(|&x| b.op(Composite::ActivationGrad(function()), &[x, -x])).collect()
        });
    }
}

pub(crate) fn transcendental_functions_keep_their_relative_accuracy(cases: &mut Cases) {
    let x: Vec<f32> = (-860..880).map(|step| step as f32 / 10.0 + 0.013).collect();
    let angles: Vec<f32> = (-9000..9000).map(|step| step as f32 * 1.013 + 0.1).collect();
    let small: Vec<f32> = (0..400).map(|step| 3.0 * 0.9_f32.powi(step)).collect();
    for (op, x) in [
        (Unary::Exp.into(), &x),
        (Activation::Sigmoid.into(), &x),
        (Unary::Sin.into(), &angles),
        (Unary::Cos.into(), &angles),
        (Unary::Sin.into(), &small),
        (Unary::Tanh.into(), &small),
        (Op::from(Unary::Erf), &small),
    ] {
        let x = Tensor::new(x, &[x.len()]).unwrap();
        let exact =
            whaam_reference::evaluate(&op, &[], &[x.view().cast(DType::F64).unwrap()]).unwrap();
        cases.add(&[x, exact[0].view().cast(DType::F32).unwrap()], |_, x| {
            vec![x[0].apply(op.clone()) / x[1]]
        });
    }
}

pub(crate) fn binary_functions_with_broadcasts_and_transposes(cases: &mut Cases) {
    use Binary::*;
    for function in [Add, Sub, Mul, Div, Rem, Pow, Min, Max, Equal, Less, LessEqual] {
        cases.add(&randoms(&[&[3, 37, 19], &[19, 37], &[37, 1]]), |_, x| {
            let with_nans = x[2].apply(Unary::Sqrt);
            vec![
                x[0].binary(function, x[1].transpose()),
                with_nans.binary(function, x[0]),
                x[0].binary(function, x[0]),
            ]
        });
    }
}

pub(crate) fn integers_truth_values_and_casts_in_one_group(cases: &mut Cases) {
    let mut rng = Rng::with_seed(1);
    let narrow = integers(&mut rng, &[1, 70], 0..200).view().cast(DType::U8).unwrap();
    let inputs = [
        integers(&mut rng, &[333, 70], -3..4),
        integers(&mut rng, &[70], -3..4),
        random(&mut rng, &[333, 1]),
        narrow,
    ];
    cases.add(&inputs, |_, x| {
        let mask =
            (x[0].less(x[1]) | x[2].greater(0.5)) & !x[0].equal(2.0) & x[1].cast(DType::Bool);
        let mixed = mask
            .select(x[0] * x[1] - x[2].cast(DType::I64), x[0].max(x[1]) + x[3].cast(DType::I64));
        vec![
            mask,
            mixed,
            mixed.min(x[1]).cast(DType::F32) * mask.cast(DType::F32) + x[3].cast(DType::F32),
        ]
    });
}

pub(crate) fn adam(cases: &mut Cases) {
    let coefficients = Tensor::new(&[0.1_f32, 0.001, 1e-8, 0.01, 3.0, 0.99], &[6]).unwrap();
    let inputs =
        [randoms(&[&[301, 307], &[301, 307], &[301, 307], &[307, 301]]), vec![coefficients]]
            .concat();
    cases.add(&inputs, |b, x| {
        b.ops::<3>(Composite::Adam, &[x[0], x[1], x[2] * x[2], x[3].transpose(), x[4]]).to_vec()
    });
}

pub(crate) fn adam_on_some_rows_of_a_table(cases: &mut Cases) {
    let mut rng = Rng::with_seed(9);
    for (rows, width) in [(5, 3), (400, 101), (3, 20_001)] {
        let mut inputs = randoms(&[&[rows, width], &[rows, width], &[rows, width], &[2, 9, width]]);
        inputs.push(integers(&mut rng, &[2, 9], -1..rows as i64 + 1));
        inputs.push(Tensor::new(&[0.1_f32, 0.001, 1e-8, 0.01, 3.0, 0.99], &[6]).unwrap());
        cases.add(&inputs, |b, x| {
            b.ops::<3>(Composite::SparseAdam, &[x[0], x[1], x[2] * x[2] + 0.1, x[4], x[3], x[5]])
                .to_vec()
        });
    }
}
