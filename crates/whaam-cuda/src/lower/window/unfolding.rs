//! Convolutions and both their gradients, as matmuls.
//!
//! With the input unfolded into a row of patches for each output pixel, they are, for each group:
//!
//! ```text
//! y        = patches * filters'
//! dpatches = dy * filters          which are then folded into dx
//! dfilters = dy' * patches
//! ```
//!
//! Images are stored with their channels last, so `y` is such a matrix as it lies. Patches are several
//! times the size of their image, so a large batch is done a few examples at a time.

use whaam_compile::bind::{View, channels_last};
use whaam_ir::{DType, Result, Window};

use super::conv::Layer;
use super::patches;
use crate::lower::Binder;
use crate::lower::matmul::{self, MatMulViews, emit_matmul, transposed};
use crate::plan::Pass;

/// The patches of one chunk of the batch have no more elements, unless it is a single example.
const MAX_PATCH_ELEMENTS: usize = 1 << 26;

/// A convolution that is not depthwise.
struct Convolution<'w> {
    window: &'w Window,
    groups: usize,
    /// The spatial axes of the output.
    output_size: Vec<usize>,
    /// The input channels of one group.
    group_channels: usize,
    /// The length of one patch: those channels at each tap.
    depth: usize,
    /// The type in which the matmuls take their operands.
    dtype: DType,
}

/// What the matmul for some examples of the batch works on.
struct Chunk {
    /// The input or its gradient, as images.
    x: View,
    /// The output or its gradient, as rows.
    y_rows: View,
    /// What is added to the node's result, as images.
    addend: Option<View>,
    /// Memory for the patches. A pointwise convolution needs none, since its pixels are its patches.
    scratch: Option<View>,
}

/// Lowers the current node, and returns its result.
pub(super) fn lower(binder: &mut Binder<'_>, layer: &Layer<'_>) -> Result<View> {
    let Layer { pass, window, groups } = *layer;
    let output = matmul::output_over_addend(binder, &channels_last(window.len() + 2));
    let addend = matmul::addend(binder, &output);
    // Each of these is the tensor or its gradient.
    let [x, weight, y] = layer.arrange(binder.input(0), binder.input(1), output.clone());

    let examples = x.shape[0];
    let pixels: usize = y.shape[2..].iter().product();
    let depth = weight.count() / weight.shape[0];
    let group_outputs = weight.shape[0] / groups;
    let conv = Convolution {
        window,
        groups,
        output_size: y.shape[2..].to_vec(),
        group_channels: weight.shape[1],
        depth,
        dtype: layer.operand_type(binder),
    };
    let weight_rows = weight.permuted(&channels_last(weight.rank()));
    let filters = binder.reshaped(&weight_rows, &[groups, group_outputs, depth]);

    let mut chunk_len = examples;
    let mut scratch = None;
    if !layer.is_pointwise() {
        let max_chunk_len = (MAX_PATCH_ELEMENTS / (groups * pixels * depth)).max(1);
        // The fewest chunks that will do, of equal length.
        chunk_len = examples.div_ceil(examples.div_ceil(max_chunk_len));
        // The patches' gradient is a matmul's result, and is rounded only if dx will be.
        let dtype = if pass == Pass::InputGrad { output.dtype } else { conv.dtype };
        scratch =
            Some(matmul::allocate_aligned(binder, dtype, [groups, chunk_len * pixels, depth]));
    }

    for first in (0..examples).step_by(chunk_len) {
        let count = chunk_len.min(examples - first);
        let chunk_of = |images: &View| images.sliced(0, first, count, 1);
        let chunk = Chunk {
            x: chunk_of(&x),
            y_rows: conv.as_rows(binder, &chunk_of(&y)),
            addend: addend.as_ref().map(chunk_of),
            scratch: scratch.as_ref().map(|scratch| scratch.sliced(1, 0, count * pixels, 1)),
        };
        match pass {
            Pass::Forward => conv.forward(binder, &chunk, &filters)?,
            Pass::InputGrad => conv.input_grad(binder, &chunk, &filters)?,
            Pass::WeightGrad => {
                let earlier_chunks = if first > 0 { Some(&filters) } else { None };
                conv.weight_grad(binder, &chunk, earlier_chunks, &filters)?;
            }
        }
    }
    Ok(output)
}

