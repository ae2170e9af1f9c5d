//! Ops that choose elements by their values or their positions, such as TopK, NonZero and Unique.
//!
//! For several of them the size of the result depends on the data. `Scope::length` then makes the run
//! stop to measure it, and the rest is gathers and scatters, through which gradients pass.

use std::collections::BTreeMap;

use whaam_ir::{
    Binary, DType, Dim, HostOp, Op, Reduction, Result, Tensor, TensorType, Val, element_count,
};

use super::normalize::over_rows;
use super::text::keys;
use crate::import::node::{Node, checked_indices};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "TopK" 1 Exact => top_k(n)?;
    "Hardmax" 1 Zero => over_rows(n, hardmax)?;
    "OneHot" 9 Exact => one_hot(n)?;
    "Trilu" 14 Exact => triangle(n)?;
    "NonZero" 9 None => non_zero(n)?;
    "Compress" 9 Exact => compress(n)?;
    "Unique" 11 Exact Plain => unique(n)?;
}

fn top_k<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    // Results are always sorted, which is also a valid order for those that need not be.
    n.ignore(&["sorted"]);
    let x = n.input(0)?;
    let count = if n.opset >= 10 { n.dim(1)? } else { n.required_int("k")?.into() };
    let axis = n.axis(-1, x.rank())?;
    let indices = x.apply(Op::TopK { axis, count, largest: n.flag("largest", true)? });
    Ok(vec![x.take_along(axis, indices), indices])
}

/// 1 at the first maximum of each row, and 0 elsewhere.
fn hardmax(rows: Val<'_>) -> Val<'_> {
    let last = rows.last_axis();
    let positions = rows.builder.positions(&rows.shape(), last);
    positions.equal(rows.apply(Op::ArgMax(last))).cast(rows.dtype())
}

fn one_hot<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let mut indices = n.input(0)?.cast(DType::I64);
    let off_and_on = n.input(2)?.reshape(&[2.into()]);
    let axis = n.axis(-1, indices.rank() + 1)?;
    let depth = n.scope.length(n.input(1)?)?;
    // Before opset 11 a negative index is simply out of range, and switches nothing on.
    if n.opset >= 11 {
        indices = indices.less(0.0).select(indices + depth, indices);
    }
    let indices = indices.unsqueeze(axis);
    let is_on = indices.equal(n.b.iota(depth).along(axis, indices.rank()));
    Ok(is_on.select(off_and_on.layer(0, 1), off_and_on.layer(0, 0)))
}

/// Keeps the upper or the lower triangle of each matrix, up to a given diagonal.
fn triangle<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input_with_min_rank(0, 2)?;
    let limit = match n.optional(1) {
        Some(limit) => limit.reshape(&[]),
        None => n.b.dim_value(Dim::ZERO),
    };
    let columns = n.b.positions(&x.shape(), x.axis_from_end(1));
    let rows = n.b.positions(&x.shape(), x.axis_from_end(2));
    let diagonals = columns - rows;
    let is_kept =
        if n.flag("upper", true)? { diagonals.at_least(limit) } else { diagonals.at_most(limit) };
    Ok(is_kept.select(x, 0.0))
}

/// The ascending positions at which the vector `mask` holds.
pub(super) fn true_positions<'b>(n: &Node<'_, 'b>, mask: Val<'b>) -> Result<Val<'b>> {
    let ones = mask.cast(DType::I64);
    let count = n.scope.length(ones.sum(&[0]))?;
    let zeros = n.b.filled(DType::I64, &[count], 0.0);
    // The running count says where each position goes. The others go to -1, which a scatter drops.
    let destinations = ones.apply(Op::CumSum(0)) * ones - 1.0;
    Ok(zeros.scatter_add(0, destinations, n.b.iota(mask.dim(0))))
}

/// The coordinates of the elements that are not zero, with a row for each axis.
fn non_zero<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    // The zero of strings is the empty one.
    let mask = if x.dtype() == DType::String { !x.equal(0.0) } else { x.cast(DType::Bool) };
    let positions = true_positions(n, mask.ravel())?.unsqueeze(0);
    if x.rank() == 0 {
        return Ok(positions.narrow(0, 0, 0));
    }
    let mut coordinates = Vec::new();
    for axis in 0..x.rank() {
        let stride = element_count(&x.dims_from(axis + 1));
        coordinates.push((positions / stride).binary(Binary::Rem, x.dim(axis)));
    }
    Ok(n.b.concat(&coordinates, 0))
}

/// The input of an op that works along its `axis` or, if it has none, on the flattened input.
struct AlongAxis<'b> {
    x: Val<'b>,
    axis: usize,
}

impl<'b> AlongAxis<'b> {
    fn of(n: &Node<'_, 'b>) -> Result<Self> {
        let x = n.input(0)?;
        Ok(match n.optional_int("axis")? {
            Some(_) => Self { x, axis: n.axis(0, x.rank())? },
            None => Self { x: x.ravel(), axis: 0 },
        })
    }
}

fn compress<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let AlongAxis { x, axis } = AlongAxis::of(n)?;
    let kept = true_positions(n, n.input(1)?.ravel())?;
    Ok(x.gather(axis, checked_indices(kept, x.dim(axis))))
}

/// Gives the distinct layers, where each first occurs, the group of each layer of the input, and the
/// size of each group. Only the grouping runs on the host, and the rest follows from it.
fn unique<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let AlongAxis { x, axis } = AlongAxis::of(n)?;
    let is_sorted = n.flag("sorted", true)?;
    let len = x.dim(axis);
    let grouping = HostOp::new("Unique", TensorType::new(DType::I64, [len]), move |inputs| {
        group_equal_rows(&inputs[0], is_sorted)
    });
    let groups = grouping.apply(n.b, &[x.move_axis(axis, 0).flatten(1)]);

    let group_count = n.scope.length(groups.reduce(Reduction::Max, &[0]).max(-1.0) + 1.0)?;
    let past_the_end = n.b.dim_value(len).broadcast(&[group_count]);
    let firsts = n.b.op(Op::Scatter(Reduction::Min), &[past_the_end, groups, n.b.iota(len)]);
    let distinct = x.gather(axis, firsts);
    let sizes = firsts.zeros_like().scatter_add(0, groups, n.b.full(&groups.ty(), 1.0));
    Ok(vec![distinct, firsts, groups, sizes])
}

/// For each row of a matrix, the number of its group of equal rows. Groups are numbered in ascending
/// order if it `is_sorted`, and otherwise in order of appearance.
fn group_equal_rows(matrix: &Tensor, is_sorted: bool) -> Result<Tensor> {
    let &[count, width] = matrix.shape() else { unreachable!("the input is a matrix") };
    let keys = keys(matrix);
    let row = |index: usize| &keys[index * width..][..width];

    let mut groups = BTreeMap::new();
    for index in 0..count {
        let next = groups.len() as i128;
        groups.entry(row(index)).or_insert(next);
    }
    if is_sorted {
        for (rank, group) in groups.values_mut().enumerate() {
            *group = rank as i128;
        }
    }
    Tensor::from_integers(DType::I64, &[count], (0..count).map(|index| groups[row(index)]))
}
