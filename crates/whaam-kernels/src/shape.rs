//! Arithmetic on shapes and index ranges that many kernels share.

use std::ops::Range;

/// A row-major tensor as `[outer, len, inner]`, for a kernel that works along the middle axis.
///
/// Axis 2 of the shape `[2, 3, 5, 7]` has `outer` 6, `len` 5 and `inner` 7.
#[derive(Clone, Copy, Debug)]
pub struct AxisSplit {
    /// The product of the lengths before the middle axis.
    pub outer: usize,
    /// The length of the middle axis.
    pub len: usize,
    /// The product of the lengths after the middle axis, which is that axis's stride.
    pub inner: usize,
}

/// The position that `index` names on an axis of `len`, or `None` if it is negative or too large.
#[inline]
pub(crate) fn position(index: i64, len: usize) -> Option<usize> {
    usize::try_from(index).ok().filter(|&position| position < len)
}

/// Chunk number `index` of `0..len`, where all chunks but the last have `chunk_len` elements.
#[inline]
pub(crate) fn chunk_range(index: usize, chunk_len: usize, len: usize) -> Range<usize> {
    index * chunk_len..len.min((index + 1) * chunk_len)
}

/// Part number `index` of `0..len`, when that is cut into `parts` nearly equal ones.
#[inline]
pub(crate) fn part_range(index: usize, parts: usize, len: usize) -> Range<usize> {
    len * index / parts..len * (index + 1) / parts
}

/// The consecutive chunks of `range`, each of at most `chunk_len` elements.
#[inline]
pub(crate) fn chunks_of(
    range: Range<usize>,
    chunk_len: usize,
) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(chunk_len).map(move |start| start..end.min(start + chunk_len))
}

/// The number of elements of a shape. It saturates, so a check of a slice's length against it fails
/// for a shape that would overflow.
#[inline]
pub(crate) fn element_count(shape: &[usize]) -> usize {
    let mut count: usize = 1;
    for &len in shape {
        count = count.saturating_mul(len);
    }
    count
}

/// The floating-point operations of nested loops of these lengths around one multiply-add.
pub(crate) fn multiply_add_flops(loops: &[usize]) -> u64 {
    let mut flops: u64 = 2;
    for &len in loops {
        flops = flops.saturating_mul(len as u64);
    }
    flops
}
