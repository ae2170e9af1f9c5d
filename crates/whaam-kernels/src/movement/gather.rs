//! Gathers and scatters along the middle axis of `[outer, len, inner]`.

use crate::parallel::{MAX_PARTS, TASK_ELEMENTS};
use crate::{AxisSplit, Disjoint, Workers};

/// The place that `index` names on an axis of `len`, if any.
pub(crate) fn position(index: i64, len: usize) -> Option<usize> {
    usize::try_from(index).ok().filter(|&position| position < len)
}

/// Copies the indexed rows of `inner` bytes. An index outside the axis gives zeros.
pub fn gather(
    workers: &mut Workers<'_>,
    AxisSplit { len, inner, .. }: AxisSplit,
    x: &[u8],
    indices: &[i64],
    out: &mut [u8],
) {
    match inner {
        1 => return gather_elements::<1>(workers, len, x, indices, out),
        4 => return gather_elements::<4>(workers, len, x, indices, out),
        8 => return gather_elements::<8>(workers, len, x, indices, out),
        _ => {}
    }
    workers.for_rows(out, inner, |row, out| match position(indices[row % indices.len()], len) {
        Some(position) => {
            out.copy_from_slice(&x[(row / indices.len() * len + position) * inner..][..inner]);
        }
        None => out.fill(0),
    });
}

/// Rows of one element are too short to pay for a division and a call to `memcpy` each.
fn gather_elements<const SIZE: usize>(
    workers: &mut Workers<'_>,
    len: usize,
    x: &[u8],
    indices: &[i64],
    out: &mut [u8],
) {
    let x = x.as_chunks::<SIZE>().0;
    workers.for_chunks(out.as_chunks_mut::<SIZE>().0, TASK_ELEMENTS, |at, out| {
        let (mut start, mut next) = (at / indices.len() * len, at % indices.len());
        for out in out {
            *out = position(indices[next], len).map_or([0; SIZE], |position| x[start + position]);
            (start, next) =
                if next + 1 == indices.len() { (start + len, 0) } else { (start, next + 1) };
        }
    });
}

/// Adds each row of `updates` to the indexed row of `out`, in order. Indices outside are skipped.
pub fn scatter_add(
    workers: &mut Workers<'_>,
    AxisSplit { outer, len, inner }: AxisSplit,
    indices: &[i64],
    updates: &[f32],
    out: &mut [f32],
) {
    // Tasks split the destination, and each reads all indices, which pays only for long rows.
    let parts = (indices.len() * inner / TASK_ELEMENTS).min(inner / 8).clamp(1, MAX_PARTS);
    let out = Disjoint::new(out);
    workers.for_each(outer * parts, &|task, _| {
        let (group, part) = (task / parts, task % parts);
        let own = len * part / parts..len * (part + 1) / parts;
        for (row, &index) in (group * indices.len()..).zip(indices) {
            if let Some(position) = position(index, len).filter(|position| own.contains(position)) {
                // SAFETY: this row of this group is in no other task's range.
                let sums = unsafe { out.part((group * len + position) * inner, inner) };
                sums.iter_mut().zip(&updates[row * inner..]).for_each(|(sum, term)| *sum += term);
            }
        }
    });
}
