//! Slices, pads and gathers.

use whaam_ir::{
    Combine, DType, Dim, IndexKind, Op, Result, Span, TensorType, Val, bail, element_count, ensure,
};

use crate::node::{Node, axes, axis, required};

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

pub(super) fn slice<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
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

pub(super) fn split<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let (x, parts) = (n.input(0)?, n.proto.output.len());
    let axis = axis(n.int("axis", 0)?, x.rank())?;
    let (total, stated) = (x.dim(axis), n.int("num_outputs", parts as i64)?);
    let lens = n.dims_or_attribute(1, 13, "split")?.unwrap_or_else(|| {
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

pub(super) fn pad<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    n.choice("mode", &["constant"])?;
    let (mut x, pads) = (n.input(0)?, required(n.dims_or_attribute(1, 11, "pads")?, "pads")?);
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
        let (before, after) = (pads[at], pads[at + named.len()]);
        let [cut_before, cut_after] = [before, after].map(|pad| (pad * -1).maximum(Dim::ZERO));
        let mut shape = x.shape();
        shape[axis] = shape[axis] + before + after;
        x = x.slice(Span::new(
            axis,
            cut_before,
            (x.dim(axis) - cut_before - cut_after).maximum(Dim::ZERO),
        ));
        if shape != x.shape() {
            let window = Span::new(axis, before.maximum(Dim::ZERO), x.dim(axis));
            x = fill.broadcast(&shape).update_slice(window, Combine::Replace, x);
        }
    }
    Ok(x)
}

fn checked(indices: Val<'_>, len: Dim) -> Result<Val<'_>> {
    ensure!(
        indices.dtype().is_integer(),
        Model,
        "expected integer indices, found {}",
        indices.ty()
    );
    Ok(indices.cast(DType::I64).apply(Op::CheckIndex { len, kind: IndexKind::Position }))
}

pub(super) fn gather<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, indices) = (n.input(0)?, n.input(1)?);
    let axis = axis(n.int("axis", 0)?, x.rank())?;
    // One constant index, as for a classifier's first token, is a view.
    let constant =
        n.number(indices).filter(|_| indices.rank() == 0 && indices.dtype().is_integer());
    Ok(match constant.map(|index| index as i64) {
        Some(index) => {
            let start = if index < 0 { x.dim(axis) + index } else { index.into() };
            x.slice(Span::new(axis, start, 1)).squeeze(&[axis])
        }
        None => x.gather(axis, checked(indices, x.dim(axis))?),
    })
}

/// Gathers with one index tensor for each leading axis of `x`. They broadcast against each other.
fn gather_at<'b>(x: Val<'b>, indices: &[Val<'b>], shape: &[Dim]) -> Result<Val<'b>> {
    let mut flat = x.builder.full(&TensorType::new(DType::I64, shape), 0.0);
    for (axis, &index) in indices.iter().enumerate() {
        flat = flat * x.dim(axis) + checked(index, x.dim(axis))?;
    }
    let axes = x.shape();
    let (indexed, rest) = axes.split_at(indices.len());
    Ok(x.reshape(&[&[element_count(indexed)], rest].concat()).gather(0, flat))
}

pub(super) fn gather_elements<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, indices) = (n.input(0)?, n.input(1)?);
    ensure!(
        indices.rank() == x.rank(),
        Model,
        "indices {} do not have the rank of {}",
        indices.ty(),
        x.ty()
    );
    let (along, shape) = (axis(n.int("axis", 0)?, x.rank())?, indices.shape());
    let index = |axis: usize| if axis == along { indices } else { n.b.positions(&shape, axis) };
    gather_at(x, &(0..x.rank()).map(index).collect::<Vec<_>>(), &shape)
}

pub(super) fn gather_nd<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, indices) = (n.input(0)?, n.input_of_rank(1, 1)?);
    let (last, batch_axes) = (indices.last_axis(), n.int("batch_dims", 0)? as usize);
    let Some(depth) = indices.dim(last).size() else {
        bail!(Unsupported, "the last axis of the indices must have a fixed length");
    };
    let fits = batch_axes <= last
        && depth <= x.rank().saturating_sub(batch_axes)
        && batch_axes <= x.rank();
    ensure!(fits, Model, "indices {} do not fit {}", indices.ty(), x.ty());
    let shape = &indices.shape()[..last];
    let batches = (0..batch_axes).map(|axis| n.b.positions(shape, axis));
    let components = (0..depth).map(|at| indices.slice(Span::new(last, at, 1)).squeeze(&[last]));
    gather_at(x, &batches.chain(components).collect::<Vec<_>>(), shape)
}
