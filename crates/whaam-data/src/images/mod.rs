//! Pictures as a column of a data set, and what they are labelled with: masks, other pictures or boxes.
//!
//! Decoded pictures would not fit in memory, and random crops need the originals. So only their
//! paths or their files are kept, and each is decoded and preprocessed whenever a batch needs it.

pub mod boxes;
mod caveats;
mod config;
mod decode;
pub mod draw;
mod files;
mod folder;
mod geometry;
mod masks;
mod pixels;
mod placement;
mod preprocess;
mod resample;
mod targets;

use image::DynamicImage;
pub use image::RgbImage;
use whaam_ir::{DType, Result, Tensor, bail};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use self::caveats::Caveats;
pub use self::config::ultralytics_size;
pub use self::files::Files;
pub use self::folder::{
    IMAGE_COLUMN, IMAGES_FOLDER, is_named_like_an_image, list, list_images_folder, list_pairs,
    table_of,
};
pub use self::masks::{IGNORED_VALUE, MaskClasses, MaskCoding, Masks};
pub use self::pixels::Pixels;
pub use self::placement::{Augment, Placement};
use self::preprocess::MAX_SIDE;
pub use self::preprocess::Preprocess;
pub use self::targets::TargetPictures;
use crate::{BatchOptions, Column, mix};

/// The bytes of one pixel, as [`Preprocess`] gives them.
const RGBA: usize = 4;

/// The pictures that one column of a table holds or names.
pub struct Images {
    files: Files,
    preprocess: Preprocess,
    augment: Augment,
    pixels: Pixels,
    /// The height and the width of each, as it is stored.
    sizes: Vec<[u32; 2]>,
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
    fn open(files: &Files, row: usize) -> Result<Self> {
        files.read(row, "an image", |file| Ok(Self { image: decode::decode(&file)?, file }))
    }
}

/// The height and the width.
fn size_of_image(image: &DynamicImage) -> [usize; 2] {
    [image.height() as usize, image.width() as usize]
}

/// A size as people write it, with the width first.
pub fn size_in_words([height, width]: [usize; 2]) -> String {
    format!("{width} x {height}")
}

impl Images {
    /// Decodes each picture once, so that a bad one is found before training starts. All must come
    /// out with one size.
    pub fn new(
        files: Files,
        preprocess: Preprocess,
        augment: Augment,
        pixels: Pixels,
    ) -> Result<Self> {
        let images = Self::of_any_size(files, preprocess, augment, pixels)?;
        for row in 1..images.sizes.len() {
            if images.canvas(row) != images.canvas(0) {
                bail!(
                    Data,
                    "{} comes out as {:?} pixels, but the first as {:?}; the preprocessing must \
                     give one size",
                    images.files.table.locate(row)?,
                    images.canvas(row),
                    images.canvas(0)
                );
            }
        }
        Ok(images)
    }

    /// Like [`new`](Self::new), for a caller that puts only pictures with equal canvases in a batch.
    pub fn of_any_size(
        files: Files,
        preprocess: Preprocess,
        augment: Augment,
        pixels: Pixels,
    ) -> Result<Self> {
        preprocess.check(pixels.channels)?;
        let mut sizes = Vec::new();
        let mut digest = 0;
        let mut caveats = Caveats::default();
        for row in 0..files.count() {
            let picture = Picture::open(&files, row)?;
            let original = size_of_image(&picture.image);
            let size = preprocess.output_size(original);
            // A narrow strip that is enlarged in proportion could take any amount of memory.
            if (0..2).any(|axis| size[axis] > MAX_SIDE.max(original[axis])) {
                let place = files.table.locate(row)?;
                bail!(
                    Data,
                    "{place} would be enlarged to {size:?} pixels; the limit is {MAX_SIDE}"
                );
            }
            sizes.push(original.map(|side| side as u32));
            caveats.look_at(row, &picture);
            digest = xxh3_64_with_seed(&picture.file, digest);
        }
        Ok(Self { files, preprocess, augment, pixels, sizes, digest, caveats })
    }

    /// What the user should know about how the pictures were read.
    pub fn warnings(&self) -> Result<Vec<String>> {
        self.caveats.warnings(&self.files.table)
    }

    /// Where they come from.
    pub fn files(&self) -> &Files {
        &self.files
    }

    /// How they become numbers.
    pub fn preprocess(&self) -> &Preprocess {
        &self.preprocess
    }

    /// The size of the picture of `row` after preprocessing.
    pub fn canvas(&self, row: usize) -> [usize; 2] {
        self.preprocess.output_size(self.original(row))
    }

    fn original(&self, row: usize) -> [usize; 2] {
        self.sizes[row].map(|side| side as usize)
    }

    /// Where the picture of `row` lands. Only with a `seed` is it augmented.
    pub fn placement(&self, row: usize, seed: Option<u64>) -> Placement {
        // Each row has a generator of its own, so its crop does not depend on its batch.
        let (augment, row_seed) = match seed {
            Some(seed) => (self.augment, mix(seed, row as u64)),
            None => (Augment::default(), 0),
        };
        self.preprocess.place(self.original(row), augment, &mut fastrand::Rng::with_seed(row_seed))
    }
}

impl Preprocess {
    /// A batch of pictures from `files`, each of which is put on a canvas of one size.
    fn batch(
        &self,
        files: &Files,
        placed: &[PlacedRow],
        pixels: Pixels,
        options: BatchOptions,
    ) -> Result<Tensor> {
        let canvas = placed.first().map_or([1, 1], |first| first.placement.canvas());
        let mut batch = Tensor::zeros(DType::F32, &pixels.shape(placed.len(), canvas))?;
        let values: &mut [f32] = bytemuck::cast_slice_mut(batch.bytes_mut()?);
        let examples = values.chunks_exact_mut(canvas[0] * canvas[1] * pixels.channels);
        for (position, example) in examples.enumerate() {
            if !options.needs(position) {
                continue;
            }
            let PlacedRow { row, placement } = &placed[position];
            let mut image = Picture::open(files, *row)?.image;
            if size_of_image(&image) != placement.original() || placement.canvas() != canvas {
                bail!(Data, "{} has changed since it was first read", files.describe(*row)?);
            }
            if pixels.channels == 1 {
                image = self.grey(image);
            }
            self.normalize(&self.render(image, placement)?, pixels, example);
        }
        Ok(batch)
    }
}

struct PlacedRow {
    row: usize,
    placement: Placement,
}

impl Column for Images {
    fn dtype(&self) -> DType {
        DType::F32
    }

    fn shape(&self) -> Vec<usize> {
        let canvas = if self.sizes.is_empty() { [0, 0] } else { self.canvas(0) };
        self.pixels.shape(self.sizes.len(), canvas)
    }

    fn is_augmented(&self) -> bool {
        self.augment.flip || self.augment.crop
    }

    fn digest(&self) -> u64 {
        self.digest
    }

    fn take(&self, rows: &[usize], options: BatchOptions) -> Result<Tensor> {
        let place = |&row: &usize| PlacedRow { row, placement: self.placement(row, options.seed) };
        let placed = Vec::from_iter(rows.iter().map(place));
        self.preprocess.batch(&self.files, &placed, self.pixels, options)
    }
}
