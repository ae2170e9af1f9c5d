//! Counts the pictures whose pixels may not be what their owner expects, for a warning about each kind.

use image::DynamicImage;
use whaam_ir::Result;

use super::{Picture, decode};
use crate::Table;

#[derive(Default)]
pub(super) struct Caveats {
    transparent: Tally,
    dim: Tally,
    cut_short: Tally,
}

#[derive(Default)]
struct Tally {
    count: usize,
    first_row: usize,
}

impl Tally {
    fn add(&mut self, row: usize) {
        if self.count == 0 {
            self.first_row = row;
        }
        self.count += 1;
    }
}

impl Caveats {
    pub fn look_at(&mut self, row: usize, picture: &Picture) {
        if is_transparent(&picture.image) {
            self.transparent.add(row);
        }
        if is_dim(&picture.image) {
            self.dim.add(row);
        }
        if decode::is_cut_short(&picture.file) {
            self.cut_short.add(row);
        }
    }

    pub fn warnings(&self, table: &Table) -> Result<Vec<String>> {
        let kinds = [
            (&self.transparent, "transparency is dropped, and the colours under it are used"),
            (&self.dim, "16 bits are scaled to 8, which leaves almost only black"),
            (&self.cut_short, "the JPEG file is cut short, so pixels may be missing"),
        ];
        let mut warnings = Vec::new();
        for (tally, caveat) in kinds {
            if tally.count > 0 {
                let first = table.locate(tally.first_row)?;
                warnings
                    .push(format!("in {} of the images, such as {first}, {caveat}", tally.count));
            }
        }
        Ok(warnings)
    }
}

fn is_transparent(image: &DynamicImage) -> bool {
    let channels = usize::from(image.color().channel_count());
    let pixel_len = usize::from(image.color().bytes_per_pixel());
    // Alpha comes last, and has all bits set where a pixel is opaque.
    let is_opaque = |pixel: &[u8]| {
        pixel[pixel_len - pixel_len / channels..].iter().all(|&byte| byte == u8::MAX)
    };
    let is_float = matches!(image, DynamicImage::ImageRgba32F(_));
    image.color().has_alpha()
        && !is_float
        && !image.as_bytes().chunks_exact(pixel_len).all(is_opaque)
}

/// Whether a picture of 16 bits uses at most 12 of them, as those of many instruments do.
fn is_dim(image: &DynamicImage) -> bool {
    let Some(flat) = image.as_flat_samples_u16() else { return false };
    let channels = usize::from(image.color().channel_count());
    let colours = channels - usize::from(image.color().has_alpha());
    flat.samples
        .chunks_exact(channels)
        .all(|pixel| pixel[..colours].iter().all(|&level| level < 1 << 12))
}
