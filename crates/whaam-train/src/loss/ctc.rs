//! The CTC loss on padded labels.

use whaam_ir::{Composite, DType, IGNORED_LABEL, IndexKind, Op, Result, Val, ensure};

/// Each example's loss over its number of labels. `logits` are `[batch, time, classes]`, `labels` are
/// `[batch, longest]` and padded with the ignored label, and `lengths` count the frames.
pub(crate) fn losses<'b>(
    logits: Val<'b>,
    labels: Val<'b>,
    lengths: Option<Val<'b>>,
    blank: usize,
) -> Result<Val<'b>> {
    let (b, dtype) = (logits.builder, logits.dtype());
    let [batch, time, classes] = [0, 1, 2].map(|axis| logits.dim(axis));
    let is_a_class = classes.size().is_none_or(|count| blank < count);
    ensure!(is_a_class, Options, "the blank, {blank}, is none of the {classes} classes");
    let labels = labels.apply(Op::CheckIndex { len: classes, kind: IndexKind::Label });
    let counted = !labels.equal(IGNORED_LABEL as f64);
    let counts = counted.cast(DType::I64).sum(&[1]);
    let is_leading = b.positions(&labels.shape(), 1).less(counts);
    let labels = labels.provided(
        is_leading.equal(counted) & !labels.equal(blank as f64),
        "CTC expects labels that are not the blank, and -100 only at the end of a row",
    );

    let frames = lengths.map_or(b.dim_value(time).broadcast(&[batch]), |given| {
        given.provided(
            given.is_within(time + 1),
            "a length is below 0 or above the number of frames",
        )
    });
    let [likelihood, is_possible] = logits.apply(Composite::LogSoftmax).ctc_likelihoods(
        counted.select(labels, blank as f64),
        [counts, frames.unsqueeze(1)],
        blank,
    )?;
    let message = "an example has more labels than its frames can hold";
    Ok(-likelihood.provided(is_possible, message) / counts.max(1.0).cast(dtype))
}
