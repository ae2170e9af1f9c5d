//! Depthwise convolutions with one of the usual windows, in all three directions.
//!
//! The rows are cut into the [`Span`]s that registers hold. There is so little arithmetic that large
//! images wait mostly for memory, so each row prefetches all that the next one will touch.

use std::ops::Range;

use super::span::{CHANNEL_UNIT, SPAN_PIXELS, Source, Span, Window};
use super::widened_rows::{MAX_ROWS, WidenedRows};
use crate::conv::channel_sums::ChannelSums;
use crate::conv::lookahead::{Block, Lookahead};
use crate::conv::stencil::{Stencil, Writes};
use crate::conv::{Axis, Direction, Geometry, in_f32};
use crate::gemm::{Addend, Output, epilogue};
use crate::parallel::{MAX_PARTS, TASK_ELEMENTS};
use crate::reduce::sum_parts;
use crate::shape::{chunk_range, element_count, part_range};
use crate::{Disjoint, Floats, Isa, SCRATCH_LEN, Workers};

/// The epilogue runs after about this many floats of a row, while they are in the first-level cache.
const SEGMENT_LEN: usize = 1024;
/// Images of up to this many floats together are likely to be in cache, and are not prefetched.
const CACHED_LEN: usize = 512 * 1024;

#[derive(Clone, Debug)]
pub(in crate::conv) struct Sliding {
    direction: Direction,
    down: Axis,
    across: Axis,
    stencil: Stencil,
    spans: Vec<Span>,
    /// The written rows of all images. For the weight's gradient, those are the rows of dy.
    row_count: usize,
    /// The floats in one row of the image that is read.
    source_row_len: usize,
    weight_len: usize,
    /// The parts that the sums of the weight's gradient are cut into.
    parts: usize,
}

/// Evaluates `$body` for the instruction set, with `$window` as the [`Window`] of `$axis`.
macro_rules! with_window {
    ($isa:expr, $axis:expr, $backward:literal, |$simd:ident, $window:ident| $body:expr) => {
        with_window!($isa, $axis, $backward, |$simd, $window| $body, (3, 1) (3, 2) (5, 1) (5, 2) (7, 1))
    };
    (
        $isa:expr, $axis:expr, $backward:literal, |$simd:ident, $window:ident| $body:expr,
        $(($taps:literal, $stride:literal))*
    ) => {
        match ($axis.size, $axis.stride) {
            $(($taps, $stride) => {
                type $window = Window<$taps, $stride, $backward>;
                vectorized!($isa, |$simd| $body)
            })*
            _ => unreachable!("the plan has checked the window"),
        }
    };
}

impl Sliding {
    /// Plans the convolution, if there is a kernel for its window and channels.
    pub fn new(geometry: &Geometry, direction: Direction) -> Option<Self> {
        let [down, across] = geometry.axes;
        let channels = geometry.in_channels;
        let is_usual = matches!((across.size, across.stride), (3 | 5, 1 | 2) | (7, 1));
        if !is_usual || across.dilation != 1 || !channels.is_multiple_of(CHANNEL_UNIT) {
            return None;
        }
        let is_input_grad = direction == Direction::InputGrad;
        let writes = if is_input_grad { Writes::Input } else { Writes::Output };
        let pixels = geometry.output_pixels();
        Some(Self {
            direction,
            down,
            across,
            stencil: Stencil::new(geometry, writes),
            spans: Span::covering(&across, writes),
            row_count: geometry.batch * if is_input_grad { down.input } else { down.output },
            source_row_len: channels * if is_input_grad { across.output } else { across.input },
            weight_len: element_count(&[down.size, across.size, channels]),
            parts: (pixels * channels / TASK_ELEMENTS).min(pixels / 32).clamp(1, MAX_PARTS),
        })
    }

    pub fn temporary_len(&self) -> usize {
        if self.direction == Direction::WeightGrad { self.parts * self.weight_len } else { 0 }
    }

    /// The scratch memory for the widened rows under a window, if they fit beside one row of dy.
    pub fn widened_len(&self) -> Option<usize> {
        let len = element_count(&[self.down.size, self.source_row_len]);
        let fits =
            len.saturating_add(self.stencil.row_len()) <= SCRATCH_LEN - epilogue::SCRATCH_LEN;
        if fits && self.down.size <= MAX_ROWS && self.down.dilation == 1 { Some(len) } else { None }
    }

