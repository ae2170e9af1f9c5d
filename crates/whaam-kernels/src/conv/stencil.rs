//! The loops of kernels in which each channel of a pixel depends on only that channel of nearby
//! pixels: max pooling, depthwise convolutions and their gradients.
//!
//! Which pixels those are is worked out once, in a [`Stencil`]. The inner loops then need no tests for
//! padding, strides or dilation, and each written pixel is finished in registers. That holds for a
//! gradient too, which gathers from the windows that covered a pixel rather than scattering.

use super::{Axis, Geometry};
use crate::shape::element_count;
use crate::simd::Target;

/// Along one axis, a position that is read and the tap that joins it to the one that is written. Adding
/// a link down to a link across gives the pixel's offset in its image, and the tap's index in the window.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Link {
    pub offset: usize,
    pub tap: usize,
}

/// Which side of a window a stencil writes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Writes {
    /// Each pixel of the output reads the inputs under its window.
    Output,
    /// Each pixel of the input reads the outputs whose windows cover it.
    Input,
}

/// The links of each written position along `axis`, whose positions and taps have these strides.
fn links_along(axis: &Axis, writes: Writes, stride: usize, tap_stride: usize) -> Vec<Vec<Link>> {
    let written_len = if writes == Writes::Input { axis.input } else { axis.output };
    let mut links = vec![Vec::new(); written_len];
    for output in 0..axis.output {
        for tap in 0..axis.size {
            if let Some(input) = (output * axis.stride).checked_add_signed(axis.tap_offset(tap))
                && input < axis.input
            {
                let tap = tap * tap_stride;
                match writes {
                    Writes::Output => links[output].push(Link { offset: input * stride, tap }),
                    Writes::Input => links[input].push(Link { offset: output * stride, tap }),
                }
            }
        }
    }
    links
}

/// Which pixels each written pixel reads. Padding simply does not appear.
#[derive(Clone, Debug)]
pub(super) struct Stencil {
    pub channels: usize,
    /// For each written row of an image, its links to rows.
    down: Vec<Vec<Link>>,
    /// For each written column, its links to columns.
    pub across: Vec<Vec<Link>>,
    /// The number of floats in one image that is read.
    pub image_len: usize,
}

/// What one written row reads.
#[derive(Clone, Copy)]
pub(super) struct SourceRows<'a> {
    /// The offset of the image in the batch.
    pub image_start: usize,
    pub links: &'a [Link],
}

impl Stencil {
    pub fn new(geometry: &Geometry, writes: Writes) -> Self {
        let [down, across] = geometry.axes;
        let channels = geometry.in_channels;
        let [height, width] = match writes {
            Writes::Output => [down.input, across.input],
            Writes::Input => [down.output, across.output],
        };
        Self {
            channels,
            down: links_along(&down, writes, width * channels, across.size),
            across: links_along(&across, writes, channels, 1),
            image_len: element_count(&[height, width, channels]),
        }
    }

    /// The number of floats in one written row.
    pub fn row_len(&self) -> usize {
        self.across.len() * self.channels
    }

    /// What written row number `row` reads, counting through all images.
    #[inline(always)]
    pub fn source_rows(&self, row: usize) -> SourceRows<'_> {
        let image = row / self.down.len();
        SourceRows { image_start: image * self.image_len, links: &self.down[row % self.down.len()] }
    }
}

/// `N` neighbouring vectors of channels. Several share the cost of walking the links, and hide each
/// other's latency.
#[derive(Clone, Copy)]
pub(super) struct ChannelBlock<const N: usize> {
    pub first_channel: usize,
    /// The channels in each vector. Only a lone vector may be partial.
    pub lanes: usize,
}

impl<const N: usize> ChannelBlock<N> {
    #[inline(always)]
    fn len<T: Target>(self) -> usize {
        (N - 1) * T::LANES + self.lanes
    }

    /// These channels of the pixel that starts at `pixel` in `source`.
    #[inline(always)]
    pub fn load<T: Target>(self, simd: T, source: &[f32], pixel: usize) -> [T::Vector; N] {
        let start = pixel + self.first_channel;
        self.load_exact(simd, &source[start..start + self.len::<T>()])
    }

    /// Like [`load`](Self::load), without a bounds check.
    ///
    /// # Safety
    ///
    /// These channels of that pixel must be inside `source`.
    #[inline(always)]
    pub unsafe fn load_unchecked<T: Target>(
        self,
        simd: T,
        source: &[f32],
        pixel: usize,
    ) -> [T::Vector; N] {
        // SAFETY: the caller guarantees it.
        let channels = unsafe {
            let start = source.as_ptr().add(pixel + self.first_channel);
            std::slice::from_raw_parts(start, self.len::<T>())
        };
        self.load_exact(simd, channels)
    }

    #[inline(always)]
    fn load_exact<T: Target>(self, simd: T, channels: &[f32]) -> [T::Vector; N] {
        let mut vectors = [simd.splat(0.0); N];
        for (index, vector) in vectors.iter_mut().enumerate() {
            *vector = simd.load(channels, index * T::LANES, self.lanes);
        }
        vectors
    }

    /// The inverse of [`load`](Self::load).
    #[inline(always)]
    pub fn store<T: Target>(
        self,
        simd: T,
        vectors: [T::Vector; N],
        target: &mut [f32],
        pixel: usize,
    ) {
        let start = pixel + self.first_channel;
        let channels = &mut target[start..start + self.len::<T>()];
        for (index, &vector) in vectors.iter().enumerate() {
            simd.store(vector, channels, index * T::LANES, self.lanes);
        }
    }
}

/// Runs `$body` with [`ChannelBlock`]s that cover `$channels`: of `$most` vectors while they fit, and
/// then of one.
macro_rules! for_channel_blocks {
    ($T:ident, $channels:expr, $most:literal, |$block:ident| $body:expr) => {{
        let channels: usize = $channels;
        let mut first_channel = 0;
        while first_channel + $most * $T::LANES <= channels {
            let $block = ChannelBlock::<$most> { first_channel, lanes: $T::LANES };
            $body;
            first_channel += $most * $T::LANES;
        }
        for_vectors!($T, channels - first_channel, |at, lanes| {
            let $block = ChannelBlock::<1> { first_channel: first_channel + at, lanes };
            $body
        });
    }};
}

pub(super) use for_channel_blocks;
