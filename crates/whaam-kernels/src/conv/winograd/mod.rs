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
//! The input's gradient is itself a convolution, of dy by the flipped weight. Tiles go through in
//! *chunks*, whose transformed values stay in the last-level cache.

mod tiles;
mod transforms;
mod weight;

use tiles::Tiles;
use transforms::{InputTransform, OutputTransform, Transposed};

use super::{Direction, Geometry};
use crate::gemm::epilogue::Epilogue;
use crate::gemm::{Addend, Layout, MatMul, Output, Sizes};
use crate::shape::chunk_range;
use crate::simd::{LINE_FLOATS, MAX_LANES};
use crate::{Disjoint, Isa, Walk, Workers};

/// The taps along each axis.
const TAPS: usize = 3;
/// The output pixels along each side of a tile.
const OUTPUT_SIDE: usize = 4;
/// The input pixels along each side of a tile, and the points along each axis.
const SIDE: usize = OUTPUT_SIDE + TAPS - 1;
const POINTS: usize = SIDE * SIDE;

/// The floats that one chunk should take at all points, before and after the matmuls together.
const CHUNK_LEN: usize = 3 << 18;
/// The fewest tiles in a chunk, if there are that many.
const MIN_CHUNK_TILES: usize = 48;
/// A task transforms tiles until it has had about this many channels.
const TASK_CHANNELS: usize = 256;

/// The layout of one matrix for each point.
#[derive(Clone, Copy, Debug)]
struct PointMatrices {
    rows: usize,
    /// The width of the tiles that the columns are packed in. If that is all of them, the matrix is
    /// simply row-major.
    width: usize,
    /// The distance between two points.
    stride: usize,
}

impl PointMatrices {
    fn packed(rows: usize, columns: usize, width: usize) -> Self {
        // A transform touches all points at once. An odd number of cache lines between them keeps them
        // in different sets of the cache.
        let stride = (rows * columns.next_multiple_of(width)) | LINE_FLOATS;
        Self { rows, width, stride }
    }

    fn row_major(rows: usize, columns: usize) -> Self {
        Self::packed(rows, columns, columns)
    }

    fn len(&self) -> usize {
        POINTS * self.stride
    }

    /// Where an element is at the first point.
    #[inline(always)]
    fn offset(&self, row: usize, column: usize) -> usize {
        // The test spares a row-major matrix the division.
        if column < self.width {
            row * self.width + column
        } else {
            (column / self.width * self.rows + row) * self.width + column % self.width
        }
    }

    /// The matrices as an operand of a batch of matmuls.
    fn layout(&self, row_stride: usize, column_stride: usize) -> Layout {
        let batches = Walk::new(0, [(POINTS, self.stride as isize)].into_iter());
        Layout { batches, row_stride, column_stride }
    }
}

/// The plan of a convolution of stride 1 without groups, or of one of its gradients.
#[derive(Clone, Debug)]
pub(super) struct Winograd {
    direction: Direction,
    is_prepacked: bool,
    /// The image that is read in overlapping tiles: x, or for the input's gradient dy.
    input: Tiles,
    /// The image that is written. For the weight's gradient it is dy, and is read.
    output: Tiles,
    chunk_tiles: usize,
    left: PointMatrices,
    right: PointMatrices,
    results: PointMatrices,
    matmul: MatMul,
}

/// Whether the algorithm can compute this convolution. The channels must make whole vectors.
fn applies_to(geometry: &Geometry) -> bool {
    geometry.axes.iter().all(|axis| axis.size == TAPS && axis.stride == 1 && axis.dilation == 1)
        && geometry.groups == 1
        && geometry.in_channels.is_multiple_of(MAX_LANES)
        && geometry.out_channels.is_multiple_of(MAX_LANES)
}

