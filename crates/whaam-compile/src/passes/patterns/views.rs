//! Patterns that merge and move views: reshapes, transposes, broadcasts and slices.
//!
//! A view needs no kernel, so removing one saves little in itself. But a view between two nodes
//! hides them from other patterns and from fusion, and a reshape of a transpose may need a copy.

use std::cmp::Ordering;

use whaam_ir::{Binary, Dim, IndexKind, MatMulAxis, Op, Shape, Span, Split, Val, broadcast_shapes};

use super::Site;
use super::matching::{broadcast_source, repeats_a_row};

/// The pattern `merge-views`, which simplifies a view of a view.
pub(super) fn merge<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    if !site.op.is_view() {
        return None;
    }
    let input = site.inputs[0];
    let (inner_op, operands) = input.definition()?;
    let source = *operands.first()?;

    match (site.op, inner_op) {
        (Op::Reshape(shape), Op::Reshape(_)) => Some(source.reshape(shape)),
        (Op::Broadcast(shape), Op::Broadcast(_)) => Some(source.broadcast(shape)),
        (Op::Permute(outer), Op::Permute(inner)) => {
            let combined: Vec<_> = outer.iter().map(|&axis| inner[axis]).collect();
            Some(source.permute(&combined))
        }
        // One row, repeated, can be repeated into any shape with rows of the same length.
        (Op::Reshape(shape), Op::Broadcast(inner_shape))
            if repeats_a_row(input) && inner_shape.last() == shape.last() =>
        {
            Some(source.reshape(&[source.dim(source.last_axis())]).broadcast(shape))
        }
        (&Op::Slice(span), Op::Broadcast(shape)) => slice_before_broadcast(source, shape, span),
        (Op::Reshape(shape), Op::Permute(axes)) => transpose_between_reshapes(source, &axes, shape),
        _ => None,
    }
}

/// The `span` of a broadcast of `source` to `shape`, as a broadcast of a slice.
fn slice_before_broadcast(source: Val<'_>, mut shape: Shape, span: Span) -> Option<Val<'_>> {
    let full_len = shape[span.axis];
    let source_axis = (span.axis + source.rank()).checked_sub(shape.len());

    let sliced = if let Some(axis) = source_axis
        && source.dim(axis) != Dim::ONE
    {
        // Another symbol may turn out to be 1 or the full length.
        if source.dim(axis) != full_len {
            return None;
        }
        source.slice(Span { axis, ..span })
    } else {
        // The source repeats along the axis, so every slice looks alike. But unless it certainly
        // lies inside, the slice stays, to be checked when sizes are known.
        let is_inside = full_len.less(span.start + span.len) == Dim::ZERO;
        if !is_inside && span != Span::new(span.axis, 0, 1) {
            return None;
        }
        source
    };

    shape[span.axis] = span.len;
    Some(sliced.broadcast(&shape))
}

/// One transpose for `Reshape[shape](Permute[axes](merged))`, where `merged` is a reshape too.
///
/// PyTorch transposes the last two axes by merging the batch axes first and splitting them after.
fn transpose_between_reshapes<'b>(
    merged: Val<'b>,
    axes: &[usize],
    shape: &[Dim],
) -> Option<Val<'b>> {
    let (Op::Reshape(merged_shape), operands) = merged.definition()? else { return None };
    let row_axis = shape.len().checked_sub(2)?;
    let mut untransposed = shape.to_vec();
    untransposed.swap(row_axis, row_axis + 1);
    if axes != [0, 2, 1] || merged_shape[1..] != untransposed[row_axis..] {
        return None;
    }
    // This reshape does nothing, unless `merged` has absorbed an earlier one.
    Some(operands[0].reshape(&untransposed).transpose())
}

/// The pattern `delay-broadcasts`: an elementwise op on broadcasts becomes the broadcast of a
/// smaller op, as in `Sqrt(Broadcast(v))` to `Broadcast(Sqrt(v))`.
pub(super) fn delay_broadcast<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    if !site.op.is_elementwise() {
        return None;
    }
    let full_shape = site.inputs.first()?.shape();

    let mut sources = Vec::new();
    let mut joint_shape = Shape::new();
    for &input in site.inputs {
        let source = broadcast_source(input)?;
        joint_shape = broadcast_shapes(&joint_shape, &source.shape()).ok()?;
        sources.push(source);
    }

    // Without a certain gain, the rewrite would match its own result for ever.
    let mut axes = joint_shape.iter().zip(&full_shape);
    let is_smaller = joint_shape.len() < full_shape.len()
        || axes.any(|(&joint, &full)| joint == Dim::ONE && full != Dim::ONE);
    if !is_smaller {
        return None;
    }
    let operands: Vec<_> = sources.iter().map(|source| source.broadcast(&joint_shape)).collect();
    Some(site.builder.op(site.op.clone(), &operands).broadcast(&full_shape))
}

