//! Finds elements in row-major tensors.
//!
//! An *index* has one position for each axis, and an *offset* counts elements from the start. In a
//! tensor of shape `[2, 3]`, the index `[1, 2]` has the offset 5. Most ops are written as a walk over
//! the indices of one tensor that computes offsets into the others.

use whaam_ir::{Result, Tensor, Window};

pub(crate) fn element_count(shape: &[usize]) -> usize {
    shape.iter().product()
}

/// Calls `visit` with each offset of `shape` in turn, and with the index that it stands for.
pub(crate) fn for_each_index(shape: &[usize], mut visit: impl FnMut(usize, &[usize])) {
    let mut index = vec![0; shape.len()];
    for offset in 0..element_count(shape) {
        visit(offset, &index);
        advance(&mut index, shape);
    }
}

/// Counts `index` up like an odometer, whose last wheel turns fastest.
fn advance(index: &mut [usize], shape: &[usize]) {
    for (position, &len) in index.iter_mut().zip(shape).rev() {
        *position += 1;
        if *position < len {
            return;
        }
        *position = 0;
    }
}

/// The offset of `index` in a tensor of `shape`.
pub(crate) fn offset(shape: &[usize], index: &[usize]) -> usize {
    offset_by(shape, |axis| index[axis])
}

/// The offset of the index whose position on each axis is `position_on(axis)`.
pub(crate) fn offset_by(shape: &[usize], position_on: impl Fn(usize) -> usize) -> usize {
    let mut offset = 0;
    for (axis, &len) in shape.iter().enumerate() {
        offset = offset * len + position_on(axis);
    }
    offset
}

/// The offset of `index`, after it has been moved to `position` on `axis`.
pub(crate) fn offset_with(shape: &[usize], index: &[usize], axis: usize, position: usize) -> usize {
    offset_by(shape, |other| if other == axis { position } else { index[other] })
}

/// The offset in a tensor of `shape` that a broadcast reads for `index` of its result.
pub(crate) fn broadcast_offset(shape: &[usize], index: &[usize]) -> usize {
    let trailing = &index[index.len() - shape.len()..];
    offset_by(shape, |axis| if shape[axis] == 1 { 0 } else { trailing[axis] })
}

/// Where a gather reads each element of its result. A scatter writes to the same places.
pub(crate) struct GatherMap<'a> {
    source_shape: &'a [usize],
    axis: usize,
    indices_shape: &'a [usize],
    indices: Vec<i128>,
}

impl<'a> GatherMap<'a> {
    pub fn new(source: &'a Tensor, axis: usize, indices: &'a Tensor) -> Self {
        Self {
            source_shape: source.shape(),
            axis,
            indices_shape: indices.shape(),
            indices: indices.integers(),
        }
    }

    /// The offset in the source for `index` of the result, unless the gathered index is out of range.
    pub fn source_offset(&self, index: &[usize]) -> Option<usize> {
        // The result has the axes of the indices in the place of the source's gathered axis.
        let (before, rest) = index.split_at(self.axis);
        let (within_indices, after) = rest.split_at(self.indices_shape.len());
        let gathered = self.indices[offset(self.indices_shape, within_indices)];
        let position = usize::try_from(gathered).ok()?;
        let len = self.source_shape[self.axis];
        if position >= len {
            return None;
        }

        let inner_shape = &self.source_shape[self.axis + 1..];
        let row = offset(&self.source_shape[..self.axis], before) * len + position;
        Some(row * element_count(inner_shape) + offset(inner_shape, after))
    }
}

/// Where a window reads as it slides over an input of shape `[batch, channels, spatial...]`.
pub(crate) struct WindowMap {
    /// For each tap and then each position, the offset within one channel, or `None` in the padding.
    pub reads: Vec<Vec<Option<usize>>>,
    input_shape: Vec<usize>,
    positions: Vec<usize>,
}

impl WindowMap {
    /// `positions` says how many places the window stands in along each spatial axis.
    pub fn new(window: &Window, input_shape: &[usize], positions: &[usize]) -> Result<Self> {
        let mut pads_before = Vec::new();
        for axis in window {
            pads_before.push(axis.pads.before.bound()?);
        }
        let window_shape: Vec<_> = window.iter().map(|axis| axis.size).collect();

        let mut reads = Vec::new();
        for_each_index(&window_shape, |_, tap| {
            let mut reads_of_tap = Vec::new();
            for_each_index(positions, |_, position| {
                reads_of_tap.push(tap_offset(
                    window,
                    &pads_before,
                    &input_shape[2..],
                    tap,
                    position,
                ));
            });
            reads.push(reads_of_tap);
        });
        Ok(Self { reads, input_shape: input_shape.to_vec(), positions: positions.to_vec() })
    }

    /// The offset in the input for an index `[image, channel, tap, position...]` of the unfolded
    /// input, or `None` in the padding.
    pub fn input_offset(&self, index: &[usize]) -> Option<usize> {
        let within_channel = self.reads[index[2]][offset(&self.positions, &index[3..])]?;
        let (images_and_channels, spatial) = self.input_shape.split_at(2);
        Some(offset(images_and_channels, index) * element_count(spatial) + within_channel)
    }
}

/// The offset that one `tap` of the window at one `position` reads, or `None` in the padding.
fn tap_offset(
    window: &Window,
    pads_before: &[i64],
    spatial: &[usize],
    tap: &[usize],
    position: &[usize],
) -> Option<usize> {
    let mut offset = 0;
    for (axis, geometry) in window.iter().enumerate() {
        let padded = position[axis] * geometry.stride + tap[axis] * geometry.dilation;
        let unpadded = usize::try_from(padded as i64 - pads_before[axis]).ok()?;
        if unpadded >= spatial[axis] {
            return None;
        }
        offset = offset * spatial[axis] + unpadded;
    }
    Some(offset)
}
