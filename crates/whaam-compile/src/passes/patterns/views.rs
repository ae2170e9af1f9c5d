//! Rewrites of reshapes, transposes and broadcasts.

use std::cmp::Ordering;

use whaam_ir::{Dim, IndexKind, MatMulAxis, Op, Shape, Span, Val, broadcast_shapes, element_count};

use super::Site;

/// What `x` is a broadcast of.
pub(super) fn unbroadcast(x: Val<'_>) -> Option<Val<'_>> {
    match x.definition()? {
        (Op::Broadcast(_), operands) => Some(operands[0]),
        _ => None,
    }
}

/// Whether `x` is one row, repeated.
pub(super) fn repeats_a_row(x: Val<'_>) -> bool {
    let is_row = |row: Val<'_>| element_count(&row.shape()[..row.last_axis()]) == Dim::ONE;
    unbroadcast(x).is_some_and(is_row)
}

/// Two views of one kind are one view.
pub(super) fn merge<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let (inner, operands) = site.inputs.first().filter(|_| site.op.is_view())?.definition()?;
    match (site.op, inner) {
        (Op::Reshape(shape), Op::Reshape(_)) => Some(operands[0].reshape(shape)),
        (Op::Broadcast(shape), Op::Broadcast(_)) => Some(operands[0].broadcast(shape)),
        (Op::Permute(outer), Op::Permute(inner)) => {
            Some(operands[0].permute(&outer.iter().map(|&axis| inner[axis]).collect::<Vec<_>>()))
        }
        (Op::Reshape(shape), Op::Broadcast(from)) => {
            let keeps_rows = repeats_a_row(site.inputs[0]) && from.last() == shape.last();
            let row = operands[0];
            keeps_rows.then(|| row.reshape(&[row.dim(row.last_axis())]).broadcast(shape))
        }
        (&Op::Slice(span), Op::Broadcast(mut shape)) => {
            let own = (span.axis + operands[0].rank())
                .checked_sub(shape.len())
                .filter(|&own| operands[0].dim(own) != Dim::ONE);
            let source = match own {
                Some(axis) if operands[0].dim(axis) == shape[span.axis] => {
                    operands[0].slice(Span { axis, ..span })
                }
                // Unless it is certainly inside, the slice stays, to be checked when sizes are known.
                None if shape[span.axis].less(span.start + span.len) == Dim::ZERO
                    || span == Span::new(span.axis, 0, 1) =>
                {
                    operands[0]
                }
                _ => return None,
            };
            shape[span.axis] = span.len;
            Some(source.broadcast(&shape))
        }
        (Op::Reshape(shape), Op::Permute(axes)) => {
            transpose_between_reshapes(shape, &axes, operands[0])
        }
        _ => None,
    }
}

/// PyTorch transposes the last two axes by merging the batch axes first and splitting them after.
fn transpose_between_reshapes<'b>(
    shape: &[Dim],
    axes: &[usize],
    merged: Val<'b>,
) -> Option<Val<'b>> {
    let (Op::Reshape(inner), operands) = merged.definition()? else { return None };
    let (source, mut expected) = (operands[0], operands[0].shape());
    let rows = expected.len().checked_sub(2)?;
    let keeps_matrices = axes == [0, 2, 1] && inner[1..] == expected[rows..];
    expected.swap(rows, rows + 1);
    (keeps_matrices && expected == shape).then(|| source.transpose())
}

/// An elementwise op on broadcasts is the broadcast of a smaller op.
pub(super) fn delay_broadcast<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let full = site.inputs.first().filter(|_| site.op.is_elementwise())?.shape();
    let sources: Vec<_> = site.inputs.iter().map(|&x| unbroadcast(x)).collect::<Option<_>>()?;
    let joint =
        sources.iter().try_fold(Shape::new(), |s, x| broadcast_shapes(&s, &x.shape())).ok()?;
    let smaller = joint.len() < full.len()
        || joint.iter().zip(&full).any(|(&part, &whole)| part == Dim::ONE && whole != Dim::ONE);
    smaller.then(|| {
        let operands: Vec<_> = sources.iter().map(|x| x.broadcast(&joint)).collect();
        site.b.op(site.op.clone(), &operands).broadcast(&full)
    })
}

