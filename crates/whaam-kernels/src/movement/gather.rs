//! Gathers and scatters along the middle axis of `[outer, len, inner]`, as an embedding and its
//! gradient do.
//!
//! Neither can fail: an index outside the axis reads zeros, and is not written.

use crate::parallel::{MAX_PARTS, TASK_ELEMENTS};
use crate::shape::{part_range, position};
use crate::{AxisSplit, Disjoint, Workers};

/// Writes `[outer, indices, inner]` with the rows of `x` that `indices` names. `inner` is in bytes.
pub fn gather(
    workers: &mut Workers<'_>,
    AxisSplit { len, inner, .. }: AxisSplit,
    x: &[u8],
    indices: &[i64],
    out: &mut [u8],
) {
    match inner {
        1 => gather_elements::<1>(workers, len, x, indices, out),
        4 => gather_elements::<4>(workers, len, x, indices, out),
        8 => gather_elements::<8>(workers, len, x, indices, out),
        _ => workers.for_rows(out, inner, |row, out| {
            let outer = row / indices.len();
            match position(indices[row % indices.len()], len) {
                Some(position) => {
                    out.copy_from_slice(&x[(outer * len + position) * inner..][..inner]);
                }
                None => out.fill(0),
            }
        }),
    }
}

/// [`gather`] for rows of `SIZE` bytes, which are too short to pay for a division and a call to
/// `memcpy` each.
fn gather_elements<const SIZE: usize>(
    workers: &mut Workers<'_>,
    len: usize,
    x: &[u8],
    indices: &[i64],
    out: &mut [u8],
) {
    let (x, _) = x.as_chunks::<SIZE>();
    let (out, _) = out.as_chunks_mut::<SIZE>();
    workers.for_chunks(out, TASK_ELEMENTS, |offset, out| {
        let mut axis_start = offset / indices.len() * len;
        let mut next_index = offset % indices.len();
        for element in out {
            *element = match position(indices[next_index], len) {
                Some(position) => x[axis_start + position],
                None => [0; SIZE],
            };
            next_index += 1;
            if next_index == indices.len() {
                axis_start += len;
                next_index = 0;
            }
        }
    });
}

/// Adds each row of `updates`, which is `[outer, indices, inner]`, to the row of `out` that its index
/// names. Rows with the same index are added in order.
pub fn scatter_add(
    workers: &mut Workers<'_>,
    AxisSplit { outer, len, inner }: AxisSplit,
    indices: &[i64],
    updates: &[f32],
    out: &mut [f32],
) {
    // Tasks split the destination, so that no two add to one row and the order of the sums is fixed.
    // Each has to read all indices, which pays only for long rows.
    let parts = (indices.len() * inner / TASK_ELEMENTS).min(inner / 8).clamp(1, MAX_PARTS);
    let out = Disjoint::new(out);
    workers.for_each(outer * parts, &|task, _| {
        let outer = task / parts;
        let destinations = part_range(task % parts, parts, len);
        for (row, &index) in (outer * indices.len()..).zip(indices) {
            if let Some(position) = position(index, len)
                && destinations.contains(&position)
            {
                // SAFETY: this row is among no other task's destinations.
                let sums = unsafe { out.part((outer * len + position) * inner, inner) };
                for (sum, term) in sums.iter_mut().zip(&updates[row * inner..]) {
                    *sum += term;
                }
            }
        }
    });
}
