//! Finds the slice assignment, such as `x[:, :, :n] = y`, that a ScatterND was exported from.
//!
//! PyTorch's TorchScript exporter lists the position of every element that is assigned. That list is
//! several times as large as the tensor, and hides the formula of an attention mask from the compiler.

use whaam_ir::{Dim, Op, Span, Val};

/// The span of `x` that the tuples `indices` cover, each position once and in order. They may leave
/// out positions along one axis only.
pub(super) fn assigned_span(x: Val<'_>, indices: Val<'_>) -> Option<Span> {
    let (Op::Concat(tuple_axis), coordinates) = indices.definition()? else { return None };
    let has_an_axis_for_each_coordinate =
        tuple_axis == indices.last_axis() && tuple_axis == coordinates.len();
    if !has_an_axis_for_each_coordinate || tuple_axis > x.rank() {
        return None;
    }

    let mut partial_spans = Vec::new();
    for (axis, &coordinate) in coordinates.iter().enumerate() {
        let positions = positions_along(coordinate, axis)?;
        let span = Span::new(axis, first_position(positions, x.dim(axis))?, indices.dim(axis));
        if span != Span::new(axis, 0, x.dim(axis)) {
            partial_spans.push(span);
        }
    }
    match partial_spans[..] {
        [] => Some(Span::new(0, 0, x.dim(0))),
        [span] => Some(span),
        _ => None,
    }
}

/// The values that `coordinate` has along `axis`, if it only repeats them along all others.
fn positions_along(coordinate: Val<'_>, axis: usize) -> Option<Val<'_>> {
    let grid_rank = coordinate.last_axis();
    let (Op::Reshape(_), operands) = coordinate.definition()? else { return None };
    let mut positions = operands[0];
    if coordinate.last_dim() != Dim::ONE || positions.shape() != coordinate.dims_before(grid_rank) {
        return None;
    }
    while let Some((Op::Broadcast(_), operands)) = positions.definition() {
        positions = operands[0];
    }

    let mut expected = vec![Dim::ONE; grid_rank];
    expected[axis] = coordinate.dim(axis);
    let (missing_axes, last_axes) = expected.split_at(grid_rank - positions.rank());
    let runs_along_axis =
        positions.shape() == last_axes && missing_axes.iter().all(|&len| len == Dim::ONE);
    runs_along_axis.then_some(positions)
}

/// The first of `positions`, if they count up by one and certainly stay below `len`.
fn first_position(positions: Val<'_>, len: Dim) -> Option<Dim> {
    match positions.definition()? {
        (Op::Reshape(_), operands) => first_position(operands[0], len),
        (Op::Iota(count), _) if count == len => Some(Dim::ZERO),
        (Op::Slice(span), operands) if span.step == 1 && positions.rank() == 1 => {
            Some(first_position(operands[0], len)? + span.start)
        }
        (Op::Const(tensor), _) => {
            let values = tensor.as_slice::<i64>().ok()?;
            let first = *values.first()?;
            let expected = (first..len.known()?).take(values.len());
            (first >= 0 && values.iter().copied().eq(expected)).then(|| first.into())
        }
        _ => None,
    }
}