/// A product can come out transposed, or with its rows regrouped, at no cost. What follows it then
/// meets it directly, and a weight's gradient comes out in the weight's own layout.
pub(super) fn absorb_into_matmul<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let (Op::Permute(_) | Op::Reshape(_), &[x]) = (site.op, site.inputs) else { return None };
    let product = |x: Val<'b>| match site.sole_definition(x)? {
        (Op::MatMul(split), operands) if operands.len() == 2 => {
            Some((operands[0], operands[1], split))
        }
        _ => None,
    };
    let regroup = |(a, b, split): (Val<'b>, Val<'b>, _), shape: &[Dim]| {
        let (&columns, rows) = shape.split_last()?;
        let keeps_rows = !rows.is_empty() && b.rank() == 2 && columns == b.dim(1);
        keeps_rows.then(|| a.reshape(&[rows, &[b.dim(0)]].concat()).split_matmul(b, split))
    };
    match (site.op, site.sole_definition(x)?) {
        (Op::Permute(axes), _) => {
            let (a, b, split) = product(x)?;
            let split = split.map(|split| split.swapping(MatMulAxis::Rows, MatMulAxis::Columns));
            let rows = axes.len() - 2;
            let swaps = axes.iter().copied().eq((0..rows).chain([rows + 1, rows]));
            (swaps && a.rank() == b.rank())
                .then(|| b.transpose().split_matmul(a.transpose(), split))
        }
        (Op::Reshape(shape), (sum @ Op::Binary(whaam_ir::Binary::Add), terms))
            if repeats_a_row(terms[1]) =>
        {
            Some(site.b.op(sum, &[regroup(product(terms[0])?, shape)?, terms[1].reshape(shape)]))
        }
        (Op::Reshape(shape), _) => regroup(product(x)?, shape),
        _ => None,
    }
}

/// A lookup in a transposed table is a lookup in the table itself. Its gradient then has the table's
/// own shape, and can share a buffer with that of a product.
pub(super) fn gather_from_source<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let (&Op::Gather(axis), &[table, indices]) = (site.op, site.inputs) else { return None };
    let (Op::Permute(axes), operands) = table.definition()? else { return None };
    let (source_axis, added) = (axes[axis], indices.rank());
    let positions = |&own: &usize| match own.cmp(&source_axis) {
        Ordering::Less => own..own + 1,
        Ordering::Equal => own..own + added,
        Ordering::Greater => own + added - 1..own + added,
    };
    Some(
        operands[0]
            .gather(source_axis, indices)
            .permute(&axes.iter().flat_map(positions).collect::<Vec<_>>()),
    )
}

/// A lookup of one constant position is a slice, which is free and shows that the rest is dead.
pub(super) fn gather_as_slice<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let (&Op::Gather(axis), &[x, checked]) = (site.op, site.inputs) else { return None };
    let len = x.dim(axis);
    let [index] = checked.operands_of(Op::CheckIndex { len, kind: IndexKind::Position })?;
    let (Op::Const(index), _) = index.definition()? else { return None };
    let index = index.as_slice::<i64>().ok().filter(|values| values.len() == 1)?[0];
    // Where it might be out of range, only the lookup gives the right error.
    let is_inside = len.known().map_or(matches!(index, 0 | -1), |len| (-len..len).contains(&index));
    let shape = [&x.shape()[..axis], &checked.shape(), &x.shape()[axis + 1..]].concat();
    is_inside.then(|| {
        x.slice(Span::new(axis, if index < 0 { len + index } else { index.into() }, 1))
            .reshape(&shape)
    })
}
