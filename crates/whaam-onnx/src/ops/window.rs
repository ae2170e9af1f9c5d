//! The geometry of sliding windows, which convolutions and pools share.
//!
//! A window has *taps*, such as the nine of a 3 x 3 kernel, and stops at *positions*, one for each
//! output pixel. This file reads a window from a node's attributes. For the ops that have no kernel of
//! their own, it also computes which pixel each tap reads at each position.

use whaam_ir::{Builder, DType, Dim, Pads, Result, Val, Window, WindowAxis, element_count, ensure};

use crate::import::node::Node;

/// The largest size, stride, dilation or pad of a window. It keeps their products from overflowing.
pub(super) const LARGEST_SETTING: i64 = 1 << 20;

/// An attribute of `count` integers, none of which is below `smallest`. That is also their default.
pub(super) fn per_axis(
    n: &Node<'_, '_>,
    name: &'static str,
    count: usize,
    smallest: i64,
) -> Result<Vec<i64>> {
    let values = n.ints(name)?.unwrap_or_else(|| vec![smallest; count]);
    let are_in_range = values.iter().all(|value| (smallest..=LARGEST_SETTING).contains(value));
    ensure!(
        values.len() == count && are_in_range,
        Model,
        "'{name}' needs {count} numbers from {smallest} to {LARGEST_SETTING}, found {values:?}"
    );
    Ok(values)
}

/// The node's mode of padding, in capitals.
pub(super) fn auto_pad(n: &Node<'_, '_>) -> Result<&'static str> {
    n.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
}

/// The window that the node's attributes slide over axes of `lens`. It has a size for each of them.
pub(super) fn sliding(n: &Node<'_, '_>, lens: &[Dim], sizes: &[i64]) -> Result<Window> {
    let rank = lens.len();
    ensure!(
        sizes.iter().all(|size| (1..=LARGEST_SETTING).contains(size)),
        Model,
        "a window's sizes must be from 1 to {LARGEST_SETTING}, found {sizes:?}"
    );
    let strides = per_axis(n, "strides", rank, 1)?;
    let dilations = per_axis(n, "dilations", rank, 1)?;
    let pads = per_axis(n, "pads", 2 * rank, 0)?;
    let auto_pad = auto_pad(n)?;

    let mut window = Window::new();
    for (index, (&len, &size)) in lens.iter().zip(sizes).enumerate() {
        let mut axis = WindowAxis {
            size: size as usize,
            stride: strides[index] as usize,
            dilation: dilations[index] as usize,
            pads: Pads::new(pads[index], pads[rank + index]),
        };
        // "Same" padding gives `ceil(len / stride)` positions. The modes differ in the odd pixel.
        let positions = len.ceil_div(strides[index]);
        let total = ((positions - 1) * axis.stride + axis.extent() - len).maximum(Dim::ZERO);
        let half = total.floor_div(2.into());
        match auto_pad {
            "VALID" => axis.pads = Pads::NONE,
            "SAME_UPPER" => axis.pads = Pads::new(half, total - half),
            "SAME_LOWER" => axis.pads = Pads::new(total - half, half),
            _ => {}
        }
        window.push(axis);
    }
    Ok(window)
}

/// For each axis of an image of `lens`, the coordinate that each tap reads at each position, as
/// `[taps, positions...]`. In the padding, coordinates are out of range.
pub(super) fn tap_coordinates<'b>(b: &'b Builder, window: &Window, lens: &[Dim]) -> Vec<Val<'b>> {
    let sizes: Vec<Dim> = window.iter().map(|axis| axis.size.into()).collect();
    let mut shape = vec![element_count(&sizes)];
    shape.extend(window.iter().zip(lens).map(|(axis, &len)| axis.positions(len)));

    let mut coordinates = Vec::new();
    for (index, axis) in window.iter().enumerate() {
        let taps = b.positions(&sizes, index).broadcast(&sizes).along(0, shape.len());
        let tap_offsets = taps * Dim::from(axis.dilation);
        let window_starts = b.positions(&shape, index + 1) * Dim::from(axis.stride);
        coordinates.push((tap_offsets + window_starts - axis.pads.before).broadcast(&shape));
    }
    coordinates
}

/// The row-major number of the pixel at `coordinates` in an image of `lens`, or -1 outside it.
/// Gathers read zero at -1, and scatters drop what goes there.
pub(super) fn flat_pixel<'b>(b: &'b Builder, coordinates: &[Val<'b>], lens: &[Dim]) -> Val<'b> {
    let mut pixel = b.scalar(DType::I64, 0.0);
    let mut is_inside = b.scalar(DType::Bool, 1.0);
    for (&coordinate, &len) in coordinates.iter().zip(lens) {
        pixel = pixel * len + coordinate;
        is_inside = is_inside & coordinate.is_within(len);
    }
    is_inside.select(pixel, -1.0)
}

/// The [`flat_pixel`] that each tap reads at each position, as `[taps, positions...]`.
pub(crate) fn pixels_read<'b>(b: &'b Builder, window: &Window, lens: &[Dim]) -> Val<'b> {
    flat_pixel(b, &tap_coordinates(b, window, lens), lens)
}
