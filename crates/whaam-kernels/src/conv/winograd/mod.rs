//! Convolutions of 3 x 3 taps by Winograd's F(4, 3), with a quarter of the multiplications.
//!
//! Tiles of the image and the weight are mapped to 36 points, at each of which the convolution is
//! one matrix product. Tiles go through in chunks that stay in the last-level cache.

mod tiles;
mod transforms;

use tiles::Tiles;
use transforms::{Filter, Input, Map, Outcome, Transposed};

use super::{Direction, Geometry};
use crate::gemm::epilogue::Epilogue;
use crate::gemm::pack::{Matrix, Packed};
use crate::gemm::{Addend, Layout, MatMul, Output, Sizes};
use crate::simd::isa::{Target, prefetch};
use crate::{Disjoint, Isa, Walk, Workers};

const POINTS: usize = 36;
/// The floats of one chunk at all points, before and after the products.
const CHUNK_LEN: usize = 3 << 18;
/// Channels come in whole vectors on every instruction set.
const CHANNEL_UNIT: usize = 16;

/// One matrix for each point.
#[derive(Clone, Copy, Debug)]
struct Points {
    rows: usize,
    /// The width of the tiles that the columns are packed in, which may be all of them.
    width: usize,
    /// The distance between two points. It is an odd number of lines, so that they miss each other
    /// in the cache.
    stride: usize,
}

impl Points {
    fn new(rows: usize, columns: usize, width: usize) -> Self {
        let stride = (rows * columns.next_multiple_of(width)) | 16;
        Self { rows, width, stride }
    }

    fn len(&self) -> usize {
        POINTS * self.stride
    }

    #[inline(always)]
    fn offset(&self, row: usize, column: usize) -> usize {
        match column < self.width {
            true => row * self.width + column,
            false => (column / self.width * self.rows + row) * self.width + column % self.width,
        }
    }

    fn layout(&self, row_stride: usize, column_stride: usize) -> Layout {
        Layout {
            batches: Walk::new(0, [(POINTS, self.stride as isize)].into_iter()),
            row_stride,
            column_stride,
        }
    }
}

/// A convolution of stride 1 without groups, or one of its gradients.
#[derive(Clone, Debug)]
pub(super) struct Winograd {
    direction: Direction,
    /// The image that is read with a border, and the one that is written or, for dw, read without.
    images: [Tiles; 2],
    /// The left operands of the products, the right ones and the results.
    points: [Points; 3],
    chunk: usize,
    products: MatMul,
}

impl Winograd {
    /// Plans the convolution, if this algorithm applies and is the faster one.
    pub fn new(geometry: Geometry, direction: Direction, isa: Isa, threads: usize) -> Option<Self> {
        let Geometry { batch, axes, in_channels, out_channels, groups } = geometry;
        let applies = axes.iter().all(|axis| (axis.size, axis.stride, axis.dilation) == (3, 1, 1))
            && groups == 1
            && (in_channels | out_channels).is_multiple_of(CHANNEL_UNIT);
        let mut sides = [
            (axes.map(|axis| axis.input), in_channels),
            (axes.map(|axis| axis.output), out_channels),
        ];
        let mut pads = axes.map(|axis| axis.pad);
        if direction == Direction::InputGrad {
            sides.reverse();
            pads = pads.map(|pad| 2 - pad);
        }
        let counts = sides[1].0.map(|len| len.div_ceil(4));
        let images = [(sides[0], pads), (sides[1], [0, 0])].map(|((size, channels), pads)| Tiles {
            batch,
            size,
            channels,
            counts,
            pads,
        });
        let (tiles, [read, written]) = (images[0].count(), images.map(|image| image.channels));

        // In multiply-adds at one point, where mapping one element costs about twenty.
        let (pairs, maps) = (read as f64 * written as f64, tiles as f64 * (read + written) as f64);
        let cost = tiles as f64 * pairs + 20.0 * (maps + pairs);
        if !applies || 2.0 * POINTS as f64 * cost > 0.85 * geometry.flops() as f64 {
            return None;
        }
        // Each chunk reads the mapped weight again, so a large one asks for large chunks.
        let wanted = (CHUNK_LEN / POINTS / (read + written)).max(read.min(written) / 2).max(48);
        let chunk = tiles.div_ceil(tiles.div_ceil(wanted));
        let (rows, depth) =
            if direction == Direction::WeightGrad { (read, chunk) } else { (chunk, read) };
        let points = [
            Points::new(chunk, read, read),
            Points::new(depth, written, isa.tile_columns()),
            Points::new(rows, written, written),
        ];
        let left = if direction == Direction::WeightGrad {
            points[0].layout(1, read)
        } else {
            points[0].layout(read, 1)
        };
        let sizes = Sizes { batches: POINTS, rows, columns: written, depth };
        // The maps would magnify the rounding to bf16 far too much.
        let isa = Isa { uses_bf16: false, ..isa };
        let products =
            MatMul::spaced(sizes, [left, points[1].layout(0, 0)], points[2].stride, isa, threads);
        Some(Self { direction, images, points, chunk, products })
    }

