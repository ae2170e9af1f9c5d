//! Turns a canvas of bytes into the numbers that a model takes, and a model's numbers back into bytes.

use image::{Rgb, RgbImage};
use serde::{Deserialize, Serialize};

use super::{Preprocess, RGBA};

/// How a model takes or gives pixels. Exported models hold it, so its names are a stored format.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Pixels {
    /// 1 or 3.
    pub channels: usize,
    /// Whether the channels are the last axis, and not the one after the batch.
    pub channels_last: bool,
}

impl Pixels {
    /// The shape of `count` pictures of this `size`.
    pub fn shape(self, count: usize, size: [usize; 2]) -> Vec<usize> {
        let [height, width] = size;
        if self.channels_last {
            vec![count, height, width, self.channels]
        } else {
            vec![count, self.channels, height, width]
        }
    }

    /// The axes of the height and of the width.
    pub fn spatial_axes(self) -> [usize; 2] {
        if self.channels_last { [1, 2] } else { [2, 3] }
    }

    /// The distance from one channel's value to the next's, and from one pixel's to the next's.
    pub fn strides(self, area: usize) -> [usize; 2] {
        if self.channels_last { [1, self.channels] } else { [area, 1] }
    }
}

impl Preprocess {
    /// Which of red, green and blue each channel holds.
    fn colours(&self, pixels: Pixels) -> &'static [usize] {
        match pixels.channels {
            1 => &[0],
            _ if self.blue_first => &[2, 1, 0],
            _ => &[0, 1, 2],
        }
    }

    /// Fills `example` with the numbers for the bytes of `rgba`.
    pub(super) fn normalize(&self, rgba: &[u8], pixels: Pixels, example: &mut [f32]) {
        let table = self.normalization_table();
        let [channel_stride, pixel_stride] = pixels.strides(rgba.len() / RGBA);
        for (channel, &colour) in self.colours(pixels).iter().enumerate() {
            let numbers = &table[colour];
            let mut offset = channel * channel_stride;
            for pixel in rgba.as_chunks::<RGBA>().0 {
                example[offset] = numbers[usize::from(pixel[colour])];
                offset += pixel_stride;
            }
        }
    }

    /// The picture of this `size` whose numbers are nearest to those of `example`.
    pub fn to_picture(&self, example: &[f32], pixels: Pixels, size: [usize; 2]) -> RgbImage {
        let [height, width] = size;
        let [channel_stride, pixel_stride] = pixels.strides(height * width);
        let mut picture = RgbImage::new(width as u32, height as u32);
        for (channel, &colour) in self.colours(pixels).iter().enumerate() {
            let mean = self.mean[colour % self.mean.len()];
            let std = self.std[colour % self.std.len()];
            for (position, pixel) in picture.pixels_mut().enumerate() {
                let number = f64::from(example[channel * channel_stride + position * pixel_stride]);
                // The cast saturates.
                let byte = ((number * std + mean) / self.rescale).round() as u8;
                if pixels.channels == 1 {
                    *pixel = Rgb([byte; 3]);
                } else {
                    pixel[colour] = byte;
                }
            }
        }
        picture
    }
}
