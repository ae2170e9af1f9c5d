//! Convolutions with a small weight, such as a network's first layer, and their gradients.
//!
//! These have so few channels that copying each patch would take as long as multiplying it. So a task
//! copies only a *strip* of the image, with its padding, and the matmul reads the patches where they
//! lie in that. The copy also puts the channels last, so an image may arrive in planes.
//!
//! With a stride of 1, the input's gradient is itself a convolution, of dy by the flipped weight.

use std::ops::Range;

use super::cached::{CachedMatMul, Left, Right, Runs, column_unit, register_tiles};
use super::lookahead::{Block, Lookahead};
use super::{Axis, Choices, Direction, Geometry, in_f32};
use crate::gemm::matrix::Matrix;
use crate::gemm::pack::{Packed, StoredMatrix};
use crate::gemm::{Addend, Output, Prepacked, epilogue};
use crate::parallel::MAX_PARTS;
use crate::reduce::sum_parts;
use crate::shape::{chunk_range, chunks_of, element_count, part_range};
use crate::{Disjoint, Floats, Isa, SCRATCH_LEN, Workers};

/// The most channels of a picture. A patch of one is slow to copy, because its runs are short.
const PICTURE_CHANNELS: usize = 4;
/// With up to so many channels on each side, a copied patch would serve few multiplications.
const MAX_IN_CHANNELS: usize = 32;
const MAX_OUT_CHANNELS: usize = 16;
/// The most pixels in a line of the output. A task takes whole lines, so longer ones share out badly.
const MAX_WIDTH: usize = 2048;
/// The most floats in the packed weight, and in a strip. Both are in a task's scratch memory.
const MAX_WEIGHT_LEN: usize = 48 * 1024;
const MAX_STRIP_LEN: usize = 192 * 1024;
/// About this many pixels of the output are in a strip, and in one matmul of each direction.
const STRIP_PIXELS: usize = 800;
const FORWARD_PIXELS: usize = 128;
const WEIGHT_GRAD_PIXELS: usize = 48;
/// From this many elements in a patch, a matmul in bf16 is faster in spite of the copy.
const MIN_BF16_DEPTH: usize = 64;

#[derive(Clone, Debug)]
pub(super) struct Direct {
    /// For the input's gradient, that of the convolution which computes it.
    geometry: Geometry,
    direction: Direction,
    choices: Choices,
    /// The lines of the output that one strip gives.
    strip_lines: usize,
    /// The lines of the output that one matmul takes.
    matmul_lines: usize,
    /// The floats in one line of a strip.
    line_len: usize,
}

/// Some lines of one image of the output.
struct Strip {
    image: usize,
    lines: Range<usize>,
}

impl Direct {
    /// Plans the convolution, if this algorithm applies.
    pub fn new(
        geometry: Geometry,
        direction: Direction,
        choices: Choices,
        isa: Isa,
    ) -> Option<Self> {
        let geometry =
            if direction == Direction::InputGrad { reversed(geometry)? } else { geometry };
        let Geometry { axes: [down, across], in_channels, out_channels, groups, .. } = geometry;
        let depth = element_count(&[geometry.taps(), in_channels]);
        let is_narrow = geometry.taps() > 1
            && in_channels <= MAX_IN_CHANNELS
            && out_channels <= MAX_OUT_CHANNELS;
        let applies = groups == 1
            && (in_channels <= PICTURE_CHANNELS || is_narrow)
            && across.dilation == 1
            && across.output <= MAX_WIDTH
            && out_channels.is_multiple_of(column_unit(isa))
            && element_count(&[depth, out_channels.next_multiple_of(isa.tile_columns())])
                <= MAX_WEIGHT_LEN
            && !(isa.uses_bf16 && depth >= MIN_BF16_DEPTH);
        if !applies {
            return None;
        }

        let matmul_pixels =
            if direction == Direction::WeightGrad { WEIGHT_GRAD_PIXELS } else { FORWARD_PIXELS };
        let matmul_lines = (matmul_pixels / across.output).clamp(1, down.output);
        let most_lines = (STRIP_PIXELS / across.output).max(matmul_lines);
        let strip_lines = down.output.div_ceil(down.output.div_ceil(most_lines));
        let width = element_count(&[across.output - 1, across.stride]).saturating_add(across.size);
        let line_len = element_count(&[width, in_channels]);
        let plan = Self { geometry, direction, choices, strip_lines, matmul_lines, line_len };
        let strip_len = element_count(&[plan.lines_read(strip_lines) + 1, line_len]);
        if strip_len <= MAX_STRIP_LEN { Some(plan) } else { None }
    }

