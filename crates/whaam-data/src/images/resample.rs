//! Applies the resize and the crops of a [`Preprocess`] to a picture, as a [`Placement`] says.
//!
//! The resize and the crop after it happen as one step: the crop is traced back to the original, and
//! only that part is resized.

use fast_image_resize::images::TypedImage;
use fast_image_resize::pixels::U8x4;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::{DynamicImage, RgbaImage};
use whaam_ir::{Error, Result, error};

use super::placement::{Placement, Stretch};
use super::preprocess::{Preprocess, pillow};
use super::{RGBA, size_of_image};

impl Preprocess {
    /// `image` in grey, for a model with one channel.
    pub(super) fn grey(&self, image: DynamicImage) -> DynamicImage {
        if !self.follows_pillow {
            return image.into_luma8().into();
        }
        let mut rgba = image.into_rgba8();
        for pixel in rgba.as_chunks_mut::<RGBA>().0 {
            // The weights of Rec. 601, in 65,536ths.
            let [red, green, blue, _] = pixel.map(u32::from);
            pixel.fill(((19_595 * red + 38_470 * green + 7471 * blue + 32_768) >> 16) as u8);
        }
        rgba.into()
    }

    /// The RGBA bytes of the canvas on which `placement` puts `image`.
    pub(super) fn render(&self, mut image: DynamicImage, placement: &Placement) -> Result<Vec<u8>> {
        if placement.is_mirrored {
            image = image.fliph();
        }
        let [rows, columns] = placement.axes;
        if self.first_crop.is_some() {
            let [top, left] = [rows.first_margin, columns.first_margin].map(|margin| margin as u32);
            let [height, width] = [rows.first_kept, columns.first_kept].map(|side| side as u32);
            image = image.crop_imm(left, top, width, height);
        }

        let size = placement.canvas();
        let filled = [rows.filled, columns.filled];
        let resized = self.resized(size_of_image(&image));
        let rgba = image.into_rgba8();
        let picks_as_pillow = self.resample == pillow::NEAREST
            && self.follows_pillow
            && placement.is_centred
            && (0..2).all(|axis| filled[axis] <= resized[axis]);
        let is_untouched = placement.axes.iter().all(|axis| axis.keeps_pixels());
        let bytes = if is_untouched {
            rgba.into_raw()
        } else if picks_as_pillow {
            self.nearest_pixels(&rgba, resized, filled)
        } else {
            self.filtered(rgba, [rows.part, columns.part], filled)?.into_raw()
        };
        Ok(match self.fill {
            Some(fill) if filled != size => surrounded(&bytes, filled, size, fill),
            _ => bytes,
        })
    }

    /// Resizes a `part` of `rgba` to this `size`.
    ///
    /// The resizer changes the height first, which is faster, and Pillow the width. Each pass clips
    /// what a filter overshoots, so the order shows most where sharp edges are enlarged. There it is
    /// Pillow's.
    fn filtered(&self, rgba: RgbaImage, part: [Stretch; 2], size: [usize; 2]) -> Result<RgbaImage> {
        /// How many pixels the widest filter reaches to each side when it enlarges.
        const REACH: f64 = 3.0;
        let [rows, columns] = part;
        let [height, width] = size;
        let overshoots = matches!(self.resample, pillow::BICUBIC | pillow::LANCZOS);
        if !(self.follows_pillow && overshoots && rows.len.round() < height as f64) {
            return self.run_resizer(rgba, [rows, columns], size);
        }

        let first = (rows.start - REACH).floor().max(0.0);
        let end = (rows.start + rows.len + REACH).ceil().min(rgba.height().into());
        let reached = Stretch { start: first, len: end - first };
        let widened = self.run_resizer(rgba, [reached, columns], [reached.len as usize, width])?;
        let start = rows.start - first;
        let rows = Stretch { start, len: rows.len.min((reached.len - start).next_down()) };
        self.run_resizer(widened, [rows, Stretch { start: 0.0, len: width as f64 }], size)
    }

