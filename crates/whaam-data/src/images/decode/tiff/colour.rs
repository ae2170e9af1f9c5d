//! Makes pixels of a TIFF's samples, as its tags say.

use image::{DynamicImage, ImageBuffer};
use tiff::tags::{CompressionMethod, Tag};
use whaam_ir::{Result, bail, ensure, error};

use super::Tiff;

/// The numbers that a file stores for its pixels, row by row.
pub(super) struct Samples {
    pub width: u32,
    pub height: u32,
    /// The bits of one sample.
    pub bits: u32,
    pub per_pixel: usize,
    pub values: Vec<u16>,
}

/// What a pixel's first samples mean.
enum Model {
    WhiteIsZero,
    BlackIsZero,
    Rgb,
    /// All reds, then all greens, then all blues, in 16 bits.
    Palette(Vec<u32>),
    Cmyk,
    YCbCr,
}

/// What the sample after those of the colour means.
#[derive(Clone, Copy, PartialEq)]
enum Alpha {
    None,
    Straight,
    /// The colour has been multiplied by it.
    Premultiplied,
}

pub(super) struct Colours {
    model: Model,
    alpha: Alpha,
}

impl Colours {
    pub fn of(tiff: &mut Tiff<'_>) -> Result<Self> {
        let model = match tiff.number(Tag::PhotometricInterpretation)? {
            Some(0) => Model::WhiteIsZero,
            Some(1) => Model::BlackIsZero,
            Some(2) => Model::Rgb,
            Some(3) => Model::Palette(tiff.numbers(Tag::ColorMap)?),
            Some(5) => Model::Cmyk,
            Some(6) => {
                // A JPEG decoder undoes the subsampling itself.
                ensure!(
                    tiff.compression()? == CompressionMethod::ModernJPEG
                        || tiff.numbers(Tag::ChromaSubsampling)? == [1, 1],
                    Data,
                    "its colours are subsampled YCbCr, which is read only with JPEG compression"
                );
                Model::YCbCr
            }
            _ => bail!(Data, "its colours are not grey, RGB, a palette, CMYK or YCbCr"),
        };
        let alpha = match tiff.number(Tag::ExtraSamples)? {
            Some(1) => Alpha::Premultiplied,
            Some(2) => Alpha::Straight,
            _ => Alpha::None,
        };
        let has_bands = tiff.number(Tag::SamplesPerPixel)? > Some(2);
        ensure!(
            !(has_bands && model.sample_count() == 1),
            Data,
            "it has several bands, and does not say which are red, green and blue"
        );
        Ok(Self { model, alpha })
    }

    pub fn paint(&self, samples: &Samples) -> Result<DynamicImage> {
        let Samples { width, height, bits, per_pixel, .. } = *samples;
        let needed = self.model.sample_count() + usize::from(self.alpha != Alpha::None);
        ensure!(per_pixel >= needed, Data, "it has too few samples for its colours");
        if let Model::Palette(palette) = &self.model {
            ensure!(palette.len() == 3 << bits, Data, "its palette has the wrong size");
        }

        let pixels = samples.values.chunks_exact(per_pixel).map(|pixel| self.rgba(pixel, bits));
        let image = if bits == 16 {
            let values = pixels.flat_map(|pixel| pixel.map(|value| value as u16)).collect();
            ImageBuffer::from_raw(width, height, values).map(DynamicImage::ImageRgba16)
        } else {
            let values = pixels.flat_map(|pixel| pixel.map(|value| value as u8)).collect();
            ImageBuffer::from_raw(width, height, values).map(DynamicImage::ImageRgba8)
        };
        image.ok_or_else(|| error!(Data, "it has too few samples for its size"))
    }

    /// The pixel that has these `samples`: in 16 bits if they have as many, and otherwise in 8.
    fn rgba(&self, samples: &[u16], bits: u32) -> [u32; 4] {
        let result_bits = bits.max(8);
        let full = (1 << result_bits) - 1;
        let scale = full / ((1 << bits) - 1);
        let level = |position: usize| u32::from(samples[position]) * scale;

        let mut rgb = match &self.model {
            Model::WhiteIsZero => [full - level(0); 3],
            Model::BlackIsZero => [level(0); 3],
            Model::Rgb => [0, 1, 2].map(level),
            Model::Palette(palette) => [0, 1, 2].map(|channel| {
                palette[(channel << bits) + usize::from(samples[0])] >> (16 - result_bits)
            }),
            Model::Cmyk => {
                [0, 1, 2].map(|ink| ((full - level(ink)) * (full - level(3)) + full / 2) / full)
            }
            Model::YCbCr => from_ycbcr([0, 1, 2].map(level), full),
        };
        let alpha = if self.alpha == Alpha::None { full } else { level(self.model.sample_count()) };
        if self.alpha == Alpha::Premultiplied && alpha > 0 {
            rgb = rgb.map(|value| (value.min(full) * full / alpha).min(full));
        }
        let [red, green, blue] = rgb;
        [red, green, blue, alpha]
    }
}

impl Model {
    fn sample_count(&self) -> usize {
        match self {
            Self::WhiteIsZero | Self::BlackIsZero | Self::Palette(_) => 1,
            Self::Rgb | Self::YCbCr => 3,
            Self::Cmyk => 4,
        }
    }
}

/// The formulas of JPEG, for levels from 0 to `full`.
fn from_ycbcr(levels: [u32; 3], full: u32) -> [u32; 3] {
    let neutral = full.div_ceil(2) as f32;
    let luma = levels[0] as f32;
    let blueness = levels[1] as f32 - neutral;
    let redness = levels[2] as f32 - neutral;
    let red = luma + 1.402 * redness;
    let green = luma - 0.344_136 * blueness - 0.714_136 * redness;
    let blue = luma + 1.772 * blueness;
    [red, green, blue].map(|value| ((value + 0.5) as u32).min(full))
}
