//! The two loss ops of ONNX.
//!
//! Both take scores `[batch, classes, positions...]` and labels `[batch, positions...]`. They differ
//! only in the loss of one row, and share the class weights, the ignored label and the reduction. A
//! mean over no counted label is 0 / 0, as ONNX defines it.

use whaam_ir::{Composite, DType, Dim, Result, Val};

use crate::import::node::{Node, checked_labels};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "NegativeLogLikelihoodLoss" 12 Exact Wide => loss(n, negative_log_likelihood)?;
    "SoftmaxCrossEntropyLoss" 12 Exact Wide => {
        let log_probabilities = log_softmax_over_classes(n.input_with_min_rank(0, 2)?);
        vec![loss(n, cross_entropy)?, log_probabilities]
    };
}

fn negative_log_likelihood<'b>(log_probabilities: Val<'b>, targets: Val<'b>) -> Val<'b> {
    let is_counted = targets.at_least(0.0);
    let chosen = log_probabilities.take_along(log_probabilities.last_axis(), targets.max(0.0));
    is_counted.select(-chosen, 0.0)
}

fn cross_entropy<'b>(logits: Val<'b>, targets: Val<'b>) -> Val<'b> {
    logits.builder.op(Composite::CrossEntropy, &[logits, targets])
}

fn log_softmax_over_classes(logits: Val<'_>) -> Val<'_> {
    let last = logits.last_axis();
    logits.move_axis(1, last).apply(Composite::LogSoftmax).move_axis(last, 1)
}

/// `row_loss` takes rows of scores and a target for each, which is -1 where it is ignored.
fn loss<'b>(n: &Node<'_, 'b>, row_loss: fn(Val<'b>, Val<'b>) -> Val<'b>) -> Result<Val<'b>> {
    let scores = n.input_with_min_rank(0, 2)?;
    let last = scores.last_axis();
    let classes = scores.dim(1);
    let rows = scores.move_axis(1, last);
    let labels = n.integers(1)?.unsqueeze(last).reshape(&rows.shape_with(last, 1));

    let is_counted = match n.optional_int("ignore_index")? {
        Some(ignored) => !labels.equal(Dim::from(ignored)),
        None => n.b.filled(DType::Bool, &labels.shape(), 1.0),
    };
    // The ignored label need not be a class, so it is hidden from the check.
    let checked = checked_labels(is_counted.select(labels, 0.0), classes);
    let targets = is_counted.select(checked, -1.0);
    // A gather gives zero for the index -1, so an ignored row has no weight either way.
    let weights = match n.optional(2) {
        Some(class_weights) => class_weights.reshape(&[classes]).gather(0, targets),
        None => is_counted.cast(scores.dtype()),
    };

    let losses = row_loss(rows, targets) * weights;
    Ok(match n.choice("reduction", &["mean", "sum", "none"])? {
        "mean" => losses.sum_to(&[]) / weights.sum_to(&[]),
        "sum" => losses.sum_to(&[]),
        _ => losses.squeeze(&[last]),
    })
}