impl Convolution<'_> {
    /// `filters` are `[groups, outputs, depth]`, here and below.
    fn forward(&self, binder: &mut Binder<'_>, chunk: &Chunk, filters: &View) -> Result<()> {
        let patches = self.unfold(binder, chunk)?;
        let addend = chunk.addend.as_ref().map(|addend| self.as_rows(binder, addend));
        let views = MatMulViews {
            left: &patches,
            right: &transposed(filters),
            addend: addend.as_ref(),
            result: &chunk.y_rows,
        };
        emit_matmul(binder, self.dtype, views);
        Ok(())
    }

    fn input_grad(&self, binder: &mut Binder<'_>, chunk: &Chunk, filters: &View) -> Result<()> {
        let dy = &chunk.y_rows;
        let Some(dpatches) = &chunk.scratch else {
            let dx = self.as_rows(binder, &chunk.x);
            let addend = chunk.addend.as_ref().map(|addend| self.as_rows(binder, addend));
            let views =
                MatMulViews { left: dy, right: filters, addend: addend.as_ref(), result: &dx };
            emit_matmul(binder, self.dtype, views);
            return Ok(());
        };

        let views = MatMulViews { left: dy, right: filters, addend: None, result: dpatches };
        emit_matmul(binder, self.dtype, views);
        let dpatches = self.as_unfolded(binder, dpatches, chunk.x.shape[0]);
        let dx = self.split_groups(binder, &chunk.x);
        let addend = chunk.addend.as_ref().map(|addend| self.split_groups(binder, addend));
        patches::emit_fold(binder, self.window, &dpatches, addend.as_ref(), &dx)
    }

    fn weight_grad(
        &self,
        binder: &mut Binder<'_>,
        chunk: &Chunk,
        addend: Option<&View>,
        dfilters: &View,
    ) -> Result<()> {
        let patches = self.unfold(binder, chunk)?;
        let dy = transposed(&chunk.y_rows);
        let views = MatMulViews { left: &dy, right: &patches, addend, result: dfilters };
        emit_matmul(binder, self.dtype, views);
        Ok(())
    }

    /// The patches of the chunk's input, as `[groups, examples and pixels, depth]`.
    fn unfold(&self, binder: &mut Binder<'_>, chunk: &Chunk) -> Result<View> {
        let Some(scratch) = &chunk.scratch else { return Ok(self.as_rows(binder, &chunk.x)) };
        let images = self.split_groups(binder, &chunk.x);
        let unfolded = self.as_unfolded(binder, scratch, chunk.x.shape[0]);
        patches::emit_unfold(binder, self.window, 0.0, &images, &unfolded)?;
        Ok(scratch.clone())
    }

    /// Images as `[groups, examples and pixels, channels of a group]`.
    fn as_rows(&self, binder: &mut Binder<'_>, images: &View) -> View {
        let channels = images.shape[1];
        let pixels = images.permuted(&channels_last(images.rank()));
        let shape = [images.count() / channels, self.groups, channels / self.groups];
        binder.reshaped(&pixels, &shape).permuted(&[1, 0, 2])
    }

    /// Input images as `[examples, groups, channels of a group, pixels...]`.
    fn split_groups(&self, binder: &mut Binder<'_>, images: &View) -> View {
        let leading = [images.shape[0], self.groups, self.group_channels];
        binder.reshaped(images, &[&leading, &images.shape[2..]].concat())
    }

    /// Matrices of patches as the kernels of Unfold and Fold take them:
    /// `[examples, groups, channels of a group, taps..., pixels...]`.
    fn as_unfolded(&self, binder: &mut Binder<'_>, matrices: &View, examples: usize) -> View {
        let tap_count = self.depth / self.group_channels;
        let mut shape = vec![self.groups, examples];
        shape.extend(&self.output_size);
        shape.extend([tap_count, self.group_channels]);
        let stored = binder.reshaped(matrices, &shape);

        let tap_axis = 2 + self.output_size.len();
        let channel_axis = tap_axis + 1;
        let mut axes = vec![1, 0, channel_axis, tap_axis];
        axes.extend(2..tap_axis);
        patches::split_tap_axis(binder, &stored.permuted(&axes), self.window)
    }
}