    pub fn reads_planes(&self) -> bool {
        self.choices.has_planar_images && self.geometry.in_channels <= PICTURE_CHANNELS
    }

    /// The lines of dy that one matmul takes are widened at once, beside the strip.
    pub fn reads_narrow_images(&self) -> bool {
        let Geometry { axes: [_, across], out_channels, .. } = self.geometry;
        self.matmul_lines * across.output * out_channels <= SCRATCH_LEN - MAX_STRIP_LEN
    }

    /// The lines of the padded input that so many `lines` of the output read.
    fn lines_read(&self, lines: usize) -> usize {
        let down = self.geometry.axes[0];
        (lines - 1) * down.stride + (down.size - 1) * down.dilation + 1
    }

    fn depth(&self) -> usize {
        self.geometry.taps() * self.geometry.in_channels
    }

    fn strips_in_image(&self) -> usize {
        self.geometry.axes[0].output.div_ceil(self.strip_lines)
    }

    fn strip_count(&self) -> usize {
        self.geometry.batch * self.strips_in_image()
    }

    fn strip(&self, index: usize) -> Strip {
        let in_image = index % self.strips_in_image();
        let lines = chunk_range(in_image, self.strip_lines, self.geometry.axes[0].output);
        Strip { image: index / self.strips_in_image(), lines }
    }

    /// The parts that the sums of the weight's gradient are cut into.
    fn parts(&self) -> usize {
        self.strip_count().min(MAX_PARTS)
    }

    pub fn temporary_len(&self) -> usize {
        match self.direction {
            Direction::WeightGrad => self.parts() * self.depth() * self.geometry.out_channels,
            Direction::InputGrad => self.depth() * self.geometry.out_channels,
            Direction::Forward => 0,
        }
    }

    /// The elements of some `lines` of one image of the output.
    fn output_elements(&self, image: usize, lines: Range<usize>) -> Range<usize> {
        let Geometry { axes: [down, across], out_channels, .. } = self.geometry;
        let offset = |line: usize| (image * down.output + line) * across.output * out_channels;
        offset(lines.start)..offset(lines.end)
    }

    /// Copies what `strip` reads to `target`, with zeros for the padding. That must have a line to spare.
    fn copy_strip(&self, isa: Isa, images: Floats<'_>, strip: &Strip, target: &mut [f32]) {
        let Geometry { axes: [down, across], in_channels: channels, .. } = self.geometry;
        let plane_len = down.input * across.input;
        let image_start = strip.image * plane_len * channels;
        let width = self.line_len / channels;
        let before = across.pad.clamp(0, width as isize) as usize;
        let skipped = across.pad.min(0).unsigned_abs().min(across.input);
        let len = (across.input - skipped).min(width - before);

        let (lines, buffer) =
            target.split_at_mut(self.lines_read(strip.lines.len()) * self.line_len);
        for (index, line) in lines.chunks_exact_mut(self.line_len).enumerate() {
            // A line above the image wraps around, and so counts as one below it.
            let y = (strip.lines.start * down.stride + index).wrapping_add_signed(-down.pad);
            if y >= down.input {
                line.fill(0.0);
                continue;
            }
            line[..before * channels].fill(0.0);
            line[(before + len) * channels..].fill(0.0);
            let inside = &mut line[before * channels..][..len * channels];
            let first_pixel = y * across.input + skipped;
            if self.reads_planes() && channels > 1 {
                let stored = StoredMatrix::new(
                    images,
                    image_start + first_pixel,
                    [channels, len],
                    [plane_len, 1],
                );
                let planes = stored.widened(isa, buffer);
                vectorized!(isa, |_simd| match channels {
                    2 => interleave::<2>(planes, inside),
                    3 => interleave::<3>(planes, inside),
                    _ => interleave::<PICTURE_CHANNELS>(planes, inside),
                });
            } else {
                images.copy_to(isa, image_start + first_pixel * channels, inside);
            }
        }
    }

