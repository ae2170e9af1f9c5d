//! Losses. Each adds an input for the labels, and yields a sum and a count.

use whaam_ir::{
    Activation, Composite, DType, Dim, IGNORED_LABEL, IndexKind, Op, Result, Tensor, TensorType,
    Val, ensure, error,
};

/// What to minimise.
#[derive(Clone, Debug)]
pub struct Loss {
    /// The name of the model's tensor that is judged.
    pub output: String,
    /// The name of the input that the loss adds.
    pub labels: String,
    /// How it is judged.
    pub kind: LossKind,
}

/// How a tensor is judged.
#[derive(Clone, Debug)]
pub enum LossKind {
    /// The tensor's sum is the loss, and there are no labels.
    Sum,
    /// The mean negative log-probability of integer labels.
    CrossEntropy {
        /// The axis of the classes, counted from the end if negative.
        axis: i64,
        /// The weight of each class.
        weight: Option<Vec<f64>>,
        /// The share of each label that is spread evenly over all classes.
        label_smoothing: f64,
    },
    /// The mean cross-entropy of each logit against a probability.
    BinaryCrossEntropy,
    /// The mean squared error.
    Mse,
}

/// A loss in a graph. All values but the labels are scalars.
pub(crate) struct Judgement<'b> {
    pub labels: Option<Val<'b>>,
    pub sum: Val<'b>,
    /// What the sum is divided by.
    pub count: Val<'b>,
    /// How many predictions were right, and how many there were.
    pub hits: Option<[Val<'b>; 2]>,
    pub class_count: Option<usize>,
}

fn total(x: Val<'_>) -> Val<'_> {
    x.sum_to(&[])
}

fn element_count(x: Val<'_>) -> Val<'_> {
    x.builder.dim_value(whaam_ir::element_count(&x.shape())).cast(x.dtype())
}

/// What went into `op`, if `x` is its result, perhaps reshaped or transposed since.
fn before<'b>(x: Val<'b>, op: &Op) -> Option<Val<'b>> {
    match x.definition()? {
        (own, operands) if own == *op => Some(operands[0]),
        (view @ (Op::Reshape(_) | Op::Permute(_)), operands) => {
            Some(before(operands[0], op)?.apply(view))
        }
        _ => None,
    }
}

impl LossKind {
    pub(crate) fn judge<'b>(&self, output: Val<'b>) -> Result<Judgement<'b>> {
        ensure!(output.dtype().is_float(), Options, "expected floats, found {}", output.ty());
        let b = output.builder;
        Ok(match self {
            Self::Sum => {
                let count = b.scalar(output.dtype(), 1.0);
                Judgement { labels: None, sum: total(output), count, hits: None, class_count: None }
            }
            Self::CrossEntropy { axis, weight, label_smoothing } => {
                cross_entropy(output, *axis, weight.as_deref(), *label_smoothing)?
            }
            Self::BinaryCrossEntropy => binary_cross_entropy(output),
            Self::Mse => {
                let labels = b.input(output.ty());
                let error = output - labels;
                let (sum, count) = (total(error * error), element_count(output));
                Judgement { labels: Some(labels), sum, count, hits: None, class_count: None }
            }
        })
    }
}

fn cross_entropy<'b>(
    output: Val<'b>,
    axis: i64,
    weight: Option<&[f64]>,
    smoothing: f64,
) -> Result<Judgement<'b>> {
    let (b, dtype) = (output.builder, output.dtype());
    let position = usize::try_from(if axis < 0 { axis + output.rank() as i64 } else { axis }).ok();
    let axis = position.filter(|&axis| axis < output.rank());
    let axis =
        axis.ok_or_else(|| error!(Options, "{} has no such axis of classes", output.ty()))?;
    ensure!((0.0..=1.0).contains(&smoothing), Options, "label_smoothing must be from 0 to 1");
    let (last, classes) = (output.last_axis(), output.dim(axis));
    ensure!(
        classes != Dim::ONE,
        Options,
        "{} has one class, whose cross-entropy is always 0; use binary cross-entropy or MSE",
        output.ty()
    );

    let rows = output.move_axis(axis, last);
    // Undoing a LogSoftmax only saves time, and is right only if it is over the same axis.
    let logits = before(output, &Composite::Softmax.into()).map(|x| x.move_axis(axis, last));
    let logits = logits.or(rows.operands_of(Composite::LogSoftmax).map(|[x]| x)).unwrap_or(rows);
    let labels = b.input(TensorType::new(DType::I64, &logits.shape()[..last]));
    let checked =
        labels.apply(Op::CheckIndex { len: classes, kind: IndexKind::Label }).unsqueeze(last);
    let counted = !checked.equal(IGNORED_LABEL as f64);

    let mut losses = b.op(Composite::CrossEntropy, &[logits, checked]);
    let mut shares = counted.cast(dtype);
    let mut class_weights = b.scalar(dtype, 1.0);
    if let Some(weight) = weight {
        let found = weight.len();
        ensure!(
            !classes.contradicts(found.into()),
            Options,
            "expected {classes} weights, found {found}"
        );
        let valid = weight.iter().all(|weight| weight.is_finite() && *weight >= 0.0);
        ensure!(valid, Options, "class weights must be finite and not negative");
        let weights = Tensor::from_floats(dtype, &[found], weight.iter().copied())?;
        class_weights = b.constant(weights).reshape(&[classes]);
        shares = class_weights.gather(0, checked);
        losses = losses * shares;
    }
    if smoothing > 0.0 {
        let uniform = -(logits.apply(Composite::LogSoftmax) * class_weights).mean(&[last]);
        losses = losses * (1.0 - smoothing) + counted.select(uniform, 0.0) * smoothing;
    }
    let right = logits.apply(Op::ArgMax(last)).equal(checked);
    let hits = [right, counted].map(|mask| total(mask.cast(dtype)));
    Ok(Judgement {
        labels: Some(labels),
        sum: total(losses),
        count: total(shares),
        hits: Some(hits),
        class_count: classes.size(),
    })
}

fn binary_cross_entropy(output: Val<'_>) -> Judgement<'_> {
    let b = output.builder;
    let logits = before(output, &Activation::Sigmoid.into()).unwrap_or(output);
    let labels = b.input(logits.ty());
    let message = "a label is out of range: binary cross-entropy expects labels from 0 to 1".into();
    let at_most = |low, high| Val::binary(low, whaam_ir::Binary::LessEqual, high);
    let [zero, one] = [0.0, 1.0].map(|bound| b.scalar(logits.dtype(), bound));
    let in_range = at_most(zero, labels) & at_most(labels, one);
    let targets = b.op(Op::Assert { diverged: false, message }, &[labels, in_range]);

    let count = element_count(logits);
    let right = logits.greater(0.0).equal(targets.greater(0.5)).cast(logits.dtype());
    let sum = total(logits.softplus() - logits * targets);
    Judgement {
        labels: Some(labels),
        sum,
        count,
        hits: Some([total(right), count]),
        class_count: Some(2),
    }
}
