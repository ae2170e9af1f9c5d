//! Walks over the positions of row-major tensors.

use whaam_ir::{Dim, Result, Window};

pub(crate) fn size(dim: Dim) -> Result<usize> {
    dim.bound().map(|len| len.max(0) as usize)
}

pub(crate) fn count(shape: &[usize]) -> usize {
    shape.iter().product()
}

/// Calls `visit` with each offset in turn and the index that it stands for.
pub(crate) fn for_each(shape: &[usize], mut visit: impl FnMut(usize, &[usize])) {
    let mut index = vec![0; shape.len()];
    for offset in 0..count(shape) {
        visit(offset, &index);
        for axis in (0..shape.len()).rev() {
            index[axis] += 1;
            if index[axis] < shape[axis] {
                break;
            }
            index[axis] = 0;
        }
    }
}

/// The offset of `index` in a tensor of `shape`.
pub(crate) fn offset(shape: &[usize], index: impl IntoIterator<Item = usize>) -> usize {
    shape.iter().zip(index).fold(0, |offset, (len, position)| offset * len + position)
}

/// The offset of `index` with `position` on `axis`.
pub(crate) fn offset_with(shape: &[usize], index: &[usize], axis: usize, position: usize) -> usize {
    offset(
        shape,
        index.iter().enumerate().map(|(at, &own)| if at == axis { position } else { own }),
    )
}

/// The offset in a tensor of `shape` that a broadcast reads for `index`.
pub(crate) fn broadcast_offset(shape: &[usize], index: &[usize]) -> usize {
    let trailing = &index[index.len() - shape.len()..];
    offset(shape, trailing.iter().zip(shape).map(|(&at, &len)| if len == 1 { 0 } else { at }))
}

/// The offset in `x` that a gather reads for `index` of its result, unless that is outside `x`.
pub(crate) fn gather_offset(
    x: &[usize],
    axis: usize,
    indices: (&[usize], &[i128]),
    index: &[usize],
) -> Option<usize> {
    let (before, rest) = index.split_at(axis);
    let (within, after) = rest.split_at(indices.0.len());
    let position = usize::try_from(indices.1[offset(indices.0, within.iter().copied())]).ok()?;
    let source = before.iter().chain([&position]).chain(after).copied();
    (position < x[axis]).then(|| offset(x, source))
}

/// For each tap and then each position of `window`, the offset that it reads in one channel of an
/// input with axes `spatial`, or `None` in the padding.
pub(crate) fn window_reads(
    window: &Window,
    spatial: &[usize],
    positions: &[usize],
) -> Result<Vec<Vec<Option<usize>>>> {
    let pads = window.iter().map(|axis| axis.pads.before.bound()).collect::<Result<Vec<_>>>()?;
    let mut reads = Vec::new();
    for_each(&window.iter().map(|axis| axis.size).collect::<Vec<_>>(), |_, tap| {
        let mut tap_reads = Vec::new();
        for_each(positions, |_, position| {
            let source = window.iter().enumerate().map(|(at, axis)| {
                let padded = position[at] * axis.stride + tap[at] * axis.dilation;
                usize::try_from(padded as i64 - pads[at])
                    .ok()
                    .filter(|&source| source < spatial[at])
            });
            tap_reads
                .push(source.collect::<Option<Vec<_>>>().map(|source| offset(spatial, source)));
        });
        reads.push(tap_reads);
    });
    Ok(reads)
}
