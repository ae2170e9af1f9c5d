//! Linear models: `scores = x · coefficientsᵀ + intercepts`.

use whaam_ir::{DType, Dim, Result, Val};

use super::scores::{classifier_outputs, output_scores, two_class_scores};
use super::{class_labels, examples, parameter, required_parameter};
use crate::import::node::Node;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "LinearRegressor" 1 Exact => regressor(n)?;
    "LinearClassifier" 1 Exact => classifier(n)?;
}

/// The list of floats in `attribute`, as a matrix with this many `rows`.
pub(super) fn parameter_matrix<'b>(
    n: &Node<'_, 'b>,
    attribute: &'static str,
    rows: Dim,
    dtype: DType,
) -> Result<Val<'b>> {
    let values = required_parameter(n, attribute, dtype)?;
    Ok(values.reshape(&[rows, values.dim(0).floor_div(rows)]))
}

/// `score_count` linear functions of each example. Their offsets are in `bias_attribute`, if any.
pub(super) fn linear_scores<'b>(
    n: &Node<'_, 'b>,
    score_count: Dim,
    bias_attribute: &'static str,
) -> Result<Val<'b>> {
    let x = examples(n)?;
    let weights = parameter_matrix(n, "coefficients", score_count, x.dtype())?;
    let scores = x.matmul(weights.transpose());
    Ok(match parameter(n, bias_attribute, x.dtype())? {
        Some(bias) => scores + bias,
        None => scores,
    })
}

fn regressor<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let target_count = n.count("targets", Some(1))?;
    output_scores(n, linear_scores(n, target_count.into(), "intercepts")?)
}

fn classifier<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    // It only records how the model was fitted.
    n.ignore(&["multi_class"]);
    let labels = class_labels(n, "classlabels_ints")?;
    // A binary model may have one score for its two classes, which only the intercepts show.
    let score_count = match n.floats("intercepts")? {
        Some(intercepts) => intercepts.len().into(),
        None => labels.dim(0),
    };

    let mut scores = linear_scores(n, score_count, "intercepts")?;
    if scores.dim(1) == Dim::ONE && labels.dim(0) == 2.into() {
        scores = two_class_scores(scores);
    }
    classifier_outputs(n, labels, scores)
}