    /// The patches of some `lines` of the output, as rows. `copy` holds their `strip`.
    fn patches<'a>(&self, copy: &'a [f32], strip: &Strip, lines: &Range<usize>) -> Left<'a> {
        let Geometry { axes: [down, across], in_channels, .. } = self.geometry;
        let line_stride = down.stride * self.line_len;
        Left {
            data: &copy[(lines.start - strip.lines.start) * line_stride..],
            rows: Runs {
                runs: lines.len(),
                run_stride: line_stride,
                run_len: across.output,
                stride: across.stride * in_channels,
            },
            steps: Runs {
                runs: down.size,
                run_stride: down.dilation * self.line_len,
                run_len: across.size * in_channels,
                stride: 1,
            },
        }
    }

    /// Adds the lines of the image that strip number `index` reads.
    fn add_input(&self, lookahead: &mut Lookahead, images: Floats<'_>, index: usize) {
        let Geometry { axes: [down, across], in_channels, .. } = self.geometry;
        let Strip { image, lines } = self.strip(index);
        let first_line = (lines.start * down.stride).saturating_add_signed(-down.pad);
        let planes = if self.reads_planes() { in_channels } else { 1 };
        let line_len = across.input * in_channels / planes;
        for plane in 0..planes {
            let start = ((image * planes + plane) * down.input + first_line) * line_len;
            lookahead.add_range(images, start..start + self.lines_read(lines.len()) * line_len);
        }
    }

    pub fn run(&self, workers: &mut Workers<'_>, [x, second]: [Floats<'_>; 2], output: Output<'_>) {
        if self.direction == Direction::WeightGrad {
            self.weight_grad(workers, x, second, output);
        } else {
            self.forward(workers, x, in_f32(second), output);
        }
    }

    /// Writes the weight with its taps in reverse, and its two axes of channels swapped.
    fn flip<'a>(&self, weight: &[f32], flipped: &'a mut [f32]) -> &'a [f32] {
        let Geometry { in_channels, out_channels, .. } = self.geometry;
        let tap_len = in_channels * out_channels;
        for (tap, target) in weight.rchunks_exact(tap_len).zip(flipped.chunks_exact_mut(tap_len)) {
            for (in_channel, row) in target.chunks_exact_mut(out_channels).enumerate() {
                for (out_channel, value) in row.iter_mut().enumerate() {
                    *value = tap[out_channel * in_channels + in_channel];
                }
            }
        }
        flipped
    }

    fn forward(
        &self,
        workers: &mut Workers<'_>,
        x: Floats<'_>,
        weight: &[f32],
        output: Output<'_>,
    ) {
        let isa = workers.isa;
        let Output { addend, epilogue, temporary, out } = output;
        let weight = if self.direction == Direction::InputGrad {
            self.flip(weight, temporary)
        } else {
            weight
        };
        let depth = self.depth();
        let columns = self.geometry.out_channels;
        let out = Disjoint::new(out);

        workers.for_each(self.strip_count(), &|index, scratch| {
            let (epilogue_scratch, rest) = scratch.split_at_mut(epilogue::SCRATCH_LEN);
            let (packed, copy) = rest.split_at_mut(Prepacked { depth, columns }.len(isa));
            let right = if self.choices.is_prepacked {
                Packed::new(isa, weight, depth, columns)
            } else {
                Packed::pack(isa, Matrix::row_major(weight, depth, columns), packed)
            };
            let strip = self.strip(index);
            self.copy_strip(isa, x, &strip, copy);

            for lines in chunks_of(strip.lines.clone(), self.matmul_lines) {
                let elements = self.output_elements(strip.image, lines.clone());
                let mut lookahead = Lookahead::default();
                if lines.end == strip.lines.end {
                    self.add_input(&mut lookahead, x, index + 1);
                }
                let next = Block::from(elements.end..out.len().min(elements.end + elements.len()));
                lookahead.add_epilogue(&out, &epilogue, next);
                lookahead.add_output(&out, addend, next);
                lookahead.share_out(register_tiles(isa, elements.len() / columns, columns));

                let addend = match addend {
                    Addend::Tensor(tensor) => Addend::Tensor(&tensor[elements.clone()]),
                    other => other,
                };
                let matmul = CachedMatMul {
                    left: self.patches(copy, &strip, &lines),
                    right: right.into(),
                    addend,
                };
                // SAFETY: each line is visited once, and this function has the epilogue to itself.
                unsafe {
                    let values = out.part(elements.start, elements.len());
                    matmul.run(isa, values, &mut lookahead);
                    epilogue.apply(isa, elements.start, values, epilogue_scratch);
                }
            }
        });
    }

    fn weight_grad(
        &self,
        workers: &mut Workers<'_>,
        x: Floats<'_>,
        dy: Floats<'_>,
        output: Output<'_>,
    ) {
        let isa = workers.isa;
        let Output { mut epilogue, temporary, out, .. } = output;
        let columns = self.geometry.out_channels;
        let partials = Disjoint::new(temporary);

        workers.for_each(self.parts(), &|part, scratch| {
            let (copy, widened) = scratch.split_at_mut(MAX_STRIP_LEN);
            // SAFETY: each part has one task.
            let dw = unsafe { partials.part(part * out.len(), out.len()) };
            let mut addend = Addend::Zero;
            for index in part_range(part, self.parts(), self.strip_count()) {
                let strip = self.strip(index);
                self.copy_strip(isa, x, &strip, copy);
                for lines in chunks_of(strip.lines.clone(), self.matmul_lines) {
                    let elements = self.output_elements(strip.image, lines.clone());
                    let mut lookahead = Lookahead::default();
                    if lines.end == strip.lines.end {
                        self.add_input(&mut lookahead, x, index + 1);
                    }
                    lookahead.add_range(dy, elements.end..elements.end + elements.len());
                    lookahead.share_out(register_tiles(isa, self.depth(), columns));

                    let patches = self.patches(copy, &strip, &lines);
                    let left = Left { rows: patches.steps, steps: patches.rows, ..patches };
                    let right = Right::row_major(isa, dy.read(isa, elements, widened), columns);
                    CachedMatMul { left, right, addend }.run(isa, dw, &mut lookahead);
                    addend = Addend::Output;
                }
            }
        });
        sum_parts(workers, temporary, self.parts(), out);
        epilogue.apply_to_all(workers, out);
    }
}

/// The convolution that gives dx from dy, if the strides are 1.
fn reversed(geometry: Geometry) -> Option<Geometry> {
    if geometry.axes.iter().any(|axis| axis.stride != 1) {
        return None;
    }
    // The flipped window reaches back as far as the forward one reached ahead.
    let axes = geometry.axes.map(|axis| Axis {
        input: axis.output,
        output: axis.input,
        pad: axis.tap_offset(axis.size - 1),
        ..axis
    });
    let Geometry { in_channels, out_channels, .. } = geometry;
    Some(Geometry { axes, in_channels: out_channels, out_channels: in_channels, ..geometry })
}

/// Writes the transpose of `planes`, which has `N` rows. The compiler turns this into shuffles.
#[inline(always)]
fn interleave<const N: usize>(planes: Matrix<'_>, target: &mut [f32]) {
    let (pixels, _) = target.as_chunks_mut::<N>();
    let mut rows: [&[f32]; N] = [&[]; N];
    for (channel, row) in rows.iter_mut().enumerate() {
        *row = &planes.row(channel)[..pixels.len()];
    }
    for (x, pixel) in pixels.iter_mut().enumerate() {
        for (value, row) in pixel.iter_mut().zip(&rows) {
            *value = row[x];
        }
    }
}
