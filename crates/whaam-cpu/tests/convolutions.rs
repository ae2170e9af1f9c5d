//! The ways in which convolutions cut up large images, which the small cases of the self-test do not
//! reach. The reference interpreter would take too long at these sizes, so the right values come from
//! plain loops in f64.

mod support;

use support::{TOLERANCE, assert_close, check, kernel_names, run, runtime};
use whaam_compile::Passes;
use whaam_cpu::Isa;
use whaam_ir::{Activation, Composite, DType, Graph, Op, Pads, Tensor, WindowAxis};
use whaam_selftest::{dims, graph_of, program, randoms};

/// Winograd's transforms add rounding errors.
const WINOGRAD_TOLERANCE: f64 = 1e-5;

#[derive(Clone, Copy, Debug)]
struct Case {
    batch: usize,
    height: usize,
    width: usize,
    in_channels: usize,
    out_channels: usize,
    groups: usize,
    size: usize,
    stride: usize,
    pad: usize,
}

const THREE_BY_THREE: Case = Case {
    batch: 1,
    height: 1,
    width: 1,
    in_channels: 1,
    out_channels: 1,
    groups: 1,
    size: 3,
    stride: 1,
    pad: 1,
};

impl Case {
    fn output_len(&self, input_len: usize) -> usize {
        (input_len + 2 * self.pad - self.size) / self.stride + 1
    }

    /// Random x, w and dy, with their channels last.
    fn inputs(&self) -> Vec<Tensor> {
        let Self { batch, height, width, in_channels, out_channels, groups, size, .. } = *self;
        randoms(&[
            &[batch, height, width, in_channels],
            &[size, size, in_channels / groups, out_channels],
            &[batch, self.output_len(height), self.output_len(width), out_channels],
        ])
    }

    /// The pixels of x and of y that each tap joins, as `[input, tap, output]`.
    fn links(&self) -> Vec<[usize; 3]> {
        let Self { batch, height, width, size, stride, pad, .. } = *self;
        let out_height = self.output_len(height);
        let out_width = self.output_len(width);
        let mut links = Vec::new();
        for output in 0..batch * out_height * out_width {
            let image = output / out_width / out_height;
            for tap in 0..size * size {
                let y = (output / out_width % out_height * stride + tap / size).wrapping_sub(pad);
                let x = (output % out_width * stride + tap % size).wrapping_sub(pad);
                if y < height && x < width {
                    links.push([(image * height + y) * width + x, tap, output]);
                }
            }
        }
        links
    }

    /// `(conv(x, w) + dy) / 2`, `x * dx` and `dw / 2`.
    fn expected(&self, inputs: &[Tensor]) -> Vec<Tensor> {
        let [x, w, dy] = [0, 1, 2].map(|index| inputs[index].floats());
        let group_inputs = self.in_channels / self.groups;
        let group_outputs = self.out_channels / self.groups;
        let mut y = dy.clone();
        let mut dx = vec![0.0; x.len()];
        let mut dw = vec![0.0; w.len()];
        for [input, tap, output] in self.links() {
            for channel in 0..self.in_channels {
                let first_output = channel / group_inputs * group_outputs;
                let at = input * self.in_channels + channel;
                let in_y = output * self.out_channels + first_output;
                let in_w = (tap * group_inputs + channel % group_inputs) * self.out_channels
                    + first_output;
                let [y, dw] = [&mut y[in_y..], &mut dw[in_w..]];
                let [w, dy] = [&w[in_w..], &dy[in_y..]];
                let pixel = x[at];
                let mut sum = 0.0;
                // Iterators are several times slower in a debug build.
                let mut index = 0;
                while index < group_outputs {
                    y[index] += pixel * w[index];
                    sum += dy[index] * w[index];
                    dw[index] += pixel * dy[index];
                    index += 1;
                }
                dx[at] += sum * pixel;
            }
        }
        let like = |input: &Tensor, values: &[f64], scale: f64| {
            let values: Vec<f32> = values.iter().map(|value| (value * scale) as f32).collect();
            Tensor::new(&values, input.shape()).unwrap()
        };
        vec![like(&inputs[2], &y, 0.5), like(&inputs[0], &dx, 1.0), like(&inputs[1], &dw, 0.5)]
    }

