//! Scalar kernels along the middle axis of `[outer, len, inner]`, for floats and integers alike.
//!
//! They serve the ops that are too rare for a vector routine. Each goes along the axis in order, so
//! threads share only the outer axis.

use std::cmp::Ordering;

use crate::parallel::TASK_ELEMENTS;
use crate::shape::position;
use crate::{AxisSplit, Workers};

/// Replaces each element of `results` by its combination with that of `row`.
fn combine_into<T: Copy>(results: &mut [T], row: &[T], combine: fn(T, T) -> T) {
    for (result, &value) in results.iter_mut().zip(row) {
        *result = combine(*result, value);
    }
}

/// Combines all elements along the axis into one. An empty axis leaves `out` as it is.
pub fn fold<T: Copy + Send + Sync>(
    workers: &mut Workers<'_>,
    AxisSplit { len, inner, .. }: AxisSplit,
    combine: fn(T, T) -> T,
    x: &[T],
    out: &mut [T],
) {
    workers.for_rows(out, inner, |outer, results| {
        let mut rows = x[outer * len * inner..][..len * inner].chunks_exact(inner);
        if let Some(first_row) = rows.next() {
            results.copy_from_slice(first_row);
        }
        for row in rows {
            combine_into(results, row, combine);
        }
    });
}

/// Replaces each element by the combination of all up to it along the axis, as a cumulative sum does.
pub fn scan<T: Copy + Send>(
    workers: &mut Workers<'_>,
    AxisSplit { len, inner, .. }: AxisSplit,
    combine: fn(T, T) -> T,
    values: &mut [T],
) {
    workers.for_rows(values, len * inner, |_, values| {
        for index in inner..values.len() {
            values[index] = combine(values[index - inner], values[index]);
        }
    });
}

/// Combines each row of `updates` into the row of `out` that its index names, in order. An index
/// outside the axis is skipped.
pub fn scatter<T: Copy + Send + Sync>(
    workers: &mut Workers<'_>,
    AxisSplit { len, inner, .. }: AxisSplit,
    combine: fn(T, T) -> T,
    indices: &[i64],
    updates: &[T],
    out: &mut [T],
) {
    workers.for_rows(out, len * inner, |outer, out| {
        let rows = updates[outer * indices.len() * inner..].chunks_exact(inner);
        for (&index, row) in indices.iter().zip(rows) {
            if let Some(position) = position(index, len) {
                combine_into(&mut out[position * inner..], row, combine);
            }
        }
    });
}

/// The ascending order of numbers, with NaN after all others.
#[inline]
fn compare_nan_last<T: PartialOrd>(a: &T, b: &T) -> Ordering {
    let is_nan = |value: &T| value.partial_cmp(value).is_none();
    a.partial_cmp(b).unwrap_or_else(|| is_nan(a).cmp(&is_nan(b)))
}

/// Finds the `count` largest or smallest elements of each row of `x`, whose rows have `len` elements.
///
/// `order` has the shape of `x`. Each of its rows starts with the positions of those elements, best
/// first. Of equal elements the earlier comes first, and NaN is the largest.
pub fn top_k<T: PartialOrd + Sync>(
    workers: &mut Workers<'_>,
    len: usize,
    count: usize,
    largest: bool,
    x: &[T],
    order: &mut [i64],
) {
    // Selecting costs several times as much for each element as elementwise work does.
    let rows_per_task = (TASK_ELEMENTS / 8).div_ceil(len);
    workers.for_chunks(order, rows_per_task * len, |offset, order| {
        for (positions, row) in order.chunks_exact_mut(len).zip(x[offset..].chunks_exact(len)) {
            let best_first = |a: &i64, b: &i64| {
                let ascending = compare_nan_last(&row[*a as usize], &row[*b as usize]);
                let by_value = if largest { ascending.reverse() } else { ascending };
                by_value.then(a.cmp(b))
            };
            for (index, position) in positions.iter_mut().enumerate() {
                *position = index as i64;
            }
            let (before_last, _, _) = positions.select_nth_unstable_by(count - 1, best_first);
            before_last.sort_unstable_by(best_first);
        }
    });
}
