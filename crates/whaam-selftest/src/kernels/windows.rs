//! Cases for the kernels that slide a window: convolutions and max pools, with their gradients.
//!
//! Each case is a graph that runs on the device and is compared with the reference interpreter. Odd
//! sizes are on purpose: they leave a remainder after the last whole vector or tile.

use std::ops::Range;

use fastrand::Rng;
use whaam_ir::{Activation, Composite, DType, Op, Pads, Unary, Val, Window, WindowAxis};

use crate::values::square_window;
use crate::{Cases, random, randoms};

/// A window that fits any input whose sides are at least 5.
pub(super) fn random_window(rng: &mut Rng, spatial_rank: usize) -> Window {
    let mut window = Window::new();
    for _ in 0..spatial_rank {
        window.push(WindowAxis {
            size: rng.usize(1..4),
            stride: rng.usize(1..4),
            dilation: [1, 1, 2][rng.usize(..3)],
            pads: Pads::new(rng.i64(0..3), rng.i64(0..3)),
        });
    }
    window
}

/// The shape of two images for `window`, with random `sides`.
fn random_input_shape(
    rng: &mut Rng,
    window: &Window,
    channels: usize,
    sides: Range<usize>,
) -> Vec<usize> {
    let mut shape = vec![2, channels];
    for _ in window {
        shape.push(rng.usize(sides.clone()));
    }
    shape
}

/// One convolution to test.
struct Conv {
    window: Window,
    input_shape: Vec<usize>,
    out_channels: usize,
    groups: usize,
}

impl Conv {
    /// Adds the convolution with a bias, and both its gradients.
    fn add_to(self, cases: &mut Cases, rng: &mut Rng) {
        let Self { window, input_shape, out_channels, groups } = self;
        let mut weight_shape = vec![out_channels, input_shape[1] / groups];
        let mut bias_shape = vec![out_channels];
        for axis in &window {
            weight_shape.push(axis.size);
            bias_shape.push(1);
        }

        let inputs = [input_shape, weight_shape, bias_shape].map(|shape| random(rng, &shape));
        cases.add(&inputs, |builder, [x, w, bias]| {
            let y = builder.op(Op::Conv { window: window.clone(), groups }, &[x, w]) + bias;
            // Any tensor of the output's shape will do as its gradient.
            let dy = y;
            let input_grad = Op::ConvInputGrad { window: window.clone(), groups, shape: x.shape() };
            let dx = builder.op(input_grad, &[dy, w]) + x;
            let dw = builder.op(Op::ConvWeightGrad { window: window.clone(), groups }, &[x, dy]);
            vec![y, dx, dw]
        });
    }
}

pub(super) fn convolutions_and_their_gradients(cases: &mut Cases) {
    let mut rng = Rng::with_seed(4);
    let channels = [(3, 19, 1), (1, 5, 1), (6, 4, 2), (3, 6, 3), (71, 71, 71), (37, 9, 1)];
    for case in 0..48 {
        let (in_channels, out_channels, groups) = channels[case % channels.len()];
        let spatial_rank = if case % 5 == 0 { 1 } else { 2 };
        let window = random_window(&mut rng, spatial_rank);
        let input_shape = random_input_shape(&mut rng, &window, in_channels, 5..10);
        Conv { window, input_shape, out_channels, groups }.add_to(cases, &mut rng);
    }

    // The usual forms, for which back ends have special kernels.
    let pointwise = square_window(1, 0);
    let three_by_three = square_window(3, 1);
    let usual = [
        (&pointwise, [2, 22, 9, 7], 34, 2),
        (&three_by_three, [1, 35, 6, 5], 33, 1),
        (&three_by_three, [3, 2, 45, 47], 3, 1),
        (&three_by_three, [3, 17, 31, 29], 17, 17),
    ];
    for (window, input_shape, out_channels, groups) in usual {
        Conv { window: window.clone(), input_shape: input_shape.into(), out_channels, groups }
            .add_to(cases, &mut rng);
    }

    // Depthwise convolutions, with one group for each channel.
    for (size, stride) in [(3, 2), (5, 1), (5, 3)] {
        let window = vec![WindowAxis { size, stride, dilation: 1, pads: Pads::new(2, 2) }; 2];
        Conv { window, input_shape: vec![1, 41, 7, 33], out_channels: 41, groups: 41 }
            .add_to(cases, &mut rng);
    }
    for (size, stride, width) in [(3, 1, 17), (3, 2, 20), (5, 1, 6), (5, 2, 19), (7, 1, 9)] {
        for before in 0..3 {
            let mut window = random_window(&mut rng, 1);
            window.push(WindowAxis { size, stride, dilation: 1, pads: Pads::new(before, 2) });
            Conv { window, input_shape: vec![2, 24, 5, width], out_channels: 24, groups: 24 }
                .add_to(cases, &mut rng);
        }
    }

    // First layers, with few channels.
    for (in_channels, out_channels) in [(1, 16), (2, 48), (3, 32), (4, 112)] {
        for spatial_rank in [1, 2, 2] {
            let window = random_window(&mut rng, spatial_rank);
            let input_shape = random_input_shape(&mut rng, &window, in_channels, 5..12);
            Conv { window, input_shape, out_channels, groups: 1 }.add_to(cases, &mut rng);
        }
    }

    // Enough positions for a GPU to sum a depthwise weight's gradient in parts.
    Conv {
        window: three_by_three,
        input_shape: vec![3, 132, 13, 14],
        out_channels: 132,
        groups: 132,
    }
    .add_to(cases, &mut rng);

    activations_after_convolutions(cases);
}

