//! Every kernel, on every instruction set of this machine, against the reference on odd shapes.

mod support;

use fastrand::Rng;
use support::{check, dims, random, randoms};
use whaam_ir::{
    Activation, Binary, Combine, Composite, DType, IndexKind, Op, Reduction, Span, Tensor, Unary,
    Window, WindowAxis,
};

fn check_op(op: impl Into<Op>, shapes: &[&[usize]]) {
    let op = op.into();
    check(&randoms(shapes), |b, x| b.node(op.clone(), x, Vec::new()));
}

fn integers(rng: &mut Rng, shape: &[usize], range: std::ops::Range<i64>) -> Tensor {
    let values: Vec<_> = (0..shape.iter().product()).map(|_| rng.i64(range.clone())).collect();
    Tensor::new(&values, shape).unwrap()
}

const ACTIVATIONS: [fn() -> Activation; 6] = [
    || Activation::Relu,
    || Activation::Clamp((-1.0).into(), 0.5.into()),
    || Activation::Sigmoid,
    || Activation::Silu,
    || Activation::Gelu,
    || Activation::GeluTanh,
];

#[test]
fn unary_functions_on_ordinary_and_extreme_values() {
    use Unary::*;
    let extremes = [0.0, -0.0, 1e-20, -0.29, 0.31, 0.5, 9.0, -30.0, 100.0, -200.0, f32::NAN];
    let inputs =
        [randoms(&[&[1061]]).remove(0), Tensor::new(&extremes, &[extremes.len()]).unwrap()];
    let functions =
        [Neg, Abs, Sign, Floor, Ceil, Round, Sqrt, Exp, Expm1, Log, Log1p, Sin, Cos, Tanh, Erf];
    let ops =
        functions.map(Op::from).into_iter().chain(ACTIVATIONS.map(|function| function().into()));
    for op in ops {
        check(&inputs, |_, x| x.iter().map(|x| x.apply(op.clone())).collect());
    }
    for function in ACTIVATIONS {
        check(&inputs, |b, x| {
            x.iter().map(|&x| b.op(Composite::ActivationGrad(function()), &[x, -x])).collect()
        });
    }
}

#[test]
fn transcendental_functions_keep_their_relative_accuracy() {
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
        check(&[x, exact[0].view().cast(DType::F32).unwrap()], |_, x| {
            vec![x[0].apply(op.clone()) / x[1]]
        });
    }
}

#[test]
fn binary_functions_with_broadcasts_and_transposes() {
    use Binary::*;
    for function in [Add, Sub, Mul, Div, Rem, Pow, Min, Max, Equal, Less, LessEqual] {
        check(&randoms(&[&[3, 37, 19], &[19, 37], &[37, 1]]), |_, x| {
            let with_nans = x[2].apply(Unary::Sqrt);
            vec![
                x[0].binary(function, x[1].transpose()),
                with_nans.binary(function, x[0]),
                x[0].binary(function, x[0]),
            ]
        });
    }
}

