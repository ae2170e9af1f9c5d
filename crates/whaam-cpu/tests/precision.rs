//! Values that are stored in bf16: the kernels that read and write them, and the pass that chooses them.

mod support;

use fastrand::Rng;
use support::{TOLERANCE, assert_close, best_isa, check, kernel_names, run, runtime};
use whaam_compile::{BF16_STORAGE, MemoryStrategy, Passes};
use whaam_cpu::{CpuBackend, Isa};
use whaam_ir::{
    Activation, Builder, Composite, DType, Graph, Op, Origin, Phase, Span, Tensor, Unary, Val,
};
use whaam_runtime::Engine;
use whaam_selftest::{dims, graph_of, program, random, randoms, with_feeds};
use whaam_train::backpropagate;

/// The distance between two neighbouring values of bf16, relative to the smaller.
const BF16_STEP: f64 = 1.0 / 128.0;

fn randoms_in_bf16(shapes: &[&[usize]]) -> Vec<Tensor> {
    randoms(shapes).iter().map(|tensor| tensor.view().cast(DType::BF16).unwrap()).collect()
}

fn widened<'b, const N: usize>(inputs: &[Val<'b>]) -> [Val<'b>; N] {
    std::array::from_fn(|position| inputs[position].apply(Op::Widen))
}

fn layer_norm<'b>(x: Val<'b>, scale: Val<'b>) -> [Val<'b>; 3] {
    x.builder.ops(Composite::LayerNorm { epsilon: 1e-5.into(), centred: true }, &[x, scale, scale])
}

fn with_storage() -> Passes {
    let mut passes = Passes::default();
    passes.set(BF16_STORAGE, true).unwrap();
    passes
}

#[test]
fn matmuls_read_narrow_operands() {
    for [rows, depth, columns] in [[1, 1, 1], [3, 130, 5], [110, 300, 131], [50, 2101, 26]] {
        let inputs = randoms_in_bf16(&[&[rows, depth], &[depth, columns], &[rows, columns]]);
        let graph = graph_of(&inputs, |builder, inputs| {
            let [x, weight, dy] = widened(inputs);
            let y = x.matmul(weight) * dy;
            builder.set_origin(Origin { phase: Phase::Backward, source: None });
            // Rows of zeros are skipped.
            let is_live = x.slice(Span::new(1, 0, 1)).greater(0.0);
            let dy = is_live.select(dy, 0.0).cast(DType::BF16).apply(Op::Widen);
            vec![y, dy.matmul(weight.transpose()) + x, x.transpose().matmul(dy)]
        });
        support::check_graph(TOLERANCE, &graph, &inputs);

        let want = whaam_reference::run(&graph, &inputs).unwrap();
        for isa in Isa::available().into_iter().filter_map(Isa::with_bf16) {
            let got = run(&runtime(program(&graph), isa, 3, &Passes::default()), &inputs);
            assert_close(&got, &want, TOLERANCE, isa.name());
        }
    }
}

#[test]
fn other_kernels_read_narrow_operands_or_get_a_copy() {
    for [rows, width] in [[1, 3], [700, 37], [9, 5000]] {
        let inputs = randoms_in_bf16(&[&[rows, width], &[rows, width], &[width]]);
        check(TOLERANCE, &inputs, |builder, inputs| {
            let [x, dy, scale] = widened(inputs);
            let [y, mean, inverse_deviation] = layer_norm(x, scale);
            let operands = [x, scale, mean, inverse_deviation, dy];
            let gradients: [_; 3] =
                builder.ops(Composite::LayerNormGrad { centred: true }, &operands);
            let others = [x, y, x.sum(&[0]), x.sum(&[1]), x.transpose().apply(Composite::Softmax)];
            [&gradients[..], &others].concat()
        });
    }
}

