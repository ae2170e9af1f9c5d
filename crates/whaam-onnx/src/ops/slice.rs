//! Ops that cut a tensor or pad it: Slice, Split, Pad and CenterCropPad.
//!
//! Their bounds are [`Dim`]s, which may depend on the inputs' sizes. So where NumPy would branch on a
//! bound, the code here computes with `minimum`, `maximum` and `less`.

use whaam_ir::{DType, Dim, Result, Span, Val, ensure};

use crate::import::node::{Node, axes, checked_indices, first_axes, required};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "Slice" 1 Exact => slice(n)?;
    "Split" 1 Exact => split(n)?;
    "Pad" 1 Exact => pad(n)?;
    "CenterCropPad" 18 Exact => center_crop_pad(n)?;
}

/// The positions that Python's `start:end:step` selects on an axis of `len`.
fn python_span(axis: usize, len: Dim, start: Dim, end: Dim, step: i64) -> Span {
    // A negative bound counts from the end.
    let resolve = |bound: Dim, low: Dim, high: Dim| {
        (bound + bound.less(Dim::ZERO) * len).maximum(low).minimum(high)
    };
    let first = resolve(start, Dim::ZERO, if step > 0 { len } else { len - 1 });
    let distance = if step > 0 {
        resolve(end, Dim::ZERO, len) - first
    } else {
        first - resolve(end, (-1).into(), len - 1)
    };
    // A step longer than any axis selects one position, and clamping it keeps the sum in range.
    let count = distance.ceil_div(step.saturating_abs().min(1 << 48)).maximum(Dim::ZERO);
    Span { axis, start: first, len: count, step }
}

fn slice<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let mut x = n.input(0)?;
    let starts = required(n.dims_or_attribute(1, 10, "starts")?, "starts")?;
    let ends = required(n.dims_or_attribute(2, 10, "ends")?, "ends")?;
    let count = starts.len();
    let stated_axes = n.ints_or_attribute(3, 10, "axes")?.unwrap_or_else(|| first_axes(count));
    let steps = n.ints_or_attribute(4, 10, "steps")?.unwrap_or_else(|| vec![1; count]);
    ensure!(
        ends.len() == count
            && stated_axes.len() == count
            && steps.len() == count
            && !steps.contains(&0),
        Model,
        "starts, ends, axes and steps must be equally many, and no step zero"
    );
    for (index, axis) in axes(&stated_axes, x.rank())?.into_iter().enumerate() {
        x = x.slice(python_span(axis, x.dim(axis), starts[index], ends[index], steps[index]));
    }
    Ok(x)
}

/// The sum of `lens`.
pub(super) fn total_length(lens: &[Dim]) -> Dim {
    lens.iter().fold(Dim::ZERO, |sum, &len| sum + len)
}

/// Cuts `axis` into consecutive parts of these lengths, which must add up to its length.
pub(super) fn split_into<'b>(x: Val<'b>, axis: usize, lens: &[Dim]) -> Vec<Val<'b>> {
    // Where the lengths are still open, this reshape checks their sum once they are known.
    let x = x.reshape(&x.shape_with(axis, total_length(lens)));
    let mut parts = Vec::new();
    let mut start = Dim::ZERO;
    for &len in lens {
        parts.push(x.narrow(axis, start, len));
        start = start + len;
    }
    parts
}

fn split<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let x = n.input(0)?;
    let axis = n.axis(0, x.rank())?;
    let parts = n.proto.output.len();
    ensure!(parts > 0, Model, "it has no output");
    let total = x.dim(axis);
    let stated_parts = n.int("num_outputs", parts as i64)?;

    let stated_lens = match n.optional(1) {
        // In the first opset the lengths may be an input, of the data's type.
        Some(lens) if n.opset == 1 => Some(n.scope.dims_of(lens.cast(DType::I64))?),
        _ => n.dims_or_attribute(1, 13, "split")?,
    };
    // By default the parts are equal, but the last may be shorter.
    let lens = stated_lens.unwrap_or_else(|| {
        let len = total.ceil_div(parts as i64);
        let mut lens = vec![len; parts - 1];
        lens.push(total - len * (parts - 1));
        lens
    });
    let fits = lens.len() == parts
        && stated_parts == parts as i64
        && !total_length(&lens).contradicts(total);
    ensure!(fits, Model, "cannot split {total} into {parts} parts of {lens:?}");
    Ok(split_into(x, axis, &lens))
}

