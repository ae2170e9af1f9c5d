//! Convolutions and transposed convolutions.
//!
//! Both are one core op, since a transposed convolution is the gradient of a convolution with respect
//! to its input. The kernels handle at most two spatial axes, so a convolution of a volume becomes a
//! sum of convolutions of its layers, one for each tap along the depth.

use whaam_ir::{Combine, Dim, Op, Result, Span, Val, Window, WindowAxis, ensure};

use super::window::{auto_pad, per_axis, sliding};
use crate::import::node::Node;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "Conv" 1 Exact Wide => with_bias(conv(n, n.input(0)?, n.input(1)?)?, n.optional(2));
    "ConvTranspose" 1 Exact Wide => with_bias(conv_transpose(n)?, n.optional(2));
}

/// With more taps along a volume's depth, the convolution stays one node, which no kernel runs.
const MAX_DEPTH_TAPS: usize = 32;

/// Adds any bias, which has one number for each channel.
pub(super) fn with_bias<'b>(y: Val<'b>, bias: Option<Val<'b>>) -> Val<'b> {
    match bias {
        Some(bias) => y + bias.reshape(&[y.dim(1)]).along(1, y.rank()),
        None => y,
    }
}

/// The number of taps of `weight` along each spatial axis of `x`, of which there is at least one.
pub(super) fn kernel_sizes(n: &Node<'_, '_>, x: Val<'_>, weight: Val<'_>) -> Result<Vec<i64>> {
    let fits = x.rank() >= 3 && weight.rank() == x.rank();
    ensure!(fits, Model, "the weight {} does not fit an input of {}", weight.ty(), x.ty());
    let stored = weight.dims_from(2);
    let Some(stated) = n.ints("kernel_shape")? else {
        return n.fixed_all(&stored, "the size of the kernel");
    };
    let agrees = stated.len() == stored.len()
        && stated.iter().zip(stored).all(|(&stated, stored)| !stored.contradicts(stated.into()));
    ensure!(agrees, Model, "kernel_shape differs from the weight {}", weight.ty());
    Ok(stated)
}

/// The number of groups of channels that are convolved apart.
pub(super) fn group_count(n: &Node<'_, '_>) -> Result<usize> {
    Ok(n.count("group", Some(1))? as usize)
}

/// The convolution that the node's attributes describe.
pub(super) fn conv<'b>(n: &Node<'_, 'b>, x: Val<'b>, weight: Val<'b>) -> Result<Val<'b>> {
    let sizes = kernel_sizes(n, x, weight)?;
    let groups = group_count(n)?;
    Ok(convolve(x, weight, sliding(n, &x.dims_from(2), &sizes)?, groups))
}

/// Applies `function` to the layers of `[batch, channels, depth, height, width]`, as one batch of images.
pub(super) fn by_layers<'b>(
    volumes: Val<'b>,
    function: impl FnOnce(Val<'b>) -> Val<'b>,
) -> Val<'b> {
    let batch = volumes.dim(0);
    let depth = volumes.dim(2);
    let images = volumes.move_axis(2, 1).regroup(0, 2, &[batch * depth]);
    function(images).regroup(0, 1, &[batch, depth]).move_axis(1, 2)
}

/// The layers of a padded volume that one `tap` along the depth reads, one for each position.
fn layers_of_tap(depth: &WindowAxis, tap: usize, positions: Dim) -> Span {
    Span {
        axis: 2,
        start: (tap * depth.dilation).into(),
        len: positions,
        step: depth.stride as i64,
    }
}

/// Slides `weight` over `x`.
pub(super) fn convolve<'b>(x: Val<'b>, weight: Val<'b>, window: Window, groups: usize) -> Val<'b> {
    let [depth, height, width] = match window[..] {
        [depth, height, width] if depth.size <= MAX_DEPTH_TAPS => [depth, height, width],
        _ => return x.builder.op(Op::Conv { window, groups }, &[x, weight]),
    };
    let padded = x.pad(2, depth.pads.into(), 0.0);
    let positions = depth.positions(x.dim(2));
    let term = |tap: usize| {
        let layers = padded.slice(layers_of_tap(&depth, tap, positions));
        by_layers(layers, |images| {
            convolve(images, weight.layer(2, tap), vec![height, width], groups)
        })
    };
    let mut sum = term(0);
    for tap in 1..depth.size {
        sum = sum + term(tap);
    }
    sum
}

/// The transpose of [`convolve`]. The result has `shape`, which is that of the convolution's input.
fn convolve_transposed<'b>(
    x: Val<'b>,
    weight: Val<'b>,
    window: Window,
    groups: usize,
    mut shape: Vec<Dim>,
) -> Val<'b> {
    let [depth, height, width] = match window[..] {
        [depth, height, width] if depth.size <= MAX_DEPTH_TAPS => [depth, height, width],
        _ => return x.builder.op(Op::ConvInputGrad { window, groups, shape }, &[x, weight]),
    };
    // Each tap adds into the padded volume, and the padding is cut off at the end.
    shape[2] = shape[2] + depth.pads.before + depth.pads.after;
    let mut sum = x.builder.filled(x.dtype(), &shape, 0.0);
    for tap in 0..depth.size {
        let term = by_layers(x, |images| {
            let image_shape = vec![images.dim(0), shape[1], shape[3], shape[4]];
            convolve_transposed(
                images,
                weight.layer(2, tap),
                vec![height, width],
                groups,
                image_shape,
            )
        });
        sum = sum.update_slice(layers_of_tap(&depth, tap, x.dim(2)), Combine::Add, term);
    }
    sum.pad(2, [depth.pads.before * -1, depth.pads.after * -1], 0.0)
}

/// A node states either the pads or the size of the output, and the other follows from it.
fn conv_transpose<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let weight = n.input(1)?;
    let sizes = kernel_sizes(n, x, weight)?;
    let rank = sizes.len();
    let groups = group_count(n)?;
    let mut window = sliding(n, &x.dims_from(2), &sizes)?;
    let output_padding = per_axis(n, "output_padding", rank, 0)?;
    let auto_pad = auto_pad(n)?;
    let mut output_shape = n.ints("output_shape")?;
    if let Some(lens) = &mut output_shape {
        ensure!(lens.len() >= rank, Model, "output_shape needs {rank} numbers");
        // Some files list the batch and the channels too.
        lens.drain(..lens.len() - rank);
    }

    let mut shape = vec![x.dim(0), weight.dim(1) * groups];
    for (index, axis) in window.iter_mut().enumerate() {
        let input_len = x.dim(2 + index);
        // The length that the taps reach, before the pads are cut off.
        let reach = (input_len - 1) * axis.stride + axis.extent();
        let stated_len = match &output_shape {
            Some(lens) => Some(Dim::from(lens[index])),
            None if auto_pad.starts_with("SAME") => Some(input_len * axis.stride),
            None => None,
        };
        let len = match stated_len {
            Some(len) => {
                let total = (reach + output_padding[index] - len).maximum(Dim::ZERO);
                let odd_one_is_last = auto_pad == "SAME_UPPER";
                axis.pads.before =
                    if odd_one_is_last { total.floor_div(2.into()) } else { total.ceil_div(2) };
                len
            }
            None => reach + output_padding[index] - axis.pads.before - axis.pads.after,
        };
        // This is negative where the output is longer than the taps reach.
        axis.pads.after = reach - len - axis.pads.before;
        shape.push(len);
    }
    Ok(convolve_transposed(x, weight, window, groups, shape))
}
