//! Reductions and running sums.

use whaam_ir::{DType, Reduction, Result, Tensor};

use crate::index::{self, for_each};
use crate::number::Number;

/// Combines all elements of `x` that a broadcast from `shape` would make equal.
pub(crate) fn reduce<T: Number>(x: &Tensor, reduction: Reduction, shape: &[usize]) -> Vec<T> {
    let (lowest, highest) = T::limits(x.dtype());
    let (neutral, combine): (T, fn(T, T) -> T) = match reduction {
        Reduction::Sum => (T::default(), T::add),
        Reduction::Product => (T::ONE, T::mul),
        Reduction::Max => (lowest, T::maximum),
        Reduction::Min => (highest, T::minimum),
    };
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
