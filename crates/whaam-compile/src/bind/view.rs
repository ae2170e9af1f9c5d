//! Strided views of buffers, which make reshapes, transposes, broadcasts and slices free.
//!
//! Element `[i, j]` of a view lies at `offset + i * strides[0] + j * strides[1]`. A row-major
//! `[2, 3]` matrix has the strides `[3, 1]`, its transpose has `[1, 3]`, and a row that is
//! broadcast to `[2, 3]` has `[0, 1]`.

use std::cmp::Reverse;

use whaam_ir::{DType, Result, Span, inverse_permutation, row_major_strides};

use crate::AxisOrder;

/// Where the elements of one value are. Offsets and strides count elements, not bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct View {
    /// The buffer's position in [`BoundSchedule::buffers`](super::BoundSchedule::buffers).
    pub buffer: usize,
    /// The type of the elements.
    pub dtype: DType,
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// The distance between neighbours along each axis: 0 in a broadcast, negative in a reversal.
    pub strides: Vec<isize>,
    /// Where the first element is.
    pub offset: usize,
}

/// Neighbouring axes that one loop can walk, because their elements are evenly spaced.
#[derive(PartialEq)]
struct MergedAxis {
    len: usize,
    stride: isize,
}

impl View {
    /// A view without gaps whose last axis is the innermost.
    pub fn row_major(buffer: usize, dtype: DType, shape: &[usize]) -> Self {
        let strides = row_major_strides(shape).into_iter().map(|stride| stride as isize).collect();
        Self { buffer, dtype, shape: shape.to_vec(), strides, offset: 0 }
    }

