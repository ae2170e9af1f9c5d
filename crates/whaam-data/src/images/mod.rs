//! Pictures as a column of a data set.
//!
//! Decoded pictures would not fit in memory, and random crops need the originals. So only their
//! paths are kept, and each is decoded and preprocessed whenever a batch needs it.

mod config;
mod decode;
mod folder;
mod preprocess;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use image::{DynamicImage, ImageResult};
use whaam_ir::{DType, Result, Tensor, bail};
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub use self::folder::list;
pub use self::preprocess::{Augment, Preprocess};
use crate::{BatchOptions, Column, Table, mix};

/// The bytes of one pixel, as [`Preprocess`] gives them.
const RGBA: usize = 4;

/// How a model takes pixels.
#[derive(Clone, Copy)]
pub struct Pixels {
    /// 1 or 3.
    pub channels: usize,
    /// Whether the channels are the last axis, and not the one after the batch.
    pub channels_last: bool,
}

/// The pictures whose paths are in one column of a table.
pub struct Images {
    table: Arc<Table>,
    column: usize,
    /// Where the paths start from.
    folder: PathBuf,
    preprocess: Preprocess,
    augment: Augment,
    pixels: Pixels,
    /// The height and the width after preprocessing.
    size: [usize; 2],
    /// A hash of all the files.
    digest: u64,
}

/// A picture's file, and what it shows.
struct Picture {
    file: Vec<u8>,
    image: DynamicImage,
}

impl Picture {
    fn decode(file: Vec<u8>) -> ImageResult<Self> {
        let image = decode::decode(&file)?;
        Ok(Self { file, image })
    }
}

impl Images {
    /// Decodes each picture once, so that a bad one is found before training starts. The paths in
    /// `column` start from `folder`.
    pub fn new(
        table: Arc<Table>,
        column: usize,
        folder: &Path,
        preprocess: Preprocess,
        augment: Augment,
        pixels: Pixels,
    ) -> Result<Self> {
        preprocess.check(pixels.channels)?;
        let folder = folder.to_path_buf();
        let mut images =
            Self { table, column, folder, preprocess, augment, pixels, size: [0; 2], digest: 0 };
        for row in 0..images.table.count() {
            let picture = images.open(row)?;
            let size = images.preprocess.output_size(&picture.image);
            if row == 0 {
                images.size = size;
            } else if size != images.size {
                bail!(
                    Data,
                    "{} comes out as {size:?} pixels, but the first as {:?}; the preprocessing must \
                     give one size",
                    images.table.locate(row)?,
                    images.size
                );
            }
            images.digest = xxh3_64_with_seed(&picture.file, images.digest);
        }
        Ok(images)
    }

    fn open(&self, row: usize) -> Result<Picture> {
        if let Some(file) = self.table.file(row, self.column)? {
            return Picture::decode(file).or_else(|why| {
                let place = self.table.locate(row)?;
                let column = self.table.name(self.column);
                bail!(Data, "{place}, column '{column}': cannot read it as an image: {why}")
            });
        }
        let path = self.table.with_row(row, |place, cells| {
            Ok(self.folder.join(self.table.cell(place, cells, self.column)?.trim()))
        })?;
        match std::fs::read(&path).map_err(Into::into).and_then(Picture::decode) {
            Ok(picture) => Ok(picture),
            Err(why) => {
                let place = self.table.locate(row)?;
                bail!(Data, "{place}: cannot read '{}' as an image: {why}", path.display())
            }
        }
    }

    /// The resized picture of `row` as RGBA bytes. Only with a `seed` is it augmented.
    fn resized(&self, row: usize, seed: Option<u64>) -> Result<Vec<u8>> {
        let mut image = self.open(row)?.image;
        if self.pixels.channels == 1 {
            image = image.into_luma8().into();
        }
        // Each row has a generator of its own, so its crop does not depend on its batch.
        let (augment, row_seed) = match seed {
            Some(seed) => (self.augment, mix(seed, row as u64)),
            None => (Augment::default(), 0),
        };
        self.preprocess.resize(image, self.size, augment, &mut fastrand::Rng::with_seed(row_seed))
    }

    fn batch_shape(&self, count: usize) -> Vec<usize> {
        let [height, width] = self.size;
        if self.pixels.channels_last {
            vec![count, height, width, self.pixels.channels]
        } else {
            vec![count, self.pixels.channels, height, width]
        }
    }
}

impl Column for Images {
    fn dtype(&self) -> DType {
        DType::F32
    }

    fn shape(&self) -> Vec<usize> {
        self.batch_shape(self.table.count())
    }

    fn digest(&self) -> u64 {
        self.digest
    }

    fn take(&self, rows: &[usize], options: BatchOptions) -> Result<Tensor> {
        let Pixels { channels, channels_last } = self.pixels;
        let [height, width] = self.size;
        let area = height * width;
        let normalized = self.preprocess.normalization_table();

        let mut batch = Tensor::zeros(DType::F32, &self.batch_shape(rows.len()))?;
        let values: &mut [f32] = bytemuck::cast_slice_mut(batch.bytes_mut()?);
        for (example, &row) in values.chunks_exact_mut(area * channels).zip(rows) {
            let rgba = self.resized(row, options.seed)?;
            for (position, pixel) in rgba.chunks_exact(RGBA).enumerate() {
                for channel in 0..channels {
                    let offset = if channels_last {
                        position * channels + channel
                    } else {
                        channel * area + position
                    };
                    example[offset] = normalized[channel][usize::from(pixel[channel])];
                }
            }
        }
        Ok(batch)
    }
}
