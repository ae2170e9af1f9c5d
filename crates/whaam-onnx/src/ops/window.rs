//! The geometry that convolutions and pools share.

use whaam_ir::{Builder, DType, Dim, Result, Val, Window, WindowAxis, element_count, ensure};

use crate::import::node::Node;

/// The largest size, stride, dilation or pad of a window.
pub(super) const LARGEST_SETTING: i64 = 1 << 20;

pub(super) fn per_axis(
    n: &Node<'_, '_>,
    name: &'static str,
    count: usize,
    smallest: i64,
) -> Result<Vec<i64>> {
    let values = n.ints(name)?.unwrap_or_else(|| vec![smallest; count]);
    let fits = values.len() == count
        && values.iter().all(|value| (smallest..=LARGEST_SETTING).contains(value));
    ensure!(
        fits,
        Model,
        "'{name}' needs {count} numbers from {smallest} to {LARGEST_SETTING}, found {values:?}"
    );
    Ok(values)
}

/// The window with these sizes that the node's attributes slide over axes of `lens`.
pub(super) fn sliding(n: &Node<'_, '_>, lens: &[Dim], sizes: &[i64]) -> Result<Window> {
    let rank = lens.len();
    ensure!(
        sizes.iter().all(|size| (1..=LARGEST_SETTING).contains(size)),
        Model,
        "a window's sizes must be from 1 to {LARGEST_SETTING}, found {sizes:?}"
    );
    let (strides, dilations) =
        (per_axis(n, "strides", rank, 1)?, per_axis(n, "dilations", rank, 1)?);
    let pads = per_axis(n, "pads", 2 * rank, 0)?;
    let mode = n.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])?;
    let axis = |at: usize| {
        let [size, stride, dilation] =
            [sizes[at], strides[at], dilations[at]].map(|value| value as usize);
        let axis = WindowAxis {
            size,
            stride,
            dilation,
            pads: whaam_ir::Pads::new(pads[at], pads[rank + at]),
        };
        let len = lens[at];
        let total =
            ((len.ceil_div(strides[at]) - 1) * stride + axis.extent() - len).maximum(Dim::ZERO);
        let half = total.floor_div(2.into());
        let pads = match mode {
            "VALID" => whaam_ir::Pads::NONE,
            "SAME_UPPER" => whaam_ir::Pads::new(half, total - half),
            "SAME_LOWER" => whaam_ir::Pads::new(total - half, half),
            _ => axis.pads,
        };
        WindowAxis { pads, ..axis }
    };
    Ok((0..rank).map(axis).collect())
}

/// For each axis of an image of `lens`, where each tap reads at each position, as `[taps, positions...]`.
pub(super) fn coordinates<'b>(b: &'b Builder, window: &Window, lens: &[Dim]) -> Vec<Val<'b>> {
    let sizes: Vec<Dim> = window.iter().map(|axis| axis.size.into()).collect();
    let shape: Vec<_> = [element_count(&sizes)]
        .into_iter()
        .chain(window.iter().zip(lens).map(|(axis, &len)| axis.positions(len)))
        .collect();
    let coordinate = |(at, axis): (usize, &WindowAxis)| {
        let tap = b.positions(&sizes, at).broadcast(&sizes).along(0, shape.len());
        (tap * Dim::from(axis.dilation) + b.positions(&shape, at + 1) * Dim::from(axis.stride)
            - axis.pads.before)
            .broadcast(&shape)
    };
    window.iter().enumerate().map(coordinate).collect()
}

/// The position among all of an image's pixels that `coordinates` name, or -1 outside it.
pub(super) fn pixel<'b>(b: &'b Builder, coordinates: &[Val<'b>], lens: &[Dim]) -> Val<'b> {
    let start = (b.scalar(DType::I64, 0.0), b.scalar(DType::Bool, 1.0));
    let (flat, is_inside) =
        coordinates.iter().zip(lens).fold(start, |(flat, is_inside), (&at, &len)| {
            (flat * len + at, is_inside & at.is_within(len))
        });
    is_inside.select(flat, -1.0)
}

/// The [`pixel`] of each of the [`coordinates`].
pub(crate) fn pixels_read<'b>(b: &'b Builder, window: &Window, lens: &[Dim]) -> Val<'b> {
    pixel(b, &coordinates(b, window, lens), lens)
}