    /// Checks all three directions, each with an epilogue, of which at least `count` must use `algorithm`.
    fn check(&self, algorithm: &str, count: usize, tolerance: f64) {
        let mut inputs = self.inputs();
        // Values that bf16 holds exactly give the same results in either type.
        let mut narrow_inputs = inputs.clone();
        for image in [0, 2] {
            narrow_inputs[image] = inputs[image].view().cast(DType::BF16).unwrap();
            inputs[image] = narrow_inputs[image].view().cast(DType::F32).unwrap();
        }
        let graph = self.graph(&inputs);
        let narrow_graph = self.graph(&narrow_inputs);

        let want = self.expected(&inputs);
        for isa in Isa::available() {
            let context = format!("{self:?} on {}", isa.name());
            let one_thread = runtime(program(&graph), isa, 1, &Passes::default());
            let got = run(&one_thread, &inputs);
            assert_close(&got, &want, tolerance, &context);
            let names = kernel_names(&one_thread, &inputs);
            let found = names.iter().filter(|name| name.contains(algorithm)).count();
            assert!(found >= count, "{context}: {names:?}");

            let many_threads = runtime(program(&graph), isa, 7, &Passes::default());
            assert!(got == run(&many_threads, &inputs), "threads change bits: {context}");
            let narrow = runtime(program(&narrow_graph), isa, 2, &Passes::default());
            assert!(got == run(&narrow, &narrow_inputs), "images in bf16 differ: {context}");
        }
    }

    fn graph(&self, inputs: &[Tensor]) -> Graph {
        let Self { groups, size, stride, pad, .. } = *self;
        let window =
            vec![
                WindowAxis { size, stride, dilation: 1, pads: Pads::new(pad as i64, pad as i64) };
                2
            ];
        graph_of(inputs, |builder, inputs| {
            let [x, dy] = [inputs[0], inputs[2]].map(|image| {
                if image.dtype() == DType::F32 { image } else { image.apply(Op::Widen) }
            });
            let x = x.permute(&[0, 3, 1, 2]);
            let w = inputs[1].permute(&[3, 2, 0, 1]);
            let dy = dy.permute(&[0, 3, 1, 2]);
            let input_grad = Op::ConvInputGrad { window: window.clone(), groups, shape: x.shape() };
            let y = (builder.op(Op::Conv { window: window.clone(), groups }, &[x, w]) + dy) * 0.5;
            let dx = builder.op(input_grad, &[dy, w]) * x;
            let dw =
                builder.op(Op::ConvWeightGrad { window: window.clone(), groups }, &[x, dy]) * 0.5;
            vec![y.permute(&[0, 2, 3, 1]), dx.permute(&[0, 2, 3, 1]), dw.permute(&[2, 3, 1, 0])]
        })
    }
}

#[test]
fn winograd_by_tiles() {
    let case = Case {
        batch: 9,
        height: 30,
        width: 31,
        in_channels: 16,
        out_channels: 48,
        ..THREE_BY_THREE
    };
    case.check("winograd", 3, WINOGRAD_TOLERANCE);
}

#[test]
fn winograd_by_channels_in_several_chunks() {
    let case = Case {
        batch: 11,
        height: 10,
        width: 13,
        in_channels: 16,
        out_channels: 144,
        ..THREE_BY_THREE
    };
    case.check("winograd", 3, WINOGRAD_TOLERANCE);
}

/// No tile of such an image needs the first or the last point along its height.
#[test]
fn winograd_on_images_lower_than_a_tile() {
    let case = Case {
        batch: 8,
        height: 2,
        width: 8,
        in_channels: 96,
        out_channels: 112,
        ..THREE_BY_THREE
    };
    case.check("winograd", 3, WINOGRAD_TOLERANCE);
}

#[test]
fn winograd_with_a_stride() {
    let case = Case { stride: 2, in_channels: 128, out_channels: 128, ..THREE_BY_THREE };
    for (batch, pad, side) in [(6, 1, 16), (2, 0, 31), (6, 2, 13)] {
        Case { batch, pad, height: side, width: side, ..case }.check(
            "winograd",
            2,
            WINOGRAD_TOLERANCE,
        );
    }
    Case { batch: 8, height: 16, width: 14, in_channels: 208, out_channels: 144, ..case }.check(
        "winograd",
        3,
        WINOGRAD_TOLERANCE,
    );
}

