//! Pooling: the maximum, mean or norm over each position of a sliding window, or over a whole image.
//!
//! Only the maximum has a composite. A sum over windows is a depthwise convolution with ones, so the
//! mean and the norm use the convolution's kernels and gradients.

use whaam_ir::{
    Composite, DType, Dim, Pads, Reduction, Result, Val, Window, WindowAxis, element_count, ensure,
};

use super::conv::{by_layers, convolve};
use super::reduce::lp_norm;
use super::scatter::overwrite;
use super::window::{flat_pixel, per_axis, sliding, tap_coordinates};
use crate::import::node::{Node, checked_indices};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "MaxPool" 1 Exact => max_pool(n)?;
    "MaxUnpool" 9 Exact => max_unpool(n)?;
    "AveragePool" 1 Exact Wide => average_pool(n)?;
    "LpPool" 1 Exact Wide => {
        let x = n.input_with_min_rank(0, 3)?;
        let window = PoolWindow::of(n, x)?.extended;
        lp_norm(x, norm_order(n)?, |powers| sum_pool(powers, window))
    };
    "GlobalMaxPool" 1 Exact => {
        let x = n.input_with_min_rank(0, 2)?;
        x.reduce(Reduction::Max, &spatial_axes(x))
    };
    "GlobalAveragePool" 1 Exact Wide => {
        let x = n.input_with_min_rank(0, 2)?;
        x.mean(&spatial_axes(x))
    };
    "GlobalLpPool" 1 Exact Wide => {
        let x = n.input_with_min_rank(0, 2)?;
        lp_norm(x, norm_order(n)?, |powers| powers.sum(&spatial_axes(x)))
    };
}

/// The axes after the batch and the channels.
fn spatial_axes(x: Val<'_>) -> Vec<usize> {
    (2..x.rank()).collect()
}

/// The attribute `p`, which was a float in the first opset.
fn norm_order(n: &Node<'_, '_>) -> Result<f64> {
    if n.opset >= 2 { Ok(n.count("p", Some(2))? as f64) } else { n.float("p", 2.0) }
}

struct PoolWindow {
    /// With the pads that the file states.
    stated: Window,
    /// With the further padding at the end that `ceil_mode` asks for.
    extended: Window,
}

impl PoolWindow {
    /// The window that the node slides over `x`.
    fn of(n: &Node<'_, '_>, x: Val<'_>) -> Result<Self> {
        let lens = x.dims_from(2);
        n.required_ints("kernel_shape")?;
        let stated = sliding(n, &lens, &per_axis(n, "kernel_shape", lens.len(), 1)?)?;
        let mut extended = stated.clone();
        if n.flag("ceil_mode", false)? {
            for (axis, len) in extended.iter_mut().zip(lens) {
                let stride = axis.stride as i64;
                let input_end = axis.pads.before + len;
                let rounded_up = (input_end + axis.pads.after - axis.extent()).ceil_div(stride);
                // A window may overhang the end, but must not start in the padding there.
                let last_position = rounded_up.minimum(input_end.ceil_div(stride) - 1);
                axis.pads.after = last_position * stride + axis.extent() - input_end;
            }
        }
        Ok(Self { stated, extended })
    }
}

/// Gives the maxima and, if they are wanted, their indices in the flattened input.
pub(super) fn max_pool<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let input = n.input_with_min_rank(0, 3)?;
    let is_column_major = n.flag("storage_order", false)?;
    // Integers are taken to be quantised, and are pooled as floats.
    let is_quantized = !input.dtype().is_float();
    let x = if is_quantized { n.as_floats(input) } else { input };
    let in_input_type = |y: Val<'b>| if is_quantized { n.as_integers(y, input.dtype()) } else { y };
    let window = PoolWindow::of(n, input)?.extended;
    if !n.wants_output(1) {
        return Ok(vec![in_input_type(window_maxima(x, window))]);
    }

    let mut lens = x.dims_from(2);
    let mut coordinates = tap_coordinates(n.b, &window, &lens);
    if is_column_major {
        coordinates.reverse();
        lens.reverse();
    }
    // The composite says which tap won. A table of `[taps, positions...]` turns that into a pixel.
    let [y, winning_taps] = n.b.ops(Composite::MaxPool(window), &[x]);
    let shape = y.shape();
    let mut table_indices = vec![winning_taps.cast(DType::I64)];
    table_indices.extend((2..y.rank()).map(|axis| n.b.positions(&shape, axis)));
    let winners = flat_pixel(n.b, &coordinates, &lens).indexed_by(&table_indices, &shape);
    let planes = n.b.positions(&shape, 0) * y.dim(1) + n.b.positions(&shape, 1);
    Ok(vec![in_input_type(y), planes * element_count(&lens) + winners.gather()])
}

