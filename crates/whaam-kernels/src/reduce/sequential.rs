//! Scalar kernels along the middle axis of `[outer, len, inner]`, for floats and integers alike.

use crate::movement::gather::position;
use crate::parallel::TASK_ELEMENTS;
use crate::{AxisSplit, Workers};

/// Combines each run along the axis into one element.
pub fn fold<T: Copy + Send + Sync>(
    workers: &mut Workers<'_>,
    AxisSplit { len, inner, .. }: AxisSplit,
    combine: fn(T, T) -> T,
    x: &[T],
    out: &mut [T],
) {
    workers.for_rows(out, inner, |outer, out| {
        let mut layers = x[outer * len * inner..][..len * inner].chunks_exact(inner);
        layers.next().into_iter().for_each(|first| out.copy_from_slice(first));
        layers.for_each(|layer| {
            out.iter_mut().zip(layer).for_each(|(out, &x)| *out = combine(*out, x))
        });
    });
}

/// Replaces each element by the combination of all up to it.
pub fn scan<T: Copy + Send>(
    workers: &mut Workers<'_>,
    AxisSplit { len, inner, .. }: AxisSplit,
    combine: fn(T, T) -> T,
    values: &mut [T],
) {
    workers.for_rows(values, len * inner, |_, run| {
        (inner..run.len()).for_each(|at| run[at] = combine(run[at - inner], run[at]))
    });
}

/// Combines each row of `updates` into the indexed row of `out`, in order. Indices outside are skipped.
pub fn scatter<T: Copy + Send + Sync>(
    workers: &mut Workers<'_>,
    AxisSplit { len, inner, .. }: AxisSplit,
    combine: fn(T, T) -> T,
    indices: &[i64],
    updates: &[T],
    out: &mut [T],
) {
    workers.for_rows(out, len * inner, |outer, out| {
        for (&index, row) in
            indices.iter().zip(updates[outer * indices.len() * inner..].chunks_exact(inner))
        {
            if let Some(position) = position(index, len) {
                out[position * inner..]
                    .iter_mut()
                    .zip(row)
                    .for_each(|(out, &x)| *out = combine(*out, x));
            }
        }
    });
}

/// Moves to the front of each row of `order` the positions of the `count` largest or smallest elements
/// of that row of `x`, in order. Of equal ones the first comes first, and NaN is the largest.
pub fn top_k<T: PartialOrd + Sync>(
    workers: &mut Workers<'_>,
    len: usize,
    count: usize,
    largest: bool,
    x: &[T],
    order: &mut [i64],
) {
    workers.for_chunks(order, (TASK_ELEMENTS / 8).div_ceil(len) * len, |at, rows| {
        for (order, x) in rows.chunks_exact_mut(len).zip(x[at..].chunks_exact(len)) {
            let is_nan = |value: &T| value.partial_cmp(value).is_none();
            let compare = |a: &i64, b: &i64| {
                let (first, second) = (&x[*a as usize], &x[*b as usize]);
                let ascending =
                    first.partial_cmp(second).unwrap_or_else(|| is_nan(first).cmp(&is_nan(second)));
                if largest { ascending.reverse() } else { ascending }.then(a.cmp(b))
            };
            order.iter_mut().zip(0..).for_each(|(slot, position)| *slot = position);
            order.select_nth_unstable_by(count - 1, compare).0.sort_unstable_by(compare);
        }
    });
}
