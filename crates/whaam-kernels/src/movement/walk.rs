//! Reads and writes strided tensors as if they were flat.

use crate::parallel::TASK_ELEMENTS;
use crate::{Disjoint, Workers};

/// The offsets of a strided tensor's elements, in row-major order of its axes.
#[derive(Clone, Debug, PartialEq)]
pub struct Walk {
    start: usize,
    /// Each axis's length and stride, innermost first. There are at least two.
    axes: Vec<(usize, isize)>,
}

impl Walk {
    /// Takes each axis's length and stride, outermost first.
    pub fn new(start: usize, axes: impl DoubleEndedIterator<Item = (usize, isize)>) -> Self {
        let mut merged: Vec<(usize, isize)> = Vec::new();
        for (len, stride) in axes.rev().filter(|axis| axis.0 != 1) {
            match merged.last_mut() {
                Some(inner) if inner.1 * inner.0 as isize == stride => inner.0 *= len,
                _ => merged.push((len, stride)),
            }
        }
        merged.resize(merged.len().max(2), (1, 1));
        Self { start, axes: merged }
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.axes.iter().map(|axis| axis.0).product()
    }

    /// The first offset, if the others follow it one by one.
    pub fn contiguous(&self) -> Option<usize> {
        matches!(self.axes[..], [(_, 1), (1, _)]).then_some(self.start)
    }

    /// Whether every element has the same offset.
    pub fn is_constant(&self) -> bool {
        self.axes.iter().all(|&(len, stride)| len == 1 || stride == 0)
    }

    /// Whether each element has an offset of its own, so that tasks may write different elements.
    pub fn is_injective(&self) -> bool {
        let axes = || self.axes.iter().map(|axis| (axis.0, axis.1.unsigned_abs())).enumerate();
        // Each axis must step over all that the axes with no larger stride can reach.
        let clears = |(own, (len, stride)): (usize, (usize, usize))| {
            let finer = axes().filter(|&(other, axis)| other != own && axis.1 <= stride);
            len == 1 || stride > finer.map(|(_, (len, stride))| (len - 1) * stride).sum()
        };
        self.count() == 0 || axes().all(clears)
    }

    /// The offset of one element.
    pub fn offset(&self, mut element: usize) -> usize {
        self.axes.iter().fold(self.start, |offset, &(len, stride)| {
            let position = element % len;
            element /= len;
            offset.wrapping_add_signed(position as isize * stride)
        })
    }

    /// Calls `run` with the offset, the position among the `count` elements from `first`, and the
    /// length of each stretch along the innermost axis.
    #[inline(always)]
    fn for_runs(&self, first: usize, count: usize, mut run: impl FnMut(usize, usize, usize)) {
        let [(width, step), (height, row_step)] = [self.axes[0], self.axes[1]];
        let mut done = 0;
        while done < count {
            let (mut column, row) = ((first + done) % width, (first + done) / width % height);
            let mut row_start = self.offset(first + done - column);
            for _ in row..height {
                let len = (width - column).min(count - done);
                run(row_start.wrapping_add_signed(column as isize * step), done, len);
                (column, done, row_start) =
                    (0, done + len, row_start.wrapping_add_signed(row_step));
                if done == count {
                    return;
                }
            }
        }
    }

    /// Fills `target` with the converted elements from `first` on.
    #[inline(always)]
    pub fn read<S: Copy, T: Copy>(
        &self,
        source: &[S],
        first: usize,
        target: &mut [T],
        convert: impl Fn(S) -> T,
    ) {
        let step = self.axes[0].1;
        self.for_runs(first, target.len(), |offset, at, len| {
            let target = &mut target[at..at + len];
            match step {
                0 => target.fill(convert(source[offset])),
                1 => target
                    .iter_mut()
                    .zip(&source[offset..offset + len])
                    .for_each(|(t, &s)| *t = convert(s)),
                _ => target.iter_mut().zip(0..).for_each(|(t, index)| {
                    *t = convert(source[offset.wrapping_add_signed(index * step)]);
                }),
            }
        });
    }

    /// Calls `exchange` with each of the elements from `first` on, and its partner in `values`.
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
        let step = self.axes[0].1;
        self.for_runs(first, values.len(), |offset, at, len| {
            let values = &mut values[at..at + len];
            // SAFETY: both arms touch only the elements that the caller has to itself.
            unsafe {
                match step {
                    1 => tensor
                        .part(offset, len)
                        .iter_mut()
                        .zip(values)
                        .for_each(|(t, v)| exchange(t, v)),
                    _ => values.iter_mut().zip(0..).for_each(|(value, index)| {
                        exchange(
                            &mut tensor.part(offset.wrapping_add_signed(index * step), 1)[0],
                            value,
                        );
                    }),
                }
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
        use bytemuck::{cast_slice, cast_slice_mut};
        if self.count() == 0 {
            return;
        }
        match size {
            1 => self.copy_as(workers, source, to, target),
            2 => self.copy_as::<u16>(workers, cast_slice(source), to, cast_slice_mut(target)),
            4 => self.copy_as::<u32>(workers, cast_slice(source), to, cast_slice_mut(target)),
            _ => self.copy_as::<u64>(workers, cast_slice(source), to, cast_slice_mut(target)),
        }
    }

    fn copy_as<T>(&self, workers: &mut Workers<'_>, source: &[T], to: &Self, target: &mut [T])
    where
        T: bytemuck::Pod + Send + Sync,
    {
        let count = self.count();
        if let Some(start) = to.contiguous() {
            return workers.for_chunks(
                &mut target[start..start + count],
                TASK_ELEMENTS,
                |first, chunk| {
                    self.read(source, first, chunk, |element| element);
                },
            );
        }
        assert!(to.count() == count && to.is_injective());
        let target = Disjoint::new(target);
        workers.for_each(count.div_ceil(TASK_ELEMENTS), &|task, scratch| {
            let first = task * TASK_ELEMENTS;
            let staged = &mut bytemuck::cast_slice_mut(scratch)[..TASK_ELEMENTS.min(count - first)];
            self.read(source, first, staged, |element| element);
            // SAFETY: tasks have different elements, which `to` keeps at different offsets.
            unsafe { to.exchange(&target, first, staged, |slot, element| *slot = *element) };
        });
    }
}
