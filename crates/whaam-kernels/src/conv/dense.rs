//! Convolutions as matrix products, whose left operand is read from the image a strip at a time.

use std::ops::Range;

use super::patches::{Patches, Reads};
use super::{Direction, Geometry};
use crate::gemm::blocked::{BLOCK_DEPTH, Blocking, Operands, STRIP_ROWS};
use crate::gemm::pack::{self, Matrix, Strip};
use crate::gemm::{Addend, Sizes};
use crate::{Isa, Team};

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
    pub fn new(geometry: Geometry, direction: Direction, isa: Isa, threads: usize) -> Self {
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
                blocking: Blocking::new(sizes, isa, threads, copies_left, phases == [1, 1]),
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
        team: &mut Team<'_>,
        [image, right]: [&[f32]; 2],
        addend: Addend<'_>,
        temporary: &mut [f32],
        out: &mut [f32],
    ) {
        for product in &self.products {
            product.blocking.run(
                team,
                &Implicit { conv: self, product, image, right },
                addend,
                temporary,
                out,
            );
        }
    }
}

struct Implicit<'a> {
    conv: &'a Dense,
    product: &'a Product,
    image: &'a [f32],
    right: &'a [f32],
}

impl Implicit<'_> {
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
        scratch: &'s mut [f32],
    ) -> Strip<'s> {
        let patches = &self.product.patches;
        let image = self.image.get(group * patches.channels..).unwrap_or_default();
        let transposed = self.conv.direction == Direction::WeightGrad;
        if patches.is_pointwise() {
            let (row_stride, column_stride) =
                if transposed { (1, patches.pixel_stride) } else { (patches.pixel_stride, 1) };
            let matrix =
                Matrix { data: image, row_stride, column_stride }.from(rows.start, depth.start);
            return Strip::of(isa, matrix, rows.len(), depth.len(), scratch);
        }
        let (staged, scratch) = scratch.split_at_mut(STRIP_ROWS * BLOCK_DEPTH + 16);
        if transposed {
            vectorized!(isa, |_t| patches.read(
                image,
                depth.clone(),
                rows.clone(),
                staged,
                rows.len()
            ));
            let matrix = Matrix { data: staged, row_stride: 1, column_stride: rows.len() };
            return Strip::of(isa, matrix, rows.len(), depth.len(), scratch);
        }
        vectorized!(isa, |_t| patches.read(image, rows, depth.clone(), staged, depth.len()));
        Strip::direct(Matrix { data: staged, row_stride: depth.len(), column_stride: 1 })
    }

    fn pack_right(
        &self,
        isa: Isa,
        group: usize,
        depth: Range<usize>,
        columns: Range<usize>,
        packed: &mut [f32],
    ) {
        if self.conv.direction == Direction::InputGrad {
            return self.pack_transposed_weight(isa, group, depth, columns, packed);
        }
        let matrix = Matrix {
            data: self.right,
            row_stride: self.conv.geometry.out_channels,
            column_stride: 1,
        };
        let matrix = matrix.from(depth.start, self.bias_offset(group) + columns.start);
        pack::pack_right(isa, matrix, [depth.len(), columns.len()], depth.len(), packed);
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
