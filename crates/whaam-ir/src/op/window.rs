//! The geometry of a sliding window, which convolutions and pools share.
//!
//! A *tap* is one element of the window, and a *position* is one place where it stands. A window of
//! 3 taps with a stride of 2 has 2 positions on an axis of length 5.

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
    pub pads: Pads,
}

/// The padding at both ends of one axis. The text form writes it as a pair, such as `(1,0)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "[Dim; 2]", into = "[Dim; 2]")]
pub struct Pads {
    /// The number of positions added before the first.
    pub before: Dim,
    /// The number of positions added after the last.
    pub after: Dim,
}

impl Pads {
    /// No padding at either end.
    pub const NONE: Self = Self { before: Dim::ZERO, after: Dim::ZERO };

    /// Padding by these amounts.
    pub fn new(before: impl Into<Dim>, after: impl Into<Dim>) -> Self {
        Self { before: before.into(), after: after.into() }
    }
}

impl From<[Dim; 2]> for Pads {
    fn from([before, after]: [Dim; 2]) -> Self {
        Self { before, after }
    }
}

impl From<Pads> for [Dim; 2] {
    fn from(pads: Pads) -> Self {
        [pads.before, pads.after]
    }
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
        let slack = len + self.pads.before + self.pads.after - self.extent();
        (slack.floor_div(self.stride.into()) + 1).maximum(Dim::ZERO)
    }
}

/// The shape `[batch, channels, positions...]` of `window` sliding over `input`.
pub(crate) fn output_shape(window: &Window, input: &[Dim]) -> Result<Shape> {
    let rank = window.len() + 2;
    ensure!(input.len() == rank, Model, "expected an input of rank {rank}, found shape {input:?}");
    let mut shape = input[..2].to_vec();
    for (axis, &len) in window.iter().zip(&input[2..]) {
        let is_positive = axis.size > 0 && axis.stride > 0 && axis.dilation > 0;
        ensure!(is_positive, Model, "window sizes, strides and dilations must be positive");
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

/// The paddings of `window`, which are the only symbolic dimensions in it.
pub(super) fn pads_mut(window: &mut Window) -> Vec<&mut Dim> {
    let mut pads = Vec::new();
    for axis in window {
        pads.extend([&mut axis.pads.before, &mut axis.pads.after]);
    }
    pads
}
