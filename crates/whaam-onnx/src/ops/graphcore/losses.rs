//! Graphcore's losses: the identity, L1, the negative log-likelihood and CTC.
//!
//! Each computes a loss for every element or example, and then reduces those as its attribute
//! `reduction` says.

use whaam_ir::{Composite, DType, Dim, Result, Val, element_count, ensure};

use super::may_have_shape;
use crate::import::node::{Node, checked_labels, required};
use crate::ops::index::sequence_lengths;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "IdentityLoss" 1 Exact Wide => reduce(n.input(0)?, LossReduction::of(n)?);
    "L1" 1 Exact Wide => l1(n)?;
    "Nll" 1 Exact => negative_log_likelihood(n)?;
    "Ctc" 1 Exact => ctc(n)?;
}

#[derive(Clone, Copy, PartialEq)]
enum LossReduction {
    Mean,
    Sum,
    None,
}

impl LossReduction {
    fn of(n: &Node<'_, '_>) -> Result<Self> {
        n.choose("reduction", &[("Mean", Self::Mean), ("Sum", Self::Sum), ("None", Self::None)])
    }
}

fn reduce(losses: Val<'_>, reduction: LossReduction) -> Val<'_> {
    match reduction {
        LossReduction::Mean => losses.sum_to(&[]) / element_count(&losses.shape()),
        LossReduction::Sum => losses.sum_to(&[]),
        LossReduction::None => losses,
    }
}

fn l1<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let loss = reduce(n.input(0)?.abs(), LossReduction::of(n)?);
    Ok(loss * f64::from(required(n.optional_float("lambda")?, "lambda")?))
}

/// Takes probabilities or their logarithms, with the classes last, and a label for each row. Rows whose
/// label is `ignoreIndex` have no loss, and do not count in a mean.
fn negative_log_likelihood<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let rows = n.input_with_min_rank(0, 1)?;
    let labels = n.integers(1)?;
    let class_axis = rows.last_axis();
    let fits = may_have_shape(labels, &rows.dims_before(class_axis));
    ensure!(fits, Model, "expected a label for each row of {}, found {}", rows.ty(), labels.ty());

    let labels = labels.reshape(&rows.shape_with(class_axis, 1));
    let is_counted = match n.optional_int("ignoreIndex")? {
        // By way of int32, so that the uint32 label 0xFFFFFFFF matches an `ignoreIndex` of -1.
        Some(ignored) => !labels.cast(DType::I32).cast(DType::I64).equal(Dim::from(ignored)),
        None => n.b.filled(DType::Bool, &labels.shape(), 1.0),
    };
    let in_range = checked_labels(is_counted.select(labels, 0.0), rows.dim(class_axis));
    let labels = Labels { in_range, marked: is_counted.select(in_range, -1.0) };

    let losses = if n.flag("inputIsLogProbability", false)? {
        labels.losses_of_log_probabilities(rows)
    } else {
        labels.losses_of_probabilities(rows)
    };
    let count = is_counted.cast(losses.dtype()).sum_to(&[]).max(1.0);
    let losses = is_counted.select(losses, 0.0).squeeze(&[class_axis]);
    let loss = match LossReduction::of(n)? {
        LossReduction::Mean => losses.sum_to(&[]) / count,
        other => reduce(losses, other),
    };
    Ok(loss.cast(rows.dtype()))
}

/// The labels of a negative log-likelihood, in two forms.
///
/// If a softmax computed the rows, the loss is taken from its logits as one cross-entropy. That is
/// faster, and precise for the smallest probabilities.
struct Labels<'b> {
    /// An ignored label is 0, so that it can be looked up.
    in_range: Val<'b>,
    /// An ignored label is -1, which the cross-entropy skips.
    marked: Val<'b>,
}

impl<'b> Labels<'b> {
    fn losses_of_log_probabilities(&self, rows: Val<'b>) -> Val<'b> {
        match rows.operands_of(Composite::LogSoftmax) {
            Some([logits]) => self.cross_entropy(logits),
            None => -self.pick(rows),
        }
    }

    /// As in PopART, a floor under the probability bounds the loss, and does not stop its gradient.
    fn losses_of_probabilities(&self, rows: Val<'b>) -> Val<'b> {
        // The first is the smallest normal f16.
        let floor: f64 = if rows.dtype() == DType::F16 { 6.104e-5 } else { 1e-7 };
        match rows.operands_of(Composite::Softmax) {
            Some([logits]) => {
                let bounded = self.cross_entropy(logits).min(-floor.ln());
                straight_through(bounded, self.cross_entropy(logits))
            }
            None => {
                let bounded = self.pick(rows).max(floor);
                -straight_through(bounded, self.pick(rows)).log()
            }
        }
    }

    fn cross_entropy(&self, logits: Val<'b>) -> Val<'b> {
        logits.builder.op(Composite::CrossEntropy, &[logits.widened(), self.marked])
    }

    /// Each row's element at its label.
    fn pick(&self, rows: Val<'b>) -> Val<'b> {
        rows.take_along(rows.last_axis(), self.in_range).widened()
    }
}

/// `value`, with the gradient of `x`.
fn straight_through<'b>(value: Val<'b>, x: Val<'b>) -> Val<'b> {
    // `x - x` is zero with a gradient of one, but NaN if `x` is infinite.
    value.detach() + x.abs().less(f64::INFINITY).select(x - x.detach(), 0.0)
}

/// Takes log-probabilities `[time, batch, classes]`, labels `[batch, longest]`, and each example's
/// number of frames and of labels.
fn ctc<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let (log_probabilities, [time, batch, classes]) = n.shaped(0)?;
    let (_, [_, longest]) = n.shaped(1)?;
    let blank = n.int("blank", 0)?;
    let is_a_class = blank >= 0 && classes.known().is_none_or(|count| blank < count);
    ensure!(is_a_class, Model, "the blank, {blank}, is none of the {classes} classes");

    let column = [batch, Dim::ONE];
    let frame_counts = sequence_lengths(n, 2, time)?.reshape(&column);
    let label_counts = sequence_lengths(n, 3, longest)?.reshape(&column);
    // The padding may hold anything, so it becomes the blank before the labels are checked.
    let is_label = n.b.iota(longest).less(label_counts);
    let labels = checked_labels(is_label.select(n.integers(1)?, Dim::from(blank)), classes);
    let batch_first = log_probabilities.widened().move_axis(0, 1);
    let [log_likelihoods, is_possible] =
        batch_first.ctc_likelihoods(labels, [label_counts, frame_counts], blank as usize)?;

    // An example is impossible if it has too few frames for its labels.
    let loss_of_impossible = if n.flag("zeroInfinity", false)? { 0.0 } else { f64::INFINITY };
    let mut losses = is_possible.select(-log_likelihoods, loss_of_impossible);
    let reduction = LossReduction::of(n)?;
    if reduction == LossReduction::Mean {
        // As in PyTorch, each loss is first divided by its number of labels.
        losses = losses / label_counts.max(1.0).cast(losses.dtype());
    }
    let loss = reduce(losses.squeeze(&[1]), reduction);

    // PopART's second output serves only its own backward pass.
    let unused = log_probabilities.zeros_like();
    let dtype = n.dtype("outDataType")?.unwrap_or(log_probabilities.dtype());
    Ok(vec![loss.cast(dtype), unused])
}
