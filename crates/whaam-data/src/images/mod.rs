//! Pictures as a column of a data set.
//!
//! Decoded pictures would not fit in memory, and random crops need the originals. So only their
//! paths or their files are kept, and each is decoded and preprocessed whenever a batch needs it.

mod caveats;
mod config;
mod decode;
mod folder;
mod geometry;
mod preprocess;
mod resample;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use image::DynamicImage;
use whaam_ir::{DType, Result, Tensor, bail, error};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use self::caveats::Caveats;
pub use self::folder::list;
use self::preprocess::MAX_SIDE;
pub use self::preprocess::Preprocess;
pub use self::resample::Augment;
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

/// The pictures that one column of a table holds or names.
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
    caveats: Caveats,
}

/// A picture's file, and what it shows.
struct Picture {
    file: Vec<u8>,
    image: DynamicImage,
}

impl Picture {
    fn decode(file: Vec<u8>) -> Result<Self> {
        let image = decode::decode(&file)?;
        Ok(Self { file, image })
    }
}

/// The height and the width.
fn size_of_image(image: &DynamicImage) -> [usize; 2] {
    [image.height() as usize, image.width() as usize]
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
        let mut images = Self {
            table,
            column,
            folder,
            preprocess,
            augment,
            pixels,
            size: [0; 2],
            digest: 0,
            caveats: Caveats::default(),
        };
        for row in 0..images.table.count() {
            let picture = images.open(row)?;
            let original = size_of_image(&picture.image);
            if row == 0 {
                images.size = images.preprocess.output_size(original);
            }
            images.check_size(row, original)?;
            images.caveats.look_at(row, &picture);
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
        let file = std::fs::read(&path).map_err(|why| error!(Data, "{why}"));
        file.and_then(Picture::decode).or_else(|why| {
            let place = self.table.locate(row)?;
            bail!(Data, "{place}: cannot read '{}' as an image: {why}", path.display())
        })
    }

    /// Fails unless the picture of `row` comes out with a size that it may have.
    fn check_size(&self, row: usize, original: [usize; 2]) -> Result<()> {
        let size = self.preprocess.output_size(original);
        if size != self.size {
            bail!(
                Data,
                "{} comes out as {size:?} pixels, but the first as {:?}; the preprocessing must \
                 give one size",
                self.table.locate(row)?,
                self.size
            );
        }
        // A narrow strip that is enlarged in proportion could take any amount of memory.
        if (0..2).any(|axis| size[axis] > MAX_SIDE.max(original[axis])) {
            let place = self.table.locate(row)?;
            bail!(Data, "{place} would be enlarged to {size:?} pixels; the limit is {MAX_SIDE}");
        }
        Ok(())
    }

    /// What the user should know about how the pictures were read.
    pub fn warnings(&self) -> Result<Vec<String>> {
        self.caveats.warnings(&self.table)
    }

    /// The resized picture of `row` as RGBA bytes. Only with a `seed` is it augmented.
    fn resized(&self, row: usize, seed: Option<u64>) -> Result<Vec<u8>> {
        let mut image = self.open(row)?.image;
        if self.pixels.channels == 1 {
            image = self.preprocess.grey(image);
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

    fn is_augmented(&self) -> bool {
        self.augment.flip || self.augment.crop
    }

    fn digest(&self) -> u64 {
        self.digest
    }

    fn take(&self, rows: &[usize], options: BatchOptions) -> Result<Tensor> {
        let Pixels { channels, channels_last } = self.pixels;
        let [height, width] = self.size;
        let area = height * width;
        let normalized = self.preprocess.normalization_table();
        let colours =
            if self.preprocess.blue_first && channels == 3 { [2, 1, 0] } else { [0, 1, 2] };

        let mut batch = Tensor::zeros(DType::F32, &self.batch_shape(rows.len()))?;
        let values: &mut [f32] = bytemuck::cast_slice_mut(batch.bytes_mut()?);
        for (example, &row) in values.chunks_exact_mut(area * channels).zip(rows) {
            let rgba = self.resized(row, options.seed)?;
            for (position, pixel) in rgba.chunks_exact(RGBA).enumerate() {
                for (channel, &colour) in colours[..channels].iter().enumerate() {
                    let offset = if channels_last {
                        position * channels + channel
                    } else {
                        channel * area + position
                    };
                    example[offset] = normalized[colour][usize::from(pixel[colour])];
                }
            }
        }
        Ok(batch)
    }
}
