//! An image seen as a matrix, with one row for each position of a window and one column for each
//! element under it. This is known as im2col.
//!
//! The matrix would be as many times larger than the image as the window has taps, so it is never
//! stored. A matmul's task copies out the strip that it is about to multiply.

use std::ops::Range;

use super::Axis;

/// Runs are copied in whole units of this many elements, so a row of the copy needs as many to spare.
pub(super) const COPY_UNIT: usize = 8;

/// One tap along one axis.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tap {
    /// Where it reads, from `position * stride`.
    offset: isize,
    /// Its position along this axis of the weight.
    pub weight_index: usize,
}

/// Where a window reads along one axis of an image.
#[derive(Clone, Debug)]
pub(super) struct WindowAxis {
    image_len: usize,
    /// The number of positions of the window.
    pub positions: usize,
    stride: usize,
    /// In ascending order of their offsets.
    pub taps: Vec<Tap>,
}

impl WindowAxis {
    /// How a convolution reads its input.
    pub fn forward(axis: &Axis) -> Self {
        let taps =
            (0..axis.size).map(|tap| Tap { offset: axis.tap_offset(tap), weight_index: tap });
        Self {
            image_len: axis.input,
            positions: axis.output,
            stride: axis.stride,
            taps: taps.collect(),
        }
    }

    /// How the gradient of the inputs `phase, phase + stride, ...` reads the output's gradient.
    ///
    /// Those inputs all meet the same taps, so theirs is a convolution of stride 1 by those taps
    /// alone, in reverse order. With a stride of 2 and 3 taps, one phase meets two and the other one.
    pub fn backward(axis: &Axis, phase: usize) -> Self {
        let stride = axis.stride as isize;
        let mut taps = Vec::new();
        for tap in (0..axis.size).rev() {
            let distance = phase as isize - axis.tap_offset(tap);
            if distance % stride == 0 {
                taps.push(Tap { offset: distance / stride, weight_index: tap });
            }
        }
        let positions = (axis.input - phase).div_ceil(axis.stride);
        Self { image_len: axis.output, positions, stride: 1, taps }
    }

    /// Whether each position reads just the pixel of the same number.
    fn is_identity(&self) -> bool {
        matches!(self.taps[..], [Tap { offset: 0, .. }])
            && self.stride == 1
            && self.image_len == self.positions
    }
}

/// The matrix whose rows are `[batch, positions down, positions across]`, and whose columns are
/// `[taps down, taps across, channels]`.
#[derive(Clone, Debug)]
pub(super) struct Patches {
    pub down: WindowAxis,
    pub across: WindowAxis,
    /// The channels of one group.
    pub channels: usize,
    /// The channels of all groups.
    pub pixel_stride: usize,
}

/// Where the window is for one row of [`Patches`].
#[derive(Clone, Copy)]
pub(super) struct WindowPosition {
    pub image: usize,
    pub y: usize,
    pub x: usize,
}

/// Neighbouring columns whose elements are neighbours in the image too.
#[derive(Clone, Copy)]
struct Run {
    /// The offsets of its first tap.
    y_offset: isize,
    x_offset: isize,
    first_channel: usize,
    len: usize,
}

impl Patches {
    pub fn columns(&self) -> usize {
        self.down.taps.len() * self.across.taps.len() * self.channels
    }

    /// Whether each row is just one pixel, so that the image is the matrix already.
    pub fn is_pointwise(&self) -> bool {
        self.down.is_identity() && self.across.is_identity()
    }

    #[inline]
    pub fn position_of(&self, row: usize) -> WindowPosition {
        let line = row / self.across.positions;
        WindowPosition {
            image: line / self.down.positions,
            y: line % self.down.positions,
            x: row % self.across.positions,
        }
    }

