//! The kernels that do less work than the plain formula, against the reference that does it all.

mod support;

use support::{assert_close, check, check_within, runtime};
use whaam_compile::Passes;
use whaam_cpu::Isa;
use whaam_ir::{
    Activation, Builder, Composite, DType, Op, Origin, Phase, Span, StateSlot, Tensor, Unary, Val,
    Window, WindowAxis,
};
use whaam_runtime::Engine;
use whaam_selftest::{graph_of, program, randoms, with_feeds};

fn square(size: usize, stride: usize, pads: (i64, i64)) -> Window {
    vec![WindowAxis { size, stride, dilation: 1, pads: whaam_ir::Pads::new(pads.0, pads.1) }; 2]
}

/// A convolution and both its gradients, each with an epilogue.
fn convolutions<'b>(b: &'b Builder, window: &Window, groups: usize, v: &[Val<'b>]) -> Vec<Val<'b>> {
    let (window, shape) = (window.clone(), v[0].shape());
    let y =
        (b.op(Op::Conv { window: window.clone(), groups }, &v[..2]) + v[2]).apply(Activation::Relu);
    let dx = b.op(Op::ConvInputGrad { window: window.clone(), groups, shape }, &[y, v[1]]);
    vec![
        y,
        dx * v[0].apply(Unary::Sin).sum(&[0, 2, 3]),
        b.op(Op::ConvWeightGrad { window, groups }, &[v[0], y]) * 0.5,
    ]
}

#[test]
fn winograd_at_the_borders_and_in_chunks() {
    let cases =
        [([2, 32, 11, 15], 48, (1, 1)), ([2, 80, 12, 11], 32, (0, 2)), ([4, 32, 7, 7], 80, (3, 0))];
    for (x, out, pads) in cases {
        let inputs = randoms(&[&x, &[out, x[1], 3, 3], &[out, 1, 1]]);
        let names = check_within(1e-5, &inputs, |b, v| convolutions(b, &square(3, 1, pads), 1, v));
        assert!(names.iter().filter(|name| name.contains("winograd")).count() >= 2, "{names:?}");
    }
    // Several chunks would take the reference too long, so the direct kernel judges them.
    let inputs = randoms(&[&[7, 32, 30, 27], &[32, 32, 3, 3], &[32, 1, 1]]);
    let graph = graph_of(&inputs, |b, v| convolutions(b, &square(3, 1, (1, 1)), 1, v));
    let run = |passes| {
        with_feeds(&inputs, |feeds| {
            runtime(program(&graph), Isa::available()[0], 3, &passes).run(0, feeds, None).unwrap()
        })
    };
    assert_close(&run(Passes::default()), &run(Passes::none()), 1e-5, "chunks");
}

#[test]
fn epilogues_of_products_and_convolutions() {
    for (rows, depth, columns) in [(1, 7, 150), (2, 9, 70), (50, 300, 37), (7, 2100, 5)] {
        let inputs = randoms(&[&[rows, depth], &[depth, columns], &[columns], &[rows, columns]]);
        let names = check_within(3e-6, &inputs, |_, x| {
            let kept = x[0].matmul(x[1]) + x[2];
            let gelu = (kept * 0.1).apply(Activation::Gelu);
            vec![kept, gelu, x[3] - (-x[0]).matmul(x[1]) * x[2], (x[0] * 2.0).matmul(x[1]) * kept]
        });
        assert!(
            names.iter().any(|name| name.starts_with("MatMul") && name.ends_with("+Mul+Gelu")),
            "{names:?}"
        );
    }
    for (groups, window) in
        [(1, square(3, 2, (1, 0))), (12, square(3, 1, (1, 1))), (2, square(1, 1, (0, 0)))]
    {
        let inputs = randoms(&[
            &[2, 12, 9, 11],
            &[12, 12 / groups, window[0].size, window[0].size],
            &[12, 1, 1],
        ]);
        let names = check_within(3e-6, &inputs, |b, v| convolutions(b, &window, groups, v));
        assert!(
            names.iter().any(|name| name.starts_with("Conv ") && name.ends_with("+Relu")),
            "{names:?}"
        );
    }
}

#[test]
fn products_skip_dead_rows_and_rows_of_zeros() {
    for share in [-3.0, -1.0, 1.5, 3.0] {
        let inputs = randoms(&[&[110, 130], &[130, 131], &[110, 1], &[110, 131]]);
        check(&inputs, |b, x| {
            let live = x[2].greater(share);
            let forward = live
                .select(b.op(Composite::LiveMatMul, &[x[0], x[1], live]).apply(Unary::Abs), 0.0);
            b.set_origin(Origin { phase: Phase::Backward, source: None });
            let dy = live.select(x[3], 0.0);
            vec![
                forward,
                (dy.matmul(x[1].transpose()) + x[0]) * 2.0,
                x[0].transpose().matmul(dy) + x[1],
                dy.transpose().matmul(x[0]),
            ]
        });
    }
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
    let graph = graph_of(&inputs, |b, x| {
        let indices = b.constant(Tensor::new(&[69_i64, -1, 3], &[3]).unwrap())
            + (x[0] * 0.0).sum_to(&[]).cast(DType::I64);
        let conv =
            |w, size| b.op(Op::Conv { window: square(size, 1, (1, 1)), groups: 1 }, &[x[1], w]);
        let row = x[0].slice(Span::new(0, 0, 1));
        vec![
            x[0].matmul(x[2].transpose()),
            x[2].gather(0, indices),
            x[2].transpose().gather(1, indices),
            row.matmul(x[3] * x[3]),
            conv(x[4], 3),
            conv(x[5], 1),
            // Only after the layouts are chosen does this weight become a left operand.
            x[0].matmul(x[3]).apply(Op::StopGradient).transpose(),
        ]
    });
    let want = whaam_reference::run(&graph, &inputs).unwrap();
    for isa in Isa::available() {
        let mut program = program(&graph);
        let slot = |(port, tensor): (_, &Tensor)| StateSlot {
            port,
            initial: Some(tensor.clone()),
            layout_of: None,
            is_frozen: true,
        };
        program.state =
            program.feeds.split_off(2).into_iter().zip(&inputs[2..]).map(slot).collect();
        program.entries[0].feeds.truncate(2);
        let engine = runtime(program, isa, 3, &Passes::default());
        with_feeds(&inputs[..2], |feeds| {
            assert_close(&engine.run(0, feeds, None).unwrap(), &want, 1e-5, isa.name());
            let names: Vec<_> = engine
                .plan(0, feeds)
                .unwrap()
                .kernels
                .into_iter()
                .map(|kernel| kernel.name)
                .collect();
            assert_eq!(names.iter().filter(|name| *name == "Unpack").count(), 1, "{names:?}");
            assert_eq!(names.iter().filter(|name| *name == "Mul").count(), 1, "{names:?}");
        });
        assert!(engine.read_state(0).is_err(), "the table is packed");
    }
}

#[test]
fn bf16_products_are_those_of_the_rounded_operands() {
    let inputs = randoms(&[
        &[51, 301],
        &[301, 51],
        &[301, 70],
        &[2, 25, 9, 9],
        &[27, 25, 3, 3],
        &[2, 27, 4, 4],
    ]);
    let graph = graph_of(&inputs, |b, x| {
        let (window, groups) = (square(3, 2, (0, 0)), 1);
        vec![
            x[0].matmul(x[2]),
            x[1].transpose().matmul(x[2]),
            b.op(Op::Conv { window: window.clone(), groups }, &[x[3], x[4]]),
            b.op(
                Op::ConvInputGrad { window: window.clone(), groups, shape: x[3].shape() },
                &[x[5], x[4]],
            ),
            b.op(Op::ConvWeightGrad { window, groups }, &[x[3], x[5]]),
        ]
    });
    let round = |x: &Tensor| x.view().cast(DType::BF16).unwrap().view().cast(DType::F32).unwrap();
    let want = whaam_reference::run(&graph, &inputs.iter().map(round).collect::<Vec<_>>()).unwrap();
    let sets: Vec<_> = Isa::available().into_iter().filter_map(Isa::with_bf16).collect();
    assert!(!sets.is_empty(), "tests emulate it");
    for isa in sets {
        let [alone, shared] = [1, 3].map(|threads| {
            with_feeds(&inputs, |feeds| {
                runtime(program(&graph), isa, threads, &Passes::default())
                    .run(0, feeds, None)
                    .unwrap()
            })
        });
        assert_close(&alone, &want, 3e-6, isa.name());
        assert!(alone == shared);
    }
}