/// How padding repeats a tensor's elements. The examples add two at the end of `1 2 3`.
#[derive(Clone, Copy)]
enum Repetition {
    /// `1 2 3 2 1`
    Reflect,
    /// `1 2 3 3 3`
    Edge,
    /// `1 2 3 1 2`
    Wrap,
}

fn pad<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let modes = [
        ("constant", None),
        ("reflect", Some(Repetition::Reflect)),
        ("edge", Some(Repetition::Edge)),
        ("wrap", Some(Repetition::Wrap)),
    ];
    let repetition = n.choose("mode", &modes)?;
    let mut x = n.input(0)?;
    let attribute = if n.opset >= 2 { "pads" } else { "paddings" };
    let pads = required(n.dims_or_attribute(1, 11, attribute)?, "pads")?;
    let stated_axes = n.ints_or_attribute(3, 11, "axes")?.unwrap_or_else(|| first_axes(x.rank()));
    let expected = 2 * stated_axes.len();
    ensure!(pads.len() == expected, Model, "expected {expected} pads, found {}", pads.len());
    let fill = match n.optional(2) {
        Some(fill) => fill.reshape(&[]),
        None => n.b.scalar(x.dtype(), n.float("value", 0.0)?),
    };

    let (before, after) = pads.split_at(stated_axes.len());
    for (index, axis) in axes(&stated_axes, x.rank())?.into_iter().enumerate() {
        let amounts = [before[index], after[index]];
        x = match repetition {
            None => x.pad(axis, amounts, fill),
            Some(repetition) => {
                // Negative amounts cut first, and only what is left is repeated.
                let cut = x.pad(axis, amounts.map(|amount| amount.minimum(Dim::ZERO)), fill);
                pad_by_repeating(
                    cut,
                    axis,
                    amounts.map(|amount| amount.maximum(Dim::ZERO)),
                    repetition,
                )
            }
        };
    }
    Ok(x)
}

/// A gather that maps each position of the padded axis to the one that it repeats.
fn pad_by_repeating(
    x: Val<'_>,
    axis: usize,
    [before, after]: [Dim; 2],
    repetition: Repetition,
) -> Val<'_> {
    if before == Dim::ZERO && after == Dim::ZERO {
        return x;
    }
    let len = x.dim(axis);
    let last = len - 1;
    let positions = x.builder.iota(len + before + after) - before;
    let sources = match repetition {
        Repetition::Edge => positions.max(0.0).min(last),
        Repetition::Wrap => positions.modulo(len),
        Repetition::Reflect => {
            let period = (last * 2).maximum(Dim::ONE);
            ((positions + last).modulo(period) - last).abs()
        }
    };
    x.gather(axis, checked_indices(sources, len))
}

/// Crops or pads both ends of each axis to a given length. An odd one out is at the far end.
fn center_crop_pad<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let mut x = n.input(0)?;
    let lens = n.dims(1)?;
    let axes = axes(&n.ints("axes")?.unwrap_or_else(|| first_axes(x.rank())), x.rank())?;
    ensure!(
        axes.len() == lens.len(),
        Model,
        "expected {} lengths, found {}",
        axes.len(),
        lens.len()
    );

    let half_if_positive = |amount: Dim| amount.maximum(Dim::ZERO).floor_div(2.into());
    for (axis, len) in axes.into_iter().zip(lens) {
        let added = len - x.dim(axis);
        let before = half_if_positive(added) - half_if_positive(added * -1);
        x = x.pad(axis, [before, added - before], 0.0);
    }
    Ok(x)
}
