//! Convolutions as matmuls, whose left operand is the [`Patches`] of an image.
//!
//! | Direction | Left | Right | Result |
//! |---|---|---|---|
//! | Forward | The patches of x | The weight | y |
//! | Input's gradient | The patches of dy | The weight, with its channel axes swapped | dx |
//! | Weight's gradient | The patches of x, transposed | dy | dw |
//!
//! The groups are the batch of the matmul. With a stride, the input's gradient takes one matmul for each
//! *phase*: the pixels whose coordinates leave the same remainders. Otherwise most of its
//! multiplications would be by zeros.

use std::ops::Range;

use super::patches::{COPY_UNIT, Patches, WindowAxis};
use super::{Direction, Geometry, in_f32};
use crate::gemm::blocking::{Blocking, Constraints};
use crate::gemm::matrix::Matrix;
use crate::gemm::operands::Operands;
use crate::gemm::pack::{Packed, StoredMatrix, Strip, pack_rows_into};
use crate::gemm::prefetch::Region;
use crate::gemm::{Output, Sizes};
use crate::{Floats, Isa, Workers};

/// A transposed strip whose steps are at most this far apart wastes little of each cache line, and so
/// is read in place.
const MAX_IN_PLACE_STRIDE: usize = 32;

/// The plan of a convolution with any number of groups, or of one of its gradients.
#[derive(Clone, Debug)]
pub(super) struct Dense {
    geometry: Geometry,
    direction: Direction,
    is_prepacked: bool,
    phases: Vec<Phase>,
}

/// The matmul for one phase. Only the input's gradient has more than one.
#[derive(Clone, Debug)]
struct Phase {
    /// The first pixel that it writes.
    first_y: usize,
    first_x: usize,
    patches: Patches,
    blocking: Blocking,
}

/// The patches that the phase with this first pixel multiplies.
fn patches_of(
    geometry: &Geometry,
    direction: Direction,
    first_y: usize,
    first_x: usize,
) -> Patches {
    let Geometry { axes: [down, across], in_channels, out_channels, groups, .. } = *geometry;
    match direction {
        Direction::InputGrad => Patches {
            down: WindowAxis::backward(&down, first_y),
            across: WindowAxis::backward(&across, first_x),
            channels: out_channels / groups,
            pixel_stride: out_channels,
        },
        Direction::Forward | Direction::WeightGrad => Patches {
            down: WindowAxis::forward(&down),
            across: WindowAxis::forward(&across),
            channels: in_channels / groups,
            pixel_stride: in_channels,
        },
    }
}

fn matmul_sizes(geometry: &Geometry, direction: Direction, patches: &Patches) -> Sizes {
    let Geometry { batch, in_channels, out_channels, groups, .. } = *geometry;
    let pixels = batch * patches.down.positions * patches.across.positions;
    let forward = Sizes {
        batches: groups,
        rows: pixels,
        columns: out_channels / groups,
        depth: patches.columns(),
    };
    match direction {
        Direction::Forward => forward,
        Direction::InputGrad => Sizes { columns: in_channels / groups, ..forward },
        Direction::WeightGrad => Sizes { rows: patches.columns(), depth: pixels, ..forward },
    }
}

impl Dense {
    pub fn new(
        geometry: Geometry,
        direction: Direction,
        is_prepacked: bool,
        isa: Isa,
        threads: usize,
    ) -> Self {
        let [phases_down, phases_across] = match direction {
            Direction::InputGrad => geometry.axes.map(|axis| axis.stride.min(axis.input)),
            Direction::Forward | Direction::WeightGrad => [1, 1],
        };
        let mut phases = Vec::new();
        for first_y in 0..phases_down {
            for first_x in 0..phases_across {
                let patches = patches_of(&geometry, direction, first_y, first_x);
                let constraints = Constraints {
                    copies_left: direction == Direction::WeightGrad || !patches.is_pointwise(),
                    copies_right: !is_prepacked,
                    may_split_sums: phases_down == 1 && phases_across == 1,
                };
                let sizes = matmul_sizes(&geometry, direction, &patches);
                let blocking = Blocking::new(sizes, constraints, isa, threads);
                phases.push(Phase { first_y, first_x, patches, blocking });
            }
        }
        Self { geometry, direction, is_prepacked, phases }
    }

