//! The inner loops of the usual depthwise windows, whose width and stride are constants.
//!
//! A *span* is eight neighbouring pixels of a written row. One vector of channels of each stays in a
//! register, and so does one row of taps. Each pixel that is read is then loaded once, and meets all
//! the taps that use it: 3 taps take 13 loads for 24 multiply-adds, where a loop over the taps takes 27.

use std::ops::Range;

use fearless_simd::prelude::*;

use crate::conv::lookahead::Lookahead;
use crate::conv::stencil::{Link, Writes};
use crate::conv::{Axis, rarely};
use crate::gemm::Addend;
use crate::simd::Target;

pub(super) const SPAN_PIXELS: usize = 8;
/// The channels must be a multiple of this, so that only the widest vectors are ever partial.
pub(super) const CHANNEL_UNIT: usize = 8;

/// The columns that one span writes and reads. Either may reach outside its row.
#[derive(Clone, Debug)]
pub(super) struct Span {
    first_written: isize,
    first_read: isize,
    /// One bit for each pixel from the first, which is set if it is inside its row.
    written_inside: u32,
    read_inside: u32,
}

fn bits_inside(first: isize, len: usize) -> u32 {
    let mut bits = 0;
    for pixel in 0..u32::BITS {
        bits |= u32::from((0..len as isize).contains(&(first + pixel as isize))) << pixel;
    }
    bits
}

#[inline(always)]
fn has_bit(bits: u32, index: usize) -> bool {
    if bits & (1 << index) == 0 {
        rarely();
        return false;
    }
    true
}

impl Span {
    /// The spans that cover a written row.
    pub fn covering(axis: &Axis, writes: Writes) -> Vec<Self> {
        let stride = axis.stride as isize;
        // The first input of a span of the gradient is under the last tap of some window.
        let reach = axis.size as isize - 1 - axis.pad;
        let [written_len, read_len] = match writes {
            Writes::Output => [axis.output, axis.input],
            Writes::Input => [axis.input, axis.output],
        };
        let start = if writes == Writes::Input { -(-reach).rem_euclid(stride) } else { 0 };

        let mut spans = Vec::new();
        for first_written in (start..written_len as isize).step_by(SPAN_PIXELS) {
            let first_read = match writes {
                Writes::Output => first_written * stride - axis.pad,
                Writes::Input => (first_written - reach) / stride,
            };
            spans.push(Self {
                first_written,
                first_read,
                written_inside: bits_inside(first_written, written_len),
                read_inside: bits_inside(first_read, read_len),
            });
        }
        spans
    }

    /// The columns that neighbouring `spans` write, in a row of `len`.
    pub fn written_columns(spans: &[Self], len: usize) -> Range<usize> {
        let start = spans[0].first_written;
        start.max(0) as usize..len.min((start + (spans.len() * SPAN_PIXELS) as isize) as usize)
    }
}

/// A window's width and stride. With `BACKWARD`, it writes inputs and reads outputs.
pub(super) struct Window<const TAPS: usize, const STRIDE: usize, const BACKWARD: bool>;

/// Repeats `$body` with `$index` as each constant below 20. The compiler does not unroll so long a loop.
macro_rules! unrolled {
    (|$index:ident| $body:block) => {
        unrolled!(|$index| $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19)
    };
    (|$index:ident| $body:block, $($value:literal)*) => {
        $({
            const $index: usize = $value;
            $body
        })*
    };
}

/// What the spans of one written row read.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    /// Holds a whole row at the offset of each link.
    pub image: &'a [f32],
    pub rows: &'a [Link],
    pub channels: usize,
}

/// One vector of channels, at the pixels of a row.
#[derive(Clone, Copy)]
struct Pixels {
    first: *mut f32,
    stride: usize,
    lanes: usize,
}

impl Pixels {
    #[inline(always)]
    fn at(self, offset: isize) -> Self {
        Self { first: self.first.wrapping_offset(offset), ..self }
    }

    /// # Safety
    ///
    /// The pixel must be readable.
    #[inline(always)]
    unsafe fn load<T: Target>(self, simd: T, pixel: usize) -> T::Vector {
        let source = self.first.wrapping_add(pixel * self.stride);
        // SAFETY: the caller guarantees it.
        unsafe {
            if T::LANES <= CHANNEL_UNIT || self.lanes == T::LANES {
                simd.read(source)
            } else {
                simd.load_partial(std::slice::from_raw_parts(source, CHANNEL_UNIT), 0.0)
            }
        }
    }