#[test]
fn a_result_that_is_only_rounded_is_never_stored_in_f32() {
    // The larger takes several blocks of steps, and more rows than a worker can sum at once.
    for [rows, depth, columns] in [[40, 9, 70], [700, 260, 240]] {
        let inputs = randoms(&[&[rows, depth], &[depth, columns], &[columns]]);
        let graph = graph_of(&inputs, |_, inputs| {
            let sum = (inputs[0].matmul(inputs[1]) + inputs[2]).cast(DType::BF16);
            vec![sum, sum.apply(Op::Widen).apply(Activation::Gelu).cast(DType::BF16)]
        });
        let mut unfused = Passes::default();
        unfused.set("fuse-epilogues", false).unwrap();
        let want = run(&runtime(program(&graph), best_isa(), 1, &unfused), &inputs);
        for threads in [1, 3] {
            let engine = runtime(program(&graph), best_isa(), threads, &Passes::default());
            assert!(run(&engine, &inputs) == want);
            assert_eq!(kernel_names(&engine, &inputs).len(), 1);
            let plan = with_feeds(&inputs, |feeds| engine.plan(0, feeds).unwrap());
            assert_eq!(plan.workspace_bytes, want[0].bytes().len() + want[1].bytes().len());
        }
    }
}

/// A random network with skip connections, its output, and the gradients of its weights.
fn random_network(seed: u64) -> (Graph, Vec<Tensor>) {
    const ROWS: usize = 168;
    const WIDTH: usize = 26;
    let mut rng = Rng::with_seed(seed);
    let mut tensors = vec![random(&mut rng, &[ROWS, WIDTH]), random(&mut rng, &[WIDTH])];
    tensors.extend((0..3).map(|_| random(&mut rng, &[WIDTH, WIDTH])));

    let builder = Builder::default();
    let inputs: Vec<_> = tensors.iter().map(|tensor| builder.input(tensor.ty())).collect();
    let scale = inputs[1];
    let weights: Vec<_> = inputs[2..].iter().map(|&weight| weight * 0.15).collect();
    let mut values = vec![inputs[0].matmul(weights[0])];
    for _ in 0..rng.usize(3..12) {
        let x = values[values.len() - 1];
        let earlier = values[rng.usize(..values.len())];
        values.push(match rng.u8(..10) {
            0 | 1 => x.matmul(weights[rng.usize(..3)]),
            2 => x.matmul(weights[1].transpose()) + scale,
            3 => x.matmul(weights[2]) + earlier,
            4 => x.apply(Activation::Gelu),
            5 => x * earlier.apply(Unary::Tanh),
            6 => layer_norm(x + earlier, scale)[0],
            7 => x.apply(Composite::Softmax) + x,
            8 => x.transpose().reshape(&dims(&[ROWS, WIDTH])),
            _ => x.flip(0) - earlier.mean(&[0]),
        });
    }
    let output = values[values.len() - 1].matmul(weights[0]);
    let loss = (output * output).sum_to(&[]);
    let one = builder.scalar(DType::F32, 1.0);
    let gradients = backpropagate(&builder, &[(loss, one)], &inputs[1..]).unwrap();
    let mut outputs = vec![output];
    outputs.extend(gradients.iter().flatten());
    (builder.finish(&outputs).unwrap(), tensors)
}

/// The mean over the tensors of each one's mean error, relative to its mean size.
fn relative_distance(got: &[Tensor], want: &[Tensor]) -> f64 {
    let mut sum = 0.0;
    for (got, want) in got.iter().zip(want) {
        let pairs = got.floats().into_iter().zip(want.floats());
        let error: f64 = pairs.map(|(got, want)| (got - want).abs()).sum();
        sum += error / want.floats().into_iter().map(f64::abs).sum::<f64>();
    }
    sum / got.len() as f64
}

#[test]
fn random_networks_change_only_by_rounding() {
    let backend = CpuBackend::new(Some(1)).unwrap();
    for seed in 0..24 {
        let (graph, inputs) = random_network(seed);
        let context = format!("seed {seed}\n{graph}");
        let got = run(&runtime(program(&graph), best_isa(), 1, &with_storage()), &inputs);
        let on_three_threads = runtime(program(&graph), best_isa(), 3, &with_storage());
        assert!(got == run(&on_three_threads, &inputs), "threads change bits: {context}");

        let prepared = with_storage().prepare(program(&graph)).unwrap().graph;
        let rounding =
            with_storage().lower(&prepared, &backend, &MemoryStrategy::default(), inputs.len());
        let want = whaam_reference::run(&rounding.unwrap(), &inputs).unwrap();
        let exact = run(&runtime(program(&graph), best_isa(), 1, &Passes::default()), &inputs);
        // The reference rounds the same values. Only the few that lie near a tie go the other way.
        let from_exact = relative_distance(&got, &exact);
        assert!(relative_distance(&got, &want) < from_exact / 4.0, "{context}");
        assert!(from_exact < 2.0 * BF16_STEP, "{from_exact}: {context}");
    }
}