    pub fn temporary_len(&self) -> usize {
        self.phases.iter().map(|phase| phase.blocking.temporary_len()).max().unwrap_or(0)
    }

    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        [images, right]: [Floats<'_>; 2],
        mut output: Output<'_>,
    ) {
        for phase in &self.phases {
            let operands = PatchOperands { plan: self, phase, images, right };
            phase.blocking.run(workers, &operands, output.reborrow());
        }
    }
}

/// One phase of a plan, with the data of one run.
struct PatchOperands<'a> {
    plan: &'a Dense,
    phase: &'a Phase,
    images: Floats<'a>,
    /// The weight, or for its gradient dy.
    right: Floats<'a>,
}

impl<'a> PatchOperands<'a> {
    fn sizes(&self) -> Sizes {
        self.phase.blocking.sizes
    }

    /// The left operand, if the images are that matrix already.
    fn pointwise_left(&self, group: usize) -> Option<StoredMatrix<'a>> {
        if !self.phase.patches.is_pointwise() {
            return None;
        }
        let Sizes { rows, depth, .. } = self.sizes();
        let Patches { channels, pixel_stride, .. } = self.phase.patches;
        let is_transposed = self.plan.direction == Direction::WeightGrad;
        let strides = if is_transposed { [1, pixel_stride] } else { [pixel_stride, 1] };
        Some(StoredMatrix::new(self.images, group * channels, [rows, depth], strides))
    }

    /// The right operand of the forward pass or of the weight's gradient, if it is not packed.
    fn plain_right(&self, group: usize) -> StoredMatrix<'a> {
        let Sizes { columns, depth, .. } = self.sizes();
        let strides = [self.plan.geometry.out_channels, 1];
        StoredMatrix::new(self.right, group * columns, [depth, columns], strides)
    }

    fn prepacked_right(&self, isa: Isa) -> Packed<'a> {
        Packed::new(isa, in_f32(self.right), self.sizes().depth, self.sizes().columns)
    }

    /// Packs a block of the right operand of the input's gradient. Each of the phase's taps gives it the
    /// transpose of that tap's matrix in the weight.
    fn pack_transposed_weight<'s>(
        &self,
        isa: Isa,
        group: usize,
        steps: Range<usize>,
        columns: Range<usize>,
        scratch: &'s mut [f32],
    ) -> Packed<'s> {
        let Geometry { axes: [_, weight_across], out_channels, .. } = self.plan.geometry;
        let Patches { ref down, ref across, channels, .. } = self.phase.patches;
        let in_channels = self.sizes().columns;

        let mut step = steps.start;
        while step < steps.end {
            let tap = step / channels;
            let tap_down = down.taps[tap / across.taps.len()].weight_index;
            let tap_across = across.taps[tap % across.taps.len()].weight_index;
            let weight_tap = tap_down * weight_across.size + tap_across;
            let data =
                &in_f32(self.right)[weight_tap * in_channels * out_channels + group * channels..];
            let transposed =
                Matrix::with_row_stride(data, in_channels, channels, out_channels).transposed();

            let first_channel = step % channels;
            let count = (channels - first_channel).min(steps.end - step);
            let piece = transposed.block(first_channel..first_channel + count, columns.clone());
            pack_rows_into(isa, piece, step - steps.start, steps.len(), scratch);
            step += count;
        }
        Packed::new(isa, scratch, steps.len(), columns.len())
    }

    /// Copies a block of the patches to the start of `scratch`, and returns it with the rest of that.
    fn copy_patches<'s>(
        &self,
        isa: Isa,
        group: usize,
        pixels: Range<usize>,
        columns: Range<usize>,
        scratch: &'s mut [f32],
    ) -> (Matrix<'s>, &'s mut [f32]) {
        let patches = &self.phase.patches;
        let first_channel = group * patches.channels;
        let stride = columns.len() + COPY_UNIT;
        let (copy, rest) = scratch.split_at_mut(pixels.len() * stride);
        match self.images {
            Floats::F32(images) => vectorized!(isa, |_simd| {
                patches.copy_block(
                    &images[first_channel..],
                    pixels.clone(),
                    columns.clone(),
                    copy,
                    stride,
                )
            }),
            Floats::Narrow(narrow_type, images) => {
                let bits = &mut bytemuck::cast_slice_mut(rest)[..copy.len()];
                patches.copy_block(
                    &images[first_channel..],
                    pixels.clone(),
                    columns.clone(),
                    bits,
                    stride,
                );
                narrow_type.widen(isa, bits, copy);
            }
        }
        (Matrix::with_row_stride(copy, pixels.len(), columns.len(), stride), rest)
    }
}