    /// # Safety
    ///
    /// The pixel must be writable.
    #[inline(always)]
    unsafe fn store<T: Target>(self, simd: T, pixel: usize, value: T::Vector) {
        let target = self.first.wrapping_add(pixel * self.stride);
        // SAFETY: the caller guarantees it.
        unsafe {
            if T::LANES <= CHANNEL_UNIT || self.lanes == T::LANES {
                simd.write(value, target);
            } else {
                simd.store_partial(value, std::slice::from_raw_parts_mut(target, CHANNEL_UNIT));
            }
        }
    }
}

/// The vector from `channel` on, in the pixels of `channels` that start at `tensor`.
#[inline(always)]
fn pixels_of<T: Target>(tensor: *const f32, channel: usize, channels: usize) -> Pixels {
    let lanes = T::LANES.min(channels - channel);
    Pixels { first: tensor.wrapping_add(channel).cast_mut(), stride: channels, lanes }
}

impl<const TAPS: usize, const STRIDE: usize, const BACKWARD: bool> Window<TAPS, STRIDE, BACKWARD> {
    /// The pixels that a span reads along each row.
    const READS: usize = if BACKWARD {
        (SPAN_PIXELS + TAPS - 2) / STRIDE + 1
    } else {
        (SPAN_PIXELS - 1) * STRIDE + TAPS
    };

    /// The pixel of the span that `tap` joins to pixel number `read`.
    #[inline(always)]
    fn written(read: usize, tap: usize) -> Option<usize> {
        const { assert!(Self::READS <= 20) };
        let pixel = if BACKWARD {
            (read * STRIDE + tap).checked_sub(TAPS - 1)?
        } else {
            let distance = read.checked_sub(tap)?;
            if distance % STRIDE != 0 {
                return None;
            }
            distance / STRIDE
        };
        if pixel < SPAN_PIXELS { Some(pixel) } else { None }
    }

    /// Testing each pixel takes as long as the few multiplications of a narrow window. So that gets a second
    /// copy of the loops, for the spans whose inner pixels are all inside.
    const HAS_FILLED_COPY: bool = TAPS == 3;
    /// The bits of all but the first pixel and the last two, and of the reads between theirs.
    const INNER_WRITES: u32 = (1 << (SPAN_PIXELS - 2)) - 2;
    const INNER_READS: u32 =
        (1 << (Self::READS - if BACKWARD { 3 / STRIDE } else { 2 * STRIDE + 1 })) - 2;

    #[inline(always)]
    fn is_filled(span: &Span) -> bool {
        span.written_inside & Self::INNER_WRITES == Self::INNER_WRITES
            && span.read_inside & Self::INNER_READS == Self::INNER_READS
    }

    /// Writes `spans` of the row `out`. An addend that is a tensor starts at that row.
    ///
    /// # Safety
    ///
    /// The spans and the links must be those of this window and these images. The weight, the row and the
    /// addend must have their full lengths, and the channels must be whole units.
    #[inline(always)]
    pub unsafe fn filter<T: Target>(
        simd: T,
        spans: &[Span],
        source: Source<'_>,
        weight: &[f32],
        addend: Addend<'_>,
        out: &mut [f32],
        lookahead: &mut Lookahead,
    ) {
        let out = out.as_mut_ptr();
        for span in spans {
            // SAFETY: the caller guarantees the operands, and the span is tested.
            unsafe {
                if const { Self::HAS_FILLED_COPY } && Self::is_filled(span) {
                    Self::filter_span::<T, true>(
                        simd, span, source, weight, addend, out, lookahead,
                    );
                } else {
                    Self::filter_span::<T, false>(
                        simd, span, source, weight, addend, out, lookahead,
                    );
                }
            }
        }
    }

