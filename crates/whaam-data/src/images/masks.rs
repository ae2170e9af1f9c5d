//! Masks, which give each pixel of a picture its class: a grey level, or a position in a palette.

use std::fmt;
use std::io::Cursor;
use std::sync::Arc;

use image::{DynamicImage, GrayImage, ImageBuffer, ImageFormat, Luma};
use png::{BitDepth, ColorType};
use serde::{Deserialize, Serialize};
use whaam_ir::{DType, IGNORED_LABEL, Result, Tensor, bail, ensure, error};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Files, Images, Preprocess, decode, size_in_words};
use crate::{BatchOptions, Column};

/// The value of the pixels that belong to no class.
pub const IGNORED_VALUE: u16 = 255;
/// The limit that the other pictures' decoders have.
const MOST_BYTES: usize = 512 << 20;

type Mask = ImageBuffer<Luma<u16>, Vec<u16>>;

/// What the values in masks mean. Exported models hold it, so its names are a stored format.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct MaskClasses {
    /// The number of classes.
    pub count: usize,
    /// Which values stand for them.
    pub coding: MaskCoding,
}

/// Which value in a mask stands for which class.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MaskCoding {
    /// Each class's number, while 255 is ignored.
    FromZero,
    /// Each class's number plus 1, while 0 and 255 are ignored.
    FromOne,
    /// 0 and 255, for two classes.
    BlackAndWhite,
}

impl MaskClasses {
    /// The classes that the masks in `files` show, for pictures with this `preprocess`.
    pub fn found_in(files: &Files, preprocess: &Preprocess) -> Result<Self> {
        let mut highest = 0;
        let mut has_white = false;
        for row in 0..files.count() {
            for &value in files.read(row, "a mask", |file| decode_mask(&file))?.as_raw() {
                if value == IGNORED_VALUE {
                    has_white = true;
                } else if value > highest {
                    highest = value;
                }
            }
        }
        Ok(if preprocess.reduces_labels {
            Self { count: highest.into(), coding: MaskCoding::FromOne }
        } else if highest == 0 && has_white {
            // If white were ignored here, one class would be left, and nothing to learn.
            Self { count: 2, coding: MaskCoding::BlackAndWhite }
        } else {
            Self { count: usize::from(highest) + 1, coding: MaskCoding::FromZero }
        })
    }

    /// The value that stands for `class` in a mask.
    pub fn value_of(self, class: usize) -> u16 {
        match self.coding {
            MaskCoding::FromZero => class as u16,
            MaskCoding::FromOne => class as u16 + 1,
            MaskCoding::BlackAndWhite => class as u16 * IGNORED_VALUE,
        }
    }

    fn label_of(self, value: u16) -> i64 {
        match (self.coding, value) {
            (MaskCoding::BlackAndWhite, IGNORED_VALUE) => 1,
            (MaskCoding::FromOne, 0) | (_, IGNORED_VALUE) => IGNORED_LABEL,
            (MaskCoding::FromOne, _) => i64::from(value) - 1,
            _ => value.into(),
        }
    }

    fn knows(self, value: u16) -> bool {
        self.label_of(value) < self.count as i64
    }
}

impl fmt::Display for MaskClasses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.count;
        match self.coding {
            MaskCoding::FromZero => write!(f, "0 to {}, and 255 is ignored", count - 1),
            MaskCoding::FromOne => write!(f, "1 to {count}, and 0 and 255 are ignored"),
            MaskCoding::BlackAndWhite => f.write_str("0 and 255"),
        }
    }
}

/// A column of masks, as labels of `[height, width]` on the canvases of their pictures.
pub struct Masks {
    files: Files,
    images: Arc<Images>,
    classes: MaskClasses,
    digest: u64,
}

impl Masks {
    /// Decodes each mask, and checks its size and its values. `advice` says what to do about a value
    /// that is no class.
    pub fn new(
        files: Files,
        images: Arc<Images>,
        classes: MaskClasses,
        advice: &str,
    ) -> Result<Self> {
        let mut masks = Self { files, images, classes, digest: 0 };
        let mut digest = 0;
        let mut has_white = false;
        let mut has_one = false;
        for row in 0..masks.files.count() {
            let mask = masks.open(row, &mut |file| digest = xxh3_64_with_seed(file, digest))?;
            has_white |= mask.contains(&IGNORED_VALUE);
            has_one |= mask.contains(&1);
            if let Some(position) = mask.iter().position(|&value| !classes.knows(value)) {
                let width = mask.width() as usize;
                bail!(
                    Data,
                    "the mask {} has the value {} at x {}, y {}, but the values of the model's \
                     classes are {classes}{advice}",
                    masks.files.describe(row)?,
                    mask.as_raw()[position],
                    position % width,
                    position / width
                );
            }
        }
        // All of their foreground would be ignored.
        let is_black_and_white = has_white && !has_one;
        ensure!(
            !(is_black_and_white && classes.count == 2 && classes.coding == MaskCoding::FromZero),
            Data,
            "the masks hold only 0 and 255, but the values of the model's classes are {classes}{advice}"
        );
        masks.digest = digest;
        Ok(masks)
    }

