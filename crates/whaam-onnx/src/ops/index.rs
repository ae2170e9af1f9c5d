//! Slices, pads and gathers.

use whaam_ir::{Dim, Result, Span, Val, ensure};

use crate::import::node::{Node, axes, checked_indices, required};

operators! { n:
    "Slice" 1 Exact => slice(n)?;
    "Split" 1 Exact => split(n)?;
    "Pad" 1 Exact => pad(n)?;
    "CenterCropPad" 18 Exact => center(n)?;
    "Gather" 1 Exact => gather(n)?;
    "GatherElements" 11 Exact => elements(n)?.gather();
    "GatherND" 11 Exact => tuples(n, n.int("batch_dims", 0)? as usize)?.gather();
    "ReverseSequence" 10 Exact => {
        let x = n.input_with_min_rank(0, 2)?;
        let order = axes(&[n.int("time_axis", 0)?, n.int("batch_axis", 1)?], 2)?;
        let order: Vec<_> = order.into_iter().chain(2..x.rank()).collect();
        reverse_each(x.permute(&order), sequence_lengths(n, 1, x.dim(order[0]))?).permute(&order)
    };
}

/// The positions that Python's `start:end:step` selects on an axis of `len`.
fn span(axis: usize, len: Dim, start: Dim, end: Dim, step: i64) -> Span {
    let place = |bound: Dim, low: Dim, high: Dim| {
        (bound + bound.less(Dim::ZERO) * len).maximum(low).minimum(high)
    };
    let (start, distance) = if step > 0 {
        let start = place(start, Dim::ZERO, len);
        (start, place(end, Dim::ZERO, len) - start)
    } else {
        let start = place(start, Dim::ZERO, len - 1);
        (start, start - place(end, (-1).into(), len - 1))
    };
    // A step longer than any axis selects one position, and clamping it keeps the sum in range.
    let count = distance.ceil_div(step.saturating_abs().min(1 << 48)).maximum(Dim::ZERO);
    Span { axis, start, len: count, step }
}

fn slice<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let mut x = n.input(0)?;
    let starts = required(n.dims_or_attribute(1, 10, "starts")?, "starts")?;
    let ends = required(n.dims_or_attribute(2, 10, "ends")?, "ends")?;
    let named =
        n.ints_or_attribute(3, 10, "axes")?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = n.ints_or_attribute(4, 10, "steps")?.unwrap_or_else(|| vec![1; starts.len()]);
    let fits = [ends.len(), named.len(), steps.len()] == [starts.len(); 3];
    ensure!(
        fits && !steps.contains(&0),
        Model,
        "starts, ends, axes and steps must be equally many, and no step zero"
    );
    for (at, axis) in axes(&named, x.rank())?.into_iter().enumerate() {
        x = x.slice(span(axis, x.dim(axis), starts[at], ends[at], steps[at]));
    }
    Ok(x)
}

fn split<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let (x, parts) = (n.input(0)?, n.proto.output.len());
    let axis = n.axis(0, x.rank())?;
    ensure!(parts > 0, Model, "it has no output");
    let (total, stated) = (x.dim(axis), n.int("num_outputs", parts as i64)?);
    let given = if n.opset == 1 && n.optional(1).is_some() {
        Some(n.scope.dims_of(n.input(1)?.cast(whaam_ir::DType::I64))?)
    } else {
        n.dims_or_attribute(1, 13, "split")?
    };
    let lens = given.unwrap_or_else(|| {
        let len = total.ceil_div(parts as i64);
        (1..parts).map(|_| len).chain([total - len * (parts - 1)]).collect()
    });
    let sum = lens.iter().fold(Dim::ZERO, |sum, &len| sum + len);
    let fits = lens.len() == parts && stated == parts as i64 && !sum.contradicts(total);
    ensure!(fits, Model, "cannot split {total} into {parts} parts of {lens:?}");
    // Where the sizes are still open, this reshape checks their sum when they are known.
    let mut shape = x.shape();
    shape[axis] = sum;
    let (x, mut start) = (x.reshape(&shape), Dim::ZERO);
    let part = |len: Dim| {
        start = start + len;
        x.slice(Span::new(axis, start - len, len))
    };
    Ok(lens.into_iter().map(part).collect())
}

fn pad<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let mode = n.choice("mode", &["constant", "reflect", "edge", "wrap"])?;
    let (mut x, pads) = (
        n.input(0)?,
        required(
            n.dims_or_attribute(1, 11, if n.opset >= 2 { "pads" } else { "paddings" })?,
            "pads",
        )?,
    );
    let named =
        n.ints_or_attribute(3, 11, "axes")?.unwrap_or_else(|| (0..x.rank() as i64).collect());
    ensure!(
        pads.len() == 2 * named.len(),
        Model,
        "expected {} pads, found {}",
        2 * named.len(),
        pads.len()
    );
    let fill = match n.optional(2) {
        Some(fill) => fill.reshape(&[]),
        None => n.b.scalar(x.dtype(), n.float("value", 0.0)?),
    };
    for (at, axis) in axes(&named, x.rank())?.into_iter().enumerate() {
        let amounts = [pads[at], pads[at + named.len()]];
        x = match mode {
            "constant" => x.pad(axis, amounts, fill),
            _ => repeat_edges(
                x.pad(axis, amounts.map(|pad| pad.minimum(Dim::ZERO)), fill),
                axis,
                amounts.map(|pad| pad.maximum(Dim::ZERO)),
                mode,
            ),
        };
    }
    Ok(x)
}