    /// # Safety
    ///
    /// As for [`filter`](Self::filter). With `FILLED`, the span must [be so](Self::is_filled).
    #[inline(always)]
    unsafe fn filter_span<T: Target, const FILLED: bool>(
        simd: T,
        span: &Span,
        Source { image, rows, channels }: Source<'_>,
        weight: &[f32],
        addend: Addend<'_>,
        out: *mut f32,
        lookahead: &mut Lookahead,
    ) {
        let read_inside = span.read_inside | if FILLED { Self::INNER_READS } else { 0 };
        let written_inside = span.written_inside | if FILLED { Self::INNER_WRITES } else { 0 };
        let written = span.first_written * channels as isize;
        for channel in (0..channels).step_by(T::LANES) {
            lookahead.prefetch_share();
            let pixels_of = |tensor: *const f32| pixels_of::<T>(tensor, channel, channels);
            let source = pixels_of(image.as_ptr()).at(span.first_read * channels as isize);
            // SAFETY: the links lead to rows and taps that exist, and only pixels inside are touched.
            unsafe {
                let bias = match addend {
                    Addend::Bias(bias) => pixels_of(bias.as_ptr()).load(simd, 0),
                    _ => simd.splat(0.0),
                };
                let mut sums = [bias; SPAN_PIXELS];
                for row in rows {
                    let mut taps = [simd.splat(0.0); TAPS];
                    for (tap, value) in taps.iter_mut().enumerate() {
                        *value = pixels_of(weight.as_ptr()).load(simd, row.tap + tap);
                    }
                    let source = source.at(row.offset as isize);
                    unrolled!(|READ| {
                        if const { READ < Self::READS } && has_bit(read_inside, READ) {
                            let value = source.load(simd, READ);
                            for (tap, &factor) in taps.iter().enumerate() {
                                if let Some(pixel) = Self::written(READ, tap) {
                                    sums[pixel] = value.mul_add(factor, sums[pixel]);
                                }
                            }
                        }
                    });
                }

                let tensor = match addend {
                    Addend::Tensor(tensor) => Some(tensor.as_ptr()),
                    Addend::Output => Some(out.cast_const()),
                    Addend::Zero | Addend::Bias(_) => None,
                };
                if let Some(tensor) = tensor {
                    for (pixel, sum) in sums.iter_mut().enumerate() {
                        if has_bit(written_inside, pixel) {
                            *sum += pixels_of(tensor).at(written).load(simd, pixel);
                        }
                    }
                }
                for (pixel, &sum) in sums.iter().enumerate() {
                    if has_bit(written_inside, pixel) {
                        pixels_of(out).at(written).store(simd, pixel, sum);
                    }
                }
            }
        }
    }

    /// Adds the terms of `spans` of one row of dy to the weight's gradient.
    ///
    /// # Safety
    ///
    /// As for [`filter`](Self::filter), with `dw` as the weight.
    #[inline(always)]
    pub unsafe fn correlate<T: Target>(
        simd: T,
        spans: &[Span],
        source: Source<'_>,
        dy: &[f32],
        dw: &mut [f32],
        lookahead: &mut Lookahead,
    ) {
        let dw = dw.as_mut_ptr();
        for span in spans {
            // SAFETY: the caller guarantees the operands, and the span is tested.
            unsafe {
                if const { Self::HAS_FILLED_COPY } && Self::is_filled(span) {
                    Self::correlate_span::<T, true>(simd, span, source, dy, dw, lookahead);
                } else {
                    Self::correlate_span::<T, false>(simd, span, source, dy, dw, lookahead);
                }
            }
        }
    }

    /// # Safety
    ///
    /// As for [`correlate`](Self::correlate). With `FILLED`, the span must [be so](Self::is_filled).
    #[inline(always)]
    unsafe fn correlate_span<T: Target, const FILLED: bool>(
        simd: T,
        span: &Span,
        Source { image, rows, channels }: Source<'_>,
        dy: &[f32],
        dw: *mut f32,
        lookahead: &mut Lookahead,
    ) {
        let read_inside = span.read_inside | if FILLED { Self::INNER_READS } else { 0 };
        let written_inside = span.written_inside | if FILLED { Self::INNER_WRITES } else { 0 };
        for channel in (0..channels).step_by(T::LANES) {
            lookahead.prefetch_share();
            let pixels_of = |tensor: *const f32| pixels_of::<T>(tensor, channel, channels);
            let source = pixels_of(image.as_ptr()).at(span.first_read * channels as isize);
            let dy = pixels_of(dy.as_ptr()).at(span.first_written * channels as isize);
            // SAFETY: the links lead to rows and taps that exist, and only pixels inside are touched.
            unsafe {
                let mut gradients = [simd.splat(0.0); SPAN_PIXELS];
                for (pixel, gradient) in gradients.iter_mut().enumerate() {
                    if has_bit(written_inside, pixel) {
                        *gradient = dy.load(simd, pixel);
                    }
                }
                for row in rows {
                    let mut sums = [simd.splat(0.0); TAPS];
                    let source = source.at(row.offset as isize);
                    unrolled!(|READ| {
                        if const { READ < Self::READS } && has_bit(read_inside, READ) {
                            let value = source.load(simd, READ);
                            for (tap, sum) in sums.iter_mut().enumerate() {
                                if let Some(pixel) = Self::written(READ, tap) {
                                    *sum = value.mul_add(gradients[pixel], *sum);
                                }
                            }
                        }
                    });
                    for (tap, &sum) in sums.iter().enumerate() {
                        let total = pixels_of(dw).load(simd, row.tap + tap) + sum;
                        pixels_of(dw).store(simd, row.tap + tap, total);
                    }
                }
            }
        }
    }
}
