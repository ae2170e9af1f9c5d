//! Ops that choose elements by their values or their positions.

use std::collections::BTreeMap;

use whaam_ir::{DType, Dim, HostOp, Op, Reduction, Result, Tensor, TensorType, Val, element_count};

use super::text::keys;
use crate::import::node::{Node, checked_indices};

operators! { n:
    "TopK" 1 Exact => top_k(n)?;
    "Hardmax" 1 Zero => super::normalize::over_rows(n, |x| {
        x.builder.positions(&x.shape(), x.last_axis()).equal(x.apply(Op::ArgMax(x.last_axis()))).cast(x.dtype())
    })?;
    "OneHot" 9 Exact => one_hot(n)?;
    "Trilu" 14 Exact => triangle(n)?;
    "NonZero" 9 None => non_zero(n)?;
    "Compress" 9 Exact => {
        let (x, axis) = along_axis(n)?;
        x.gather(axis, checked_indices(true_positions(n, n.input(1)?.ravel())?, x.dim(axis)))
    };
    "Unique" 11 Exact Plain => unique(n)?;
}

fn top_k<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    // Results are always sorted, which is also a valid order for those that need not be.
    n.ignore(&["sorted"]);
    let (x, count) =
        (n.input(0)?, if n.opset >= 10 { n.dim(1)? } else { n.required_int("k")?.into() });
    let axis = n.axis(-1, x.rank())?;
    let indices = x.apply(Op::TopK { axis, count, largest: n.flag("largest", true)? });
    Ok(vec![x.take_along(axis, indices), indices])
}

fn one_hot<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (indices, values) = (n.input(0)?.cast(DType::I64), n.input(2)?.reshape(&[2.into()]));
    let (axis, depth) = (n.axis(-1, indices.rank() + 1)?, n.scope.length(n.input(1)?)?);
    let indices =
        if n.opset >= 11 { indices.less(0.0).select(indices + depth, indices) } else { indices }
            .unsqueeze(axis);
    Ok(indices
        .equal(n.b.iota(depth).along(axis, indices.rank()))
        .select(values.layer(0, 1), values.layer(0, 0)))
}

fn triangle<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, diagonal) = (
        n.input_with_min_rank(0, 2)?,
        n.optional(1).map_or_else(|| n.b.dim_value(Dim::ZERO), |k| k.reshape(&[])),
    );
    let above = n.b.positions(&x.shape(), x.rank() - 1) - n.b.positions(&x.shape(), x.rank() - 2);
    Ok(if n.flag("upper", true)? { above.at_least(diagonal) } else { above.at_most(diagonal) }
        .select(x, 0.0))
}

/// The ascending positions at which the vector `holds`.
pub(super) fn true_positions<'b>(n: &Node<'_, 'b>, holds: Val<'b>) -> Result<Val<'b>> {
    let ones = holds.cast(DType::I64);
    let blank = n.b.filled(DType::I64, &[n.scope.length(ones.sum(&[0]))?], 0.0);
    Ok(blank.scatter_add(0, ones.apply(Op::CumSum(0)) * ones - 1.0, n.b.iota(holds.dim(0))))
}

fn non_zero<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let holds = if x.dtype() == DType::String { !x.equal(0.0) } else { x.cast(DType::Bool) };
    let (flat, shape) = (true_positions(n, holds.ravel())?.unsqueeze(0), x.shape());
    let index = |axis: usize| {
        (flat / element_count(&shape[axis + 1..])).binary(whaam_ir::Binary::Rem, shape[axis])
    };
    Ok(if x.rank() == 0 {
        flat.narrow(0, 0, 0)
    } else {
        n.b.concat(&(0..x.rank()).map(index).collect::<Vec<_>>(), 0)
    })
}

/// The input and its axis. Without an axis, it is flattened.
fn along_axis<'b>(n: &Node<'_, 'b>) -> Result<(Val<'b>, usize)> {
    let x = n.input(0)?;
    Ok(if n.optional_int("axis")?.is_some() { (x, n.axis(0, x.rank())?) } else { (x.ravel(), 0) })
}

/// For each row, the number of its group of equal rows, in ascending order or in order of appearance.
fn groups(rows: &Tensor, is_sorted: bool) -> Result<Tensor> {
    let (keys, &[count, width]) = (keys(rows), rows.shape()) else {
        unreachable!("the input is a matrix")
    };
    let (row, mut numbers) = (|index: usize| &keys[index * width..][..width], BTreeMap::new());
    for index in 0..count {
        let next = numbers.len() as i128;
        numbers.entry(row(index)).or_insert(next);
    }
    numbers.values_mut().zip(0..).filter(|_| is_sorted).for_each(|(number, rank)| *number = rank);
    Tensor::from_integers(DType::I64, &[count], (0..count).map(|index| numbers[row(index)]))
}

fn unique<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let ((x, axis), is_sorted) = (along_axis(n)?, n.flag("sorted", true)?);
    let grouping = HostOp::new("Unique", TensorType::new(DType::I64, [x.dim(axis)]), move |rows| {
        groups(&rows[0], is_sorted)
    });
    let inverse = grouping.apply(n.b, &[x.move_axis(axis, 0).flatten(1)]);
    let count = n.scope.length(inverse.reduce(Reduction::Max, &[0]).max(-1.0) + 1.0)?;
    let first = n.b.op(
        Op::Scatter(Reduction::Min),
        &[n.b.dim_value(x.dim(axis)).broadcast(&[count]), inverse, n.b.iota(x.dim(axis))],
    );
    Ok(vec![
        x.gather(axis, first),
        first,
        inverse,
        first.zeros_like().scatter_add(0, inverse, n.b.full(&inverse.ty(), 1.0)),
    ])
}
