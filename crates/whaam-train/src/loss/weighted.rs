//! A built-in loss in which some examples, or some labels, count more than others.

use whaam_ir::{Dim, Result, TensorType, Val, bail, ensure};

use super::{LabelKind, LossInput, LossValues};

/// The name of the input with the weights of a [`Weighted`](super::LossKind::Weighted) loss.
pub const WEIGHTS_INPUT: &str = "loss_weights";

impl LabelKind {
    /// Whether a weighted loss takes a weight for each label, so that a class can have its own, in
    /// place of one for each example.
    pub fn is_weighted_by_label(self) -> bool {
        matches!(self, Self::Classes { .. } | Self::Probabilities)
    }
}

/// The input with the weights for `labels` of this `kind`.
pub(super) fn input(
    kind: LabelKind,
    labels: &TensorType,
    output: &TensorType,
) -> Result<LossInput<'static>> {
    if kind.is_weighted_by_label() {
        return Ok(LossInput { name: WEIGHTS_INPUT, ty: output.with_shape(labels.shape.clone()) });
    }
    ensure!(output.rank() > 0, Options, "{output} has no axis of examples to weight");
    Ok(LossInput { name: WEIGHTS_INPUT, ty: output.with_shape([output.shape[0]]) })
}

/// The weighted mean of the terms of `plain`. `weights` have the first axes of those.
pub(super) fn weighted<'b>(plain: LossValues<'b>, weights: Val<'b>) -> Result<LossValues<'b>> {
    let Some(each) = &plain.each else { bail!(Unsupported, "this loss takes no weights") };
    let mut shape = weights.shape();
    shape.resize(each.losses.rank(), Dim::ONE);
    let weights = weights.reshape(&shape);
    let counts = match each.counts {
        Some(counts) => counts * weights,
        None => weights.broadcast(&each.losses.shape()),
    };
    Ok(LossValues { sum: (each.losses * weights).sum_to(&[]), count: counts.sum_to(&[]), ..plain })
}
