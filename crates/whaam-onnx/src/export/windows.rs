//! Writes convolutions and their two gradients.
//!
//! A core convolution's pads may be negative or follow from the inputs' shapes, which the attribute
//! `pads` cannot say. So padding is always a Pad node of its own. Here `x` is a convolution's input,
//! and `dy` is the gradient of its output.

use whaam_ir::{Dim, Pads, Result, Window};

use super::writer::{Writer, int, ints};
use crate::proto::AttributeProto;

/// The settings of a core convolution.
pub(super) struct Convolution<'c> {
    pub window: &'c Window,
    pub groups: usize,
}

impl Convolution<'_> {
    fn strides(&self) -> Vec<usize> {
        self.window.iter().map(|axis| axis.stride).collect()
    }

    fn dilations(&self) -> Vec<usize> {
        self.window.iter().map(|axis| axis.dilation).collect()
    }

    fn pads(&self) -> Vec<Pads> {
        self.window.iter().map(|axis| axis.pads).collect()
    }

    fn attributes(&self) -> Vec<AttributeProto> {
        attributes(&self.strides(), &self.dilations(), self.groups)
    }
}

fn attributes(strides: &[usize], dilations: &[usize], groups: usize) -> Vec<AttributeProto> {
    vec![ints("strides", strides), ints("dilations", dilations), int("group", groups)]
}

/// The order of `rank` axes in which the first and the one at `other` have changed places.
fn first_swapped_with(other: usize, rank: usize) -> Vec<usize> {
    let mut axes: Vec<_> = (0..rank).collect();
    axes.swap(0, other);
    axes
}

impl Writer {
    pub(super) fn conv(&mut self, x: &str, weight: &str, conv: &Convolution<'_>) -> Result<String> {
        let padded = self.pad(x, &conv.pads())?;
        Ok(self.op_with("Conv", &[&padded, weight], conv.attributes()))
    }

    /// A transposed convolution, which is then cut or padded to the shape of `x`.
    pub(super) fn conv_input_gradient(
        &mut self,
        dy: &str,
        weight: &str,
        conv: &Convolution<'_>,
        dy_shape: &[Dim],
        x_shape: &[Dim],
    ) -> Result<String> {
        let uncut = self.op_with("ConvTranspose", &[dy, weight], conv.attributes());
        let mut pads = Vec::new();
        for (position, axis) in conv.window.iter().enumerate() {
            let uncut_len = (dy_shape[2 + position] - 1) * axis.stride + axis.extent();
            let before = axis.pads.before;
            pads.push(Pads::new(before * -1, x_shape[2 + position] + before - uncut_len));
        }
        self.pad(&uncut, &pads)
    }

    /// A convolution of `x` by `dy`, in which the batch takes the place of the channels, and so is
    /// summed over. Strides and dilations change places too.
    pub(super) fn conv_weight_gradient(
        &mut self,
        x: &str,
        dy: &str,
        conv: &Convolution<'_>,
        x_shape: &[Dim],
        weight_shape: &[Dim],
    ) -> Result<String> {
        let rank = x_shape.len();
        let batch = x_shape[0];
        let group_channels = weight_shape[1];
        let mut padded_lens = Vec::new();
        for (axis, &len) in conv.window.iter().zip(&x_shape[2..]) {
            padded_lens.push(len + axis.pads.before + axis.pads.after);
        }

        // [batch, groups * channels, ...] becomes [channels, groups * batch, ...].
        let x = self.pad(x, &conv.pads())?;
        let split_shape = [&[batch, conv.groups.into(), group_channels], &padded_lens[..]].concat();
        let x = self.reshape(&x, &split_shape)?;
        let x = self.transpose(&x, &first_swapped_with(2, rank + 1));
        let merged_shape = [&[group_channels, batch * conv.groups], &padded_lens[..]].concat();
        let x = self.reshape(&x, &merged_shape)?;

        let dy = self.transpose(dy, &first_swapped_with(1, rank));
        let swapped = attributes(&conv.dilations(), &conv.strides(), conv.groups);
        let sums = self.op_with("Conv", &[&x, &dy], swapped);
        let sums = self.transpose(&sums, &first_swapped_with(1, rank));

        // Where a stride left the end of `x` unread, there are more sums than weights.
        let starts = self.integers(vec![0; rank]);
        let ends = self.vector(weight_shape)?;
        Ok(self.op("Slice", &[&sums, &starts, &ends]))
    }

    /// Pads the axes after the batch and the channels. A negative amount cuts.
    fn pad(&mut self, x: &str, pads: &[Pads]) -> Result<String> {
        // ONNX lists the amounts before all axes, and then those after.
        let mut amounts = vec![Dim::ZERO; 2];
        amounts.extend(pads.iter().map(|pad| pad.before));
        amounts.extend([Dim::ZERO; 2]);
        amounts.extend(pads.iter().map(|pad| pad.after));

        // Padding comes before cutting, so that a cut may reach into the other end's padding.
        let added: Vec<_> = amounts.iter().map(|amount| amount.maximum(Dim::ZERO)).collect();
        let cut: Vec<_> = amounts.iter().map(|amount| amount.minimum(Dim::ZERO)).collect();
        let mut result = x.to_string();
        for amounts in [added, cut] {
            if amounts.iter().any(|&amount| amount != Dim::ZERO) {
                let amounts = self.vector(&amounts)?;
                result = self.op("Pad", &[&result, &amounts]);
            }
        }
        Ok(result)
    }
}
