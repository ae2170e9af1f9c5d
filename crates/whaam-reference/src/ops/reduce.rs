//! Ops that combine or rank the elements along an axis: reductions, running sums, ArgMax and TopK.

use std::cmp::Ordering;

use whaam_ir::{DType, Reduction, Result, Tensor};

use crate::index::{self, element_count, for_each_index};
use crate::number::Number;

/// The result of reducing no elements of type `dtype`.
fn identity<T: Number>(reduction: Reduction, dtype: DType) -> T {
    match reduction {
        Reduction::Sum => T::ZERO,
        Reduction::Product => T::ONE,
        Reduction::Max => T::lowest(dtype),
        Reduction::Min => T::highest(dtype),
    }
}

fn combine<T: Number>(reduction: Reduction, so_far: T, next: T) -> T {
    match reduction {
        Reduction::Sum => so_far + next,
        Reduction::Product => so_far * next,
        Reduction::Max => so_far.maximum(next),
        Reduction::Min => so_far.minimum(next),
    }
}

/// The order of numbers, in which NaN is the largest, as it is in NumPy.
fn compare<T: Number>(left: T, right: T) -> Ordering {
    left.partial_cmp(&right).unwrap_or_else(|| left.is_nan().cmp(&right.is_nan()))
}

/// Combines all elements of `x` that a broadcast from `shape` would make equal.
pub(super) fn reduce<T: Number>(x: &Tensor, reduction: Reduction, shape: &[usize]) -> Vec<T> {
    let values = T::read(x);
    let mut results = vec![identity(reduction, x.dtype()); element_count(shape)];
    for_each_index(x.shape(), |offset, index| {
        let result = &mut results[index::broadcast_offset(shape, index)];
        *result = combine(reduction, *result, values[offset]);
    });
    results
}

pub(super) fn cumulative_sum<T: Number>(x: &Tensor, axis: usize) -> Vec<T> {
    let mut sums = T::read(x);
    for_each_index(x.shape(), |offset, index| {
        if index[axis] > 0 {
            let previous = sums[index::offset_with(x.shape(), index, axis, index[axis] - 1)];
            sums[offset] += previous;
        }
    });
    sums
}

/// Combines each row of `updates` into the row of `x` that its index names, if there is one.
pub(super) fn scatter<T: Number>(
    x: &Tensor,
    reduction: Reduction,
    indices: &Tensor,
    updates: &Tensor,
) -> Vec<T> {
    let rows = x.shape()[0] as i128;
    let width = element_count(&x.shape()[1..]);
    let mut results = T::read(x);
    for (update_row, row) in T::read(updates).chunks(width).zip(indices.integers()) {
        if !(0..rows).contains(&row) {
            continue;
        }
        for (result, &update) in results[row as usize * width..].iter_mut().zip(update_row) {
            *result = combine(reduction, *result, update);
        }
    }
    results
}

pub(super) fn arg_max<T: Number>(x: &Tensor, axis: usize, shape: &[usize]) -> Result<Tensor> {
    let values = T::read(x);
    let mut results = Vec::new();
    for_each_index(shape, |_, index| {
        let value_at = |position| values[index::offset_with(x.shape(), index, axis, position)];
        let mut best = 0;
        for position in 1..x.shape()[axis] {
            if compare(value_at(position), value_at(best)).is_gt() {
                best = position;
            }
        }
        results.push(best as i64);
    });
    Tensor::new(&results, shape)
}

pub(super) fn top_k<T: Number>(
    x: &Tensor,
    axis: usize,
    largest: bool,
    shape: &[usize],
) -> Result<Tensor> {
    let values = T::read(x);
    let len = x.shape()[axis];
    let count = shape[axis];
    // The tensors are seen as `[outer, len, inner]` and `[outer, count, inner]`.
    let inner_len = element_count(&shape[axis + 1..]);
    let mut results = vec![0; element_count(shape)];
    for outer in 0..element_count(&shape[..axis]) {
        for inner in 0..inner_len {
            let value_at = |position| values[(outer * len + position) * inner_len + inner];
            let order = sorted_positions(len, &|left, right| {
                let ascending = compare(value_at(left), value_at(right));
                if largest { ascending.reverse() } else { ascending }
            });
            for (rank, &position) in order[..count].iter().enumerate() {
                results[(outer * count + rank) * inner_len + inner] = position as i64;
            }
        }
    }
    Tensor::new(&results, shape)
}

/// The sort is stable, so of equal elements the earlier one comes first.
fn sorted_positions(len: usize, compare: &dyn Fn(usize, usize) -> Ordering) -> Vec<usize> {
    let mut positions = Vec::from_iter(0..len);
    positions.sort_by(|&left, &right| compare(left, right));
    positions
}