/// Whether the multiplications that are saved clearly outweigh the transforms.
fn is_faster(geometry: &Geometry, tile_count: usize) -> bool {
    // Costs are in multiply-adds at one point.
    const TRANSFORM_COST: f64 = 20.0;
    let weight_elements = geometry.in_channels as f64 * geometry.out_channels as f64;
    let tile_elements = tile_count as f64 * (geometry.in_channels + geometry.out_channels) as f64;
    let cost =
        tile_count as f64 * weight_elements + TRANSFORM_COST * (tile_elements + weight_elements);
    2.0 * POINTS as f64 * cost <= 0.85 * geometry.flops() as f64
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
        if !applies_to(&geometry) {
            return None;
        }
        let output = Tiles::of_output(&geometry, direction);
        let input = Tiles::of_input(&geometry, direction);
        let tile_count = input.count();
        if !is_faster(&geometry, tile_count) {
            return None;
        }

        // Each chunk reads the transformed weight again, so a large one asks for large chunks.
        let most_tiles = (CHUNK_LEN / POINTS / (input.channels + output.channels))
            .max(input.channels.min(output.channels) / 2)
            .max(MIN_CHUNK_TILES);
        let chunk_tiles = tile_count.div_ceil(tile_count.div_ceil(most_tiles));

        let left = PointMatrices::row_major(chunk_tiles, input.channels);
        let mut left_layout = left.layout(input.channels, 1);
        let mut sizes = Sizes {
            batches: POINTS,
            rows: chunk_tiles,
            columns: output.channels,
            depth: input.channels,
        };
        if direction == Direction::WeightGrad {
            left_layout = left.layout(1, input.channels);
            sizes = Sizes { rows: input.channels, depth: chunk_tiles, ..sizes };
        }
        // The transforms write the right operands packed, so those have no strides.
        let right = PointMatrices::packed(sizes.depth, sizes.columns, isa.tile_columns());
        let results = PointMatrices::row_major(sizes.rows, sizes.columns);
        // The transforms would magnify the rounding to bf16 far too much.
        let isa = Isa { uses_bf16: false, ..isa };
        let layouts = [left_layout, right.layout(0, 0)];
        let matmul = MatMul::with_spaced_results(sizes, layouts, results.stride, isa, threads);

        Some(Self {
            direction,
            is_prepacked,
            input,
            output,
            chunk_tiles,
            left,
            right,
            results,
            matmul,
        })
    }

    pub fn temporary_len(&self) -> usize {
        self.left.len() + self.right.len() + self.results.len()
    }

    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        [images, second]: [&[f32]; 2],
        output: Output<'_>,
    ) {
        let Output { addend, mut epilogue, temporary, out } = output;
        let (left, rest) = temporary.split_at_mut(self.left.len());
        let (right, results) = rest.split_at_mut(self.right.len());
        // The last chunk may reach past the last tile, and gets zeros there.
        let chunk_starts = (0..self.input.count()).step_by(self.chunk_tiles);

        if self.direction == Direction::WeightGrad {
            for first_tile in chunk_starts {
                self.transform_input(workers, images, first_tile, left);
                self.transform_output_grad(workers, second, first_tile, right);
                let sum_so_far = if first_tile == 0 { Addend::Zero } else { Addend::Output };
                self.multiply(workers, left, right, sum_so_far, results);
            }
            self.finish_weight_grad(workers, results, &mut epilogue, out);
        } else {
            self.transform_weight(workers, second, right);
            for first_tile in chunk_starts {
                self.transform_input(workers, images, first_tile, left);
                self.multiply(workers, left, right, Addend::Zero, results);
                self.finish_tiles(workers, results, first_tile, addend, &mut epilogue, out);
            }
        }
    }

    fn multiply(
        &self,
        workers: &mut Workers<'_>,
        left: &[f32],
        right: &[f32],
        addend: Addend<'_>,
        out: &mut [f32],
    ) {
        let output = Output { addend, epilogue: Epilogue::default(), temporary: &mut [], out };
        self.matmul.run(workers, crate::Floats::F32(left), crate::Floats::F32(right), output);
    }

    /// Calls `task` with the index of each tile within a chunk, and with scratch memory.
    fn for_each_tile(
        &self,
        workers: &mut Workers<'_>,
        channels: usize,
        task: &(dyn Fn(usize, &mut [f32]) + Sync),
    ) {
        let tiles_per_task = TASK_CHANNELS.div_ceil(channels);
        workers.for_each(self.chunk_tiles.div_ceil(tiles_per_task), &|index, scratch| {
            for row in chunk_range(index, tiles_per_task, self.chunk_tiles) {
                task(row, scratch);
            }
        });
    }

    /// Transforms a chunk of the input into the left operands.
    fn transform_input(
        &self,
        workers: &mut Workers<'_>,
        images: &[f32],
        first_tile: usize,
        left: &mut [f32],
    ) {
        let isa = workers.isa;
        let left = Disjoint::new(left);
        self.for_each_tile(workers, self.input.channels, &|row, _| {
            let tile = self.input.tile::<SIDE>(first_tile + row);
            // SAFETY: each row is visited once.
            unsafe { tile.to_points::<InputTransform>(isa, images, self.left, row, &left) };
        });
    }

    /// Transforms a chunk of dy into the right operands, for the weight's gradient.
    fn transform_output_grad(
        &self,
        workers: &mut Workers<'_>,
        dy: &[f32],
        first_tile: usize,
        right: &mut [f32],
    ) {
        let isa = workers.isa;
        let right = Disjoint::new(right);
        self.for_each_tile(workers, self.output.channels, &|row, _| {
            let tile = self.output.tile::<OUTPUT_SIDE>(first_tile + row);
            // SAFETY: each row is visited once.
            unsafe {
                tile.to_points::<Transposed<OutputTransform>>(isa, dy, self.right, row, &right)
            };
        });
    }

    /// Transforms a chunk's results into tiles of `out`, with the addend and the epilogue.
    fn finish_tiles(
        &self,
        workers: &mut Workers<'_>,
        results: &[f32],
        first_tile: usize,
        addend: Addend<'_>,
        epilogue: &mut Epilogue<'_>,
        out: &mut [f32],
    ) {
        let isa = workers.isa;
        let out = Disjoint::new(out);
        self.for_each_tile(workers, self.output.channels, &|row, scratch| {
            let tile = self.output.tile::<OUTPUT_SIDE>(first_tile + row);
            // SAFETY: the tiles of the output do not overlap, and each is visited once. The epilogue
            // is borrowed exclusively.
            unsafe {
                tile.write_from_points(isa, results, self.results, row, addend, &out);
                for line in tile.lines() {
                    epilogue.apply(isa, line.start, out.part(line.start, line.len()), scratch);
                }
            }
        });
    }
}
