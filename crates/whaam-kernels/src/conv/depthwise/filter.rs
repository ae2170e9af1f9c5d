//! A depthwise convolution's forward pass and its input's gradient, one written row at a time.
//!
//! Each multiply-add would need two loads, of a pixel and of a tap. Away from the borders, neighbouring
//! pixels meet the same taps, so they are computed in groups that share the loads of those.

use super::multiply_add;
use crate::conv::Geometry;
use crate::conv::stencil::{ChannelBlock, Link, Stencil, Writes, for_channel_blocks};
use crate::gemm::{Addend, Output};
use crate::parallel::TASK_ELEMENTS;
use crate::shape::{chunk_range, element_count};
use crate::simd::Target;
use crate::{Disjoint, Workers};

/// The pixels in a group.
const GROUP_PIXELS: usize = 4;

/// Some columns of a written row that are computed together.
#[derive(Clone, Copy, Debug)]
enum Columns {
    Single(usize),
    /// [`GROUP_PIXELS`] columns from this one, which all have its links, shifted.
    Group(usize),
}

/// How far apart the members of a group are.
#[derive(Clone, Copy, Debug)]
struct GroupSpacing {
    /// In columns of the written row.
    written: usize,
    /// In columns of the image that is read.
    read: usize,
}

#[derive(Clone, Debug)]
pub(in crate::conv) struct Filter {
    stencil: Stencil,
    weight_len: usize,
    spacing: GroupSpacing,
    /// These cover each written column once.
    columns: Vec<Columns>,
}

/// Whether a group can start at column `first`.
fn starts_group(stencil: &Stencil, spacing: GroupSpacing, first: usize) -> bool {
    (1..GROUP_PIXELS).all(|pixel| {
        let shift = pixel * spacing.read * stencil.channels;
        let shifted = |link: &Link| Link { offset: link.offset + shift, ..*link };
        let expected = stencil.across[first].iter().map(shifted);
        let member = stencil.across.get(first + pixel * spacing.written);
        member.is_some_and(|links| links.iter().copied().eq(expected))
    })
}

fn group_columns(stencil: &Stencil, spacing: GroupSpacing) -> Vec<Columns> {
    let mut columns = Vec::new();
    let mut is_in_group = vec![false; stencil.across.len()];
    for first in 0..stencil.across.len() {
        if is_in_group[first] {
            continue;
        }
        if starts_group(stencil, spacing, first) {
            for pixel in 0..GROUP_PIXELS {
                is_in_group[first + pixel * spacing.written] = true;
            }
            columns.push(Columns::Group(first));
        } else {
            columns.push(Columns::Single(first));
        }
    }
    columns
}

/// What one written row is computed from.
#[derive(Clone, Copy)]
struct RowInputs<'a> {
    /// Exactly one image.
    image: &'a [f32],
    /// The whole weight.
    weight: &'a [f32],
    rows: &'a [Link],
    /// A tensor here starts at the written row.
    addend: Addend<'a>,
}

impl Filter {
    pub fn new(geometry: &Geometry, writes: Writes) -> Self {
        let stencil = Stencil::new(geometry, writes);
        // In the gradient, it is the pixels a stride apart that meet the same taps.
        let [down, across] = geometry.axes;
        let spacing = match writes {
            Writes::Output => GroupSpacing { written: 1, read: across.stride },
            Writes::Input => GroupSpacing { written: across.stride, read: 1 },
        };
        let columns = group_columns(&stencil, spacing);
        let weight_len = element_count(&[down.size, across.size, stencil.channels]);
        Self { stencil, weight_len, spacing, columns }
    }

    pub fn run(
        &self,
        workers: &mut Workers<'_>,
        images: &[f32],
        weight: &[f32],
        output: Output<'_>,
    ) {
        let isa = workers.isa;
        let Output { addend, epilogue, out, .. } = output;
        let row_len = self.stencil.row_len();
        let row_count = out.len() / row_len;
        let rows_per_task = (TASK_ELEMENTS / 2).div_ceil(row_len);
        let out = Disjoint::new(out);

        workers.for_each(row_count.div_ceil(rows_per_task), &|task, scratch| {
            for row in chunk_range(task, rows_per_task, row_count) {
                let source = self.stencil.source_rows(row);
                let inputs = RowInputs {
                    image: &images[source.image_start..][..self.stencil.image_len],
                    weight: &weight[..self.weight_len],
                    rows: source.links,
                    addend: match addend {
                        Addend::Tensor(tensor) => Addend::Tensor(&tensor[row * row_len..]),
                        other => other,
                    },
                };
                // SAFETY: each row is visited once, and this function has the epilogue to itself. The
                // inputs were just cut to the stencil's sizes.
                unsafe {
                    let out = out.part(row * row_len, row_len);
                    vectorized!(isa, |simd| self.filter_row(simd, inputs, out));
                    epilogue.apply(isa, row * row_len, out, scratch);
                }
            }
        });
    }

    /// # Safety
    ///
    /// The image and the weight must have their full lengths, and the links must be the stencil's.
    #[inline(always)]
    unsafe fn filter_row<T: Target>(&self, simd: T, inputs: RowInputs<'_>, out: &mut [f32]) {
        let channels = self.stencil.channels;
        for &columns in &self.columns {
            // SAFETY: the caller guarantees the inputs, and `group_columns` has checked each group.
            unsafe {
                match columns {
                    Columns::Single(column) => for_channel_blocks!(T, channels, 4, |block| {
                        self.filter_pixels::<T, 1, _>(simd, block, column, inputs, out)
                    }),
                    Columns::Group(first) => for_channel_blocks!(T, channels, 2, |block| {
                        self.filter_pixels::<T, GROUP_PIXELS, _>(simd, block, first, inputs, out)
                    }),
                }
            }
        }
    }

    /// Computes a block of channels for `PIXELS` pixels, from `column` on.
    ///
    /// # Safety
    ///
    /// As for [`filter_row`](Self::filter_row). Several pixels must be a group.
    #[inline(always)]
    unsafe fn filter_pixels<T: Target, const PIXELS: usize, const N: usize>(
        &self,
        simd: T,
        block: ChannelBlock<N>,
        column: usize,
        RowInputs { image, weight, rows, addend }: RowInputs<'_>,
        out: &mut [f32],
    ) {
        let channels = self.stencil.channels;
        let read_stride = self.spacing.read * channels;
        let mut sums = [[simd.splat(0.0); N]; PIXELS];
        for row in rows {
            for link in &self.stencil.across[column] {
                // SAFETY: the stencil links only to taps and pixels that exist, and each pixel of a
                // group has the links of the first, shifted.
                unsafe {
                    let tap = block.load_unchecked(simd, weight, (row.tap + link.tap) * channels);
                    for (pixel, sums) in sums.iter_mut().enumerate() {
                        let source = row.offset + link.offset + pixel * read_stride;
                        multiply_add::<T, N>(sums, block.load_unchecked(simd, image, source), tap);
                    }
                }
            }
        }

        for (pixel, sums) in sums.iter_mut().enumerate() {
            let target = (column + pixel * self.spacing.written) * channels;
            let addends = match addend {
                Addend::Zero => [simd.splat(0.0); N],
                Addend::Bias(bias) => block.load(simd, bias, 0),
                Addend::Tensor(tensor) => block.load(simd, tensor, target),
                Addend::Output => block.load(simd, out, target),
            };
            for index in 0..N {
                sums[index] += addends[index];
            }
            block.store(simd, *sums, out, target);
        }
    }
}