    /// Takes the memory for widening `images` from the end of `scratch`, and returns the rest too.
    fn widened_rows<'a>(
        &self,
        images: Floats<'_>,
        scratch: &'a mut [f32],
    ) -> (WidenedRows<'a>, &'a mut [f32]) {
        let len = match images {
            Floats::F32(_) => 0,
            Floats::Narrow(..) => self.widened_len().expect("the plan reads narrow images"),
        };
        let (rest, slots) = scratch.split_at_mut(scratch.len() - len);
        (WidenedRows::new(slots, self.source_row_len, self.stencil.channels), rest)
    }

    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        images: Floats<'_>,
        second: Floats<'_>,
        output: Output<'_>,
    ) {
        if self.direction == Direction::WeightGrad {
            self.weight_grad(workers, images, second, output);
        } else {
            self.filter(workers, images, in_f32(second), output, None);
        }
    }

    /// A large image gives each task several windows' rows, since each widens those that it shares again.
    fn rows_per_task(&self) -> usize {
        let for_widening = (2 * self.down.size).min(self.row_count / MAX_PARTS);
        (TASK_ELEMENTS / 2).div_ceil(self.stencil.row_len()).max(for_widening)
    }

    pub fn channel_sum_rows(&self) -> Option<usize> {
        let tasks = self.row_count.div_ceil(self.rows_per_task());
        if self.direction == Direction::WeightGrad { None } else { Some(tasks) }
    }

    fn elements_of(&self, row: usize) -> Range<usize> {
        row * self.stencil.row_len()..(row + 1) * self.stencil.row_len()
    }

    fn source<'a>(
        &'a self,
        isa: Isa,
        images: Floats<'a>,
        row: usize,
        widened: &'a mut WidenedRows<'_>,
    ) -> Source<'a> {
        let source = self.stencil.source_rows(row);
        let Floats::F32(images) = images else { return widened.widen(isa, images, source) };
        let image = &images[source.image_start..][..self.stencil.image_len];
        Source { image, rows: source.links, channels: self.stencil.channels }
    }

    /// Where the last row ends that `row` reads.
    fn source_end(&self, row: usize) -> usize {
        let source = self.stencil.source_rows(row);
        let ends = source.links.iter().map(|link| link.offset + self.source_row_len);
        source.image_start + ends.max().unwrap_or(0)
    }

    /// What the row after `row` is the first to read.
    fn next_source(&self, row: usize) -> Range<usize> {
        self.source_end(row)..self.source_end(row + 1)
    }

    /// How often the kernels prefetch in one row.
    fn shares(&self, isa: Isa) -> usize {
        self.spans.len() * self.stencil.channels.div_ceil(isa.lanes())
    }

    pub fn filter(
        &self,
        workers: &mut Workers<'_>,
        images: Floats<'_>,
        weight: &[f32],
        output: Output<'_>,
        sums: Option<&mut [f32]>,
    ) {
        let isa = workers.isa;
        let Output { addend, epilogue, out, .. } = output;
        let channels = self.stencil.channels;
        let row_len = self.stencil.row_len();
        let rows_per_task = self.rows_per_task();
        let sums = ChannelSums::new(sums, channels);
        let segment_spans = SEGMENT_LEN.div_ceil(SPAN_PIXELS * channels);
        let weight = &weight[..self.weight_len];
        let out = Disjoint::new(out);

        workers.for_each(self.row_count.div_ceil(rows_per_task), &|task, scratch| {
            let (mut widened, scratch) = self.widened_rows(images, scratch);
            // SAFETY: each task has its own row.
            let mut sums = unsafe { sums.start(task) };
            for row in chunk_range(task, rows_per_task, self.row_count) {
                let mut lookahead = Lookahead::default();
                if row + 1 < self.row_count && images.len() + out.len() > CACHED_LEN {
                    let next = Block::from(self.elements_of(row + 1));
                    lookahead.add_epilogue(&out, &epilogue, next);
                    lookahead.add_output(&out, addend, next);
                    lookahead.add_range(images, self.next_source(row));
                    lookahead.share_out(self.shares(isa));
                }

                let source = self.source(isa, images, row, &mut widened);
                let addend = match addend {
                    Addend::Tensor(tensor) => Addend::Tensor(&tensor[self.elements_of(row)]),
                    Addend::Bias(bias) => Addend::Bias(&bias[..channels]),
                    other => other,
                };
                // SAFETY: each row is visited once, and this function has the epilogue to itself. All
                // operands were cut to the sizes that the spans and the stencil were made for.
                unsafe {
                    let out = out.part(row * row_len, row_len);
                    for spans in self.spans.chunks(segment_spans) {
                        let lookahead = &mut lookahead;
                        if self.direction == Direction::InputGrad {
                            with_window!(isa, self.across, true, |simd, Kernel| {
                                Kernel::filter(simd, spans, source, weight, addend, out, lookahead)
                            });
                        } else {
                            with_window!(isa, self.across, false, |simd, Kernel| {
                                Kernel::filter(simd, spans, source, weight, addend, out, lookahead)
                            });
                        }
                        let columns = Span::written_columns(spans, self.stencil.across.len());
                        let start = columns.start * channels;
                        let values = &mut out[start..columns.end * channels];
                        epilogue.apply(isa, row * row_len + start, values, scratch);
                        sums.add(isa, values);
                    }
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
        let partials = Disjoint::new(temporary);
        workers.for_each(self.parts, &|part, scratch| {
            // SAFETY: each part has one task.
            let dw = unsafe { partials.part(part * self.weight_len, self.weight_len) };
            dw.fill(0.0);
            let (mut widened, scratch) = self.widened_rows(x, scratch);
            for row in part_range(part, self.parts, self.row_count) {
                let mut lookahead = Lookahead::default();
                lookahead.add_range(x, self.next_source(row));
                lookahead.add_range(dy, self.elements_of(row + 1));
                lookahead.share_out(self.shares(isa));

                let source = self.source(isa, x, row, &mut widened);
                let dy = dy.read(isa, self.elements_of(row), scratch);
                // SAFETY: all operands were cut to the sizes that the spans and the stencil were made for.
                unsafe {
                    with_window!(isa, self.across, false, |simd, Kernel| {
                        Kernel::correlate(simd, &self.spans, source, dy, dw, &mut lookahead)
                    });
                }
            }
        });
        sum_parts(workers, temporary, self.parts, out);
        epilogue.apply_to_all(workers, out);
    }
}
