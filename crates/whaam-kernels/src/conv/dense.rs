//! Convolutions as matrix products, whose left operand is read from the image a strip at a time.

use std::ops::Range;

use super::patches::{Patches, Reads, SLACK};
use super::{Direction, Geometry};
use crate::gemm::ahead::Runs;
use crate::gemm::blocked::{Blocking, Operands};
use crate::gemm::pack::{self, Matrix, Packed, Strip};
use crate::gemm::{Output, Sizes};
use crate::{Isa, Workers};

/// One product for each group.
#[derive(Clone, Debug)]
struct Product {
    patches: Patches,
    blocking: Blocking,
    /// For the input's gradient, the first of the pixels that this product writes.
    phase: [usize; 2],
}

/// A convolution with any number of groups, or one of its gradients.
#[derive(Clone, Debug)]
pub(super) struct Dense {
    geometry: Geometry,
    direction: Direction,
    products: Vec<Product>,
}

impl Dense {
    pub fn new(
        geometry: Geometry,
        direction: Direction,
        is_prepacked: bool,
        isa: Isa,
        threads: usize,
    ) -> Self {
        let Geometry { batch, axes, in_channels, out_channels, groups } = geometry;
        let backward = direction == Direction::InputGrad;
        let phases = axes.map(|axis| if backward { axis.stride.min(axis.input) } else { 1 });
        let (read, written) =
            if backward { (out_channels, in_channels) } else { (in_channels, out_channels) };
        let product = |phase: [usize; 2]| {
            let axes = [0, 1].map(|at| {
                if backward {
                    Reads::backward(&axes[at], phase[at])
                } else {
                    Reads::forward(&axes[at])
                }
            });
            let pixels = batch * axes[0].positions * axes[1].positions;
            let patches = Patches { axes, channels: read / groups, pixel_stride: read };
            let (rows, depth) = match direction {
                Direction::WeightGrad => (patches.columns(), pixels),
                _ => (pixels, patches.columns()),
            };
            let sizes = Sizes { batches: groups, rows, columns: written / groups, depth };
            let copies_left = direction == Direction::WeightGrad || !patches.is_pointwise();
            Product {
                blocking: Blocking::new(
                    sizes,
                    isa,
                    threads,
                    [copies_left, !is_prepacked],
                    phases == [1, 1],
                ),
                patches,
                phase,
            }
        };
        let products =
            (0..phases[0] * phases[1]).map(|at| product([at / phases[1], at % phases[1]]));
        Self { geometry, direction, products: products.collect() }
    }

    pub fn temporary_len(&self) -> usize {
        self.products.iter().map(|product| product.blocking.temporary_len()).max().unwrap_or(0)
    }

    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        [image, right]: [&[f32]; 2],
        is_prepacked: bool,
        output: Output<'_>,
    ) {
        let Output { addend, mut epilogue, temporary, out } = output;
        for product in &self.products {
            let operands = Implicit { conv: self, product, image, right, is_prepacked };
            product.blocking.run(
                workers,
                &operands,
                Output { addend, epilogue: epilogue.reborrow(), temporary, out },
            );
        }
    }
}

struct Implicit<'a> {
    conv: &'a Dense,
    product: &'a Product,
    image: &'a [f32],
    right: &'a [f32],
    is_prepacked: bool,
}

impl<'a> Implicit<'a> {
    fn image(&self, group: usize) -> &'a [f32] {
        self.image.get(group * self.product.patches.channels..).unwrap_or_default()
    }

    /// The left operand, if the image is that matrix already.
    fn pointwise(&self, group: usize) -> Option<Matrix<'a>> {
        let patches = &self.product.patches;
        let matrix = Matrix::row_major(self.image(group), patches.pixel_stride);
        patches.is_pointwise().then(|| {
            if self.conv.direction == Direction::WeightGrad { matrix.transposed() } else { matrix }
        })
    }

    /// The weight, or for its gradient dy.
    fn plain_right(&self, group: usize) -> Matrix<'a> {
        Matrix::row_major(self.right, self.conv.geometry.out_channels)
            .from(0, self.bias_offset(group))
    }

    /// Packs the weight with its two channel axes swapped, one tap at a time.
    fn pack_transposed_weight(
        &self,
        isa: Isa,
        group: usize,
        depth: Range<usize>,
        columns: Range<usize>,
        packed: &mut [f32],
    ) {
        let Geometry { axes, in_channels, out_channels, groups, .. } = self.conv.geometry;
        let Patches { axes: [down, across], channels, .. } = &self.product.patches;
        let mut row = depth.start;
        while row < depth.end {
            let (tap, channel) = (row / channels, row % channels);
            let tap = down.taps[tap / across.taps.len()].1 * axes[1].size
                + across.taps[tap % across.taps.len()].1;
            let data =
                &self.right[tap * (in_channels / groups) * out_channels + group * channels..];
            let matrix = Matrix { data, row_stride: 1, column_stride: out_channels }
                .from(channel, columns.start);
            let count = (channels - channel).min(depth.end - row);
            let target = &mut packed[(row - depth.start) * isa.tile_columns()..];
            pack::pack_right(isa, matrix, [count, columns.len()], depth.len(), target);
            row += count;
        }
    }
}

