//! An image seen as a matrix with one row for each position of a window.

use std::ops::Range;

use super::Axis;

/// Runs are copied in whole units of this many floats, so a row needs as many to spare.
pub(super) const SLACK: usize = 8;

/// Where a window reads along one axis.
#[derive(Clone, Debug)]
pub(super) struct Reads {
    /// The length of the image.
    pub len: usize,
    /// The number of positions of the window.
    pub positions: usize,
    pub stride: usize,
    /// Each tap's ascending offset from `position * stride`, and its index in the weight.
    pub taps: Vec<(isize, usize)>,
}

impl Reads {
    /// What the convolution reads of its input.
    pub fn forward(axis: &Axis) -> Self {
        let taps = (0..axis.size).map(|tap| (axis.shift(tap), tap)).collect();
        Self { len: axis.input, positions: axis.output, stride: axis.stride, taps }
    }

    /// What the gradient of the inputs `phase, phase + stride, ...` reads of the output's gradient.
    /// Those inputs all meet the same taps, so theirs is a convolution of stride 1.
    pub fn backward(axis: &Axis, phase: usize) -> Self {
        let stride = axis.stride as isize;
        let distances = (0..axis.size).rev().map(|tap| (phase as isize - axis.shift(tap), tap));
        let taps = distances.filter(|tap| tap.0 % stride == 0).map(|tap| (tap.0 / stride, tap.1));
        let positions = (axis.input - phase).div_ceil(axis.stride);
        Self { len: axis.output, positions, stride: 1, taps: taps.collect() }
    }
}

/// The matrix whose columns are `[taps down, taps across, channels]`.
#[derive(Clone, Debug)]
pub(super) struct Patches {
    pub axes: [Reads; 2],
    /// The channels of one group.
    pub channels: usize,
    /// The channels of all groups.
    pub pixel_stride: usize,
}

/// A stretch of columns that is contiguous in the image.
#[derive(Clone, Copy, Default)]
struct Run {
    /// The offsets of its first tap from the window's position.
    shift: [isize; 2],
    /// Where it starts within that tap's channels.
    skip: usize,
    len: usize,
}

impl Patches {
    pub fn columns(&self) -> usize {
        self.axes[0].taps.len() * self.axes[1].taps.len() * self.channels
    }

    /// Whether each row is just one pixel, so that the image is the matrix already.
    pub fn is_pointwise(&self) -> bool {
        self.axes.iter().all(|axis| {
            matches!(axis.taps[..], [(0, _)]) && axis.stride == 1 && axis.len == axis.positions
        })
    }

    /// The image and the window's position in it, for one row.
    pub fn locate(&self, row: usize) -> (usize, [usize; 2]) {
        let [down, across] = [self.axes[0].positions, self.axes[1].positions];
        (row / across / down, [row / across % down, row % across])
    }

    /// The run that starts at `column` and ends at `end` at the latest.
    fn run_at(&self, column: usize, end: usize) -> Run {
        let (across, tap) = (&self.axes[1].taps, column / self.channels);
        let first = tap % across.len();
        let neighbours =
            across[first..].windows(2).take_while(|pair| pair[1].0 == pair[0].0 + 1).count();
        let taps = if self.channels == self.pixel_stride { neighbours + 1 } else { 1 };
        let (shift, skip) =
            ([self.axes[0].taps[tap / across.len()].0, across[first].0], column % self.channels);
        Run { shift, skip, len: (taps * self.channels - skip).min(end - column) }
    }

    /// Copies these rows and columns to `target`, whose rows are `stride` apart.
    #[inline(always)]
    pub fn read(
        &self,
        image: &[f32],
        rows: Range<usize>,
        columns: Range<usize>,
        target: &mut [f32],
        stride: usize,
    ) {
        let [down, across] = &self.axes;
        let line_len = across.len * self.pixel_stride;
        let mut column = columns.start;
        while column < columns.end {
            let run = self.run_at(column, columns.end);
            let mut row = rows.start;
            while row < rows.end {
                let (batch, [y, x]) = self.locate(row);
                let count = (across.positions - x).min(rows.end - row);
                let source_y =
                    (y * down.stride).checked_add_signed(run.shift[0]).filter(|&y| y < down.len);
                let start = |step: usize| {
                    (((x + step) * across.stride) as isize + run.shift[1])
                        * self.pixel_stride as isize
                        + run.skip as isize
                };
                let (line, rest) = source_y.map_or((0, &[][..]), |y| {
                    (line_len, &image[(batch * down.len + y) * line_len..])
                });
                let target = &mut target[(row - rows.start) * stride + column - columns.start..];
                let padded = run.len.next_multiple_of(SLACK);
                for step in 0..count {
                    let (start, target) = (start(step), &mut target[step * stride..][..padded]);
                    match usize::try_from(start) {
                        Ok(start) if start + run.len <= line && start + padded <= rest.len() => {
                            copy_whole(&rest[start..], target)
                        }
                        _ => copy_padded(
                            &rest[..line.min(rest.len())],
                            start,
                            &mut target[..run.len],
                        ),
                    }
                }
                row += count;
            }
            column += run.len;
        }
    }
}

/// Fills `target` from `line` at `start`, with zeros for whatever lies outside the line.
#[inline(always)]
fn copy_padded(line: &[f32], start: isize, target: &mut [f32]) {
    target.fill(0.0);
    let (before, first) = (start.min(0).unsigned_abs(), start.max(0) as usize);
    if let (Some(target), Some(source)) = (target.get_mut(before..), line.get(first..)) {
        let len = target.len().min(source.len());
        target[..len].copy_from_slice(&source[..len]);
    }
}

/// A first layer's runs are a few floats long, too short to pay for a call to `memcpy`.
#[inline(always)]
fn copy_whole(source: &[f32], target: &mut [f32]) {
    match target.len() / SLACK {
        1 => target[..SLACK].copy_from_slice(&source[..SLACK]),
        2 => target[..2 * SLACK].copy_from_slice(&source[..2 * SLACK]),
        3 => target[..3 * SLACK].copy_from_slice(&source[..3 * SLACK]),
        4 => target[..4 * SLACK].copy_from_slice(&source[..4 * SLACK]),
        _ => target.copy_from_slice(&source[..target.len()]),
    }
}
