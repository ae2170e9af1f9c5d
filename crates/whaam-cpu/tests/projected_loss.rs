//! The output projection that is fused with its cross-entropy, against the separate ops.

mod support;

use support::{TOLERANCE, assert_close, best_isa, check_graph, kernel_names, run, runtime};
use whaam_compile::Passes;
use whaam_ir::{Composite, DType, Graph, IGNORED_LABEL, ProjectedLoss, Tensor, Unary};
use whaam_runtime::Engine;
use whaam_selftest::{graph_of, program, randoms, with_feeds};
use whaam_train::backpropagate;

const WIDTH: usize = 5;

/// The mean loss of two sequences of `tokens`, of which every third has no label, and its gradients.
fn head(form: ProjectedLoss, tokens: usize, classes: usize) -> (Graph, Vec<Tensor>) {
    let is_transposed = form != ProjectedLoss::Trained;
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

        let trained = if form == ProjectedLoss::Frozen { &inputs[..1] } else { &inputs[..2] };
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
    for form in [ProjectedLoss::Frozen, ProjectedLoss::Trained, ProjectedLoss::TrainedTransposed] {
        let (graph, inputs) = head(form, 4, 4099);
        assert_eq!(fused_count(&check_graph(TOLERANCE, &graph, &inputs)), 1, "{form:?}");
    }
}

/// The reference would take too long, so the separate kernels stand in for it.
#[test]
fn large_logits_never_exist_whole() {
    let [tokens, classes] = [257, 66_000];
    let (graph, inputs) = head(ProjectedLoss::TrainedTransposed, tokens, classes);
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
