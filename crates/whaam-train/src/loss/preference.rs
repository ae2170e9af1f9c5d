//! The formula of direct preference optimisation (DPO; Rafailov et al., 2023).
//!
//! A batch has two rows for each prompt: first the one with the chosen answer, and then the one with the
//! rejected. An answer's *reward* is how much its log-probability has risen over the reference model's.
//! The reference never changes, so its log-probabilities are an input, and no second model exists.

use whaam_ir::{Composite, DType, Dim, IGNORED_LABEL, IndexKind, Op, Val};

use super::cross_entropy::logits_with_classes_last;
use super::{Classes, LossValues};

/// The name of the input with the reference model's log-probability of each row's answer.
pub const REFERENCE_INPUT: &str = "reference_log_probabilities";

/// How strongly the model is held to the reference.
const BETA: f64 = 0.1;

/// `next_tokens` has the label of each position of `logits`.
pub(super) fn dpo<'b>(logits: Val<'b>, next_tokens: Val<'b>, reference: Val<'b>) -> LossValues<'b> {
    let b = logits.builder;
    let vocabulary = logits.last_dim();
    let check = Op::CheckIndex { len: vocabulary, kind: IndexKind::Label };
    let labels = next_tokens.apply(check).unsqueeze(2);
    let token_losses =
        b.op(Composite::CrossEntropy, &[logits_with_classes_last(logits, 2), labels]);
    let log_probabilities = -token_losses.sum(&[1]).reshape(&[logits.dim(0)]);

    let in_pairs = |rows: Val<'b>| rows.reshape(&[logits.dim(0).floor_div(2.into()), Dim::from(2)]);
    let rewards = in_pairs(log_probabilities - reference) * BETA;
    let margins = rewards.narrow(1, 0, 1) - rewards.narrow(1, 1, 1);

    // Truncation may have left nothing of a pair's answers.
    let is_labelled = (!labels.equal(IGNORED_LABEL as f64)).cast(logits.dtype());
    let is_counted = in_pairs(is_labelled.sum(&[1])).sum(&[1]).greater(0.0);
    let counted = is_counted.cast(logits.dtype());
    LossValues {
        sum: ((-margins).softplus() * counted).sum_to(&[]),
        count: counted.sum_to(&[]),
        each: None,
        classes: Some(Classes {
            predicted: margins.greater(0.0).cast(DType::I64),
            expected: is_counted.select(counted.cast(DType::I64), IGNORED_LABEL as f64),
            count: vocabulary.size(),
        }),
        log_probabilities: Some(log_probabilities),
    }
}
