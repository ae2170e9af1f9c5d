//! The settings that turn a decoded picture into the numbers that a model takes: resize, crop the
//! middle, rescale and normalise. A pretrained model does well only if they match how it was trained.
//!
//! Sizes are `[height, width]` throughout. `config/` reads the settings from a model's files, and
//! `resample.rs` applies them.

use serde::{Deserialize, Serialize};
use whaam_ir::{Result, ensure};

use super::config::UNIT_RESCALE;
use super::geometry::Resize;

/// The longest side that a picture may be given.
pub(super) const MAX_SIDE: usize = 16_384;

/// The numbers by which the library Pillow, and so a model's files, name the resampling filters.
pub(super) mod pillow {
    pub const NEAREST: u64 = 0;
    pub const LANCZOS: u64 = 1;
    pub const BILINEAR: u64 = 2;
    pub const BICUBIC: u64 = 3;
    pub const BOX: u64 = 4;
    pub const HAMMING: u64 = 5;

    pub fn filter_named(name: &str) -> Option<u64> {
        Some(match name.to_ascii_lowercase().as_str() {
            "nearest" => NEAREST,
            "lanczos" => LANCZOS,
            "bilinear" => BILINEAR,
            "bicubic" => BICUBIC,
            "box" => BOX,
            "hamming" => HAMMING,
            _ => return None,
        })
    }
}

/// All that decides how a picture becomes numbers. Exported models hold it as JSON, so the names of
/// its fields are part of a stored format. The first release wrote none of those that have a default.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Preprocess {
    /// The height and the width of the middle that is kept before resizing, as shares of the shorter
    /// side.
    #[serde(default)]
    pub(super) first_crop: Option<[f64; 2]>,
    pub(super) resize: Option<Resize>,
    /// The filter, as one of the numbers in [`pillow`].
    pub(super) resample: u64,
    /// The size of the middle that is kept after resizing.
    pub(super) crop: Option<[usize; 2]>,
    /// Whether half of an odd margin is rounded to even, as torchvision does, and not down.
    pub(super) rounds_margin: bool,
    /// The colour around a picture that is smaller than the crop. Without one, it is stretched.
    #[serde(default)]
    pub(super) fill: Option<[u8; 3]>,
    /// A byte becomes `(byte * rescale - mean) / std`.
    pub(super) rescale: f64,
    /// One for each of red, green and blue, or one for all.
    pub(super) mean: Vec<f64>,
    /// Likewise.
    pub(super) std: Vec<f64>,
    /// Whether the order of the channels is reversed in the end.
    #[serde(default)]
    pub(super) blue_first: bool,
    /// Whether greys, nearest pixels and enlarged edges are Pillow's. If not, they are those that the
    /// first release trained its exports with: Rec. 709's greys, and the resizer's own pixels.
    #[serde(default)]
    pub(super) follows_pillow: bool,
    /// Whether a bilinear filter mixes only the four nearest pixels even when it shrinks, as OpenCV's does.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) skips_antialiasing: bool,
    /// Whether masks number their classes from 1. A model records that with its classes, and not here.
    #[serde(skip)]
    pub(super) reduces_labels: bool,
}

impl Preprocess {
    /// The settings that leave a picture as it is.
    pub(super) fn unchanged() -> Self {
        Self {
            first_crop: None,
            resize: None,
            resample: pillow::BILINEAR,
            crop: None,
            rounds_margin: false,
            fill: None,
            rescale: 1.0,
            mean: vec![0.0],
            std: vec![1.0],
            blue_first: false,
            follows_pillow: true,
            skips_antialiasing: false,
            reduces_labels: false,
        }
    }

    /// For a model whose files say nothing: pictures are stretched to `size`, if it has one, and
    /// their bytes are divided by 255 if it `takes_floats`.
    pub fn plain(size: Option<[usize; 2]>, takes_floats: bool) -> Self {
        let rescale = if takes_floats { UNIT_RESCALE } else { 1.0 };
        Self { resize: size.map(Resize::Exactly), rescale, ..Self::unchanged() }
    }

    /// Whether each pixel keeps its value from 0 to 255.
    pub fn keeps_bytes(&self) -> bool {
        self.rescale == 1.0
            && self.mean.iter().all(|&mean| mean == 0.0)
            && self.std.iter().all(|&std| std == 1.0)
    }

    /// Fails unless the settings make sense for a model with this many `channels`.
    pub(super) fn check(&self, channels: usize) -> Result<()> {
        let fits = |statistic: &[f64]| statistic.len() == 1 || statistic.len() == channels;
        ensure!(
            fits(&self.mean) && fits(&self.std) && !self.std.contains(&0.0),
            Data,
            "the preprocessing needs a mean and a deviation above 0 for each of the model's \
             {channels} channels"
        );

        let sizes = self.resize.map(Resize::sides).into_iter().chain(self.crop);
        let are_sane = sizes.flatten().all(|side| (1..=MAX_SIDE).contains(&side));
        ensure!(are_sane, Data, "the preprocessing needs sides of 1 to {MAX_SIDE} pixels");
        Ok(())
    }

    /// The size that a picture of the `original` size ends up with.
    pub(super) fn output_size(&self, original: [usize; 2]) -> [usize; 2] {
        self.crop.unwrap_or_else(|| self.resized(self.after_first_crop(original)))
    }

    pub(super) fn after_first_crop(&self, original: [usize; 2]) -> [usize; 2] {
        let Some(shares) = self.first_crop else { return original };
        let shorter = original[0].min(original[1]);
        shares.map(|share| ((share * shorter as f64) as usize).clamp(1, shorter))
    }

    pub(super) fn resized(&self, size: [usize; 2]) -> [usize; 2] {
        self.resize.map_or(size, |resize| resize.apply(size))
    }

    /// For each of red, green and blue, the number that each byte becomes.
    pub(super) fn normalization_table(&self) -> [[f32; 256]; 3] {
        let mut table = [[0.0; 256]; 3];
        for (channel, numbers) in table.iter_mut().enumerate() {
            let mean = self.mean[channel % self.mean.len()];
            let std = self.std[channel % self.std.len()];
            for (byte, number) in numbers.iter_mut().enumerate() {
                *number = ((byte as f64 * self.rescale - mean) / std) as f32;
            }
        }
        table
    }
}
