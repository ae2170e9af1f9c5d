//! Losses. With a mean over no counted label, the result is 0 / 0, as ONNX defines it.

use whaam_ir::{Composite, DType, Dim, IndexKind, Op, Result, Val};

use crate::import::node::Node;

operators! { n:
    "NegativeLogLikelihoodLoss" 12 Exact Wide => loss(n, |rows, targets| {
        targets.at_least(0.0).select(-rows.take_along(rows.last_axis(), targets.max(0.0)), 0.0)
    })?;
    "SoftmaxCrossEntropyLoss" 12 Exact Wide => {
        let scores = n.input_with_min_rank(0, 2)?;
        let logarithms = scores.move_axis(1, scores.last_axis()).apply(Composite::LogSoftmax).move_axis(scores.last_axis(), 1);
        vec![loss(n, |rows, targets| rows.builder.op(Composite::CrossEntropy, &[rows, targets]))?, logarithms]
    };
}

/// `judge` takes rows of scores and a target for each, which is -1 where it is ignored.
fn loss<'b>(n: &Node<'_, 'b>, judge: fn(Val<'b>, Val<'b>) -> Val<'b>) -> Result<Val<'b>> {
    let scores = n.input_with_min_rank(0, 2)?;
    let (last, classes) = (scores.last_axis(), scores.dim(1));
    let rows = scores.move_axis(1, last);
    let labels = n.integers(1)?.unsqueeze(last).reshape(&rows.shape_with(last, 1));
    let counted = match n.optional_int("ignore_index")? {
        Some(ignored) => !labels.equal(Dim::from(ignored)),
        None => n.b.filled(DType::Bool, &labels.shape(), 1.0),
    };
    let checked =
        counted.select(labels, 0.0).apply(Op::CheckIndex { len: classes, kind: IndexKind::Start });
    let targets = counted.select(checked, -1.0);
    let shares = n.optional(2).map_or_else(
        || counted.cast(scores.dtype()),
        |weights| weights.reshape(&[classes]).gather(0, targets),
    );
    let losses = judge(rows, targets) * shares;
    Ok(match n.choice("reduction", &["mean", "sum", "none"])? {
        "mean" => losses.sum_to(&[]) / shares.sum_to(&[]),
        "sum" => losses.sum_to(&[]),
        _ => losses.squeeze(&[last]),
    })
}
