//! The domain `ai.onnx.ml`. Where its specification is silent, these follow ONNX Runtime.

mod features;
mod linear;
mod trees;

use whaam_ir::{Activation, Composite, DType, Op, Reduction, Result, Unary, Val};

use super::Operator;
use crate::import::node::{Node, required};

pub(super) const TABLES: &[&[Operator]] =
    &[features::OPERATORS, linear::OPERATORS, trees::OPERATORS];

const TRANSFORMS: [&str; 5] = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"];

/// The first input as a matrix of floats, with one row for each example.
fn examples<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input_with_min_rank(0, 1)?;
    Ok(x.flatten(x.last_axis().min(1)).cast(if x.dtype() == DType::F64 {
        DType::F64
    } else {
        DType::F32
    }))
}

/// A list of floats as a vector of the type of `like`. One that trains has a name in the main graph.
fn numbers<'b>(n: &Node<'_, 'b>, name: &'static str, like: Val<'b>) -> Result<Option<Val<'b>>> {
    let trained =
        n.scope.look_up(&format!("{}.{name}", n.proto.label())).ok().filter(|_| n.scope.is_main());
    let values =
        n.vector(["", name, ""])?.map(|values| trained.unwrap_or_else(|| n.b.constant(values)));
    Ok(values.map(|values| values.cast(like.dtype())))
}

/// The name of each class.
fn classes<'b>(n: &Node<'_, 'b>, integers: &'static str) -> Result<Val<'b>> {
    Ok(n.b.constant(required(n.vector([integers, "", "classlabels_strings"])?, "classlabels")?))
}

fn best(scores: Val<'_>) -> Val<'_> {
    scores.apply(Op::ArgMax(1)).squeeze(&[1])
}

/// The scores of two classes, given that of the second.
fn both_sides(score: Val<'_>) -> Val<'_> {
    score.builder.concat(&[-score, score], 1)
}

fn transformed<'b>(scores: Val<'b>, transform: &str) -> Val<'b> {
    match transform {
        "SOFTMAX" => scores.apply(Composite::Softmax),
        "LOGISTIC" => scores.apply(Activation::Sigmoid),
        "SOFTMAX_ZERO" => {
            let weights = scores
                .abs()
                .greater(1e-7)
                .select((scores - scores.reduce(Reduction::Max, &[1]).detach()).exp(), 0.0);
            weights / weights.sum(&[1])
        }
        // Winitzki's approximation of the inverse error function.
        "PROBIT" => {
            let x = scores * 2.0 - 1.0;
            let log = ((1.0 - x) * (x + 1.0)).log();
            let middle = log * 0.5 + 2.0 / (std::f64::consts::PI * 0.147);
            ((middle * middle - log / 0.147).sqrt() - middle).max(0.0).sqrt()
                * x.apply(Unary::Sign)
                * std::f64::consts::SQRT_2
        }
        _ => scores,
    }
}

/// Applies the node's `post_transform`.
fn finished<'b>(n: &Node<'_, 'b>, scores: Val<'b>) -> Result<Val<'b>> {
    Ok(transformed(scores, n.choice("post_transform", &TRANSFORMS)?).cast(DType::F32))
}
