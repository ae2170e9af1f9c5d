//! Writes convolutions and their gradients. Pads may be negative or follow from the inputs' shapes, so
//! they are a Pad of their own.

use whaam_ir::{Dim, Result, Window, WindowAxis};

use super::Writer;
use crate::Attribute;

fn settings(
    window: &Window,
    groups: usize,
    [strides, dilations]: [fn(&WindowAxis) -> usize; 2],
) -> [(&'static str, Attribute); 3] {
    let each = |setting: fn(&WindowAxis) -> usize| {
        Attribute::Ints(window.iter().map(|axis| setting(axis) as i64).collect())
    };
    [
        ("strides", each(strides)),
        ("dilations", each(dilations)),
        ("group", Attribute::Int(groups as i64)),
    ]
}

const PLAIN: [fn(&WindowAxis) -> usize; 2] = [|axis| axis.stride, |axis| axis.dilation];

/// Swaps the first two axes.
fn swapped(rank: usize) -> impl Iterator<Item = usize> {
    [1, 0].into_iter().chain(2..rank)
}

impl Writer {
    /// Pads first and cuts afterwards, so that a cut may reach into the other end's padding.
    fn pad(&mut self, x: &str, pads: &[whaam_ir::Pads]) -> Result<String> {
        let all: Vec<_> = [Dim::ZERO; 2]
            .into_iter()
            .chain(pads.iter().map(|pad| pad.before))
            .chain([Dim::ZERO; 2])
            .chain(pads.iter().map(|pad| pad.after))
            .collect();
        let mut padded = x.to_string();
        for part in [Dim::maximum, Dim::minimum] {
            let amounts: Vec<_> = all.iter().map(|&amount| part(amount, Dim::ZERO)).collect();
            if amounts.iter().any(|&amount| amount != Dim::ZERO) {
                padded =
                    self.vector(&amounts).map(|amounts| self.op("Pad", &[&padded, &amounts]))?;
            }
        }
        Ok(padded)
    }

    fn padded(&mut self, x: &str, window: &Window) -> Result<String> {
        self.pad(x, &window.iter().map(|axis| axis.pads).collect::<Vec<_>>())
    }

    pub(super) fn conv(
        &mut self,
        [x, w]: [&str; 2],
        window: &Window,
        groups: usize,
    ) -> Result<String> {
        self.padded(x, window)
            .map(|x| self.op_with("Conv", &[&x, w], settings(window, groups, PLAIN)))
    }

    pub(super) fn input_gradient(
        &mut self,
        operands: [&str; 2],
        window: &Window,
        groups: usize,
        [dy, x]: [&[Dim]; 2],
    ) -> Result<String> {
        let full = self.op_with("ConvTranspose", &operands, settings(window, groups, PLAIN));
        let cut = |(at, axis): (usize, &WindowAxis)| {
            whaam_ir::Pads::new(
                axis.pads.before * -1,
                x[2 + at] + axis.pads.before - (dy[2 + at] - 1) * axis.stride - axis.extent(),
            )
        };
        self.pad(&full, &window.iter().enumerate().map(cut).collect::<Vec<_>>())
    }

    /// A convolution of the input by the output's gradient, with the batch as the channels.
    pub(super) fn weight_gradient(
        &mut self,
        [x, dy]: [&str; 2],
        window: &Window,
        groups: usize,
        [image, weight]: [&[Dim]; 2],
    ) -> Result<String> {
        let (rank, lens): (_, Vec<_>) = (
            image.len(),
            window
                .iter()
                .zip(&image[2..])
                .map(|(axis, &len)| len + axis.pads.before + axis.pads.after)
                .collect(),
        );
        let x = self.padded(x, window).and_then(|x| {
            self.reshape(&x, &[&[image[0], groups.into(), weight[1]], &lens[..]].concat())
        })?;
        let x = self.transpose(&x, [2, 1, 0].into_iter().chain(3..=rank));
        let (x, dy) = (
            self.reshape(&x, &[&[weight[1], image[0] * groups], &lens[..]].concat())?,
            self.transpose(dy, swapped(rank)),
        );
        let sums = self.op_with("Conv", &[&x, &dy], settings(window, groups, [PLAIN[1], PLAIN[0]]));
        let (sums, starts, ends) = (
            self.transpose(&sums, swapped(rank)),
            self.integers(vec![0; rank]),
            self.vector(weight)?,
        );
        Ok(self.op("Slice", &[&sums, &starts, &ends]))
    }
}