#[test]
fn first_layers_in_several_strips() {
    let case = Case {
        batch: 2,
        height: 75,
        width: 61,
        in_channels: 3,
        out_channels: 16,
        ..THREE_BY_THREE
    };
    Case { size: 5, stride: 2, pad: 2, ..case }.check("direct", 2, TOLERANCE);
    Case { batch: 70, height: 6, width: 5, in_channels: 1, ..case }.check("direct", 2, TOLERANCE);
}

/// Vectors of 16 floats take only the directions that write 16 channels.
#[test]
fn narrow_layers_and_their_gradients() {
    let case = Case { batch: 2, height: 37, width: 29, ..THREE_BY_THREE };
    for (size, pad) in [(3, 1), (3, 0), (2, 3), (5, 1)] {
        Case { size, pad, in_channels: 16, out_channels: 8, ..case }.check("direct", 1, TOLERANCE);
    }
    Case { in_channels: 8, out_channels: 16, ..case }.check("direct", 2, TOLERANCE);
    Case { in_channels: 24, out_channels: 3, ..case }.check("dense", 2, TOLERANCE);
    Case { in_channels: 32, out_channels: 3, ..case }.check("direct", 1, TOLERANCE);
}

#[test]
fn depthwise_rows_in_several_segments() {
    let case = Case {
        batch: 3,
        height: 45,
        width: 53,
        in_channels: 72,
        out_channels: 72,
        groups: 72,
        ..THREE_BY_THREE
    };
    case.check("depthwise", 3, TOLERANCE);
    Case { stride: 2, ..case }.check("depthwise", 3, TOLERANCE);
}

#[test]
fn patches_and_rare_depthwise_windows() {
    let case = Case {
        batch: 2,
        height: 19,
        width: 17,
        in_channels: 38,
        out_channels: 22,
        ..THREE_BY_THREE
    };
    Case { stride: 2, ..case }.check("dense", 3, TOLERANCE);
    Case { size: 1, pad: 0, groups: 2, ..case }.check("dense", 3, TOLERANCE);
    Case { size: 4, groups: 38, out_channels: 38, ..case }.check("depthwise", 3, TOLERANCE);
}

#[test]
fn gradients_of_pools_and_depthwise_layers_sum_their_channels() {
    // The first has one task, and the second several.
    for [batch, channels, side] in [[1, 8, 4], [3, 40, 14]] {
        let inputs = randoms(&[&[batch, side, side, channels], &[channels, 1, 3, 3]]);
        let names = check(TOLERANCE, &inputs, |builder, inputs| {
            let x = inputs[0].permute(&[0, 3, 1, 2]);
            let window =
                vec![WindowAxis { size: 3, stride: 2, dilation: 1, pads: Pads::new(1, 1) }; 2];
            let [pooled, taps] = builder.ops(Composite::MaxPool(window.clone()), &[x]);
            let dy = pooled.apply(Activation::Relu);
            let pool_grad = Composite::MaxPoolGrad { window: window.clone(), shape: x.shape() };
            let bias_grad = |dx| builder.op(Op::SumTo(dims(&[channels, 1, 1])), &[dx]);
            let of_pool = bias_grad(builder.op(pool_grad.clone(), &[taps, dy]));
            let input_grad = Op::ConvInputGrad { window, groups: channels, shape: x.shape() };
            let dx = builder.op(input_grad, &[dy, inputs[1]]) * x;
            // A sum that keeps another axis needs a kernel of its own.
            let of_rows = builder.op(
                Op::SumTo(dims(&[channels, side, 1])),
                &[builder.op(pool_grad, &[taps, dy * dy])],
            );
            vec![of_pool, dx, bias_grad(dx), of_rows]
        });
        for ending in ["MaxPool+Relu", "MaxPoolGrad+Sum", "+Mul+Sum", "MaxPoolGrad"] {
            assert!(names.iter().any(|name| name.ends_with(ending)), "{ending}: {names:?}");
        }
    }
}