fn repeat_edges<'b>(x: Val<'b>, axis: usize, [before, after]: [Dim; 2], mode: &str) -> Val<'b> {
    if [before, after] == [Dim::ZERO; 2] {
        return x;
    }
    let last = x.dim(axis) - 1;
    let positions = x.builder.iota(x.dim(axis) + before + after) - before;
    let sources = match mode {
        "edge" => positions.max(0.0).min(last),
        "wrap" => positions.modulo(last + 1),
        _ => ((positions + last).modulo((last * 2).maximum(Dim::ONE)) - last).abs(),
    };
    x.gather(axis, checked_indices(sources, last + 1))
}

fn center<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (mut x, lens) = (n.input(0)?, n.dims(1)?);
    let named = axes(&n.ints("axes")?.unwrap_or_else(|| (0..x.rank() as i64).collect()), x.rank())?;
    ensure!(
        named.len() == lens.len(),
        Model,
        "expected {} lengths, found {}",
        named.len(),
        lens.len()
    );
    for (axis, len) in named.into_iter().zip(lens) {
        let (added, half) =
            (len - x.dim(axis), |total: Dim| total.maximum(Dim::ZERO).floor_div(2.into()));
        let before = half(added) - half(added * -1);
        x = x.pad(axis, [before, added - before], 0.0);
    }
    Ok(x)
}

fn gather<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, indices) = (n.input(0)?, n.integers(1)?);
    let axis = n.axis(0, x.rank())?;
    // One constant index, as for a classifier's first token, is a view.
    Ok(
        match n
            .scope
            .constant_number(indices)
            .filter(|_| indices.rank() == 0)
            .map(|index| index as i64)
        {
            Some(index) => {
                x.layer(axis, if index < 0 { x.dim(axis) + index } else { index.into() })
            }
            None => x.gather(axis, checked_indices(indices, x.dim(axis))),
        },
    )
}

/// The data as a vector, and where each index along the node's axis points in that.
pub(super) fn elements<'b>(n: &Node<'_, 'b>) -> Result<whaam_ir::FlatIndex<'b>> {
    let (x, indices) = (n.input(0)?, n.integers(1)?);
    ensure!(
        indices.rank() == x.rank(),
        Model,
        "indices {} do not have the rank of {}",
        indices.ty(),
        x.ty()
    );
    let (along, shape) = (n.axis(0, x.rank())?, indices.shape());
    let index = |axis: usize| {
        checked_indices(
            if axis == along { indices } else { n.b.positions(&shape, axis) },
            x.dim(axis),
        )
    };
    Ok(x.indexed_by(&(0..x.rank()).map(index).collect::<Vec<_>>(), &shape))
}

/// The data with its indexed axes as one, and where each tuple of indices points on that.
pub(super) fn tuples<'b>(n: &Node<'_, 'b>, batch_axes: usize) -> Result<whaam_ir::FlatIndex<'b>> {
    let (x, indices) = (n.input(0)?, n.input_with_min_rank(1, 1).and(n.integers(1))?);
    let last = indices.last_axis();
    let depth = n.fixed(indices.dim(last), "the length of a tuple of indices")?;
    let fits = batch_axes <= last.min(x.rank()) && depth <= x.rank() - batch_axes;
    ensure!(fits, Model, "indices {} do not fit {}", indices.ty(), x.ty());
    let shape = &indices.shape()[..last];
    let components = (0..batch_axes)
        .map(|axis| n.b.positions(shape, axis))
        .chain((0..depth).map(|at| indices.layer(last, at)));
    Ok(x.indexed_by(
        &components
            .enumerate()
            .map(|(axis, index)| checked_indices(index, x.dim(axis)))
            .collect::<Vec<_>>(),
        shape,
    ))
}

/// An input with the length of each sequence in a batch, of which none may exceed `longest`.
pub(super) fn sequence_lengths<'b>(
    n: &Node<'_, 'b>,
    position: usize,
    longest: Dim,
) -> Result<Val<'b>> {
    let lens = n.integers(position)?.ravel();
    Ok(lens.provided(
        lens.is_within(longest + 1),
        "a sequence's length is negative or longer than its tensor",
    ))
}

/// Reverses the first `lens` steps of each sequence in `[steps, batch, ...]`.
pub(super) fn reverse_each<'b>(x: Val<'b>, lens: Val<'b>) -> Val<'b> {
    let shape = [x.dim(0), x.dim(1)];
    let (steps, lens) = (x.builder.positions(&shape, 0), lens.reshape(&shape[1..]));
    let whaam_ir::FlatIndex { rows, indices: flat } = x.indexed_by(
        &[steps.less(lens).select(lens - steps - 1.0, steps), x.builder.positions(&shape, 1)],
        &shape,
    );
    rows.gather(0, flat)
}