    /// The mask of `row`, whose file is shown to `see_file`.
    fn open(&self, row: usize, see_file: &mut dyn FnMut(&[u8])) -> Result<Mask> {
        let mask = self.files.read(row, "a mask", |file| {
            see_file(&file);
            decode_mask(&file)
        })?;
        let found = [mask.height() as usize, mask.width() as usize];
        let expected = self.images.original(row);
        if found != expected {
            bail!(
                Data,
                "the mask {} is {} pixels, but its image {} is {}",
                self.files.describe(row)?,
                size_in_words(found),
                self.images.files.describe(row)?,
                size_in_words(expected)
            );
        }
        Ok(mask)
    }
}

impl Column for Masks {
    fn dtype(&self) -> DType {
        DType::I64
    }

    fn shape(&self) -> Vec<usize> {
        let [height, width] = self.images.canvas(0);
        vec![self.files.count(), height, width]
    }

    fn digest(&self) -> u64 {
        self.digest
    }

    fn take(&self, rows: &[usize], options: BatchOptions) -> Result<Tensor> {
        let [height, width] = self.images.canvas(0);
        let mut batch = Tensor::zeros(DType::I64, &[rows.len(), height, width])?;
        let labels: &mut [i64] = bytemuck::cast_slice_mut(batch.bytes_mut()?);
        for (position, example) in labels.chunks_exact_mut(height * width).enumerate() {
            if !options.needs(position) {
                continue;
            }
            example.fill(IGNORED_LABEL);
            let row = rows[position];
            let mask = self.open(row, &mut |_| {})?;
            let placement = self.images.placement(row, options.seed);
            // For each pixel of the canvas, the picture's pixel under its centre.
            let [lines, columns] = [0, 1].map(|axis| {
                let [start, end] = placement.covered(axis);
                let last = placement.original()[axis] - 1;
                Vec::from_iter((start as usize..end as usize).map(|pixel| {
                    [pixel, (placement.to_picture(axis, pixel as f64 + 0.5) as usize).min(last)]
                }))
            });
            for &[y, source_y] in &lines {
                let source = &mask.as_raw()[source_y * mask.width() as usize..];
                for &[x, source_x] in &columns {
                    example[y * width + x] = self.classes.label_of(source[source_x]);
                }
            }
        }
        Ok(batch)
    }
}

fn decode_mask(file: &[u8]) -> Result<Mask> {
    let format = image::guess_format(file).ok();
    ensure!(
        format != Some(ImageFormat::Jpeg),
        Data,
        "JPEG does not keep a mask's values exactly; save it as a PNG"
    );
    let mut stored = None;
    if format == Some(ImageFormat::Png) {
        stored = stored_values(file).map_err(|why| error!(Data, "{why}"))?;
    }
    let image = match stored {
        Some(values) => decode::upright(values.into(), file),
        None => decode::decode(file)?,
    };

    let width = image.width();
    let height = image.height();
    let is_deep = image.color().bytes_per_pixel() > image.color().channel_count();
    let values = match image {
        DynamicImage::ImageLuma8(grey) => grey.iter().map(|&value| value.into()).collect(),
        DynamicImage::ImageLuma16(grey) => grey.into_raw(),
        _ if is_deep => greys(&image.into_rgb16())?,
        _ => greys(&Vec::from_iter(image.into_rgb8().iter().map(|&value| value.into())))?,
    };
    Mask::from_raw(width, height, values).ok_or_else(|| error!(Data, "it is cut short"))
}

/// The levels of a picture that is stored as `rgb`, and shows only greys.
fn greys(rgb: &[u16]) -> Result<Vec<u16>> {
    let mut levels = Vec::new();
    for &[red, green, blue] in rgb.as_chunks::<3>().0 {
        ensure!(
            red == green && green == blue,
            Data,
            "it has the colour ({red}, {green}, {blue}), but a mask holds class numbers: as greys, or \
             as the positions in a PNG's palette"
        );
        levels.push(red);
    }
    Ok(levels)
}

/// The numbers in a PNG file that has a palette or few greys. Other decoders turn those into colours.
fn stored_values(file: &[u8]) -> Result<Option<GrayImage>, png::DecodingError> {
    let decoder =
        png::Decoder::new_with_limits(Cursor::new(file), png::Limits { bytes: MOST_BYTES });
    let mut reader = decoder.read_info()?;
    let (colour, depth) = reader.output_color_type();
    if !matches!(colour, ColorType::Indexed | ColorType::Grayscale) || depth == BitDepth::Sixteen {
        return Ok(None);
    }
    let (width, height) = reader.info().size();
    let area = u64::from(width) * u64::from(height);
    if area > MOST_BYTES as u64 {
        return Err(png::DecodingError::LimitsExceeded);
    }
    let mut packed = vec![0; reader.output_buffer_size().unwrap_or(0)];
    let line_size = reader.next_frame(&mut packed)?.line_size;
    if depth == BitDepth::Eight {
        return Ok(GrayImage::from_raw(width, height, packed));
    }

    // The first pixel of a byte is in its highest bits.
    let bits = depth as usize;
    Ok(Some(GrayImage::from_fn(width, height, |x, y| {
        let first_bit = x as usize * bits;
        let byte = packed.get(y as usize * line_size + first_bit / 8).copied().unwrap_or(0);
        Luma([(byte << (first_bit % 8)) >> (8 - bits)])
    })))
}
