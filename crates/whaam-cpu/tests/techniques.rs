//! The kernels that do less work than the plain formula, against the reference that does it all:
//! Winograd, epilogues, skipped rows, packed weights and bf16.

mod support;

use support::{TOLERANCE, assert_close, best_isa, check, kernel_names, run, runtime};
use whaam_compile::Passes;
use whaam_cpu::Isa;
use whaam_ir::{
    Activation, Builder, Composite, DType, Graph, Op, Origin, Pads, Phase, Program, Span,
    StateSlot, Tensor, Unary, Val, Window, WindowAxis,
};
use whaam_runtime::Engine;
use whaam_selftest::{graph_of, program, randoms};

/// Winograd's transforms add rounding errors.
const WINOGRAD_TOLERANCE: f64 = 1e-5;

fn square_window(size: usize, stride: usize, pads: Pads) -> Window {
    vec![WindowAxis { size, stride, dilation: 1, pads }; 2]
}

/// Gives a name to each input of a graph.
fn named<'b, const N: usize>(inputs: &[Val<'b>]) -> [Val<'b>; N] {
    inputs.try_into().unwrap()
}

fn has_kernel(names: &[String], start: &str, end: &str) -> bool {
    names.iter().any(|name| name.starts_with(start) && name.ends_with(end))
}

/// A convolution and both its gradients, each with an epilogue.
fn convolutions<'b>(
    builder: &'b Builder,
    window: &Window,
    groups: usize,
    [x, weight, bias]: [Val<'b>; 3],
) -> Vec<Val<'b>> {
    let conv = Op::Conv { window: window.clone(), groups };
    let input_grad = Op::ConvInputGrad { window: window.clone(), groups, shape: x.shape() };
    let weight_grad = Op::ConvWeightGrad { window: window.clone(), groups };

    let y = (builder.op(conv, &[x, weight]) + bias).apply(Activation::Relu);
    let dx = builder.op(input_grad, &[y, weight]) * x.apply(Unary::Sin).sum(&[0, 2, 3]);
    let dweight = builder.op(weight_grad, &[x, y]) * 0.5;
    vec![y, dx, dweight]
}

#[test]
fn winograd_at_the_borders() {
    for (image_shape, outputs, pads) in [
        ([2, 32, 11, 15], 48, Pads::new(1, 1)),
        ([2, 80, 12, 11], 32, Pads::new(0, 2)),
        ([4, 32, 7, 7], 80, Pads::new(3, 0)),
    ] {
        let inputs = randoms(&[&image_shape, &[outputs, image_shape[1], 3, 3], &[outputs, 1, 1]]);
        let window = square_window(3, 1, pads);
        let names = check(WINOGRAD_TOLERANCE, &inputs, |builder, inputs| {
            convolutions(builder, &window, 1, named(inputs))
        });
        assert!(names.iter().filter(|name| name.contains("winograd")).count() >= 2, "{names:?}");
    }
}

/// Several chunks would take the reference too long, so the direct kernel stands in for it.
#[test]
fn winograd_in_chunks() {
    let inputs = randoms(&[&[7, 32, 30, 27], &[32, 32, 3, 3], &[32, 1, 1]]);
    let window = square_window(3, 1, Pads::new(1, 1));
    let graph =
        graph_of(&inputs, |builder, inputs| convolutions(builder, &window, 1, named(inputs)));

    let winograd = runtime(program(&graph), best_isa(), 3, &Passes::default());
    let direct = runtime(program(&graph), best_isa(), 3, &Passes::none());
    assert_close(&run(&winograd, &inputs), &run(&direct, &inputs), WINOGRAD_TOLERANCE, "chunks");
}

#[test]
fn epilogues_of_matmuls() {
    for [rows, depth, columns] in [[1, 7, 150], [2, 9, 70], [50, 300, 37], [7, 2100, 5]] {
        let inputs = randoms(&[&[rows, depth], &[depth, columns], &[columns], &[rows, columns]]);
        let names = check(TOLERANCE, &inputs, |_, inputs| {
            let [x, weight, bias, residual] = named(inputs);
            // This is an output too, so the epilogue after it must not overwrite it.
            let kept = x.matmul(weight) + bias;
            let activated = (kept * 0.1).apply(Activation::Gelu);
            let as_second_operand = residual - (-x).matmul(weight) * bias;
            let with_earlier_result = (x * 2.0).matmul(weight) * kept;
            vec![kept, activated, as_second_operand, with_earlier_result]
        });
        assert!(has_kernel(&names, "MatMul", "+Mul+Gelu"), "{names:?}");
    }
}

