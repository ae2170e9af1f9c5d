//! The term by which a model learns from a teacher's outputs (Hinton et al., 2015).
//!
//! It is computed in two parts. [`Matching::divergences`] says how far the model is from the teacher
//! at each place, and a step [mixes](mixed) that into the task's own loss.

use whaam_ir::{
    Activation, DType, Dim, IGNORED_LABEL, Op, Result, TensorType, Val, element_count, ensure,
};

use super::cross_entropy::{input_of, logits_with_classes_last};
use super::kind::kl_divergences;
use super::{LossKind, LossTerms, class_axis, divisor};

/// What both sides' logits are divided by, so that the less likely classes count too.
const TEMPERATURE: f64 = 2.0;
/// The teacher's share of the loss, where there are labels as well.
const TEACHERS_SHARE: f64 = 0.5;

/// How a model's output is compared with the teacher's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Matching {
    /// By the Kullback-Leibler divergence between their softmaxes.
    Softmax {
        /// The axis of the classes.
        axis: usize,
    },
    /// By that between their sigmoids.
    Sigmoid,
    /// By the squared difference.
    Squared,
    /// By the absolute difference.
    Absolute,
}

impl Matching {
    /// The one for a model that trains with a loss of this `kind` on `output`, if there is one.
    pub fn of(kind: &LossKind, output: &TensorType) -> Option<Self> {
        let matching = match kind {
            &LossKind::CrossEntropy { axis, .. } => {
                Self::Softmax { axis: class_axis(output, axis).ok()? }
            }
            LossKind::NextToken | LossKind::KlDivergence { .. } | LossKind::Ctc { .. } => {
                Self::Softmax { axis: class_axis(output, -1).ok()? }
            }
            LossKind::BinaryCrossEntropy => Self::Sigmoid,
            LossKind::Mse | LossKind::Huber { .. } => Self::Squared,
            LossKind::L1 => Self::Absolute,
            LossKind::Formula(applied) => applied.formula.matching()?,
            LossKind::Weighted(plain) => return Self::of(plain, output),
            LossKind::Sum | LossKind::Dpo => return None,
        };
        Some(matching.for_classes_of(output))
    }

    /// A single score stands for two classes, and its softmax would always be 1.
    #[must_use]
    pub fn for_classes_of(self, output: &TensorType) -> Self {
        match self {
            Self::Softmax { axis } if output.shape.get(axis) == Some(&Dim::ONE) => Self::Sigmoid,
            other => other,
        }
    }

    /// How far `student` is from `teacher`, for each element or, under a softmax, each row.
    pub fn divergences<'b>(self, student: Val<'b>, teacher: Val<'b>) -> Result<Val<'b>> {
        let teacher = like(student, teacher)?;
        Ok(match self {
            Self::Softmax { axis } => kl_divergences(
                logits_with_classes_last(student, axis),
                logits_with_classes_last(teacher, axis),
                TEMPERATURE,
            )?,
            Self::Sigmoid => {
                let logits = before_sigmoid(student);
                let target = before_sigmoid(teacher);
                let probability = target.apply(Activation::Sigmoid);
                logits.softplus() - target.softplus() - probability * (logits - target)
            }
            Self::Squared => (student - teacher) * (student - teacher),
            Self::Absolute => (student - teacher).abs(),
        })
    }

    /// The classes that `student` and `teacher` pick, unless their outputs are no classes.
    pub fn classes<'b>(self, student: Val<'b>, teacher: Val<'b>) -> Result<Vec<Val<'b>>> {
        let mut classes = Vec::new();
        for scores in [student, like(student, teacher)?] {
            match self {
                Self::Softmax { axis } => classes.push(scores.apply(Op::ArgMax(axis))),
                Self::Sigmoid => {
                    classes.push(before_sigmoid(scores).greater(0.0).cast(DType::I64));
                }
                Self::Squared | Self::Absolute => {}
            }
        }
        Ok(classes)
    }
}

fn before_sigmoid(scores: Val<'_>) -> Val<'_> {
    input_of(&Activation::Sigmoid.into(), scores).unwrap_or(scores)
}

/// `teacher` in the type of `student`, from which it may differ only in axes of length 1.
fn like<'b>(student: Val<'b>, teacher: Val<'b>) -> Result<Val<'b>> {
    let long_axes = |scores: Val<'b>| -> Vec<Dim> {
        scores.shape().into_iter().skip(1).filter(|&len| len != Dim::ONE).collect()
    };
    let expected = long_axes(student);
    let found = long_axes(teacher);
    ensure!(
        teacher.dtype().is_float()
            && expected.len() == found.len()
            && expected.iter().zip(&found).all(|(len, &other)| !len.contradicts(other)),
        Options,
        "the teacher gives {}, but the model gives {}",
        teacher.ty(),
        student.ty()
    );
    Ok(teacher.reshape(&student.shape()).cast(student.dtype()))
}

/// The sum of the task's `terms` with the teacher's `divergences` mixed in. It keeps their count.
pub(crate) fn mixed<'b>(terms: &LossTerms<'b>, divergences: Val<'b>) -> Val<'b> {
    let b = divergences.builder;
    let mut sum = divergences.sum_to(&[]);
    let mut count = b.dim_value(element_count(&divergences.shape())).cast(sum.dtype());
    // A place without a label, such as padding or a chat's prompt, is not learnt from the teacher either.
    if let [_, labels, ..] = terms.judged[..]
        && labels.dtype().is_integer()
        && element_count(&labels.shape()) == element_count(&divergences.shape())
    {
        let is_counted = !labels.reshape(&divergences.shape()).equal(IGNORED_LABEL as f64);
        sum = is_counted.select(divergences, 0.0).sum_to(&[]);
        count = is_counted.cast(sum.dtype()).sum_to(&[]);
    }
    let mean = (sum / divisor(count)).cast(terms.sum.dtype());
    terms.sum * (1.0 - TEACHERS_SHARE) + mean * terms.count * TEACHERS_SHARE
}
