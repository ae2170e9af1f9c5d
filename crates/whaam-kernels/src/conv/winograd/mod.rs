//! Convolutions of 3 x 3 taps by Winograd's F(4, 3), with a quarter of the multiplications.
//!
//! Convolving is multiplying polynomials, and that can be done by evaluating both at a few points,
//! multiplying the values, and interpolating. Along one axis, 4 outputs of 3 taps need 6 points. So a
//! tile of 4 x 4 output pixels takes 36 multiplications for each pair of channels, rather than 144. See
//! Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016).
//!
//! | | Forward pass, and input's gradient | Weight's gradient |
//! |---|---|---|
//! | Transform to the 36 points | The weight, and 6 x 6 tiles of the image | 6 x 6 tiles of x, 4 x 4 of dy |
//! | One matmul at each point | `[tiles, channels]` by `[channels, channels]` | `[channels, tiles]` by `[tiles, channels]` |
//! | Transform back | To 4 x 4 tiles of the result | To the 3 x 3 taps |
//!
//! The input's gradient is itself a convolution, of dy by the flipped weight. A stride of 2 has other
//! transforms and 81 points, which `strided` explains.
//!
//! Transformed values are 2.25 times as large as an image, and 4 times as large as a weight. Written to
//! memory, they would cost much of what the multiplications save. So the larger of the two is
//! transformed a piece at a time, by the task that multiplies it, and stays in that core's cache.
//! `filter` and `weight_grad` each have both ways.

mod filter;
mod grid;
mod points;
mod strided;
mod tiles;
mod transforms;
mod weight;
mod weight_grad;

use std::ops::Range;

use filter::Filter;
use grid::{Chunk, Grid, Place};
use strided::WEIGHT_POINTS;
use tiles::Images;
use weight::Storage;
use weight_grad::WeightGrad;

use super::{Direction, Geometry, in_f32};
use crate::gemm::Output;
use crate::shape::{chunk_range, part_range};
use crate::simd::MAX_LANES;
use crate::{Floats, Isa, SCRATCH_LEN, Workers};

/// The taps along each axis.
const TAPS: usize = 3;
const WINDOW_TAPS: usize = TAPS * TAPS;
/// The positions of the window along each side of a tile.
const OUTPUT_SIDE: usize = 4;
/// The points along each axis of a transformed weight, and of a tile if the stride is 1.
const SIDE: usize = OUTPUT_SIDE + TAPS - 1;
const POINTS: usize = SIDE * SIDE;
/// The points along each axis of a tile if the stride is 2.
const STRIDED_SIDE: usize = 2 * OUTPUT_SIDE + 1;

/// A task that only transforms tiles goes on until it has had about this many channels.
const TASK_CHANNELS: usize = 512;

/// The stride of a convolution, which decides its transforms.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Stride {
    One,
    Two,
}

impl Stride {
    /// The points of a tile.
    #[inline]
    fn points(self) -> usize {
        match self {
            Self::One => POINTS,
            Self::Two => STRIDED_SIDE * STRIDED_SIDE,
        }
    }

    /// The point of the weight that a tile's `point` meets.
    #[inline]
    fn weight_point(self, point: usize) -> usize {
        match self {
            Self::One => point,
            Self::Two => {
                WEIGHT_POINTS[point / STRIDED_SIDE] * SIDE + WEIGHT_POINTS[point % STRIDED_SIDE]
            }
        }
    }
}

/// The two images of a convolution, and the tiles that they are cut into.
#[derive(Clone, Debug)]
struct Tiling {
    stride: Stride,
    grid: Grid,
    /// The image that is read in overlapping tiles: x, or for the input's gradient dy.
    input: Images,
    /// The image that is written. For the weight's gradient it is dy, and is read.
    output: Images,
}

impl Tiling {
    fn new(geometry: &Geometry, direction: Direction) -> Self {
        let Geometry { batch, axes: [down, across], in_channels, out_channels, .. } = *geometry;
        let stride = if down.stride == 1 { Stride::One } else { Stride::Two };
        let x = Images {
            batch,
            height: down.input,
            width: across.input,
            channels: in_channels,
            step: down.stride,
            side: OUTPUT_SIDE * down.stride,
            pad: [0, 0],
        };
        let y = Images {
            height: down.output,
            width: across.output,
            channels: out_channels,
            step: 1,
            side: OUTPUT_SIDE,
            ..x
        };
        let pads = [down.pad, across.pad];

        let [input, output] = match (direction, stride) {
            // The flipped window reaches back as far as the forward one reached ahead.
            (Direction::InputGrad, Stride::One) => {
                [Images { side: SIDE, pad: pads.map(|pad| TAPS as isize - 1 - pad), ..y }, x]
            }
            // Each position writes two pixels of dx: those under a window's middle and last tap.
            (Direction::InputGrad, Stride::Two) => [
                Images {
                    side: OUTPUT_SIDE + 1,
                    pad: pads.map(|pad| -(pad - 1).div_euclid(2)),
                    ..y
                },
                Images { pad: pads.map(|pad| (pad - 1).rem_euclid(2)), ..x },
            ],
            (_, Stride::One) => [Images { side: SIDE, pad: pads, ..x }, y],
            (_, Stride::Two) => [Images { side: STRIDED_SIDE, pad: pads, ..x }, y],
        };
        let positions = |len: usize, pad: isize| (len + pad as usize).div_ceil(output.step);
        let height = positions(output.height, output.pad[0]);
        let width = positions(output.width, output.pad[1]);
        Self { stride, grid: Grid::new(batch, height, width, stride), input, output }
    }