/// The pattern `absorb-matmul-views`, which moves a transpose or a reshape of a matmul's result to
/// its operands.
///
/// What follows the matmul then meets it directly, and can become its epilogue. A weight's gradient
/// comes out in the weight's own layout.
pub(super) fn absorb_into_matmul<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    match (site.op, site.inputs) {
        (Op::Permute(axes), &[input]) => MatMul::defining(site, input)?.transposed(axes),
        (Op::Reshape(shape), &[input]) => {
            // A bias may stand between the two.
            if let (Op::Binary(Binary::Add), terms) = site.sole_definition(input)?
                && repeats_a_row(terms[1])
            {
                let result = MatMul::defining(site, terms[0])?.reshaped(shape)?;
                return Some(site.builder.op(Binary::Add, &[result, terms[1].reshape(shape)]));
            }
            MatMul::defining(site, input)?.reshaped(shape)
        }
        _ => None,
    }
}

/// A matmul without an addend, whose result is read once.
struct MatMul<'b> {
    left: Val<'b>,
    right: Val<'b>,
    split: Option<Split>,
}

impl<'b> MatMul<'b> {
    fn defining(site: &Site<'_, 'b>, value: Val<'b>) -> Option<Self> {
        let (Op::MatMul(split), operands) = site.sole_definition(value)? else { return None };
        let &[left, right] = &operands[..] else { return None };
        Some(Self { left, right, split })
    }

    /// `(left · right)ᵀ` as `rightᵀ · leftᵀ`, if `axes` swaps just the last two.
    fn transposed(self, axes: &[usize]) -> Option<Val<'b>> {
        let row_axis = axes.len() - 2;
        let transposition = (0..row_axis).chain([row_axis + 1, row_axis]);
        if !axes.iter().copied().eq(transposition) || self.left.rank() != self.right.rank() {
            return None;
        }
        let split = self.split.map(|split| split.swapping(MatMulAxis::Rows, MatMulAxis::Columns));
        Some(self.right.transpose().split_matmul(self.left.transpose(), split))
    }

    /// The result under `shape`, if that only regroups the rows and the right operand is shared.
    fn reshaped(self, shape: &[Dim]) -> Option<Val<'b>> {
        let (&columns, row_axes) = shape.split_last()?;
        if row_axes.is_empty() || self.right.rank() != 2 || columns != self.right.dim(1) {
            return None;
        }
        let left_shape = [row_axes, &[self.right.dim(0)]].concat();
        Some(self.left.reshape(&left_shape).split_matmul(self.right, self.split))
    }
}

/// The pattern `tied-gather`: a lookup in a transposed table becomes a lookup in the table itself.
///
/// Its gradient then has the table's own shape, and can share a buffer with that of a matmul.
pub(super) fn gather_from_source<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let &Op::Gather(axis) = site.op else { return None };
    let &[table, indices] = site.inputs else { return None };
    let (Op::Permute(axes), operands) = table.definition()? else { return None };
    let indexed_axis = axes[axis];

    // In the result the indices' axes stand in for the indexed one, which shifts those after it.
    let index_rank = indices.rank();
    let mut result_axes = Vec::new();
    for from in axes {
        match from.cmp(&indexed_axis) {
            Ordering::Less => result_axes.push(from),
            Ordering::Equal => result_axes.extend(from..from + index_rank),
            Ordering::Greater => result_axes.push(from + index_rank - 1),
        }
    }
    Some(operands[0].gather(indexed_axis, indices).permute(&result_axes))
}

/// The pattern `gather-as-slice`: a lookup of one constant position becomes a slice, which is free
/// and shows `dead-rows` that the other positions are not needed.
pub(super) fn gather_as_slice<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let &Op::Gather(axis) = site.op else { return None };
    let &[table, indices] = site.inputs else { return None };
    let len = table.dim(axis);
    let [unchecked] = indices.operands_of(Op::CheckIndex { len, kind: IndexKind::Position })?;
    let (Op::Const(constant), _) = unchecked.definition()? else { return None };
    let &[index] = constant.as_slice::<i64>().ok()? else { return None };

    // Where it might be out of range, only the lookup gives the right error.
    let is_inside = match len.known() {
        Some(len) => (-len..len).contains(&index),
        None => matches!(index, 0 | -1),
    };
    if !is_inside {
        return None;
    }

    let start = if index < 0 { len + index } else { index.into() };
    let table_shape = table.shape();
    let shape = [&table_shape[..axis], &indices.shape(), &table_shape[axis + 1..]].concat();
    Some(table.slice(Span::new(axis, start, 1)).reshape(&shape))
}