#[test]
fn epilogues_of_convolutions() {
    let strided = (1, square_window(3, 2, Pads::new(1, 0)));
    let depthwise = (12, square_window(3, 1, Pads::new(1, 1)));
    let pointwise = (2, square_window(1, 1, Pads::NONE));
    for (groups, window) in [strided, depthwise, pointwise] {
        let size = window[0].size;
        let inputs = randoms(&[&[2, 12, 9, 11], &[12, 12 / groups, size, size], &[12, 1, 1]]);
        let names = check(TOLERANCE, &inputs, |builder, inputs| {
            convolutions(builder, &window, groups, named(inputs))
        });
        assert!(has_kernel(&names, "Conv ", "+Relu"), "{names:?}");
    }
}

#[test]
fn matmuls_skip_dead_rows_and_rows_of_zeros() {
    // These leave from all of the rows live to none.
    for threshold in [-3.0, -1.0, 1.5, 3.0] {
        let inputs = randoms(&[&[110, 130], &[130, 131], &[110, 1], &[110, 131]]);
        check(TOLERANCE, &inputs, |builder, inputs| {
            let [x, weight, row_scores, gradient] = named(inputs);
            let is_live = row_scores.greater(threshold);
            let y = builder.op(Composite::LiveMatMul, &[x, weight, is_live]).apply(Unary::Abs);
            let y = is_live.select(y, 0.0);

            // Only matmuls of a backward pass look for zeros.
            builder.set_origin(Origin { phase: Phase::Backward, source: None });
            let dy = is_live.select(gradient, 0.0);
            let dx = (dy.matmul(weight.transpose()) + x) * 2.0;
            let dweight = x.transpose().matmul(dy) + weight;
            let transposed_dweight = dy.transpose().matmul(x);
            vec![y, dx, dweight, transposed_dweight]
        });
    }
}

/// The program of `graph`, in which all inputs after the first `feed_count` are frozen weights.
fn with_frozen_weights(graph: &Graph, inputs: &[Tensor], feed_count: usize) -> Program {
    let mut program = program(graph);
    let weight_ports = program.feeds.split_off(feed_count);
    for (port, weight) in weight_ports.into_iter().zip(&inputs[feed_count..]) {
        let initial = Some(weight.clone());
        program.state.push(StateSlot { port, initial, layout_of: None, is_frozen: true });
    }
    program.entries[0].feeds.truncate(feed_count);
    program
}

#[test]
fn frozen_weights_are_folded_and_packed() {
    let inputs = randoms(&[
        &[5, 300],
        &[2, 32, 12, 12],
        &[70, 300],
        &[300, 70],
        &[48, 32, 3, 3],
        &[9, 32, 1, 1],
    ]);
    let graph = graph_of(&inputs, |builder, inputs| {
        let [x, images, table, weight, filters, pointwise_filters] = named(inputs);
        // The indices depend on a feed, so that the gathers are not folded.
        let indices = builder.constant(Tensor::new(&[69_i64, -1, 3], &[3]).unwrap())
            + (x * 0.0).sum_to(&[]).cast(DType::I64);
        let conv = |filters, size| {
            let window = square_window(size, 1, Pads::new(1, 1));
            builder.op(Op::Conv { window, groups: 1 }, &[images, filters])
        };
        let first_row = x.slice(Span::new(0, 0, 1));
        vec![
            x.matmul(table.transpose()),
            table.gather(0, indices),
            table.transpose().gather(1, indices),
            first_row.matmul(weight * weight),
            conv(filters, 3),
            conv(pointwise_filters, 1),
            // Only after the layouts are chosen does this weight become a left operand.
            x.matmul(weight).apply(Op::StopGradient).transpose(),
        ]
    });
    let want = whaam_reference::run(&graph, &inputs).unwrap();

    let feeds = &inputs[..2];
    for isa in Isa::available() {
        let program = with_frozen_weights(&graph, &inputs, feeds.len());
        let engine = runtime(program, isa, 3, &Passes::default());
        assert_close(&run(&engine, feeds), &want, WINOGRAD_TOLERANCE, isa.name());

        let names = kernel_names(&engine, feeds);
        let count = |wanted: &str| names.iter().filter(|&name| name == wanted).count();
        assert_eq!(count("Unpack"), 1, "{names:?}");
        // The weight's square is folded, which leaves `x * 0`.
        assert_eq!(count("Mul"), 1, "{names:?}");
        assert!(engine.read_state(0).is_err(), "the table is packed");
    }
}

