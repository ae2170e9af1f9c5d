//! Turns a decoded picture into the numbers that a model takes: resize, crop the middle, rescale and
//! normalise. A pretrained model does well only if this matches how it was trained.
//!
//! Sizes are `[height, width]` throughout. `config.rs` reads the settings from a model's files.

use fast_image_resize::images::TypedImage;
use fast_image_resize::pixels::U8x4;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use fastrand::Rng;
use image::DynamicImage;
use serde::{Deserialize, Serialize};
use whaam_ir::{Error, Result, ensure, error};

use super::RGBA;

/// The longest side that a picture may be given.
const MAX_SIDE: usize = 16_384;
/// The least share of each side that a random crop keeps.
const MIN_CROP_SHARE: f64 = 0.7;

/// The numbers by which the library Pillow, and so a model's files, name the resampling filters.
pub(super) mod pillow {
    pub const NEAREST: u64 = 0;
    pub const LANCZOS: u64 = 1;
    pub const BILINEAR: u64 = 2;
    pub const BICUBIC: u64 = 3;
    pub const BOX: u64 = 4;
    pub const HAMMING: u64 = 5;
}

/// Random changes to the pictures that a model trains on.
#[derive(Clone, Copy, Default)]
pub struct Augment {
    /// Mirrors half of them.
    pub flip: bool,
    /// Takes a random part of each.
    pub crop: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Resize {
    /// To a height and a width, whatever that does to the proportions.
    Exactly([usize; 2]),
    /// In proportion, until the shorter side has this length.
    ShortestEdge(usize),
}

/// All that decides how a picture becomes numbers. Exported models hold it as JSON, so the names of
/// its fields are part of a stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct Preprocess {
    pub(super) resize: Option<Resize>,
    /// The filter, as one of the numbers in [`pillow`].
    pub(super) resample: u64,
    /// The size of the middle that is kept after resizing.
    pub(super) crop: Option<[usize; 2]>,
    /// Whether half of an odd margin is rounded to even, as torchvision does, and not down.
    pub(super) rounds_margin: bool,
    /// A byte becomes `(byte * rescale - mean) / std`.
    pub(super) rescale: f64,
    /// One for each channel, or one for all.
    pub(super) mean: Vec<f64>,
    /// Likewise.
    pub(super) std: Vec<f64>,
}

/// A stretch of one axis of the original picture, in pixels and fractions of them.
struct Stretch {
    start: f64,
    len: f64,
}

impl Preprocess {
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

        let mut sides = match self.resize {
            Some(Resize::Exactly(size)) => size.to_vec(),
            Some(Resize::ShortestEdge(edge)) => vec![edge],
            None => Vec::new(),
        };
        if let Some(crop) = self.crop {
            sides.extend(crop);
        }
        let are_sane = sides.iter().all(|side| (1..=MAX_SIDE).contains(side));
        ensure!(are_sane, Data, "the preprocessing needs sides of 1 to {MAX_SIDE} pixels");
        Ok(())
    }

    /// The size that `image` ends up with.
    pub(super) fn output_size(&self, image: &DynamicImage) -> [usize; 2] {
        self.crop.unwrap_or_else(|| self.size_before_crop(image))
    }

    fn size_before_crop(&self, image: &DynamicImage) -> [usize; 2] {
        let height = image.height() as usize;
        let width = image.width() as usize;
        match self.resize {
            Some(Resize::Exactly(size)) => size,
            Some(Resize::ShortestEdge(edge)) => {
                let shortest = height.min(width).max(1);
                [height * edge / shortest, width * edge / shortest]
            }
            None => [height, width],
        }
    }

    /// For each channel, the number that each byte becomes.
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

    /// Resizes and crops `image` to RGBA bytes of this `size`. The two happen as one step: the crop is
    /// traced back to the original, and only that part is resized.
    pub(super) fn resize(
        &self,
        mut image: DynamicImage,
        size: [usize; 2],
        augment: Augment,
        rng: &mut Rng,
    ) -> Result<Vec<u8>> {
        if augment.flip && rng.bool() {
            image = image.fliph();
        }
        let [rows, columns] = self.cropped_part(&image, size, augment, rng);
        let options = ResizeOptions::new().resize_alg(self.algorithm()).use_alpha(false).crop(
            columns.start,
            rows.start,
            columns.len,
            rows.len,
        );

        // The resizer's SIMD code is compiled for each type of image that it is given. So both images
        // have the type that it also uses between its two passes.
        let mut rgba = image.into_rgba8();
        let source = TypedImage::<U8x4>::from_buffer(rgba.width(), rgba.height(), &mut rgba)
            .map_err(resize_error)?;
        let [height, width] = size;
        let mut bytes = vec![0; height * width * RGBA];
        let mut target = TypedImage::from_buffer(width as u32, height as u32, &mut bytes)
            .map_err(resize_error)?;
        Resizer::new().resize_typed(&source, &mut target, &options).map_err(resize_error)?;
        Ok(bytes)
    }

    /// The rows and the columns of `image` that end up in a result of this `size`.
    fn cropped_part(
        &self,
        image: &DynamicImage,
        size: [usize; 2],
        augment: Augment,
        rng: &mut Rng,
    ) -> [Stretch; 2] {
        let original = [image.height(), image.width()].map(f64::from);
        let resized = self.size_before_crop(image);
        // One share for both axes keeps the proportions.
        let share =
            if augment.crop { MIN_CROP_SHARE + (1.0 - MIN_CROP_SHARE) * rng.f64() } else { 1.0 };

        [0, 1].map(|axis| {
            let scale = original[axis] / resized[axis] as f64;
            let kept = size[axis].min(resized[axis]);
            let len = original[axis].min(kept as f64 * scale * share);
            let start = if augment.crop {
                (original[axis] - len) * rng.f64()
            } else {
                self.leading_margin(resized[axis] - kept) * scale
            };
            // The resizer refuses a part that rounding has pushed past the edge.
            Stretch { start, len: len.min((original[axis] - start).next_down()) }
        })
    }

    /// How many of the pixels that a centred crop drops from an axis come before it.
    fn leading_margin(&self, dropped: usize) -> f64 {
        let half = dropped as f64 / 2.0;
        if self.rounds_margin { half.round_ties_even() } else { half.floor() }
    }

    fn algorithm(&self) -> ResizeAlg {
        match self.resample {
            pillow::NEAREST => ResizeAlg::Nearest,
            pillow::LANCZOS => ResizeAlg::Convolution(FilterType::Lanczos3),
            pillow::BICUBIC => ResizeAlg::Convolution(FilterType::CatmullRom),
            pillow::BOX => ResizeAlg::Convolution(FilterType::Box),
            pillow::HAMMING => ResizeAlg::Convolution(FilterType::Hamming),
            _ => ResizeAlg::Convolution(FilterType::Bilinear),
        }
    }
}

fn resize_error(why: impl std::error::Error) -> Error {
    error!(Data, "cannot resize an image: {why}")
}