    pub fn temporary_len(&self) -> usize {
        self.points.iter().map(Points::len).sum()
    }

    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        [image, second]: [&[f32]; 2],
        is_prepacked: bool,
        output: Output<'_>,
    ) {
        let Output { addend, epilogue, temporary, out } = output;
        let (left, rest) = temporary.split_at_mut(self.points[0].len());
        let (right, results) = rest.split_at_mut(self.points[1].len());
        let for_weight = self.direction == Direction::WeightGrad;
        if !for_weight {
            self.spread_weight(workers, second, is_prepacked, right);
        }
        for first in (0..self.images[0].count()).step_by(self.chunk) {
            self.spread::<Input, 6>(workers, 0, (image, first), left);
            if for_weight {
                self.spread::<Transposed<Outcome>, 4>(workers, 1, (second, first), right);
            }
            let sum = if for_weight && first > 0 { Addend::Output } else { Addend::Zero };
            let output = Output {
                addend: sum,
                epilogue: Epilogue::default(),
                temporary: &mut [],
                out: results,
            };
            self.products.run(workers, [left, right], output);
            if !for_weight {
                self.collect(workers, (results, first), addend, &epilogue, out);
            }
        }
        if for_weight {
            self.collect_weight(workers, results, &epilogue, out);
        }
    }

    /// Calls `task` with each row of a chunk of the image at `side`.
    fn for_tiles(
        &self,
        workers: &mut Workers<'_>,
        side: usize,
        task: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        let step = 256_usize.div_ceil(self.images[side].channels);
        workers.for_each(self.chunk.div_ceil(step), &|index, scratch| {
            (index * step..self.chunk.min((index + 1) * step)).for_each(|row| task(row, scratch));
        });
    }

    fn spread<M: Map<SIDE, 6>, const SIDE: usize>(
        &self,
        workers: &mut Workers<'_>,
        side: usize,
        (image, first): (&[f32], usize),
        target: &mut [f32],
    ) {
        let (isa, target, tiles, points) =
            (workers.isa, Disjoint::new(target), &self.images[side], &self.points[side]);
        self.for_tiles(workers, side, |row, _| {
            // SAFETY: each row is visited once.
            unsafe {
                vectorized!(isa, |t| tiles.spread::<_, M, SIDE>(
                    t,
                    (image, first + row),
                    (points, row),
                    &target
                ))
            };
        });
    }

    fn collect(
        &self,
        workers: &mut Workers<'_>,
        (results, first): (&[f32], usize),
        addend: Addend<'_>,
        epilogue: &Epilogue<'_>,
        out: &mut [f32],
    ) {
        let (isa, out, tiles) = (workers.isa, Disjoint::new(out), &self.images[1]);
        self.for_tiles(workers, 1, |row, scratch| {
            let (corner, [lines, pixels]) = tiles.locate(first + row, 4);
            // SAFETY: the tiles of the output do not overlap, and each is visited once.
            unsafe {
                vectorized!(isa, |t| tiles.collect(
                    t,
                    (results, &self.points[2], row),
                    addend,
                    (&out, first + row)
                ));
                for at in lines.map(|line| corner as usize + line * tiles.line_len()) {
                    epilogue.apply(isa, at, out.part(at, pixels.len() * tiles.channels), scratch);
                }
            }
        });
    }

    /// Maps the weight into packed matrices. For dx it is flipped, with its channel axes swapped.
    fn spread_weight(
        &self,
        workers: &mut Workers<'_>,
        weight: &[f32],
        is_prepacked: bool,
        target: &mut [f32],
    ) {
        const DEPTH: usize = 64;
        #[inline(always)]
        fn spread<T: Target>(t: T, taps: [&[f32]; 9], points: [&mut [f32]; POINTS]) {
            for at in (0..points[0].len()).step_by(T::LANES) {
                Filter::square(
                    t,
                    #[inline(always)]
                    |down, across| t.load(taps[down * 3 + across], at, T::LANES),
                    #[inline(always)]
                    |down, across, value| t.store(value, points[down * 6 + across], at, T::LANES),
                );
            }
        }
        let (isa, target, points) = (workers.isa, Disjoint::new(target), &self.points[1]);
        let ([read, written], width) = (self.images.map(|image| image.channels), points.width);
        let (blocks, tiles) = (read.div_ceil(DEPTH), written.div_ceil(width));
        workers.for_each(blocks * tiles, &|index, scratch| {
            // Neighbouring tasks read neighbouring memory.
            let (block, tile) = match self.direction == Direction::Forward && !is_prepacked {
                true => (index / tiles, index % tiles),
                false => (index % blocks, index / blocks),
            };
            let (row, column) = (block * DEPTH, tile * width);
            let sizes = [DEPTH.min(read - row), width.min(written - column)];
            let mut taps = [&[][..]; 9];
            for (tap, room) in scratch.chunks_exact_mut(DEPTH * width + 16).take(9).enumerate() {
                let matrix = match self.direction {
                    _ if is_prepacked => {
                        taps[tap] = Packed::new(isa, weight, 9 * read)
                            .from(isa, tap * read + row, column)
                            .data;
                        continue;
                    }
                    Direction::Forward => {
                        Matrix::row_major(&weight[tap * read * written..], written)
                    }
                    _ => {
                        Matrix::row_major(&weight[(8 - tap) * read * written..], read).transposed()
                    }
                };
                taps[tap] = Packed::of(isa, matrix.from(row, column), sizes, room).data;
            }
            // SAFETY: each task has its own rows of one tile at every point.
            let own = |point| unsafe {
                target.part(point * points.stride + points.offset(row, column), sizes[0] * width)
            };
            vectorized!(isa, |t| spread(t, taps, std::array::from_fn(own)));
        });
    }

    fn collect_weight(
        &self,
        workers: &mut Workers<'_>,
        sums: &[f32],
        epilogue: &Epilogue<'_>,
        out: &mut [f32],
    ) {
        const RUN: usize = 1024;
        #[inline(always)]
        fn collect<T: Target>(t: T, sums: &[f32], stride: usize, taps: [&mut [f32]; 9]) {
            for at in (0..taps[0].len()).step_by(T::LANES) {
                Transposed::<Filter>::square(
                    t,
                    #[inline(always)]
                    |down, across| {
                        let at = (down * 6 + across) * stride + at;
                        prefetch(sums.as_ptr().wrapping_add(at + 32));
                        t.load(sums, at, T::LANES)
                    },
                    #[inline(always)]
                    |down, across, value| t.store(value, taps[down * 3 + across], at, T::LANES),
                );
            }
        }
        let (isa, tap_len, out) = (workers.isa, out.len() / 9, Disjoint::new(out));
        workers.for_each(tap_len.div_ceil(RUN), &|index, scratch| {
            let (at, len) = (index * RUN, RUN.min(tap_len - index * RUN));
            // SAFETY: each task has its own run of every tap, and takes each once at a time.
            unsafe {
                let own = |tap: usize| out.part(tap * tap_len + at, len);
                vectorized!(isa, |t| collect(
                    t,
                    &sums[at..],
                    self.points[2].stride,
                    std::array::from_fn(own)
                ));
                (0..9).for_each(|tap| epilogue.apply(isa, tap * tap_len + at, own(tap), scratch));
            }
        });
    }
}