#[test]
fn integers_truth_values_and_casts_in_one_group() {
    let mut rng = Rng::with_seed(1);
    let narrow = integers(&mut rng, &[1, 70], 0..200).view().cast(DType::U8).unwrap();
    let inputs = [
        integers(&mut rng, &[333, 70], -3..4),
        integers(&mut rng, &[70], -3..4),
        random(&mut rng, &[333, 1]),
        narrow,
    ];
    check(&inputs, |_, x| {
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

#[test]
fn matrix_products_in_every_layout() {
    let mut rng = Rng::with_seed(2);
    let sizes = [
        (1, 1, 1),
        (7, 0, 5),
        (1, 300, 70),
        (5, 3, 131),
        (101, 67, 35),
        (13, 530, 49),
        (9, 5000, 7),
        (200, 40, 301),
    ];
    for (rows, depth, columns) in sizes {
        let shapes: [&[usize]; 6] = [
            &[rows, depth],
            &[depth, rows],
            &[depth, columns],
            &[columns, depth],
            &[columns],
            &[rows, columns],
        ];
        check(&shapes.map(|shape| random(&mut rng, shape)), |_, x| {
            vec![
                x[0].matmul(x[2]) + x[4],
                x[1].transpose().matmul(x[2]) + x[5],
                x[0].matmul(x[3].transpose()) + -x[5],
            ]
        });
    }
    check(&randoms(&[&[2, 9, 3, 11], &[3, 11, 17], &[22, 5]]), |_, x| {
        let heads = x[0].permute(&[0, 2, 1, 3]);
        let every_other = x[2].slice(Span { axis: 0, start: 21.into(), len: 11.into(), step: -2 });
        let strided = x[0]
            .permute(&[3, 0, 1, 2])
            .reshape(&dims(&[11, 2, 9, 3]))
            .matmul(x[1].move_axis(2, 0).slice(Span::new(0, 0, 1)).squeeze(&[0]));
        vec![
            heads.matmul(x[1].broadcast(&dims(&[2, 3, 11, 17]))),
            heads.matmul(every_other),
            strided,
        ]
    });
}

fn random_window(rng: &mut Rng, rank: usize) -> Window {
    let axis = |_| WindowAxis {
        size: rng.usize(1..4),
        stride: rng.usize(1..4),
        dilation: [1, 1, 2][rng.usize(..3)],
        pads: (rng.i64(0..3).into(), rng.i64(0..3).into()),
    };
    (0..rank).map(axis).collect()
}

fn check_conv(rng: &mut Rng, window: &Window, x: &[usize], out_channels: usize, groups: usize) {
    let taps = window.iter().map(|axis| axis.size);
    let w: Vec<_> = [out_channels, x[1] / groups].into_iter().chain(taps).collect();
    let bias = [&[out_channels][..], &vec![1; window.len()]].concat();
    check(&[x, &w, &bias].map(|shape| random(rng, shape)), |b, v| {
        let (window, shape) = (window.clone(), v[0].shape());
        let y = b.op(Op::Conv { window: window.clone(), groups }, &v[..2]) + v[2];
        let dx = b.op(Op::ConvInputGrad { window: window.clone(), groups, shape }, &[y, v[1]]);
        vec![y, dx + v[0], b.op(Op::ConvWeightGrad { window, groups }, &[v[0], y])]
    });
}

#[test]
fn convolutions_and_their_gradients() {
    let mut rng = Rng::with_seed(4);
    for case in 0..48 {
        let window = random_window(&mut rng, if case % 5 == 0 { 1 } else { 2 });
        let (in_channels, out_channels, groups) =
            [(3, 19, 1), (1, 5, 1), (6, 4, 2), (3, 6, 3), (71, 71, 71), (37, 9, 1)][case % 6];
        let x: Vec<_> =
            [2, in_channels].into_iter().chain(window.iter().map(|_| rng.usize(5..10))).collect();
        check_conv(&mut rng, &window, &x, out_channels, groups);
    }
    let square = |size, pad: i64| {
        vec![WindowAxis { size, stride: 1, dilation: 1, pads: (pad.into(), pad.into()) }; 2]
    };
    check_conv(&mut rng, &square(1, 0), &[2, 22, 9, 7], 34, 2);
    check_conv(&mut rng, &square(3, 1), &[1, 35, 6, 5], 33, 1);
    check_conv(&mut rng, &square(3, 1), &[3, 2, 45, 47], 3, 1);
    check_conv(&mut rng, &square(3, 1), &[3, 17, 31, 29], 17, 17);
    for (size, stride) in [(3, 2), (5, 1), (5, 3)] {
        let window =
            square(size, 2).into_iter().map(|axis| WindowAxis { stride, ..axis }).collect();
        check_conv(&mut rng, &window, &[1, 41, 7, 33], 41, 41);
    }
}

#[test]
fn max_pools_with_ties_and_nans() {
    let mut rng = Rng::with_seed(5);
    for case in 0..12 {
        let window = random_window(&mut rng, 1 + case % 2);
        let x: Vec<_> = [2, [3, 85][case / 6]]
            .into_iter()
            .chain(window.iter().map(|_| rng.usize(5..9)))
            .collect();
        check(&[random(&mut rng, &x)], |b, x| {
            let ties = (x[0] + 1.9).apply(Unary::Sqrt).apply(Unary::Round);
            let [y, taps] = b.ops(Composite::MaxPool(window.clone()), &[ties]);
            let dy = b.positions(&y.shape(), 2).cast(DType::F32).broadcast(&y.shape());
            vec![
                y,
                taps,
                b.op(
                    Composite::MaxPoolGrad { window: window.clone(), shape: x[0].shape() },
                    &[taps, dy],
                ),
            ]
        });
    }
}

#[test]
fn reductions_over_any_axes() {
    for shape in [[3, 5, 7], [2, 1, 70_001], [1501, 3, 67], [3, 9, 2100]] {
        check(&randoms(&[&shape]), |_, x| {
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

#[test]
fn softmax_and_cross_entropy() {
    let mut rng = Rng::with_seed(6);
    for (rows, width) in [(1, 1), (5, 10), (300, 197), (3, 20_011)] {
        let inputs = [
            random(&mut rng, &[rows, width]),
            integers(&mut rng, &[rows, 1], -1..width as i64),
            random(&mut rng, &[rows, 1]),
        ];
        check(&inputs, |b, x| {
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

#[test]
fn layer_norm_and_its_gradient() {
    for (rows, width, centred) in [(1, 3, true), (7, 33, true), (1203, 77, true), (40, 21, false)] {
        check(&randoms(&[&[rows, width], &[width], &[width], &[rows, width]]), |b, x| {
            let [y, mean, inverse] =
                b.ops(Composite::LayerNorm { epsilon: 1e-5.into(), centred }, &x[..3]);
            let gradients = [x[3], -x[3]].map(|dy| {
                b.ops::<3>(Composite::LayerNormGrad { centred }, &[x[0], x[1], mean, inverse, dy])
            });
            [&[y, mean, inverse], gradients.as_flattened()].concat()
        });
    }
}

#[test]
fn lstm_and_its_gradient() {
    for (steps, batch, hidden) in [(1, 1, 1), (4, 7, 19), (2, 50, 67)] {
        let (states, state): (&[usize], &[usize]) = (&[steps, batch, hidden], &[batch, hidden]);
        check(
            &randoms(&[
                &[steps, batch, 4 * hidden],
                &[4 * hidden, hidden],
                state,
                state,
                states,
                states,
            ]),
            |b, x| {
                let recurrence = x[1] / (hidden as f64).sqrt();
                let [hs, cs, gates] = b.ops(Composite::Lstm, &[x[0], recurrence, x[2], x[3]]);
                [
                    [hs, cs, gates],
                    b.ops(Composite::LstmGrad, &[x[4], x[5], gates, cs, x[3], recurrence]),
                ]
                .concat()
            },
        );
    }
}

#[test]
fn adam() {
    let coefficients = Tensor::new(&[0.1_f32, 0.001, 1e-8, 0.01, 3.0, 0.99], &[6]).unwrap();
    let inputs =
        [randoms(&[&[301, 307], &[301, 307], &[301, 307], &[307, 301]]), vec![coefficients]]
            .concat();
    check(&inputs, |b, x| {
        b.ops::<3>(Composite::Adam, &[x[0], x[1], x[2] * x[2], x[3].transpose(), x[4]]).to_vec()
    });
}

#[test]
fn gathers_scatters_and_windows() {
    let mut rng = Rng::with_seed(8);
    let inputs = [random(&mut rng, &[3, 50, 131]), integers(&mut rng, &[7, 60], -50..50)];
    check(&inputs, |b, x| {
        let checked = x[1].apply(Op::CheckIndex { len: 50.into(), kind: IndexKind::Position });
        let (rows, columns) = (x[0].gather(1, checked), x[0].gather(2, x[1]));
        let span = Span { axis: 2, start: 130.into(), len: 44.into(), step: -3 };
        vec![
            rows,
            columns,
            b.op(Op::ScatterAdd(1), &[x[0], checked, rows]),
            b.op(Op::ScatterAdd(2), &[x[0].zeros_like(), x[1], columns]),
            x[0].update_slice(span, Combine::Add, x[0].slice(span).flip(1)),
            (-x[0]).update_slice(span, Combine::Replace, x[0].slice(Span::new(2, 1, 44))),
            b.concat(
                &[
                    x[1].transpose(),
                    x[1].reshape(&dims(&[60, 7])),
                    x[1].transpose().slice(Span::new(1, 0, 0)),
                ],
                1,
            ),
        ]
    });
    check_op(Op::Permute(vec![3, 1, 0, 2]), &[&[5, 31, 7, 301]]);
}

#[test]
fn groups_with_row_reductions() {
    for (rows, width) in [(1, 2), (67, 37), (19, 1024), (3, 1025)] {
        check(&randoms(&[&[3, rows, width], &[width, rows, 3], &[rows, 1]]), |_, x| {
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

#[test]
fn gru_and_its_gradient() {
    for (steps, batch, hidden) in [(1, 1, 1), (4, 7, 19), (2, 50, 67), (3, 2, 130)] {
        check(
            &randoms(&[
                &[steps, batch, 4 * hidden],
                &[3 * hidden, hidden],
                &[batch, hidden],
                &[steps, batch, hidden],
            ]),
            |b, x| {
                let recurrence = x[1] / (hidden as f64).sqrt();
                let [hs, terms] = b.ops(Composite::Gru, &[x[0], recurrence, x[2]]);
                [[hs, terms], b.ops(Composite::GruGrad, &[x[3], terms, hs, x[2], recurrence])]
                    .concat()
            },
        );
    }
}

#[test]
fn adam_on_some_rows_of_a_table() {
    let mut rng = Rng::with_seed(9);
    for (rows, width) in [(5, 3), (400, 101), (3, 20_001)] {
        let mut inputs = randoms(&[&[rows, width], &[rows, width], &[rows, width], &[2, 9, width]]);
        inputs.push(integers(&mut rng, &[2, 9], -1..rows as i64 + 1));
        inputs.push(Tensor::new(&[0.1_f32, 0.001, 1e-8, 0.01, 3.0, 0.99], &[6]).unwrap());
        check(&inputs, |b, x| {
            b.ops::<3>(Composite::SparseAdam, &[x[0], x[1], x[2] * x[2] + 0.1, x[4], x[3], x[5]])
                .to_vec()
        });
    }
}
