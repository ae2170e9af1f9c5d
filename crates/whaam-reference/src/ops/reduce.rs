//! Reductions and running sums.

use whaam_ir::{DType, Reduction, Result, Tensor};

use crate::index::{self, for_each};
use crate::number::Number;

/// The value that changes nothing, and the function.
fn monoid<T: Number>(reduction: Reduction, dtype: DType) -> (T, fn(T, T) -> T) {
    let (lowest, highest) = T::limits(dtype);
    match reduction {
        Reduction::Sum => (T::default(), T::add),
        Reduction::Product => (T::ONE, T::mul),
        Reduction::Max => (lowest, T::maximum),
        Reduction::Min => (highest, T::minimum),
    }
}

/// Combines all elements of `x` that a broadcast from `shape` would make equal.
pub(crate) fn reduce<T: Number>(x: &Tensor, reduction: Reduction, shape: &[usize]) -> Vec<T> {
    let (neutral, combine) = monoid::<T>(reduction, x.dtype());
    let (values, mut results) = (T::read(x), vec![neutral; index::count(shape)]);
    for_each(x.shape(), |from, index| {
        let result = &mut results[index::broadcast_offset(shape, index)];
        *result = combine(*result, values[from]);
    });
    results
}

/// NaN counts as the largest value, as in NumPy.
pub(crate) fn arg_max<T: Number>(x: &Tensor, axis: usize, shape: &[usize]) -> Result<Tensor> {
    let (values, mut results) = (T::read(x), Vec::new());
    for_each(shape, |_, index| {
        let at = |position| values[index::offset_with(x.shape(), index, axis, position)];
        let beats = |new: T, best: T| new > best || (new.is_nan() && !best.is_nan());
        let positions = 1..x.shape()[axis];
        let best = positions.fold(0, |best, new| if beats(at(new), at(best)) { new } else { best });
        results.push(best as i128);
    });
    Tensor::from_integers(DType::I64, shape, results)
}

pub(crate) fn cumulative_sum<T: Number>(x: &Tensor, axis: usize) -> Vec<T> {
    let mut sums = T::read(x);
    for_each(x.shape(), |offset, index| {
        if index[axis] > 0 {
            let previous = sums[index::offset_with(x.shape(), index, axis, index[axis] - 1)];
            sums[offset] += previous;
        }
    });
    sums
}

pub(crate) fn scatter<T: Number>(
    x: &Tensor,
    reduction: Reduction,
    indices: &Tensor,
    updates: &Tensor,
) -> Vec<T> {
    let (mut results, combine, width) =
        (T::read(x), monoid::<T>(reduction, x.dtype()).1, index::count(&x.shape()[1..]));
    for (row, index) in T::read(updates).chunks(width).zip(indices.integers()) {
        let target =
            usize::try_from(index).ok().and_then(|index| results.chunks_mut(width).nth(index));
        target
            .into_iter()
            .flatten()
            .zip(row)
            .for_each(|(result, &update)| *result = combine(*result, update));
    }
    results
}

pub(crate) fn top_k<T: Number>(
    x: &Tensor,
    axis: usize,
    largest: bool,
    shape: &[usize],
) -> Result<Tensor> {
    let (values, len, inner) = (T::read(x), x.shape()[axis], index::count(&shape[axis + 1..]));
    let mut results = vec![0; index::count(shape)];
    for row in 0..results.len() / shape[axis] {
        let (outer, column) = (row / inner, row % inner);
        let at = |position: usize| values[(outer * len + position) * inner + column];
        let mut order: Vec<_> = (0..len).collect();
        order.sort_by(|&a, &b| {
            let ascending =
                at(a).partial_cmp(&at(b)).unwrap_or(at(a).is_nan().cmp(&at(b).is_nan()));
            if largest { ascending.reverse() } else { ascending }
        });
        for (rank, &position) in order[..shape[axis]].iter().enumerate() {
            results[(outer * shape[axis] + rank) * inner + column] = position as i64;
        }
    }
    Tensor::new(&results, shape)
}
