//! The last step of every classifier and regressor: from raw scores, `[examples, classes]`, to the
//! op's outputs.

use std::f64::consts::{PI, SQRT_2};

use whaam_ir::{Activation, Composite, DType, Op, Reduction, Result, Unary, Val};

use crate::import::node::Node;

/// The function that the attribute `post_transform` applies to the scores.
#[derive(Clone, Copy)]
pub(super) enum PostTransform {
    None,
    Softmax,
    Logistic,
    /// A softmax in which a score of zero stays zero.
    SoftmaxZero,
    Probit,
}

impl PostTransform {
    /// Each with its name, in the order of the codes that TreeEnsemble uses instead.
    pub const NAMED: [(&str, Self); 5] = [
        ("NONE", Self::None),
        ("SOFTMAX", Self::Softmax),
        ("LOGISTIC", Self::Logistic),
        ("SOFTMAX_ZERO", Self::SoftmaxZero),
        ("PROBIT", Self::Probit),
    ];

    pub fn of(n: &Node<'_, '_>) -> Result<Self> {
        n.choose("post_transform", &Self::NAMED)
    }

    pub fn apply(self, scores: Val<'_>) -> Val<'_> {
        match self {
            Self::None => scores,
            Self::Softmax => scores.apply(Composite::Softmax),
            Self::Logistic => scores.apply(Activation::Sigmoid),
            Self::SoftmaxZero => softmax_of_nonzero(scores),
            Self::Probit => probit(scores),
        }
    }
}

fn softmax_of_nonzero(scores: Val<'_>) -> Val<'_> {
    let is_nonzero = scores.abs().greater(1e-7);
    // The shift only keeps the exponential from overflowing, so it needs no gradient.
    let shifted = scores - scores.reduce(Reduction::Max, &[1]).detach();
    let weights = is_nonzero.select(shifted.exp(), 0.0);
    weights / weights.sum(&[1])
}

/// The quantile of the standard normal distribution, `sqrt(2) * erfinv(2p - 1)`, with Winitzki's
/// approximation of the inverse error function.
fn probit(probability: Val<'_>) -> Val<'_> {
    const A: f64 = 0.147;
    let x = probability * 2.0 - 1.0;
    let log = ((1.0 - x) * (x + 1.0)).log();
    let middle = log * 0.5 + 2.0 / (PI * A);
    let squared = (middle * middle - log / A).sqrt() - middle;
    // Rounding can leave the square just below zero.
    squared.max(0.0).sqrt() * x.apply(Unary::Sign) * SQRT_2
}

/// The scores as the op gives them out: after its `post_transform`, and as f32 whatever the input.
pub(super) fn output_scores<'b>(n: &Node<'_, 'b>, scores: Val<'b>) -> Result<Val<'b>> {
    Ok(PostTransform::of(n)?.apply(scores).cast(DType::F32))
}

/// For each example, the label of the class with the highest score.
pub(super) fn best_label<'b>(labels: Val<'b>, scores: Val<'b>) -> Val<'b> {
    labels.gather(0, scores.apply(Op::ArgMax(1)).squeeze(&[1]))
}

/// A classifier's two outputs: each example's label, and its scores.
pub(super) fn classifier_outputs<'b>(
    n: &Node<'_, 'b>,
    labels: Val<'b>,
    scores: Val<'b>,
) -> Result<Vec<Val<'b>>> {
    Ok(vec![best_label(labels, scores), output_scores(n, scores)?])
}

/// The scores of two classes, from a binary model's one `margin` in favour of the second.
pub(super) fn two_class_scores(margin: Val<'_>) -> Val<'_> {
    margin.builder.concat(&[-margin, margin], 1)
}
