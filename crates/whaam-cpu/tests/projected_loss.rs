//! The output projection that is fused with its cross-entropy, against the separate ops.

mod support;

use support::{TOLERANCE, assert_close, best_isa, check_graph, kernel_names, run, runtime};
use whaam_compile::Passes;
use whaam_ir::{
    Composite, DType, Graph, HeadGradients, IGNORED_LABEL, Op, Quantized, Tensor, Unary,
};
use whaam_runtime::Engine;
use whaam_selftest::{graph_of, program, randoms, with_feeds};
use whaam_train::backpropagate;

const WIDTH: usize = 5;

/// The mean loss of two sequences of `tokens`, of which every third has no label, and its gradients.
fn head(form: HeadGradients, tokens: usize, classes: usize) -> (Graph, Vec<Tensor>) {
    let is_transposed = form != HeadGradients::Weight;
    let weight_shape = if is_transposed { [classes, WIDTH] } else { [WIDTH, classes] };
    let mut inputs = randoms(&[&[2, tokens, WIDTH], &weight_shape]);
    let label =
        |row: usize| if row % 3 == 1 { IGNORED_LABEL } else { (row * 977 % classes) as i64 };
    let labels: Vec<_> = (0..2 * tokens).map(label).collect();
    inputs.push(Tensor::new(&labels, &[2, tokens, 1]).unwrap());

    let graph = graph_of(&inputs, |builder, inputs| {
        let [x, weight, labels] = inputs.try_into().unwrap();
        let matrix = if is_transposed { weight.transpose() } else { weight };
        let logits = x.apply(Unary::Tanh).matmul(matrix);
        let count = (!labels.less(0.0)).cast(DType::F32).sum_to(&[]);
        let loss = builder.op(Composite::CrossEntropy, &[logits, labels]).sum_to(&[]) / count;

        let trained = if form == HeadGradients::Input { &inputs[..1] } else { &inputs[..2] };
        let one = builder.scalar(DType::F32, 1.0);
        let gradients = backpropagate(builder, &[(loss, one)], trained).unwrap();
        [loss].into_iter().chain(gradients.into_iter().flatten()).collect()
    });
    (graph, inputs)
}

fn fused_count(names: &[String]) -> usize {
    names.iter().filter(|name| *name == "CrossEntropy+CrossEntropyGrad").count()
}

#[test]
fn each_form_equals_the_reference() {
    for form in [HeadGradients::Input, HeadGradients::Weight, HeadGradients::TransposedWeight] {
        let (graph, inputs) = head(form, 4, 4099);
        assert_eq!(fused_count(&check_graph(TOLERANCE, &graph, &inputs)), 1, "{form:?}");
    }
}

/// The reference would take too long, so the separate kernels stand in for it.
#[test]
fn large_logits_never_exist_whole() {
    let [tokens, classes] = [257, 66_000];
    let (graph, inputs) = head(HeadGradients::TransposedWeight, tokens, classes);
    let fused = runtime(program(&graph), best_isa(), 2, &Passes::default());
    let separate = runtime(program(&graph), best_isa(), 2, &Passes::none());
    assert_close(&run(&fused, &inputs), &run(&separate, &inputs), TOLERANCE, "blocks");

    assert_eq!(fused_count(&kernel_names(&fused, &inputs)), 2);
    let plan = with_feeds(&inputs, |feeds| fused.plan(0, feeds).unwrap());
    let logit_bytes = 2 * tokens * classes * size_of::<f32>();
    assert!(plan.workspace_bytes < logit_bytes * 6 / 10);
}

#[test]
fn a_loss_whose_gradient_depends_on_it_stays_apart() {
    let mut inputs = randoms(&[&[3, WIDTH], &[WIDTH, 4099]]);
    inputs.push(Tensor::new(&[7_i64, 4098, 0], &[3, 1]).unwrap());
    let graph = graph_of(&inputs, |builder, inputs| {
        let logits = inputs[0].matmul(inputs[1]);
        let loss = builder.op(Composite::CrossEntropy, &[logits, inputs[2]]).sqrt().sum_to(&[]);
        let one = builder.scalar(DType::F32, 1.0);
        backpropagate(builder, &[(loss, one)], &inputs[..2])
            .unwrap()
            .into_iter()
            .flatten()
            .collect()
    });
    assert_eq!(fused_count(&check_graph(TOLERANCE, &graph, &inputs)), 0);
}

/// What is asked of a frozen head.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Wanted {
    Losses,
    Predictions,
    Gradient,
    /// That of a loss whose `dloss` is known only after it.
    LateGradient,
}

#[test]
fn a_frozen_head_is_fused_with_a_bias_with_codes_and_in_an_evaluation() {
    let [rows, width, classes] = [5, 16, 4099];
    let format = Quantized::in_blocks(4, 16);
    let per_block = [classes, 1];
    let mut inputs =
        randoms(&[&[1, rows, width], &[width, classes], &[classes], &per_block, &per_block]);
    let bytes: Vec<_> = (0..classes * width / 2).map(|at| (at * 89 % 251) as u8).collect();
    inputs.push(Tensor::new(&bytes, &[classes, width / 2]).unwrap());
    inputs.push(Tensor::new(&[7, IGNORED_LABEL, 4098, 0, IGNORED_LABEL], &[1, rows, 1]).unwrap());

    for wanted in [Wanted::Losses, Wanted::Predictions, Wanted::Gradient, Wanted::LateGradient] {
        for is_quantized in [false, true] {
            let graph = graph_of(&inputs, |builder, inputs| {
                let [x, weight, bias, scales, zeros, codes, labels] = inputs.try_into().unwrap();
                let product = if is_quantized {
                    builder.op(Composite::QuantizedMatMul(format), &[x, codes, scales * 0.1, zeros])
                } else {
                    x.matmul(weight)
                };
                let logits = product + bias;
                let losses = builder.op(Composite::CrossEntropy, &[logits, labels]);
                let loss = match wanted {
                    Wanted::Losses => return vec![losses],
                    Wanted::Predictions => return vec![losses, logits.apply(Op::ArgMax(2))],
                    Wanted::Gradient => losses.sum_to(&[]),
                    Wanted::LateGradient => (losses * losses).sum_to(&[]),
                };
                let one = builder.scalar(DType::F32, 1.0);
                vec![loss, backpropagate(builder, &[(loss, one)], &[x]).unwrap()[0].unwrap()]
            });
            let names = check_graph(TOLERANCE, &graph, &inputs);
            let is_fused =
                fused_count(&names) == 1 || names.contains(&"CrossEntropy of a block".into());
            assert!(is_fused, "{wanted:?}, {is_quantized}: {names:?}");
        }
    }
}