/// The kernels pool two axes at most. So a volume's layers are pooled as images, and then its depth.
fn window_maxima(x: Val<'_>, window: Window) -> Val<'_> {
    let [depth, height, width] = window[..] else { return x.apply(Composite::MaxPool(window)) };
    let layers = by_layers(x, |images| window_maxima(images, vec![height, width]));
    let layer_shape = layers.dims_from(3);
    let flat_layers = layers.regroup(3, 2, &[element_count(&layer_shape)]);
    let unpooled = WindowAxis { size: 1, stride: 1, dilation: 1, pads: Pads::NONE };
    window_maxima(flat_layers, vec![depth, unpooled]).regroup(3, 1, &layer_shape)
}

/// Puts each maximum back at the index that MaxPool gave for it, among zeros.
fn max_unpool<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input_with_min_rank(0, 3)?;
    let window = PoolWindow::of(n, x)?.stated;
    let mut shape = x.dims_before(2);
    for (axis, len) in window.iter().zip(x.dims_from(2)) {
        shape.push((len - 1) * axis.stride + axis.extent() - axis.pads.before - axis.pads.after);
    }
    if n.optional(2).is_some() {
        shape = n.dims(2)?;
    }
    ensure!(shape.len() == x.rank(), Model, "output_shape needs {} numbers", x.rank());

    let count = element_count(&shape);
    let zeros = n.b.filled(x.dtype(), &[count], 0.0);
    Ok(overwrite(zeros, checked_indices(n.integers(1)?, count), x).reshape(&shape))
}

/// The sum over each position of `window`.
fn sum_pool(x: Val<'_>, window: Window) -> Val<'_> {
    if let Some(channels @ 1..) = x.dim(1).size() {
        let mut weight_shape = vec![channels.into(), Dim::ONE];
        weight_shape.extend(window.iter().map(|axis| Dim::from(axis.size)));
        return convolve(x, x.builder.filled(x.dtype(), &weight_shape, 1.0), window, channels);
    }
    // A convolution's groups are a fixed, positive number. So here each channel becomes an image.
    let planes = x.regroup(0, 2, &[x.dim(0) * x.dim(1), Dim::ONE]);
    sum_pool(planes, window).regroup(0, 2, &[x.dim(0), x.dim(1)])
}

/// The sums, divided by how many elements each window covers. Pooling an image of ones counts those.
pub(super) fn average_pool<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input_with_min_rank(0, 3)?;
    let PoolWindow { stated, extended } = PoolWindow::of(n, x)?;
    let mut ones_shape = [vec![Dim::ONE; 2], x.dims_from(2)].concat();
    let mut counting_window = extended.clone();
    if n.flag("count_include_pad", false)? {
        // The stated pads become part of the image of ones. What `ceil_mode` adds never counts.
        for (index, WindowAxis { pads, .. }) in stated.into_iter().enumerate() {
            ones_shape[2 + index] = ones_shape[2 + index] + pads.before + pads.after;
            counting_window[index].pads =
                Pads::new(Dim::ZERO, extended[index].pads.after - pads.after);
        }
    }
    let sums = sum_pool(x, extended);
    let counts = sum_pool(n.b.filled(x.dtype(), &ones_shape, 1.0), counting_window);
    Ok(sums / counts)
}