// SAFETY: each row is one pixel of the output, or one row of the weight, and each group has its own
// channels of it. The pixels of one phase are distinct because the stride is at least 1.
unsafe impl Operands for Implicit<'_> {
    fn left<'s>(
        &'s self,
        isa: Isa,
        group: usize,
        rows: Range<usize>,
        depth: Range<usize>,
        room: &'s mut [f32],
    ) -> Strip<'s> {
        let (patches, sizes) = (&self.product.patches, [rows.len(), depth.len()]);
        if let Some(matrix) = self.pointwise(group) {
            return Strip::of(isa, matrix.from(rows.start, depth.start), sizes, room);
        }
        let (image, is_transposed) =
            (self.image(group), self.conv.direction == Direction::WeightGrad);
        let (pixels, columns) = if is_transposed { (depth, rows) } else { (rows, depth) };
        let stride = columns.len() + SLACK;
        let (staged, room) = room.split_at_mut(pixels.len() * stride);
        vectorized!(isa, |_t| patches.read(image, pixels, columns, staged, stride));
        let matrix = Matrix::row_major(staged, stride);
        // Read where it lies, a narrow matrix wastes little of each line.
        match is_transposed {
            true if stride <= 32 && !isa.uses_bf16 => Strip::direct(matrix.transposed()),
            true => Strip::of(isa, matrix.transposed(), sizes, room),
            false => Strip::direct(matrix),
        }
    }

    fn right<'s>(
        &'s self,
        isa: Isa,
        group: usize,
        depth: Range<usize>,
        columns: Range<usize>,
        room: &'s mut [f32],
    ) -> Packed<'s> {
        if self.is_prepacked {
            return Packed::new(isa, self.right, self.product.blocking.sizes.depth).from(
                isa,
                depth.start,
                columns.start,
            );
        }
        if self.conv.direction == Direction::InputGrad {
            self.pack_transposed_weight(isa, group, depth.clone(), columns, room);
            return Packed::new(isa, room, depth.len());
        }
        Packed::of(
            isa,
            self.plain_right(group).from(depth.start, columns.start),
            [depth.len(), columns.len()],
            room,
        )
    }

    fn left_source(&self, group: usize, rows: Range<usize>, depth: Range<usize>) -> Runs {
        let matrix = self.pointwise(group).map(|matrix| matrix.from(rows.start, depth.start));
        matrix.map_or_else(Runs::default, |matrix| Runs::of(matrix, [rows.len(), depth.len()]))
    }

    fn right_source(
        &self,
        isa: Isa,
        group: usize,
        depth: Range<usize>,
        columns: Range<usize>,
    ) -> Runs {
        let sizes = [depth.len(), columns.len()];
        if self.is_prepacked {
            Runs::of_packed(isa, self.right(isa, group, depth, columns, &mut []), sizes)
        } else if self.conv.direction == Direction::InputGrad {
            Runs::default()
        } else {
            Runs::of(self.plain_right(group).from(depth.start, columns.start), sizes)
        }
    }

    fn row_offset(&self, group: usize, row: usize) -> usize {
        let Geometry { axes: [down, across], groups, .. } = self.conv.geometry;
        let mut pixel = row;
        if self.conv.products.len() > 1 {
            let ((batch, [y, x]), phase) = (self.product.patches.locate(row), self.product.phase);
            pixel = (batch * down.input + y * down.stride + phase[0]) * across.input
                + x * across.stride
                + phase[1];
        }
        (pixel * groups + group) * self.product.blocking.sizes.columns
    }

    fn bias_offset(&self, group: usize) -> usize {
        group * self.product.blocking.sizes.columns
    }
}
