//! Reads and writes a strided tensor as if it were flat.
//!
//! A transpose, a slice and a broadcast are all just strides. A [`Walk`] turns the row-major index of
//! an element into its offset in memory, and moves whole runs of elements at a time.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::parallel::TASK_ELEMENTS;
use crate::shape::chunk_range;
use crate::{Disjoint, Workers};

/// A transpose moves squares of this side, so that it uses whole cache lines of both tensors.
const SQUARE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Axis {
    len: usize,
    stride: isize,
}

/// The offsets of a strided tensor's elements, in row-major order of its axes.
#[derive(Clone, Debug, PartialEq)]
pub struct Walk {
    start: usize,
    /// Innermost first. Neighbours that step through memory like one axis are merged, which makes
    /// runs as long as they can be. There are at least two, so that loops need no special cases.
    axes: Vec<Axis>,
}

/// Consecutive elements along the innermost axis.
struct Run {
    /// Where the first is in the strided tensor.
    offset: usize,
    /// How many of the elements that were asked for come before it.
    skipped: usize,
    len: usize,
}

impl Walk {
    /// Takes the offset of the first element, and each axis's length and stride, outermost first.
    pub fn new(start: usize, axes: impl DoubleEndedIterator<Item = (usize, isize)>) -> Self {
        let mut walk = Self { start, axes: Vec::new() };
        for (len, stride) in axes.rev() {
            walk.push_outer_axis(Axis { len, stride });
        }
        while walk.axes.len() < 2 {
            walk.axes.push(Axis { len: 1, stride: 1 });
        }
        walk
    }

    fn push_outer_axis(&mut self, axis: Axis) {
        if axis.len == 1 {
            return;
        }
        match self.axes.last_mut() {
            Some(inner) if inner.stride * inner.len as isize == axis.stride => {
                inner.len *= axis.len
            }
            _ => self.axes.push(axis),
        }
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.axes.iter().map(|axis| axis.len).product()
    }

    /// The first offset, if the others follow it one by one.
    pub fn contiguous(&self) -> Option<usize> {
        match self.axes[..] {
            [Axis { stride: 1, .. }, Axis { len: 1, .. }] => Some(self.start),
            _ => None,
        }
    }

    /// Whether every element has the same offset.
    pub fn is_constant(&self) -> bool {
        self.axes.iter().all(|axis| axis.len == 1 || axis.stride == 0)
    }

    /// Whether each element surely has an offset of its own, so that tasks may write different elements.
    pub fn is_injective(&self) -> bool {
        self.count() == 0 || (0..self.axes.len()).all(|index| self.steps_over_finer_axes(index))
    }

    /// Whether one step along an axis goes further than all axes with no larger stride reach together.
    fn steps_over_finer_axes(&self, index: usize) -> bool {
        let stride = self.axes[index].stride.unsigned_abs();
        let mut finer_reach = 0;
        for (other_index, other) in self.axes.iter().enumerate() {
            let other_stride = other.stride.unsigned_abs();
            if other_index != index && other_stride <= stride {
                finer_reach += (other.len - 1) * other_stride;
            }
        }
        self.axes[index].len == 1 || stride > finer_reach
    }

    /// The offset of the element with this row-major index.
    pub fn offset(&self, element: usize) -> usize {
        let mut offset = self.start;
        let mut outer_index = element;
        for axis in &self.axes {
            let position = outer_index % axis.len;
            outer_index /= axis.len;
            offset = offset.wrapping_add_signed(position as isize * axis.stride);
        }
        offset
    }

    /// Calls `visit` with each run of the `count` elements from `first`.
    #[inline(always)]
    fn for_runs(&self, first: usize, count: usize, mut visit: impl FnMut(Run)) {
        let columns = self.axes[0];
        let rows = self.axes[1];
        let mut done = 0;
        // Finding an offset takes a division for each axis, so that is done once for each plane of
        // the two innermost axes. Within a plane, an addition leads from one row to the next.
        while done < count {
            let mut column = (first + done) % columns.len;
            let first_row = (first + done) / columns.len % rows.len;
            let mut row_offset = self.offset(first + done - column);
            for _ in first_row..rows.len {
                let len = (columns.len - column).min(count - done);
                let offset = row_offset.wrapping_add_signed(column as isize * columns.stride);
                visit(Run { offset, skipped: done, len });
                done += len;
                if done == count {
                    return;
                }
                column = 0;
                row_offset = row_offset.wrapping_add_signed(rows.stride);
            }
        }
    }

    /// Fills `target` with the converted elements of `source` from `first` on.
    #[inline(always)]
    pub fn read<S: Copy, T: Copy>(
        &self,
        source: &[S],
        first: usize,
        target: &mut [T],
        convert: impl Fn(S) -> T,
    ) {
        let stride = self.axes[0].stride;
        self.for_runs(first, target.len(), |Run { offset, skipped, len }| {
            let target = &mut target[skipped..skipped + len];
            // The compiler vectorises the first two cases.
            match stride {
                0 => target.fill(convert(source[offset])),
                1 => {
                    for (slot, &element) in target.iter_mut().zip(&source[offset..offset + len]) {
                        *slot = convert(element);
                    }
                }
                _ => {
                    // A check for each element would take longer than moving it.
                    let reach = (len as isize - 1).checked_mul(stride);
                    let last = reach.and_then(|reach| offset.checked_add_signed(reach));
                    assert!(last.is_some_and(|last| offset.max(last) < source.len()));
                    for (index, slot) in target.iter_mut().enumerate() {
                        let at = offset.wrapping_add_signed(index as isize * stride);
                        // SAFETY: it lies between the first and the last, which were just checked.
                        *slot = convert(unsafe { *source.get_unchecked(at) });
                    }
                }
            }
        });
    }

