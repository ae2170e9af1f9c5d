//! The loss of connectionist temporal classification (CTC; Graves et al., 2006).
//!
//! CTC trains a model that gives logits for each frame, as in speech recognition, on labels that
//! are not aligned with the frames. The sum over all alignments is the IR's; this file checks the
//! padded labels, and normalises the result as PyTorch's `CTCLoss` does.

use whaam_ir::{Composite, DType, IGNORED_LABEL, IndexKind, Op, Result, Val, ensure};

/// Each example's negative log-likelihood, divided by its number of labels.
///
/// `logits` are `[batch, frames, classes]`. `labels` are `[batch, longest]`, padded at the end with
/// the ignored label. `lengths` holds each example's number of frames, by default all of them.
pub(super) fn losses<'b>(
    logits: Val<'b>,
    labels: Val<'b>,
    lengths: Option<Val<'b>>,
    blank: usize,
) -> Result<Val<'b>> {
    let b = logits.builder;
    let batch = logits.dim(0);
    let frames = logits.dim(1);
    let classes = logits.dim(2);
    let is_a_class = classes.size().is_none_or(|count| blank < count);
    ensure!(is_a_class, Options, "the blank, {blank}, is none of the {classes} classes");

    let labels = labels.apply(Op::CheckIndex { len: classes, kind: IndexKind::Label });
    let is_label = !labels.equal(IGNORED_LABEL as f64);
    let label_counts = is_label.cast(DType::I64).sum(&[1]);
    let is_before_padding = b.positions(&labels.shape(), 1).less(label_counts);
    let labels = labels.provided(
        is_before_padding.equal(is_label) & !labels.equal(blank as f64),
        "CTC expects labels that are not the blank, and -100 only at the end of a row",
    );

    let mut frame_counts = b.dim_value(frames).broadcast(&[batch]);
    if let Some(lengths) = lengths {
        let message = "a length is below 0 or above the number of frames";
        frame_counts = lengths.provided(lengths.is_within(frames + 1), message);
    }

    let log_probabilities = logits.apply(Composite::LogSoftmax);
    let padded_with_blanks = is_label.select(labels, blank as f64);
    let [log_likelihoods, is_possible] = log_probabilities.ctc_likelihoods(
        padded_with_blanks,
        [label_counts, frame_counts.unsqueeze(1)],
        blank,
    )?;
    let message = "an example has more labels than its frames can hold";
    let losses = -log_likelihoods.provided(is_possible, message);
    Ok(losses / label_counts.max(1.0).cast(logits.dtype()))
}
