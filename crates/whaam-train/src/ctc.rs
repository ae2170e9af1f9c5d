//! Connectionist temporal classification, by the forward recursion of Graves et al. (2006).

use whaam_ir::{Composite, DType, Dim, IGNORED_LABEL, IndexKind, Op, Result, Val, ensure};

/// Stands for the logarithm of 0, whose gradient would be NaN.
const IMPOSSIBLE: f64 = -1e30;

fn log_sum_exp<'b>(terms: &[Val<'b>]) -> Val<'b> {
    let largest = terms.iter().fold(terms[0], |largest, &term| largest.max(term)).detach();
    let first = (terms[0] - largest).exp();
    terms[1..].iter().fold(first, |sum, &term| sum + (term - largest).exp()).log() + largest
}

/// Moves each row `by` places to the right.
fn shifted(rows: Val<'_>, by: i64, fill: f64) -> Val<'_> {
    rows.pad(1, [by.into(), Dim::ZERO], fill).narrow(1, 0, rows.dim(1))
}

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

    // The states are the labels with a blank before each, and one at the end.
    let labels = counted.select(labels, blank as f64).unsqueeze(2);
    let pairs = labels.pad(2, [Dim::ONE, Dim::ZERO], blank as f64);
    let states = pairs.flatten(1).pad(1, [Dim::ZERO, Dim::ONE], blank as f64);
    let may_skip = !states.equal(shifted(states, 2, blank as f64));
    let everywhere = states.unsqueeze(1).broadcast(&[batch, time, states.dim(1)]);
    let emissions = logits.apply(Composite::LogSoftmax).take_along(2, everywhere).move_axis(1, 0);

    let frames = lengths.map_or(b.dim_value(time).broadcast(&[batch]), |given| {
        given.provided(
            given.is_within(time + 1),
            "a length is below 0 or above the number of frames",
        )
    });
    let is_first = b.positions(&states.shape(), 1).equal(0.0).broadcast(&states.shape());
    let start = is_first.select(b.scalar(dtype, 0.0), IMPOSSIBLE);
    let captures = [emissions, may_skip, frames.unsqueeze(1)];
    let end = b.repeat(time, &[start], &captures, |frame, carried, outer| {
        let paths = carried[0];
        let skips = outer[1].select(shifted(paths, 2, IMPOSSIBLE), IMPOSSIBLE);
        let arrivals = log_sum_exp(&[paths, shifted(paths, 1, IMPOSSIBLE), skips]);
        Ok(vec![frame.less(outer[2]).select(arrivals + outer[0].gather(0, frame), paths)])
    })?[0];

    let last = counts * 2.0;
    let endings = [end, shifted(end, 1, IMPOSSIBLE)].map(|paths| paths.take_along(1, last));
    let likelihood = log_sum_exp(&endings);
    let message = "an example has more labels than its frames can hold";
    let likelihood = likelihood.provided(!likelihood.less(IMPOSSIBLE / 2.0), message);
    Ok(-likelihood / counts.max(1.0).cast(dtype))
}
