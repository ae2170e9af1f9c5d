//! The type rules of ops that combine or rank the elements along an axis, or across replicas.

use super::{is_too_short, replace_axis};
use crate::{DType, Dim, Group, Result, TensorType, ensure};

pub(super) fn reduce(x: &TensorType, axes: &[usize]) -> Result<TensorType> {
    let are_ascending = axes.is_sorted_by(|earlier, later| earlier < later);
    ensure!(are_ascending, Model, "axes {axes:?} repeat or are unsorted");
    let mut result = x.clone();
    for &axis in axes {
        result = replace_axis(&result, axis, &[Dim::ONE])?;
    }
    Ok(result)
}

pub(super) fn arg_max(x: &TensorType, axis: usize) -> Result<TensorType> {
    let reduced = replace_axis(x, axis, &[Dim::ONE])?;
    ensure!(x.shape[axis] != Dim::ZERO, Model, "axis {axis} of {x} is empty");
    Ok(TensorType::new(DType::I64, reduced.shape))
}

pub(super) fn top_k(x: &TensorType, axis: usize, count: Dim) -> Result<TensorType> {
    let chosen = replace_axis(x, axis, &[count])?;
    let fits = !is_too_short(x.shape[axis], count);
    ensure!(fits, Model, "axis {axis} of {x} has no {count} elements");
    Ok(TensorType::new(DType::I64, chosen.shape))
}

pub(super) fn all_gather(x: &TensorType, group: Group) -> TensorType {
    let mut result = x.clone();
    result.shape.insert(0, group.size.into());
    result
}

pub(super) fn reduce_scatter(x: &TensorType, group: Group) -> Result<TensorType> {
    let fits = x.shape.first() == Some(&group.size.into());
    ensure!(fits, Model, "expected a part for each of {} replicas, found {x}", group.size);
    Ok(x.with_shape(&x.shape[1..]))
}
