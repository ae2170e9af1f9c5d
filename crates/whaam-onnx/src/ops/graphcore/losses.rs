//! Losses.

use whaam_ir::{Composite, DType, Dim, IndexKind, Op, Result, Val, element_count, ensure};

use crate::import::node::{Node, required};
use crate::ops::index::sequence_lengths;

operators! { n:
    "IdentityLoss" 1 Exact Wide => reduced(n, n.input(0)?, None)?;
    "L1" 1 Exact Wide => {
        reduced(n, n.input(0)?.abs(), None)? * f64::from(required(n.optional_float("lambda")?, "lambda")?)
    };
    "Nll" 1 Exact => negative_log_likelihood(n)?;
    "Ctc" 1 Exact => ctc(n)?;
}

/// A mean is over `count`, or else over all elements.
fn reduced<'b>(n: &Node<'_, 'b>, losses: Val<'b>, count: Option<Val<'b>>) -> Result<Val<'b>> {
    Ok(match (n.choice("reduction", &["Mean", "Sum", "None"])?, count) {
        ("Mean", Some(count)) => losses.sum_to(&[]) / count,
        ("Mean", None) => losses.sum_to(&[]) / element_count(&losses.shape()),
        ("Sum", _) => losses.sum_to(&[]),
        _ => losses,
    })
}

/// `value` with the gradient of `x`.
fn passing_through<'b>(value: Val<'b>, x: Val<'b>) -> Val<'b> {
    value.detach() + x.abs().less(f64::INFINITY).select(x - x.detach(), 0.0)
}

/// The floor under a probability bounds the loss, and does not stop its gradient.
fn negative_log_likelihood<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (rows, labels) = (n.input_with_min_rank(0, 1)?, n.integers(1)?);
    let (last, dtype) = (rows.last_axis(), rows.dtype());
    let fits = labels.rank() == last
        && (0..last).all(|axis| !labels.dim(axis).contradicts(rows.dim(axis)));
    ensure!(fits, Model, "expected a label for each row of {}, found {}", rows.ty(), labels.ty());
    let labels = labels.reshape(&rows.shape_with(last, 1));
    let counted = match n.optional_int("ignoreIndex")? {
        // Labels without a sign wrap around to it.
        Some(ignored) => !labels.cast(DType::I32).cast(DType::I64).equal(Dim::from(ignored)),
        None => n.b.filled(DType::Bool, &labels.shape(), 1.0),
    };
    let check = Op::CheckIndex { len: rows.dim(last), kind: IndexKind::Start };
    let labels = counted.select(labels, 0.0).apply(check);
    let (targets, floor) =
        (counted.select(labels, -1.0), if dtype == DType::F16 { 6.104e-5_f64 } else { 1e-7 });
    let fused = |logits: Val<'b>| n.b.op(Composite::CrossEntropy, &[logits.widened(), targets]);
    let picked = || rows.take_along(last, labels).widened();
    let losses = match n.flag("inputIsLogProbability", false)? {
        true => rows.operands_of(Composite::LogSoftmax).map_or_else(|| -picked(), |[x]| fused(x)),
        false => match rows.operands_of(Composite::Softmax) {
            Some([logits]) => passing_through(fused(logits).min(-floor.ln()), fused(logits)),
            None => -passing_through(picked().max(floor), picked()).log(),
        },
    };
    let count = counted.cast(losses.dtype()).sum_to(&[]).max(1.0);
    Ok(reduced(n, counted.select(losses, 0.0).squeeze(&[last]), Some(count))?.cast(dtype))
}

/// As in PyTorch, a mean first divides each loss by its number of labels.
fn ctc<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let ((given, [time, batch, classes]), (_, [_, longest])) = (n.shaped(0)?, n.shaped(1)?);
    let (blank, column) = (n.int("blank", 0)?, [batch, Dim::ONE]);
    let is_a_class = blank >= 0 && classes.known().is_none_or(|count| blank < count);
    ensure!(is_a_class, Model, "the blank, {blank}, is none of the {classes} classes");
    let (frames, counts) = (
        sequence_lengths(n, 2, time)?.reshape(&column),
        sequence_lengths(n, 3, longest)?.reshape(&column),
    );
    let labels = n.b.iota(longest).less(counts).select(n.integers(1)?, Dim::from(blank));
    let labels = labels.apply(Op::CheckIndex { len: classes, kind: IndexKind::Start });
    let [likelihoods, is_possible] = given.widened().move_axis(0, 1).ctc_likelihoods(
        labels,
        [counts, frames],
        blank as usize,
    )?;
    let otherwise = if n.flag("zeroInfinity", false)? { 0.0 } else { f64::INFINITY };
    let mut losses = is_possible.select(-likelihoods, otherwise);
    if n.choice("reduction", &["Mean", "Sum", "None"])? == "Mean" {
        losses = losses / counts.max(1.0).cast(losses.dtype());
    }
    let loss = reduced(n, losses.squeeze(&[1]), None)?;
    // PopART's second output is for its own backward pass.
    let read_by_gradient = given.zeros_like();
    Ok(vec![loss.cast(n.dtype("outDataType")?.unwrap_or(given.dtype())), read_by_gradient])
}
