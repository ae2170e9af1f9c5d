//! Strided views of buffers, which make reshapes, transposes, broadcasts and slices free.

use whaam_ir::{DType, Result, Span, inverse_permutation, row_major_strides};

use crate::AxisOrder;

/// Where the elements of one value are. Offsets and strides count elements.
#[derive(Clone, Debug, PartialEq)]
pub struct View {
    pub buffer: usize,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub strides: Vec<isize>,
    pub offset: usize,
}

pub fn row_major(rank: usize) -> AxisOrder {
    (0..rank).collect()
}

impl View {
    pub fn row_major(buffer: usize, dtype: DType, shape: &[usize]) -> Self {
        let strides = row_major_strides(shape).into_iter().map(|stride| stride as isize).collect();
        Self { buffer, dtype, shape: shape.to_vec(), strides, offset: 0 }
    }

    /// A view without gaps whose axes lie in memory in `order`.
    pub fn dense(buffer: usize, dtype: DType, shape: &[usize], order: &[usize]) -> Self {
        let physical: Vec<_> = order.iter().map(|&axis| shape[axis]).collect();
        Self::row_major(buffer, dtype, &physical).permuted(&inverse_permutation(order))
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.count() * self.dtype.size()
    }

    /// The length of the last axis.
    pub fn width(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + ExactSizeIterator {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// The axes of more than one element, with neighbours joined wherever one stride covers both.
    pub fn merged_axes(&self) -> Vec<(usize, isize)> {
        let mut merged: Vec<(usize, isize)> = Vec::new();
        for (len, stride) in self.axes().filter(|axis| axis.0 != 1) {
            match merged.last_mut() {
                Some(outer) if outer.1 == stride * len as isize => *outer = (outer.0 * len, stride),
                _ => merged.push((len, stride)),
            }
        }
        merged
    }

    pub fn is_row_major(&self) -> bool {
        self.count() == 0 || matches!(self.merged_axes()[..], [] | [(_, 1)])
    }

    pub fn is_dense_in(&self, order: &[usize]) -> bool {
        self.permuted(order).is_row_major()
    }

    /// The axes from the largest stride to the smallest.
    pub fn order(&self) -> AxisOrder {
        let mut order = row_major(self.rank());
        order.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis].unsigned_abs()));
        order
    }

    /// Whether moving along `axis` stays on one element.
    pub fn repeats_along(&self, axis: usize) -> bool {
        self.shape[axis] == 1 || self.strides[axis] == 0
    }

    pub fn is_broadcast(&self) -> bool {
        self.axes().any(|(len, stride)| len > 1 && stride == 0)
    }

    /// Whether both find the same elements at the same indices.
    pub fn coincides(&self, other: &Self) -> bool {
        (self.buffer, self.offset) == (other.buffer, other.offset)
            && self.shape == other.shape
            && self.merged_axes() == other.merged_axes()
    }

    /// Axis `i` of the result is axis `axes[i]`. Axes that are left out stay at position 0.
    pub fn permuted(&self, axes: &[usize]) -> Self {
        let (shape, strides) =
            axes.iter().map(|&axis| (self.shape[axis], self.strides[axis])).unzip();
        Self { shape, strides, ..*self }
    }

    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let own = self.axes().map(|(len, stride)| if len == 1 { 0 } else { stride });
        let strides = std::iter::repeat_n(0, shape.len() - self.rank()).chain(own).collect();
        Self { shape: shape.to_vec(), strides, ..*self }
    }

    pub fn sliced(&self, axis: usize, start: usize, len: usize, step: isize) -> Self {
        let mut view = self.clone();
        if len > 0 {
            view.offset = self.offset.wrapping_add_signed(start as isize * self.strides[axis]);
        }
        view.shape[axis] = len;
        view.strides[axis] *= if len > 1 { step } else { 1 };
        view
    }

    pub fn span(&self, span: &Span) -> Result<Self> {
        let (start, len) = (span.start.bound()? as usize, span.len.bound()? as usize);
        Ok(self.sliced(span.axis, start, len, span.step as isize))
    }

    /// The same elements under `shape`, if strides can express that.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        let mut old = self.axes().rev().filter(|axis| axis.0 != 1);
        let (mut left, mut stride) = (1, 1);
        let mut strides = vec![0; shape.len()];
        for (axis, &len) in shape.iter().enumerate().rev() {
            while left % len.max(1) != 0 {
                let (outer_len, outer_stride) = old.next()?;
                if left == 1 {
                    stride = outer_stride;
                } else if outer_stride != stride * left as isize {
                    return None;
                }
                left *= outer_len;
            }
            strides[axis] = stride;
            (left, stride) = (left / len.max(1), stride * len as isize);
        }
        Some(Self { shape: shape.to_vec(), strides, ..*self })
    }
}

/// The layout of the largest of `views` that is not a broadcast.
pub fn leading_order(views: &[View]) -> Vec<usize> {
    let largest =
        views.iter().rev().filter(|view| !view.is_broadcast()).max_by_key(|view| view.count());
    largest.map_or_else(|| row_major(views[0].rank()), View::order)
}

/// The layout in which the elements at one position of `axis` lie together.
pub fn rows_first(rank: usize, axis: usize) -> Vec<usize> {
    std::iter::once(axis).chain((0..rank).filter(|&other| other != axis)).collect()
}

/// The layout of images whose channels, the second axis, lie together.
pub fn channels_last(rank: usize) -> AxisOrder {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}
