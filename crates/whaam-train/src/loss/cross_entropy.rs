//! The formulas of the classifiers' losses: cross-entropy and binary cross-entropy.
//!
//! Both want logits. Many exported classifiers end in a Softmax or a Sigmoid, so both look through
//! such a last node and take its input, which is also more accurate than a logarithm of its output.
//! What else may stand there in a file, such as a Clip, has been taken off before the import.

use whaam_ir::{
    Activation, Binary, Composite, DType, Dim, IGNORED_LABEL, IndexKind, Op, Result, Tensor, Val,
    ensure,
};

use super::{Classes, EachTerm, LossValues, class_axis};

/// PyTorch's `cross_entropy`: `weight` has a factor for each class, and `smoothing` is the share of
/// each label that is spread over all classes.
pub(super) fn cross_entropy<'b>(
    output: Val<'b>,
    labels: Val<'b>,
    axis: i64,
    weight: Option<&[f64]>,
    smoothing: f64,
) -> Result<LossValues<'b>> {
    let b = output.builder;
    let axis = class_axis(&output.ty(), axis)?;
    let last_axis = output.last_axis();
    let classes = output.dim(axis);
    ensure!((0.0..=1.0).contains(&smoothing), Options, "label_smoothing must be from 0 to 1");
    ensure!(
        classes != Dim::ONE,
        Options,
        "{} has one class, whose cross-entropy is always 0; use binary cross-entropy or MSE",
        output.ty()
    );

    let logits = logits_with_classes_last(output, axis);
    let check = Op::CheckIndex { len: classes, kind: IndexKind::Label };
    let labels = labels.apply(check).unsqueeze(last_axis);
    let is_counted = !labels.equal(IGNORED_LABEL as f64);

    let mut losses = b.op(Composite::CrossEntropy, &[logits, labels]);
    let mut row_weights = is_counted.cast(output.dtype());
    let mut class_weights = b.scalar(output.dtype(), 1.0);
    if let Some(weight) = weight {
        let weight = checked_class_weights(weight, classes, output.dtype())?;
        class_weights = b.constant(weight).reshape(&[classes]);
        // Gather gives 0 for the ignored label, which is out of range.
        row_weights = class_weights.gather(0, labels);
        losses = losses * row_weights;
    }
    if smoothing > 0.0 {
        let weighted_logs = logits.apply(Composite::LogSoftmax) * class_weights;
        let uniform_losses = -weighted_logs.mean(&[last_axis]);
        losses = losses * (1.0 - smoothing) + is_counted.select(uniform_losses, 0.0) * smoothing;
    }

    let sum = losses.sum_to(&[]);
    let count = row_weights.sum_to(&[]);
    let predicted = logits.apply(Op::ArgMax(last_axis));
    let classes = Classes { predicted, expected: labels, count: classes.size() };
    let each = Some(EachTerm { losses, counts: Some(row_weights) });
    Ok(LossValues { sum, count, each, classes: Some(classes), log_probabilities: None })
}

/// The logits behind `output`, with the classes moved from `axis` to the last axis.
pub(super) fn logits_with_classes_last(output: Val<'_>, axis: usize) -> Val<'_> {
    let last_axis = output.last_axis();
    let rows = output.move_axis(axis, last_axis);
    if let Some(logits) = input_of(&Composite::Softmax.into(), output) {
        return logits.move_axis(axis, last_axis);
    }
    // Log-probabilities are valid logits, so undoing a LogSoftmax only saves time. It is right only
    // if that was over the same axis, which is why this looks at `rows` and through no views.
    match rows.operands_of(Composite::LogSoftmax) {
        Some([logits]) => logits,
        None => rows,
    }
}

fn checked_class_weights(weights: &[f64], classes: Dim, dtype: DType) -> Result<Tensor> {
    let found = weights.len();
    let fits = !classes.contradicts(found.into());
    ensure!(fits, Options, "expected {classes} weights, found {found}");
    let are_valid = weights.iter().all(|weight| weight.is_finite() && *weight >= 0.0);
    ensure!(are_valid, Options, "class weights must be finite and not negative");
    Tensor::from_floats(dtype, &[found], weights.iter().copied())
}

/// PyTorch's `binary_cross_entropy_with_logits`.
pub(super) fn binary_cross_entropy<'b>(output: Val<'b>, labels: Val<'b>) -> LossValues<'b> {
    let b = output.builder;
    let logits = input_of(&Activation::Sigmoid.into(), output).unwrap_or(output);

    let zero = b.scalar(logits.dtype(), 0.0);
    let one = b.scalar(logits.dtype(), 1.0);
    let is_in_range =
        zero.binary(Binary::LessEqual, labels) & labels.binary(Binary::LessEqual, one);
    let message = "a label is out of range: binary cross-entropy expects labels from 0 to 1".into();
    let labels = b.op(Op::Assert { diverged: false, message }, &[labels, is_in_range]);

    let is_predicted = logits.greater(0.0);
    let is_expected = labels.greater(0.5);
    let classes = Classes {
        predicted: is_predicted.cast(DType::I64),
        expected: is_expected.cast(DType::I64),
        count: Some(2),
    };

    // This is -y log(sigmoid(x)) - (1 - y) log(1 - sigmoid(x)), in a form that cannot overflow.
    let losses = logits.softplus() - logits * labels;
    LossValues { classes: Some(classes), ..LossValues::mean_of(losses) }
}

/// What went into the Softmax that gives `scores`, or else `scores`, for a loss that applies one.
pub(super) fn without_softmax(scores: Val<'_>) -> Val<'_> {
    input_of(&Composite::Softmax.into(), scores).unwrap_or(scores)
}

/// The input of `op`, if `value` is its result. If `value` was reshaped or transposed after `op`,
/// then so is the input.
pub(super) fn input_of<'b>(op: &Op, value: Val<'b>) -> Option<Val<'b>> {
    match value.definition()? {
        (producer, operands) if producer == *op => Some(operands[0]),
        (view @ (Op::Reshape(_) | Op::Permute(_)), operands) => {
            Some(input_of(op, operands[0])?.apply(view))
        }
        _ => None,
    }
}
