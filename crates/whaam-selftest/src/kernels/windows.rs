//! Kernels that slide a window.

use fastrand::Rng;
use whaam_ir::{Composite, DType, Op, Unary, Window, WindowAxis};

use crate::{Cases, random};

pub(super) fn random_window(rng: &mut Rng, rank: usize) -> Window {
    let axis = |_| WindowAxis {
        size: rng.usize(1..4),
        stride: rng.usize(1..4),
        dilation: [1, 1, 2][rng.usize(..3)],
        pads: whaam_ir::Pads::new(rng.i64(0..3), rng.i64(0..3)),
    };
    (0..rank).map(axis).collect()
}

fn add_conv(
    cases: &mut Cases,
    rng: &mut Rng,
    window: &Window,
    x: &[usize],
    out_channels: usize,
    groups: usize,
) {
    let taps = window.iter().map(|axis| axis.size);
    let w: Vec<_> = [out_channels, x[1] / groups].into_iter().chain(taps).collect();
    let bias = [&[out_channels][..], &vec![1; window.len()]].concat();
    cases.add(&[x, &w, &bias].map(|shape| random(rng, shape)), |b, v| {
        let (window, shape) = (window.clone(), v[0].shape());
        let y = b.op(Op::Conv { window: window.clone(), groups }, &v[..2]) + v[2];
        let dx = b.op(Op::ConvInputGrad { window: window.clone(), groups, shape }, &[y, v[1]]);
        vec![y, dx + v[0], b.op(Op::ConvWeightGrad { window, groups }, &[v[0], y])]
    });
}

pub(crate) fn convolutions_and_their_gradients(cases: &mut Cases) {
    let mut rng = Rng::with_seed(4);
    for case in 0..48 {
        let window = random_window(&mut rng, if case % 5 == 0 { 1 } else { 2 });
        let (in_channels, out_channels, groups) =
            [(3, 19, 1), (1, 5, 1), (6, 4, 2), (3, 6, 3), (71, 71, 71), (37, 9, 1)][case % 6];
        let x: Vec<_> =
            [2, in_channels].into_iter().chain(window.iter().map(|_| rng.usize(5..10))).collect();
        add_conv(cases, &mut rng, &window, &x, out_channels, groups);
    }
    let square = |size, pad: i64| {
        vec![WindowAxis { size, stride: 1, dilation: 1, pads: whaam_ir::Pads::new(pad, pad) }; 2]
    };
    add_conv(cases, &mut rng, &square(1, 0), &[2, 22, 9, 7], 34, 2);
    add_conv(cases, &mut rng, &square(3, 1), &[1, 35, 6, 5], 33, 1);
    add_conv(cases, &mut rng, &square(3, 1), &[3, 2, 45, 47], 3, 1);
    add_conv(cases, &mut rng, &square(3, 1), &[3, 17, 31, 29], 17, 17);
    for (size, stride) in [(3, 2), (5, 1), (5, 3)] {
        let window =
            square(size, 2).into_iter().map(|axis| WindowAxis { stride, ..axis }).collect();
        add_conv(cases, &mut rng, &window, &[1, 41, 7, 33], 41, 41);
    }
}

pub(crate) fn max_pools_with_ties_and_nans(cases: &mut Cases) {
    let mut rng = Rng::with_seed(5);
    for case in 0..12 {
        let window = random_window(&mut rng, 1 + case % 2);
        let x: Vec<_> = [2, [3, 85][case / 6]]
            .into_iter()
            .chain(window.iter().map(|_| rng.usize(5..9)))
            .collect();
        cases.add(&[random(&mut rng, &x)], |b, x| {
            let ties = (x[0] + 1.9).apply(Unary::Sqrt).apply(Unary::Round);
            let [y, taps] = b.ops(Composite::MaxPool(window.clone()), &[ties]);
            let dy = b.positions(&y.shape(), 2).cast(DType::F32).broadcast(&y.shape());
            vec![
                y,
                taps,
                (-ties).apply(Composite::MaxPool(window.clone())),
                b.op(
                    Composite::MaxPoolGrad { window: window.clone(), shape: x[0].shape() },
                    &[taps, dy],
                ),
            ]
        });
    }
}