    /// A view without gaps whose axes lie in memory in `order`, from the outermost.
    pub fn dense(buffer: usize, dtype: DType, shape: &[usize], order: &[usize]) -> Self {
        let stored_shape: Vec<_> = order.iter().map(|&axis| shape[axis]).collect();
        Self::row_major(buffer, dtype, &stored_shape).permuted(&inverse_permutation(order))
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size of the elements. Those that a broadcast repeats count each time.
    pub fn bytes(&self) -> usize {
        self.count() * self.dtype.size()
    }

    /// The length of the last axis, or 1 for a scalar.
    pub fn width(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// The length and the stride of each axis.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + ExactSizeIterator {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// The axes of more than one element, with neighbours joined wherever one stride covers both.
    ///
    /// This form is what views are compared by, because the stride of an axis of length 1 is
    /// arbitrary.
    fn merged_axes(&self) -> Vec<MergedAxis> {
        let mut merged: Vec<MergedAxis> = Vec::new();
        for (len, stride) in self.axes() {
            if len == 1 {
                continue;
            }
            match merged.last_mut() {
                Some(outer) if outer.stride == stride * len as isize => {
                    outer.len *= len;
                    outer.stride = stride;
                }
                _ => merged.push(MergedAxis { len, stride }),
            }
        }
        merged
    }

    /// Whether the elements follow each other without gaps, with the last axis innermost.
    pub fn is_row_major(&self) -> bool {
        self.count() == 0 || matches!(self.merged_axes()[..], [] | [MergedAxis { stride: 1, .. }])
    }

    /// Whether the elements follow each other without gaps, with the axes in `order`.
    pub fn is_dense_in(&self, order: &[usize]) -> bool {
        self.permuted(order).is_row_major()
    }

    /// The axes from the largest stride to the smallest.
    pub fn order(&self) -> AxisOrder {
        let mut order = row_major(self.rank());
        order.sort_by_key(|&axis| Reverse(self.strides[axis].unsigned_abs()));
        order
    }

    /// Whether moving along `axis` stays on one element.
    pub fn repeats_along(&self, axis: usize) -> bool {
        self.shape[axis] == 1 || self.strides[axis] == 0
    }

    /// Whether some element appears more than once.
    pub fn is_broadcast(&self) -> bool {
        self.axes().any(|(len, stride)| len > 1 && stride == 0)
    }

    /// Whether both find the same elements at the same indices.
    pub fn coincides(&self, other: &Self) -> bool {
        self.buffer == other.buffer
            && self.offset == other.offset
            && self.shape == other.shape
            && self.merged_axes() == other.merged_axes()
    }

    /// Axis `i` of the result is axis `axes[i]`. Axes that are left out stay at position 0.
    pub fn permuted(&self, axes: &[usize]) -> Self {
        let shape = axes.iter().map(|&axis| self.shape[axis]).collect();
        let strides = axes.iter().map(|&axis| self.strides[axis]).collect();
        Self { shape, strides, ..*self }
    }

    /// Repeats the elements to fill `shape`, by NumPy's rules.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let new_axes = shape.len() - self.rank();
        let mut strides = vec![0; new_axes];
        for (len, stride) in self.axes() {
            strides.push(if len == 1 { 0 } else { stride });
        }
        Self { shape: shape.to_vec(), strides, ..*self }
    }

    /// `len` positions of `axis`, from `start` on and `step` apart.
    pub fn sliced(&self, axis: usize, start: usize, len: usize, step: isize) -> Self {
        let mut view = self.clone();
        view.shape[axis] = len;
        // The start of an empty slice and the step of a single position are never used, and may be
        // large enough to overflow.
        if len > 0 {
            view.offset = self.offset.wrapping_add_signed(start as isize * self.strides[axis]);
        }
        if len > 1 {
            view.strides[axis] *= step;
        }
        view
    }

    /// The slice that a Slice op takes. It fails if the span still holds a symbol.
    pub fn span(&self, span: &Span) -> Result<Self> {
        let start = span.start.bound()? as usize;
        let len = span.len.bound()? as usize;
        Ok(self.sliced(span.axis, start, len, span.step as isize))
    }

    /// The same elements under `shape`, if strides can express that.
    ///
    /// An axis can always be split. Two can be joined only if the outer one goes on where the inner
    /// one ends, which fails after a transpose, for example.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        // Both shapes are walked from the innermost axis. Old axes are joined into a run of evenly
        // spaced elements, and new axes are split off that run.
        let mut old_axes = self.axes().rev().filter(|&(len, _)| len != 1);
        let mut run = MergedAxis { len: 1, stride: 1 };
        let mut strides = vec![0; shape.len()];

        for (axis, &len) in shape.iter().enumerate().rev() {
            while !run.len.is_multiple_of(len.max(1)) {
                let (outer_len, outer_stride) = old_axes.next()?;
                if run.len == 1 {
                    run.stride = outer_stride;
                } else if outer_stride != run.stride * run.len as isize {
                    return None;
                }
                run.len *= outer_len;
            }
            strides[axis] = run.stride;
            run.len /= len.max(1);
            run.stride *= len as isize;
        }
        Some(Self { shape: shape.to_vec(), strides, ..*self })
    }
}

/// The layout in which the last axis is the innermost.
pub fn row_major(rank: usize) -> AxisOrder {
    (0..rank).collect()
}

/// The layout of the largest of `views` that is not a broadcast, or of the first of equal ones.
pub fn leading_order(views: &[View]) -> AxisOrder {
    let candidates = views.iter().filter(|view| !view.is_broadcast());
    match candidates.min_by_key(|view| Reverse(view.count())) {
        Some(largest) => largest.order(),
        None => row_major(views[0].rank()),
    }
}

/// The layout in which the elements at one position of `axis` lie together.
pub fn rows_first(rank: usize, axis: usize) -> AxisOrder {
    let mut order = vec![axis];
    order.extend((0..rank).filter(|&other| other != axis));
    order
}

/// The layout of images whose channels, the second axis, lie together: NHWC for NCHW.
pub fn channels_last(rank: usize) -> AxisOrder {
    let mut order = vec![0];
    order.extend(2..rank);
    order.push(1);
    order
}
