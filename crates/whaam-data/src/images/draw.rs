//! Paints masks, boxes and heat maps on pictures, and writes pictures and masks as PNG files.

use image::{Rgb, RgbImage};
use png::{BitDepth, ColorType};
use whaam_ir::{Result, error};

/// The longest side of a picture in a report.
const PREVIEW_SIDE: u32 = 256;

/// A colour that has a name, so that a text can say which class has it.
#[derive(Clone, Copy)]
pub struct Colour {
    /// Such as `red`.
    pub name: &'static str,
    rgb: [u8; 3],
}

const COLOURS: [Colour; 10] = [
    Colour { name: "red", rgb: [235, 40, 40] },
    Colour { name: "green", rgb: [30, 200, 60] },
    Colour { name: "blue", rgb: [40, 100, 255] },
    Colour { name: "yellow", rgb: [250, 230, 20] },
    Colour { name: "magenta", rgb: [245, 50, 225] },
    Colour { name: "cyan", rgb: [30, 230, 240] },
    Colour { name: "orange", rgb: [255, 140, 10] },
    Colour { name: "purple", rgb: [130, 50, 200] },
    Colour { name: "brown", rgb: [140, 85, 35] },
    Colour { name: "pink", rgb: [255, 175, 195] },
];

impl Colour {
    /// For the pixels of a mask that are ignored.
    pub const WHITE: Self = Self { name: "white", rgb: [255; 3] };
    /// For a mask's class 0, which is usually the background.
    pub const BLACK: Self = Self { name: "black", rgb: [0; 3] };

    /// The colour with this number. After ten they repeat.
    pub fn numbered(number: usize) -> Self {
        COLOURS[number % COLOURS.len()]
    }

    /// The colour of `class` in a mask.
    pub fn in_mask(class: usize) -> Self {
        class.checked_sub(1).map_or(Self::BLACK, Self::numbered)
    }
}

/// A picture at the size for a report, to paint on. Positions are in the pixels of the original.
#[derive(Clone)]
pub struct Preview {
    image: RgbImage,
    /// The pixels of the preview for one of the original.
    scale: f64,
}

impl Preview {
    /// A small picture is enlarged without smoothing, so that its pixels show.
    pub fn of(original: &RgbImage) -> Self {
        let scale = f64::from(PREVIEW_SIDE) / f64::from(original.width().max(original.height()));
        let scaled = |side: u32| ((f64::from(side) * scale).round() as u32).max(1);
        let width = scaled(original.width());
        let height = scaled(original.height());
        let image = if scale < 1.0 {
            image::imageops::thumbnail(original, width, height)
        } else {
            RgbImage::from_fn(width, height, |x, y| {
                *original.get_pixel(x * original.width() / width, y * original.height() / height)
            })
        };
        Self { image, scale }
    }

    /// Mixes each pixel with the colour that `colour_at` gives for its row and its column.
    pub fn tinted(mut self, colour_at: &dyn Fn(usize, usize) -> Colour) -> Self {
        for (x, y, pixel) in self.image.enumerate_pixels_mut() {
            let [row, column] = [y, x].map(|position| (f64::from(position) / self.scale) as usize);
            blend(pixel, colour_at(row, column), 0.65);
        }
        self
    }

    /// Darkens each pixel, the more the lower `weight_at` is for its row and its column, from 0 to 1.
    pub fn lit(mut self, weight_at: &dyn Fn(f64, f64) -> f64) -> Self {
        for (x, y, pixel) in self.image.enumerate_pixels_mut() {
            let [row, column] = [y, x].map(|position| (f64::from(position) + 0.5) / self.scale);
            let weight = weight_at(row, column).clamp(0.0, 1.0);
            blend(pixel, Colour::BLACK, 0.75 * (1.0 - weight));
            blend(pixel, Colour::numbered(0), 0.45 * weight);
        }
        self
    }

    /// Draws the outline of a box. `corners` are its left, top, right and bottom.
    pub fn outline(&mut self, corners: [f32; 4], colour: Colour) {
        const THICKNESS: u32 = 2;
        let last = [self.image.width() - 1, self.image.height() - 1];
        let [left, top, right, bottom] = [0, 1, 2, 3]
            .map(|side| ((f64::from(corners[side]) * self.scale) as u32).min(last[side % 2]));
        for y in top..=bottom {
            for x in left..=right {
                if (x - left).min(right - x).min(y - top).min(bottom - y) < THICKNESS {
                    self.image.put_pixel(x, y, Rgb(colour.rgb));
                }
            }
        }
    }

    /// The file.
    pub fn to_png(&self) -> Result<Vec<u8>> {
        picture_png(&self.image, false)
    }
}

fn blend(pixel: &mut Rgb<u8>, colour: Colour, share: f64) {
    for (level, added) in pixel.0.iter_mut().zip(colour.rgb) {
        *level = (f64::from(*level) * (1.0 - share) + f64::from(added) * share) as u8;
    }
}

/// The file of `picture`, with a single channel if it `is_grey`.
pub fn picture_png(picture: &RgbImage, is_grey: bool) -> Result<Vec<u8>> {
    let size = [picture.height() as usize, picture.width() as usize];
    if is_grey {
        let levels: Vec<_> = picture.pixels().map(|pixel| pixel[0]).collect();
        return encode(&levels, size, ColorType::Grayscale, BitDepth::Eight);
    }
    encode(picture.as_raw(), size, ColorType::Rgb, BitDepth::Eight)
}

/// The file of a mask. It has a palette, so that its classes can be seen, unless it `is_black_and_white`
/// or has values beyond a palette's.
pub fn mask_png(values: &[u16], size: [usize; 2], is_black_and_white: bool) -> Result<Vec<u8>> {
    let narrow: Result<Vec<u8>, _> = values.iter().map(|&value| u8::try_from(value)).collect();
    match narrow {
        Ok(bytes) if is_black_and_white => {
            encode(&bytes, size, ColorType::Grayscale, BitDepth::Eight)
        }
        Ok(bytes) => encode(&bytes, size, ColorType::Indexed, BitDepth::Eight),
        Err(_) => {
            let bytes: Vec<_> = values.iter().flat_map(|value| value.to_be_bytes()).collect();
            encode(&bytes, size, ColorType::Grayscale, BitDepth::Sixteen)
        }
    }
}

fn encode(bytes: &[u8], size: [usize; 2], colour: ColorType, depth: BitDepth) -> Result<Vec<u8>> {
    let [height, width] = size.map(|side| side as u32);
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, width, height);
    encoder.set_color(colour);
    encoder.set_depth(depth);
    if colour == ColorType::Indexed {
        let colours =
            (0..usize::from(super::IGNORED_VALUE)).map(Colour::in_mask).chain([Colour::WHITE]);
        encoder.set_palette(Vec::from_iter(colours.flat_map(|colour| colour.rgb)));
    }
    let written = encoder.write_header().and_then(|mut writer| {
        writer.write_image_data(bytes)?;
        writer.finish()
    });
    written.map_err(|why| error!(Internal, "cannot encode a picture: {why}"))?;
    Ok(file)
}