    /// Calls `exchange` with each element of `tensor` from `first` on, and its partner in `values`.
    /// It may copy in either direction.
    ///
    /// # Safety
    ///
    /// Nothing else may use those elements of `tensor` meanwhile.
    #[inline(always)]
    pub unsafe fn exchange<T, V>(
        &self,
        tensor: &Disjoint<'_, T>,
        first: usize,
        values: &mut [V],
        exchange: impl Fn(&mut T, &mut V),
    ) {
        let stride = self.axes[0].stride;
        self.for_runs(first, values.len(), |Run { offset, skipped, len }| {
            let values = &mut values[skipped..skipped + len];
            if stride == 1 {
                // SAFETY: the caller has these elements to itself.
                let elements = unsafe { tensor.part(offset, len) };
                for (element, value) in elements.iter_mut().zip(values) {
                    exchange(element, value);
                }
                return;
            }
            for (index, value) in values.iter_mut().enumerate() {
                let offset = offset.wrapping_add_signed(index as isize * stride);
                // SAFETY: the caller has this element to itself, though not those between.
                let element = unsafe { tensor.part(offset, 1) };
                exchange(&mut element[0], value);
            }
        });
    }

    /// Copies each element of `size` bytes that this walk finds in `source` to where `to` finds it
    /// in `target`.
    pub fn copy(
        &self,
        workers: &mut Workers<'_>,
        size: usize,
        source: &[u8],
        to: &Self,
        target: &mut [u8],
    ) {
        if self.count() == 0 {
            return;
        }
        match size {
            1 => self.copy_as::<u8>(workers, source, to, target),
            2 => self.copy_as::<u16>(workers, cast_slice(source), to, cast_slice_mut(target)),
            4 => self.copy_as::<u32>(workers, cast_slice(source), to, cast_slice_mut(target)),
            _ => self.copy_as::<u64>(workers, cast_slice(source), to, cast_slice_mut(target)),
        }
    }

    fn copy_as<T: Pod + Send + Sync>(
        &self,
        workers: &mut Workers<'_>,
        source: &[T],
        to: &Self,
        target: &mut [T],
    ) {
        let count = self.count();
        if let Some(start) = to.contiguous() {
            let target = &mut target[start..start + count];
            if self.is_large_transpose() {
                return self.transpose(workers, source, target);
            }
            return workers.for_chunks(target, TASK_ELEMENTS, |first, chunk| {
                self.read_unchanged(source, first, chunk);
            });
        }

        // The runs of the two walks end at different elements, so each task goes through scratch.
        assert!(to.count() == count && to.is_injective());
        let target = Disjoint::new(target);
        workers.for_each(count.div_ceil(TASK_ELEMENTS), &|task, scratch| {
            let elements = chunk_range(task, TASK_ELEMENTS, count);
            let staged = &mut cast_slice_mut(scratch)[..elements.len()];
            self.read_unchanged(source, elements.start, staged);
            // SAFETY: tasks have different elements, which `to` keeps at different offsets.
            unsafe { to.exchange(&target, elements.start, staged, |slot, value| *slot = *value) };
        });
    }

    /// Whether the columns are contiguous, and a plane has room for a square.
    fn is_large_transpose(&self) -> bool {
        let columns = self.axes[0];
        let rows = self.axes[1];
        rows.stride == 1 && columns.stride >= SQUARE as isize && rows.len.min(columns.len) >= SQUARE
    }

    /// Reads all of a [large transpose](Self::is_large_transpose).
    fn transpose<T: Pod + Send + Sync>(
        &self,
        workers: &mut Workers<'_>,
        source: &[T],
        target: &mut [T],
    ) {
        const TASK_SQUARES: usize = TASK_ELEMENTS / (SQUARE * SQUARE);
        let width = self.axes[0].len;
        let height = self.axes[1].len;
        let stride = self.axes[0].stride.unsigned_abs();
        let across = width.div_ceil(SQUARE);
        let down = height.div_ceil(SQUARE);
        let squares = target.len() / (width * height) * down * across;
        let target = Disjoint::new(target);

        workers.for_each(squares.div_ceil(TASK_SQUARES), &|task, _| {
            let mut square = [[T::zeroed(); SQUARE]; SQUARE];
            for index in chunk_range(task, TASK_SQUARES, squares) {
                let columns = chunk_range(index % across, SQUARE, width);
                let rows = chunk_range(index / across % down, SQUARE, height);
                let plane = index / across / down;
                let first = (plane * height + rows.start) * width + columns.start;
                let offset = self.offset(first);
                for column in 0..columns.len() {
                    let values = &source[offset + column * stride..][..rows.len()];
                    for (row, &value) in square.iter_mut().zip(values) {
                        row[column] = value;
                    }
                }
                for (row, values) in square[..rows.len()].iter().enumerate() {
                    // SAFETY: the squares do not overlap, and each has one task.
                    let part = unsafe { target.part(first + row * width, columns.len()) };
                    part.copy_from_slice(&values[..columns.len()]);
                }
            }
        });
    }

    /// [`read`](Self::read) without a conversion, compiled once for both kinds of copy.
    #[inline(never)]
    fn read_unchanged<T: Copy>(&self, source: &[T], first: usize, target: &mut [T]) {
        self.read(source, first, target, |element| element);
    }
}