// SAFETY: each row is one pixel of the output, or one row of the weight, and each group has its own
// channels of it. The pixels of one phase are distinct because the stride is at least 1.
unsafe impl Operands for PatchOperands<'_> {
    fn left<'s>(
        &'s self,
        isa: Isa,
        group: usize,
        rows: Range<usize>,
        steps: Range<usize>,
        scratch: &'s mut [f32],
    ) -> Strip<'s> {
        if let Some(matrix) = self.pointwise_left(group) {
            return matrix.block(rows, steps).strip(isa, scratch);
        }
        if self.plan.direction != Direction::WeightGrad {
            let (patches, _) = self.copy_patches(isa, group, rows, steps, scratch);
            return Strip::in_place(patches);
        }
        let (patches, scratch) = self.copy_patches(isa, group, steps, rows, scratch);
        // Pairing for bf16 needs contiguous panels.
        if patches.row_stride <= MAX_IN_PLACE_STRIDE && !isa.uses_bf16 {
            Strip::in_place(patches.transposed())
        } else {
            Strip::new(isa, patches.transposed(), scratch)
        }
    }

    fn right<'s>(
        &'s self,
        isa: Isa,
        group: usize,
        steps: Range<usize>,
        columns: Range<usize>,
        scratch: &'s mut [f32],
    ) -> Packed<'s> {
        if self.plan.is_prepacked {
            self.prepacked_right(isa).block(steps, columns)
        } else if self.plan.direction == Direction::InputGrad {
            self.pack_transposed_weight(isa, group, steps, columns, scratch)
        } else {
            self.plain_right(group).block(steps, columns).pack(isa, scratch)
        }
    }

    fn left_region(&self, group: usize, rows: Range<usize>, steps: Range<usize>) -> Region {
        match self.pointwise_left(group) {
            Some(matrix) => matrix.block(rows, steps).region(),
            None => Region::default(),
        }
    }

    fn right_region(
        &self,
        isa: Isa,
        group: usize,
        steps: Range<usize>,
        columns: Range<usize>,
    ) -> Region {
        if self.plan.is_prepacked {
            Region::of_packed(self.prepacked_right(isa).block(steps, columns))
        } else if self.plan.direction == Direction::InputGrad {
            Region::default()
        } else {
            self.plain_right(group).block(steps, columns).region()
        }
    }

    fn row_offset(&self, group: usize, row: usize) -> usize {
        let Geometry { axes: [down, across], groups, .. } = self.plan.geometry;
        let pixel = if self.plan.phases.len() == 1 {
            row
        } else {
            let position = self.phase.patches.position_of(row);
            let y = position.y * down.stride + self.phase.first_y;
            let x = position.x * across.stride + self.phase.first_x;
            (position.image * down.input + y) * across.input + x
        };
        (pixel * groups + group) * self.sizes().columns
    }

    fn bias_offset(&self, group: usize) -> usize {
        group * self.sizes().columns
    }
}
