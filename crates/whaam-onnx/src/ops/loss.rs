//! Losses.

use whaam_ir::{Composite, DType, IndexKind, Op, Result, Val, ensure};

use crate::node::Node;

/// With a mean over no counted label, the result is 0 / 0, as ONNX defines it.
pub(super) fn softmax_cross_entropy<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let (scores, labels) = (n.input_of_rank(0, 2)?, n.input(1)?);
    ensure!(labels.dtype().is_integer(), Model, "expected integer labels, found {}", labels.ty());
    let (last, classes, labels) =
        (scores.last_axis(), scores.dim(1), labels.cast(DType::I64).unsqueeze(scores.last_axis()));
    let logits = scores.move_axis(1, last);
    let counted = match n.optional_int("ignore_index")? {
        Some(ignored) => !labels.equal(whaam_ir::Dim::from(ignored)),
        None => n.b.scalar(DType::Bool, 1.0).broadcast(&labels.shape()),
    };
    let checked =
        counted.select(labels, 0.0).apply(Op::CheckIndex { len: classes, kind: IndexKind::Start });
    // The core's loss skips a label that names no class.
    let targets = counted.select(checked, -1.0);
    let shares = n.optional(2).map_or_else(
        || counted.cast(scores.dtype()),
        |weights| weights.reshape(&[classes]).gather(0, targets),
    );
    let losses = n.b.op(Composite::CrossEntropy, &[logits, targets]) * shares;
    let loss = match n.choice("reduction", &["mean", "sum", "none"])? {
        "mean" => losses.sum_to(&[]) / shares.sum_to(&[]),
        "sum" => losses.sum_to(&[]),
        _ => losses.squeeze(&[last]),
    };
    Ok(vec![loss, logits.apply(Composite::LogSoftmax).move_axis(last, 1)])
}
