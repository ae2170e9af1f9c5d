//! MultiConv, which holds several independent convolutions in one node.
//!
//! An IPU runs them side by side. Here each becomes a convolution of its own. Each has three inputs:
//! an image, a weight, and a bias that may be left out.

use whaam_ir::{Combine, Dim, Result, Span, Val, WindowAxis, ensure};

use crate::import::node::Node;
use crate::ops::conv::{convolve, with_bias};
use crate::ops::window::{LARGEST_SETTING, per_axis};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "MultiConv" 1 Exact Wide => multi_conv(n)?;
}

const INPUTS_PER_CONV: usize = 3;

/// The settings of one spatial axis of one convolution.
struct AxisSettings {
    stride: i64,
    dilation: i64,
    /// The input is spread out by this factor, with zeros between its positions.
    input_dilation: i64,
    /// The zeros before and after the input.
    pads: [Dim; 2],
    /// The zeros before and after the result.
    output_pads: [Dim; 2],
}

fn multi_conv<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    // These only tune the IPU's planner.
    n.ignore(&["planType", "perConvReservedTiles", "cycleBackOff"]);
    let mut spatial_ranks = Vec::new();
    for conv in 0..n.count("numConvs", Some(1))? as usize {
        spatial_ranks.push(n.input_with_min_rank(INPUTS_PER_CONV * conv, 3)?.rank() - 2);
    }
    let settings = read_settings(n, &spatial_ranks)?;
    let convs = settings.iter().enumerate();
    convs.map(|(conv, axes)| convolution(n, INPUTS_PER_CONV * conv, axes)).collect()
}

/// The settings of each axis of each convolution.
///
/// Each attribute lists those of all convolutions, one after the other. A convolution's pads are those
/// before each of its axes, and then those after each.
fn read_settings(n: &Node<'_, '_>, spatial_ranks: &[usize]) -> Result<Vec<Vec<AxisSettings>>> {
    let axis_count: usize = spatial_ranks.iter().sum();
    let strides = per_axis(n, "strides", axis_count, 1)?;
    let dilations = per_axis(n, "dilations", axis_count, 1)?;
    let pads = per_axis(n, "pads", 2 * axis_count, 0)?;
    let output_pads = per_axis(n, "outPads", 2 * axis_count, 0)?;
    let input_dilations = per_axis(n, "inDilations", axis_count, 1)?;

    let mut settings = Vec::new();
    let mut first_axis = 0;
    for &rank in spatial_ranks {
        let mut axes = Vec::new();
        for axis in 0..rank {
            let before = 2 * first_axis + axis;
            let after = before + rank;
            axes.push(AxisSettings {
                stride: strides[first_axis + axis],
                dilation: dilations[first_axis + axis],
                input_dilation: input_dilations[first_axis + axis],
                pads: [pads[before].into(), pads[after].into()],
                output_pads: [output_pads[before].into(), output_pads[after].into()],
            });
        }
        settings.push(axes);
        first_axis += rank;
    }
    Ok(settings)
}

/// The convolution whose image is the input at `first_input`.
fn convolution<'b>(n: &Node<'_, 'b>, first_input: usize, axes: &[AxisSettings]) -> Result<Val<'b>> {
    let mut image = n.input(first_input)?;
    let weight = n.input(first_input + 1)?;
    ensure!(
        weight.rank() == image.rank(),
        Model,
        "the weight {} does not fit an input of {}",
        weight.ty(),
        image.ty()
    );

    // The spatial axes follow those of the batch and the channels.
    let mut window = Vec::new();
    for (axis, settings) in (2..).zip(axes) {
        let size = n.fixed(weight.dim(axis), "the size of the kernel")?;
        let is_valid = (1..=LARGEST_SETTING as usize).contains(&size);
        ensure!(is_valid, Model, "a kernel cannot have {size} taps");
        window.push(WindowAxis {
            size,
            stride: settings.stride as usize,
            dilation: settings.dilation as usize,
            pads: settings.pads.into(),
        });
        image = dilate(image, axis, settings.input_dilation);
    }

    // No attribute states the groups: they follow from the channels that the weight reads.
    let channels_per_group = weight.dim(1).maximum(Dim::ONE);
    let groups = n.fixed(image.dim(1).floor_div(channels_per_group), "the number of groups")?;
    let mut result = convolve(image, weight, window, groups.max(1));
    for (axis, settings) in (2..).zip(axes) {
        result = result.pad(axis, settings.output_pads, 0.0);
    }
    Ok(with_bias(result, n.optional(first_input + 2)))
}

/// Puts `step - 1` zeros between the positions of `axis`.
fn dilate(x: Val<'_>, axis: usize, step: i64) -> Val<'_> {
    if step == 1 {
        return x;
    }
    let len = x.dim(axis);
    let zeros = x.builder.filled(x.dtype(), &x.shape_with(axis, (len - 1) * step + 1), 0.0);
    zeros.update_slice(Span { axis, start: Dim::ZERO, len, step }, Combine::Replace, x)
}
