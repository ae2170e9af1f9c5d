//! The loops of kernels in which each channel of a pixel depends on that channel of nearby pixels.

use super::{Axis, Geometry};
use crate::simd::isa::Target;

/// For each position that is written, the positions that are read and the taps that join them.
fn links(axis: &Axis, backward: bool) -> Vec<Vec<(usize, usize)>> {
    let mut links = vec![Vec::new(); if backward { axis.input } else { axis.output }];
    for output in 0..axis.output {
        for tap in 0..axis.size {
            match (output * axis.stride).checked_add_signed(axis.shift(tap)) {
                Some(input) if input < axis.input && backward => links[input].push((output, tap)),
                Some(input) if input < axis.input => links[output].push((input, tap)),
                _ => {}
            }
        }
    }
    links
}

/// Which pixels each written pixel reads. Padding simply does not appear.
#[derive(Clone, Debug)]
pub(super) struct Stencil {
    pub channels: usize,
    /// For each written row, the offsets of the rows that it reads, and their first taps.
    down: Vec<Vec<(usize, usize)>>,
    /// For each written column, the offsets within a row that it reads, and their taps.
    pub across: Vec<Vec<(usize, usize)>>,
    /// The number of floats in one image that is read.
    pub image_len: usize,
}

impl Stencil {
    /// With `backward`, the stencil writes the input's pixels and reads the output's.
    pub fn new(geometry: &Geometry, backward: bool) -> Self {
        let ([down, across], channels) = (geometry.axes, geometry.in_channels);
        let [height, width] =
            [down, across].map(|axis| if backward { axis.output } else { axis.input });
        let scaled = |axis: &Axis, step: usize, tap_step: usize| {
            let scale = |links: Vec<(usize, usize)>| {
                links.into_iter().map(|(at, tap)| (at * step, tap * tap_step)).collect()
            };
            links(axis, backward).into_iter().map(scale).collect()
        };
        Self {
            channels,
            down: scaled(&down, width * channels, across.size),
            across: scaled(&across, channels, 1),
            image_len: height * width * channels,
        }
    }

    /// The number of floats in one written row.
    pub fn row_len(&self) -> usize {
        self.across.len() * self.channels
    }

    /// The offset of the image that a written row reads, and its links to the rows there.
    #[inline(always)]
    pub fn rows_read(&self, row: usize) -> (usize, &[(usize, usize)]) {
        (row / self.down.len() * self.image_len, &self.down[row % self.down.len()])
    }
}

/// Runs `$body` over `$channels`, from channel `$at`, with `$N` vectors of `$lanes` each time:
/// `$most` where they fit, and then one.
/// Several vectors share the cost of walking the taps, and hide each other's latency.
macro_rules! for_channel_blocks {
    ($T:ident, $channels:expr, $most:literal, |$at:ident, $N:ident, $lanes:ident| $body:expr) => {{
        let mut $at = 0;
        while $at + $most * $T::LANES <= $channels {
            const $N: usize = $most;
            let $lanes = $T::LANES;
            $body;
            $at += $most * $T::LANES;
        }
        const $N: usize = 1;
        let first = $at;
        for_vectors!($T, $channels - first, |rest, $lanes| {
            let $at = first + rest;
            $body
        });
    }};
}

pub(super) use for_channel_blocks;

/// `N` neighbouring vectors of `lanes` each. Only a lone vector may be partial.
#[inline(always)]
pub(super) fn load_block<T: Target, const N: usize>(
    t: T,
    source: &[f32],
    at: usize,
    lanes: usize,
) -> [T::Vector; N] {
    let (source, mut block) = (&source[at..at + (N - 1) * T::LANES + lanes], [t.splat(0.0); N]);
    for (index, vector) in block.iter_mut().enumerate() {
        *vector = t.load(source, index * T::LANES, lanes);
    }
    block
}

/// The inverse of [`load_block`].
#[inline(always)]
pub(super) fn store_block<T: Target, const N: usize>(
    t: T,
    block: [T::Vector; N],
    target: &mut [f32],
    at: usize,
    lanes: usize,
) {
    let target = &mut target[at..at + (N - 1) * T::LANES + lanes];
    for (index, &vector) in block.iter().enumerate() {
        t.store(vector, target, index * T::LANES, lanes);
    }
}
