//! Cases for the kernels that work on each element alone, and for Adam, which does too.
//!
//! Each case is a graph that runs on the device and is compared with the reference interpreter. Odd
//! sizes are on purpose: they leave a remainder after the last whole vector or tile.

use fastrand::Rng;
use whaam_ir::{Activation, Binary, Composite, DType, Op, Unary};

use crate::values::{random_integers, vector};
use crate::{Cases, random, randoms};

/// Plausible values of the coefficients that [`Composite::Adam`] lists.
const ADAM_COEFFICIENTS: [f32; 6] = [0.1, 0.001, 1e-8, 0.01, 3.0, 0.99];

pub(super) fn unary_functions_on_ordinary_and_extreme_values(cases: &mut Cases) {
    use Unary::*;
    let functions =
        [Neg, Abs, Sign, Floor, Ceil, Round, Sqrt, Exp, Expm1, Log, Log1p, Sin, Cos, Tanh, Erf];
    let activations = [
        Activation::Relu,
        Activation::Clamp((-1.0).into(), 0.5.into()),
        Activation::Sigmoid,
        Activation::Silu,
        Activation::Gelu,
        Activation::GeluTanh,
    ];
    let mut inputs = randoms(&[&[1061]]);
    inputs.push(vector(&[0.0, -0.0, 1e-20, -0.29, 0.31, 0.5, 9.0, -30.0, 100.0, -200.0, f32::NAN]));

    for op in functions.map(Op::from).into_iter().chain(activations.map(Op::from)) {
        cases.add(&inputs, |_, [ordinary, extreme]| {
            vec![ordinary.apply(op.clone()), extreme.apply(op.clone())]
        });
    }
    for activation in activations {
        cases.add(&inputs, |builder, [ordinary, extreme]| {
            let gradient = Composite::ActivationGrad(activation);
            vec![
                builder.op(gradient.clone(), &[ordinary, -ordinary]),
                builder.op(gradient, &[extreme, -extreme]),
            ]
        });
    }
}

/// The tolerance follows a tensor's largest value, which would hide errors in its tiny ones. So each
/// result is divided by the exact one, and should be 1.
pub(super) fn transcendental_functions_keep_their_relative_accuracy(cases: &mut Cases) {
    let exponents: Vec<f32> = (-860..880).map(|step| step as f32 / 10.0 + 0.013).collect();
    let angles: Vec<f32> = (-9000..9000).map(|step| step as f32 * 1.013 + 0.1).collect();
    let near_zero: Vec<f32> = (0..400).map(|step| 3.0 * 0.9_f32.powi(step)).collect();
    let functions: [(Op, _); 7] = [
        (Unary::Exp.into(), &exponents),
        (Activation::Sigmoid.into(), &exponents),
        (Unary::Sin.into(), &angles),
        (Unary::Cos.into(), &angles),
        (Unary::Sin.into(), &near_zero),
        (Unary::Tanh.into(), &near_zero),
        (Unary::Erf.into(), &near_zero),
    ];
    for (op, arguments) in functions {
        let arguments = vector(arguments);
        let doubles = arguments.view().cast(DType::F64).unwrap();
        let exact = whaam_reference::evaluate(&op, &[], &[doubles]).unwrap();
        let exact = exact[0].view().cast(DType::F32).unwrap();
        cases.add(&[arguments, exact], |_, [x, exact]| vec![x.apply(op.clone()) / exact]);
    }
}

pub(super) fn binary_functions_with_broadcasts_and_transposes(cases: &mut Cases) {
    use Binary::*;
    let inputs = randoms(&[&[3, 37, 19], &[19, 37], &[37, 1]]);
    for function in [Add, Sub, Mul, Div, Rem, Pow, Min, Max, Equal, Less, LessEqual] {
        cases.add(&inputs, |_, [x, matrix, column]| {
            let with_nans = column.sqrt();
            vec![
                x.binary(function, matrix.transpose()),
                with_nans.binary(function, x),
                x.binary(function, x),
            ]
        });
    }
}

/// All of this fuses into one kernel, which must then hold values of several types at once.
pub(super) fn integers_truth_values_and_casts_in_one_group(cases: &mut Cases) {
    let mut rng = Rng::with_seed(1);
    let bytes = random_integers(&mut rng, &[1, 70], 0..200).view().cast(DType::U8).unwrap();
    let inputs = [
        random_integers(&mut rng, &[333, 70], -3..4),
        random_integers(&mut rng, &[70], -3..4),
        random(&mut rng, &[333, 1]),
        bytes,
    ];
    cases.add(&inputs, |_, [matrix, row, floats, bytes]| {
        let either = matrix.less(row) | floats.greater(0.5);
        let mask = either & !matrix.equal(2.0) & row.cast(DType::Bool);
        let then = matrix * row - floats.cast(DType::I64);
        let otherwise = matrix.max(row) + bytes.cast(DType::I64);
        let chosen = mask.select(then, otherwise);
        let masked = chosen.min(row).cast(DType::F32) * mask.cast(DType::F32);
        vec![mask, chosen, masked + bytes.cast(DType::F32)]
    });
}

pub(super) fn adam(cases: &mut Cases) {
    let mut inputs = randoms(&[&[301, 307], &[301, 307], &[301, 307], &[307, 301]]);
    inputs.push(vector(&ADAM_COEFFICIENTS));
    cases.add(&inputs, |builder, [weight, mean, root, gradient, coefficients]| {
        // The second moment must not be negative.
        let operands = [weight, mean, root * root, gradient.transpose(), coefficients];
        builder.ops::<3>(Composite::Adam, &operands).to_vec()
    });
}

pub(super) fn adam_on_some_rows_of_a_table(cases: &mut Cases) {
    let mut rng = Rng::with_seed(9);
    for (rows, width) in [(5, 3), (400, 101), (3, 20_001)] {
        let mut inputs = randoms(&[&[rows, width], &[rows, width], &[rows, width], &[2, 9, width]]);
        // Indices may repeat, and may lie just outside the table at either end.
        inputs.push(random_integers(&mut rng, &[2, 9], -1..rows as i64 + 1));
        inputs.push(vector(&ADAM_COEFFICIENTS));
        cases.add(&inputs, |builder, [table, mean, root, gradient_rows, indices, coefficients]| {
            let operands = [table, mean, root * root + 0.1, indices, gradient_rows, coefficients];
            builder.ops::<3>(Composite::SparseAdam, &operands).to_vec()
        });
    }
}
