//! The matmul of a 4-bit weight with an input that is first rounded to 8 bits, so that a kernel can
//! multiply integers.

use serde::{Deserialize, Serialize};

use super::signature::Signature;
use crate::{DType, Dim, Quantized, Reduction, Result, TensorType, Unary, Val, ensure};

/// `(x [..., k], codes [tiles, width, k / 8, 4], scales [tiles, width, blocks], zeros) -> x * w'`.
///
/// It is a [`Quantized`] matmul of 4 bits, whose outputs are in tiles and whose codes are in words.
/// Each [group](Self::GROUP) of `x` is first rounded to multiples of 1/127 of its largest magnitude.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rounded {
    /// How many codes share a scale and a zero point. It is a whole number of groups.
    pub block: usize,
}

impl Rounded {
    /// How many neighbours in a row of `x` are rounded together.
    pub const GROUP: usize = 32;
    /// The bytes in a word of codes.
    pub const WORD_BYTES: usize = 4;
    /// What a group's largest magnitude becomes.
    const LARGEST_STEP: f64 = 127.0;
    /// A group with no larger magnitude is taken to have this one, whose reciprocal is finite.
    const LEAST_RANGE: f64 = 1e-30;

    pub(super) fn signature(self, x: &TensorType, codes: &TensorType) -> Result<Signature> {
        let has_whole_groups = self.block > 0 && self.block.is_multiple_of(Self::GROUP);
        let is_valid = x.rank() >= 2 && codes.rank() == 4 && has_whole_groups;
        ensure!(is_valid, Model, "expected a matrix and tiles of codes, found {x} and {codes}");
        let tiles = codes.shape[0];
        let width = codes.shape[1];
        let last = x.rank() - 1;
        let blocks = x.shape[last].floor_div(Dim::from(self.block));

        let mut whole_blocks = x.clone();
        whole_blocks.shape[last] = blocks * self.block;
        let words = blocks * (self.block / (2 * Self::WORD_BYTES));
        let mut tiled = x.with_shape([tiles, width, words, Self::WORD_BYTES.into()]);
        tiled.dtype = DType::U8;
        let per_block = x.with_shape([tiles, width, blocks]);
        let mut y = x.clone();
        y.shape[last] = tiles * width;
        Ok(Signature::new(&[&whole_blocks, &tiled, &per_block, &per_block], &[&y]))
    }

    pub(super) fn value<'b>(self, x: Val<'b>, weight: [Val<'b>; 3]) -> Val<'b> {
        let last = x.last_axis();
        let group = Dim::from(Self::GROUP);
        let groups = x.regroup(last, 1, &[x.last_dim().floor_div(group), group]);
        let range = groups.abs().reduce(Reduction::Max, &[last + 1]).max(Self::LEAST_RANGE);
        let step = range / Self::LARGEST_STEP;
        let rounded = ((groups / step).apply(Unary::Round) * step).reshape(&x.shape());

        let format = Quantized::in_blocks(4, self.block);
        rounded.matmul(format.weight_for(rounded, weight.map(|tiled| tiled.flatten(2))))
    }
}