#[test]
fn one_or_two_rows_stream_a_packed_weight() {
    for [rows, depth, columns] in [[1, 1700, 150], [2, 3300, 70]] {
        let inputs = randoms(&[&[rows, depth], &[depth, columns]]);
        let graph = graph_of(&inputs, |_, inputs| vec![inputs[0].matmul(inputs[1])]);
        let want = whaam_reference::run(&graph, &inputs).unwrap();
        for isa in Isa::available() {
            let [alone, shared] = [1, 3].map(|threads| {
                let program = with_frozen_weights(&graph, &inputs, 1);
                run(&runtime(program, isa, threads, &Passes::default()), &inputs[..1])
            });
            assert_close(&alone, &want, TOLERANCE, isa.name());
            assert!(alone == shared);
        }
    }
}

fn rounded_to_bf16(tensor: &Tensor) -> Tensor {
    let rounded = tensor.view().cast(DType::BF16).unwrap();
    rounded.view().cast(DType::F32).unwrap()
}

#[test]
fn bf16_matmuls_are_those_of_the_rounded_operands() {
    let inputs = randoms(&[
        &[51, 301],
        &[301, 51],
        &[301, 70],
        &[2, 25, 9, 9],
        &[27, 25, 3, 3],
        &[2, 27, 4, 4],
    ]);
    let graph = graph_of(&inputs, |builder, inputs| {
        let [left, transposed_left, right, x, filters, dy] = named(inputs);
        let window = square_window(3, 2, Pads::NONE);
        let conv = Op::Conv { window: window.clone(), groups: 1 };
        let input_grad = Op::ConvInputGrad { window: window.clone(), groups: 1, shape: x.shape() };
        let weight_grad = Op::ConvWeightGrad { window, groups: 1 };
        vec![
            left.matmul(right),
            transposed_left.transpose().matmul(right),
            builder.op(conv, &[x, filters]),
            builder.op(input_grad, &[dy, filters]),
            builder.op(weight_grad, &[x, dy]),
        ]
    });
    let rounded_inputs: Vec<_> = inputs.iter().map(rounded_to_bf16).collect();
    let want = whaam_reference::run(&graph, &rounded_inputs).unwrap();

    let bf16_isas: Vec<_> = Isa::available().into_iter().filter_map(Isa::with_bf16).collect();
    assert!(!bf16_isas.is_empty(), "tests emulate it");
    for isa in bf16_isas {
        let one_thread = runtime(program(&graph), isa, 1, &Passes::default());
        let three_threads = runtime(program(&graph), isa, 3, &Passes::default());
        let got = run(&one_thread, &inputs);
        assert_close(&got, &want, TOLERANCE, isa.name());
        assert!(got == run(&three_threads, &inputs));
    }
}

#[test]
fn narrow_weights_are_widened_as_they_are_packed() {
    for dtype in [DType::F16, DType::BF16] {
        for (rows, depth, columns) in [(1, 1, 1), (2, 300, 70), (13, 530, 131), (7, 9, 4200)] {
            let mut inputs = randoms(&[&[rows, depth], &[rows, columns], &[depth, columns]]);
            inputs[2] = inputs[2].view().cast(dtype).unwrap();
            let names = check(TOLERANCE, &inputs, |builder, inputs| {
                let [x, dy, weight] = named(inputs);
                let weight = weight.cast(DType::F32);
                let every_other =
                    Span { axis: 1, start: 0.into(), len: columns.div_ceil(2).into(), step: 2 };
                vec![
                    x.matmul(weight),
                    dy.matmul(weight.transpose()),
                    x.matmul(weight.slice(every_other)),
                    weight.gather(0, builder.iota(1)),
                ]
            });
            // Only the row that was looked up is cast.
            assert_eq!(names.iter().filter(|name| name.contains("Cast")).count(), 1, "{names:?}");
        }
    }
}
