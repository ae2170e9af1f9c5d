//! The geometry that convolutions and pools share.

use serde::{Deserialize, Serialize};

use crate::{Dim, Result, Shape, ensure};

/// How a window slides along one spatial axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct WindowAxis {
    /// The number of taps.
    pub size: usize,
    /// The distance between two positions of the window.
    pub stride: usize,
    /// The distance between two taps.
    pub dilation: usize,
    /// The padding before and after the input.
    pub pads: (Dim, Dim),
}

/// One [`WindowAxis`] for each axis after the batch and the channels.
pub type Window = Vec<WindowAxis>;

impl WindowAxis {
    /// The distance from the first tap to just past the last.
    pub fn extent(&self) -> Dim {
        (Dim::from(self.size) - 1) * self.dilation + 1
    }

    /// The number of positions on an input of length `len`.
    pub fn positions(&self, len: Dim) -> Dim {
        let slack = len + self.pads.0 + self.pads.1 - self.extent();
        (slack.floor_div(self.stride.into()) + 1).maximum(Dim::ZERO)
    }
}

/// The shape `[batch, channels, positions...]` of `window` sliding over `input`.
pub(crate) fn slide(window: &Window, input: &[Dim], channels: Option<Dim>) -> Result<Shape> {
    let rank = window.len() + 2;
    ensure!(input.len() == rank, Model, "expected an input of rank {rank}, found shape {input:?}");
    let mut shape = vec![input[0], channels.unwrap_or(input[1])];
    for (axis, &len) in window.iter().zip(&input[2..]) {
        let positive = axis.size > 0 && axis.stride > 0 && axis.dilation > 0;
        ensure!(positive, Model, "window sizes, strides and dilations must be positive");
        let positions = axis.positions(len);
        let extent = axis.extent();
        ensure!(positions != Dim::ZERO, Model, "a window of {extent} does not fit shape {input:?}");
        shape.push(positions);
    }
    Ok(shape)
}

/// The number of taps in `window`.
pub(crate) fn tap_count(window: &Window) -> Dim {
    window.iter().fold(Dim::ONE, |count, axis| count * axis.size)
}