    fn run_resizer(
        &self,
        mut rgba: RgbaImage,
        part: [Stretch; 2],
        size: [usize; 2],
    ) -> Result<RgbaImage> {
        let [rows, columns] = part;
        let options = ResizeOptions::new().resize_alg(self.algorithm()).use_alpha(false).crop(
            columns.start,
            rows.start,
            columns.len,
            rows.len,
        );

        // The resizer's SIMD code is compiled for each type of image that it is given. So both images
        // have the type that it also uses between its two passes.
        let source = TypedImage::<U8x4>::from_buffer(rgba.width(), rgba.height(), &mut rgba)
            .map_err(resize_error)?;
        let [height, width] = size.map(|side| side as u32);
        let mut resized = RgbaImage::new(width, height);
        let mut target =
            TypedImage::from_buffer(width, height, &mut resized).map_err(resize_error)?;
        Resizer::new().resize_typed(&source, &mut target, &options).map_err(resize_error)?;
        Ok(resized)
    }

    fn algorithm(&self) -> ResizeAlg {
        match self.resample {
            pillow::NEAREST => ResizeAlg::Nearest,
            pillow::LANCZOS => ResizeAlg::Convolution(FilterType::Lanczos3),
            pillow::BICUBIC => ResizeAlg::Convolution(FilterType::CatmullRom),
            pillow::BOX => ResizeAlg::Convolution(FilterType::Box),
            pillow::HAMMING => ResizeAlg::Convolution(FilterType::Hamming),
            _ if self.skips_antialiasing => ResizeAlg::Interpolation(FilterType::Bilinear),
            // The first release recorded any other number as it found it, and took it for this.
            _ => ResizeAlg::Convolution(FilterType::Bilinear),
        }
    }

    /// The `kept` middle of `rgba`, once it is `resized` by taking the nearest pixels.
    fn nearest_pixels(&self, rgba: &RgbaImage, resized: [usize; 2], kept: [usize; 2]) -> Vec<u8> {
        let original = [rgba.height(), rgba.width()];
        let [rows, columns] = [0, 1].map(|axis| {
            // Many centres lie just on the border of two pixels. Which of them is taken depends on
            // rounding, so the position is summed up step by step, as in Pillow.
            let step = f64::from(original[axis]) / resized[axis] as f64;
            let centres = std::iter::successors(Some(step / 2.0), |centre| Some(centre + step));
            let inside =
                centres.skip(self.leading_margin(resized[axis] - kept[axis])).take(kept[axis]);
            Vec::from_iter(inside.map(|centre| (centre as u32).min(original[axis] - 1)))
        });
        let mut bytes = Vec::with_capacity(rows.len() * columns.len() * RGBA);
        for &row in &rows {
            for &column in &columns {
                bytes.extend(rgba.get_pixel(column, row).0);
            }
        }
        bytes
    }
}

/// The RGBA `bytes` of the `inner` size, in the middle of a picture of the `outer` size. An odd margin
/// has its larger half at the end.
fn surrounded(bytes: &[u8], inner: [usize; 2], outer: [usize; 2], fill: [u8; 3]) -> Vec<u8> {
    let [red, green, blue] = fill;
    let mut result = [red, green, blue, u8::MAX].repeat(outer[0] * outer[1]);
    let [top, left] = [0, 1].map(|axis| (outer[axis] - inner[axis]) / 2);
    let result_rows = result.chunks_exact_mut(outer[1] * RGBA).skip(top);
    for (result_row, row) in result_rows.zip(bytes.chunks_exact(inner[1] * RGBA)) {
        result_row[left * RGBA..][..row.len()].copy_from_slice(row);
    }
    result
}

fn resize_error(why: impl std::error::Error) -> Error {
    error!(Data, "cannot resize an image: {why}")
}