pub(super) fn convolutions_of_volumes(cases: &mut Cases) {
    let mut rng = Rng::with_seed(7);
    for groups in [1, 2] {
        let window = random_window(&mut rng, 3);
        Conv { window, input_shape: vec![2, 4, 5, 6, 5], out_channels: 6, groups }
            .add_to(cases, &mut rng);
    }
}

fn convolve<'b>(x: Val<'b>, weight: Val<'b>, window: &Window, groups: usize) -> Val<'b> {
    x.builder.op(Op::Conv { window: window.clone(), groups }, &[x, weight])
}

/// A convolution's kernel may take these over.
fn activations_after_convolutions(cases: &mut Cases) {
    let window = square_window(3, 1);
    let inputs = randoms(&[&[2, 8, 5, 7], &[8, 8, 3, 3], &[8, 1, 3, 3], &[8, 1, 1]]);
    cases.add(&inputs, |_, [x, dense, depthwise, bias]| {
        // Its negative elements become NaN, which Relu must pass on.
        let partly_nan = bias.sqrt();
        let first = (convolve(x, dense, &window, 1) + bias).apply(Activation::Relu);
        let with_residual = convolve(first, dense, &window, 1) + bias + first;
        let clamp = Activation::Clamp((-0.5).into(), 1.0.into());
        vec![
            with_residual.apply(Activation::Relu),
            (convolve(-x, dense, &window, 1) + partly_nan).apply(Activation::Relu),
            convolve(x.abs(), dense, &window, 1).apply(Activation::Relu),
            (convolve(x, depthwise, &window, 8) + bias).apply(clamp),
            (convolve(-x, depthwise, &window, 8) + partly_nan).apply(Activation::Relu),
        ]
    });
}

pub(super) fn convolutions_in_bf16(cases: &mut Cases) {
    let mut rng = Rng::with_seed(6);
    for (in_channels, out_channels, groups) in [(32, 40, 1), (3, 32, 1), (72, 66, 2), (24, 24, 24)]
    {
        let window = random_window(&mut rng, 2);
        let input_shape = random_input_shape(&mut rng, &window, in_channels, 9..13);
        Conv { window, input_shape, out_channels, groups }.add_to(cases, &mut rng);
    }
    stacked_layers(cases);
}

/// Layers whose results are large enough to be stored in bf16, in both directions.
fn stacked_layers(cases: &mut Cases) {
    let wide = square_window(3, 1);
    let pointwise = square_window(1, 0);
    let shapes: [&[usize]; 5] =
        [&[2, 16, 12, 13], &[16, 16, 3, 3], &[16, 1, 3, 3], &[16, 16, 1, 1], &[16, 1, 1]];
    let inputs = randoms(&shapes);
    cases.add(&inputs, |_, [x, dense, depthwise, mixing, bias]| {
        let first = (convolve(x, dense, &wide, 1) + bias).apply(Activation::Relu);
        let second = (convolve(first, dense, &wide, 1) + bias + first).apply(Activation::Relu);
        let clamp = Activation::Clamp(0.0.into(), 1000.0.into());
        let filtered = (convolve(second, depthwise, &wide, 16) + bias).apply(clamp);
        let mixed = convolve(filtered, mixing, &pointwise, 1) + bias;
        vec![convolve(mixed.apply(Composite::MaxPool(wide.clone())), dense, &wide, 1)]
    });
    cases.add(&inputs, |builder, [x, dense, depthwise, mixing, _]| {
        let input_grad = |dy, weight, window: &Window, groups| {
            let op = Op::ConvInputGrad { window: window.clone(), groups, shape: x.shape() };
            builder.op(op, &[dy, weight])
        };
        // The winners come from an exact input, since rounding could change them.
        let [_, best_taps] = builder.ops(Composite::MaxPool(wide.clone()), &[x]);
        let pool_grad = Composite::MaxPoolGrad { window: wide.clone(), shape: x.shape() };
        let first = builder.op(pool_grad, &[best_taps, input_grad(x, dense, &wide, 1)]);
        let second = input_grad(first, mixing, &pointwise, 1);
        let third = input_grad(second, depthwise, &wide, 16);
        let last = input_grad(third, dense, &wide, 1) + first;
        let weight_grad = |window: &Window, groups| {
            builder.op(Op::ConvWeightGrad { window: window.clone(), groups }, &[second, last])
        };
        vec![weight_grad(&wide, 1), weight_grad(&wide, 16), weight_grad(&pointwise, 1)]
    });
}

pub(super) fn max_pools_with_ties_and_nans(cases: &mut Cases) {
    let mut rng = Rng::with_seed(5);
    for channels in [3, 85] {
        for spatial_rank in [1, 2, 1, 2, 1, 2] {
            let window = random_window(&mut rng, spatial_rank);
            let shape = random_input_shape(&mut rng, &window, channels, 5..9);
            cases.add(&[random(&mut rng, &shape)], |_, [x]| max_pool_and_gradient(x, &window));
        }
    }
}

fn max_pool_and_gradient<'b>(x: Val<'b>, window: &Window) -> Vec<Val<'b>> {
    let builder = x.builder;
    // These are 0, 1 or 2, and now and then NaN.
    let coarse = (x + 1.9).sqrt().apply(Unary::Round);
    let [y, best_taps] = builder.ops(Composite::MaxPool(window.clone()), &[coarse]);
    let dy = builder.positions(&y.shape(), 2).cast(DType::F32).broadcast(&y.shape());
    // Negative values show it if padding counts as zero.
    let of_negatives = (-coarse).apply(Composite::MaxPool(window.clone()));
    let gradient = Composite::MaxPoolGrad { window: window.clone(), shape: x.shape() };
    vec![y, best_taps, of_negatives, builder.op(gradient, &[best_taps, dy])]
}