    /// The longest run at the start of `columns`.
    fn first_run(&self, columns: Range<usize>) -> Run {
        let tap = columns.start / self.channels;
        let tap_down = self.down.taps[tap / self.across.taps.len()];
        let taps_across = &self.across.taps[tap % self.across.taps.len()..];

        // A run goes on into the next tap if that reads the next pixel, and no other group's channels
        // lie between.
        let mut tap_count = 1;
        if self.channels == self.pixel_stride {
            let pairs = taps_across.windows(2);
            tap_count += pairs.take_while(|pair| pair[1].offset == pair[0].offset + 1).count();
        }
        let first_channel = columns.start % self.channels;
        Run {
            y_offset: tap_down.offset,
            x_offset: taps_across[0].offset,
            first_channel,
            len: (tap_count * self.channels - first_channel).min(columns.len()),
        }
    }

    /// Copies these rows and columns to `target`, whose rows are `stride` apart and have [`COPY_UNIT`]
    /// elements to spare.
    #[inline(always)]
    pub fn copy_block<E: Copy + Default>(
        &self,
        images: &[E],
        rows: Range<usize>,
        columns: Range<usize>,
        target: &mut [E],
        stride: usize,
    ) {
        // Runs go from left to right, so each overwrites what the one before copied in excess.
        let mut column = columns.start;
        while column < columns.end {
            let run = self.first_run(column..columns.end);
            let mut row = rows.start;
            while row < rows.end {
                let first = self.position_of(row);
                let row_count = (self.across.positions - first.x).min(rows.end - row);
                let target = &mut target[(row - rows.start) * stride + column - columns.start..];
                self.copy_along_line(images, run, first, row_count, target, stride);
                row += row_count;
            }
            column += run.len;
        }
    }

    /// Copies one run for `row_count` positions of the window, which follow `first` on one line.
    #[inline(always)]
    fn copy_along_line<E: Copy + Default>(
        &self,
        images: &[E],
        run: Run,
        first: WindowPosition,
        row_count: usize,
        target: &mut [E],
        stride: usize,
    ) {
        // A line in the padding counts as empty.
        let mut line_len = 0;
        let mut from_line: &[E] = &[];
        if let Some(y) = (first.y * self.down.stride).checked_add_signed(run.y_offset)
            && y < self.down.image_len
        {
            line_len = self.across.image_len * self.pixel_stride;
            from_line = &images[(first.image * self.down.image_len + y) * line_len..];
        }

        let rounded_len = run.len.next_multiple_of(COPY_UNIT);
        for row in 0..row_count {
            let x = ((first.x + row) * self.across.stride) as isize + run.x_offset;
            let start = x * self.pixel_stride as isize + run.first_channel as isize;
            let target = &mut target[row * stride..][..rounded_len];
            if let Ok(start) = usize::try_from(start)
                && start + run.len <= line_len
                && start + rounded_len <= from_line.len()
            {
                copy_units(&from_line[start..], target);
            } else {
                let line = &from_line[..line_len.min(from_line.len())];
                copy_with_padding(line, start, &mut target[..run.len]);
            }
        }
    }
}

/// Fills `target` from `line` at `start`, with zeros for whatever lies outside the line.
#[inline(always)]
fn copy_with_padding<E: Copy + Default>(line: &[E], start: isize, target: &mut [E]) {
    target.fill(E::default());
    let padding_before = start.min(0).unsigned_abs();
    if let Some(target) = target.get_mut(padding_before..)
        && let Some(source) = line.get(start.max(0) as usize..)
    {
        let len = target.len().min(source.len());
        target[..len].copy_from_slice(&source[..len]);
    }
}

/// Fills `target`, which is a whole number of units long. A first layer's runs are too short to pay for
/// a call to `memcpy`, and a copy of constant length becomes a few vector moves instead.
#[inline(always)]
fn copy_units<E: Copy>(source: &[E], target: &mut [E]) {
    match target.len() / COPY_UNIT {
        1 => target[..COPY_UNIT].copy_from_slice(&source[..COPY_UNIT]),
        2 => target[..2 * COPY_UNIT].copy_from_slice(&source[..2 * COPY_UNIT]),
        3 => target[..3 * COPY_UNIT].copy_from_slice(&source[..3 * COPY_UNIT]),
        4 => target[..4 * COPY_UNIT].copy_from_slice(&source[..4 * COPY_UNIT]),
        _ => target.copy_from_slice(&source[..target.len()]),
    }
}