    /// Whether the multiplications that are saved clearly outweigh the transforms.
    fn is_faster(&self, geometry: &Geometry, direction: Direction) -> bool {
        // The costs of transforming one channel at a point and one pair of channels, in multiply-adds.
        const POINT_COST: f64 = 14.0;
        const WEIGHT_COST: f64 = 220.0;
        let tiles = self.grid.count();
        let pairs = self.input.channels as f64 * self.output.channels as f64;
        let values = (tiles * self.stride.points()) as f64
            * (self.input.channels + self.output.channels) as f64;
        let rows = self.grid.chunk(0..tiles).total_rows() as f64;
        // That gradient writes so many values for each multiplication that they leave the cache.
        let is_spilled = direction == Direction::WeightGrad && self.stride == Stride::Two;
        let point_cost = if is_spilled { 1.8 * POINT_COST } else { POINT_COST };
        let cost = (rows + WEIGHT_COST) * pairs + point_cost * values;
        2.0 * cost <= 0.85 * geometry.flops() as f64
    }

    /// Calls `visit` with each tile of `chunk` and with scratch memory, on all threads.
    fn for_each_tile(
        &self,
        workers: &mut Workers<'_>,
        chunk: &Chunk,
        visit: &(dyn Fn(&Place, &mut [f32]) + Sync),
    ) {
        let Range { start, end } = chunk.tiles;
        let tiles_per_task = TASK_CHANNELS.div_ceil(self.input.channels);
        workers.for_each((end - start).div_ceil(tiles_per_task), &|task, scratch| {
            let tiles = chunk_range(task, tiles_per_task, end - start);
            for place in self.grid.places(chunk, start + tiles.start..start + tiles.end) {
                visit(&place, scratch);
            }
        });
    }
}

/// Some tiles, cut into chunks of nearly equal length.
#[derive(Clone, Debug)]
struct Chunks {
    tiles: Range<usize>,
    count: usize,
}

impl Chunks {
    fn new(tiles: Range<usize>, most_tiles: usize) -> Self {
        Self { count: tiles.len().div_ceil(most_tiles), tiles }
    }

    fn longest(&self) -> usize {
        self.tiles.len().div_ceil(self.count)
    }

    /// The tiles of one chunk. The chunk after the last has none.
    fn tiles_of(&self, index: usize) -> Range<usize> {
        let Range { start, end } = self.tiles;
        let tiles = part_range(index, self.count, end - start);
        start + tiles.start..end.min(start + tiles.end)
    }
}

/// The plan of a convolution of stride 1 or 2 without groups, or of one of its gradients.
#[derive(Clone, Debug)]
pub(super) enum Winograd {
    Filter(Filter),
    WeightGrad(WeightGrad),
}

/// Whether the algorithm can compute this convolution. The channels must make whole vectors, and a
/// widened tile must fit the scratch memory.
fn applies_to(geometry: &Geometry, isa: Isa) -> bool {
    let stride = geometry.axes[0].stride;
    // The transforms would magnify the rounding to bf16, and a stride saves less than bf16 does.
    (stride == 1 || (stride == 2 && !isa.uses_bf16))
        && geometry
            .axes
            .iter()
            .all(|axis| axis.size == TAPS && axis.stride == stride && axis.dilation == 1)
        && geometry.groups == 1
        && STRIDED_SIDE * STRIDED_SIDE * geometry.in_channels.max(geometry.out_channels)
            <= SCRATCH_LEN
        && geometry.in_channels.is_multiple_of(MAX_LANES)
        && geometry.out_channels.is_multiple_of(MAX_LANES)
}

impl Winograd {
    /// Plans the convolution, if this algorithm applies and is the faster one.
    pub fn new(
        geometry: Geometry,
        direction: Direction,
        is_prepacked: bool,
        isa: Isa,
        threads: usize,
    ) -> Option<Self> {
        if !applies_to(&geometry, isa) {
            return None;
        }
        let tiling = Tiling::new(&geometry, direction);
        if !tiling.is_faster(&geometry, direction) {
            return None;
        }
        let storage = match direction {
            Direction::WeightGrad => return Some(Self::WeightGrad(WeightGrad::new(tiling, isa))),
            Direction::InputGrad => Storage::Flipped,
            Direction::Forward if is_prepacked => Storage::Prepacked,
            Direction::Forward => Storage::RowMajor,
        };
        Some(Self::Filter(Filter::new(tiling, storage, isa, threads)))
    }

    pub fn temporary_len(&self) -> usize {
        match self {
            Self::Filter(plan) => plan.temporary_len(),
            Self::WeightGrad(plan) => plan.temporary_len(),
        }
    }

    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        [images, second]: [Floats<'_>; 2],
        output: Output<'_>,
    ) {
        match self {
            Self::Filter(plan) => plan.run(workers, images, in_f32(second), output),
            Self::WeightGrad(plan) => plan.run(workers, images, second, output),
        }
    }
}
