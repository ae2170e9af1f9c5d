//! Pictures in files, which are decoded whenever a batch needs them.

mod preprocess;

use std::io::Cursor;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, ImageResult};
pub use preprocess::{Augment, Preprocess};
use whaam_ir::{DType, Result, Tensor, ensure, error};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::table::Rows;
use crate::{BatchOptions, Column, Table, mix};

/// A table with the column `file`, and `label` for the folder that each image is in.
pub fn list(root: &Path) -> Result<Table> {
    let (mut rows, mut others, mut images) = (Rows::new("image"), 0, 0);
    let is_visible = |entry: &walkdir::DirEntry| {
        let name = entry.file_name().to_string_lossy();
        entry.depth() == 0 || !(name.starts_with('.') || name == "__MACOSX")
    };
    let walk = walkdir::WalkDir::new(root).follow_links(true).sort_by_file_name();
    for entry in walk.into_iter().filter_entry(is_visible) {
        let entry = entry.map_err(|why| crate::unreadable(why.into()))?;
        let path = entry.path().strip_prefix(root).unwrap_or(entry.path());
        // Photos that cannot be decoded must fail later, and not be left out.
        let is_photo = path.extension().is_some_and(|own| own.eq_ignore_ascii_case("heic"));
        match (entry.file_type().is_dir(), is_photo || ImageFormat::from_path(path).is_ok()) {
            (true, _) => {}
            (_, false) => others += 1,
            _ => {
                let name = path
                    .to_str()
                    .ok_or_else(|| error!(Data, "the name {path:?} is not Unicode"))?;
                let class = name.split_once(std::path::is_separator).unwrap_or_default().0;
                rows.push(format_args!("'{name}'"), [name, class])?;
                images += 1;
            }
        }
    }
    ensure!(images > 0, Data, "the folder has no images; expected a folder of them for each class");
    rows.notes
        .extend((others > 0).then(|| format!("{others} files that are no images were left out")));
    rows.named(vec!["file".into(), "label".into()])
}

/// Decodes by content, whatever the extension, and turns a photo upright.
fn decode(bytes: &[u8]) -> ImageResult<DynamicImage> {
    let mut decoder = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?.into_decoder()?;
    image::Limits::default().reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image)
}

/// How a model takes pixels.
#[derive(Clone, Copy)]
pub struct Pixels {
    /// 1 or 3.
    pub channels: usize,
    /// Whether the channels are the last axis.
    pub channels_last: bool,
}

/// The images that a column of a table names.
pub struct Images {
    table: Arc<Table>,
    column: usize,
    folder: PathBuf,
    preprocess: Preprocess,
    augment: Augment,
    pixels: Pixels,
    /// The height and the width after preprocessing.
    size: [usize; 2],
    digest: u64,
}

impl Images {
    /// Decodes each image once, so that a bad one is found now. Paths start from `folder`.
    pub fn new(
        table: Arc<Table>,
        column: usize,
        folder: &Path,
        preprocess: Preprocess,
        augment: Augment,
        pixels: Pixels,
    ) -> Result<Self> {
        preprocess.check(pixels.channels)?;
        let mut images = Self {
            table,
            column,
            folder: folder.into(),
            preprocess,
            augment,
            pixels,
            size: [0; 2],
            digest: 0,
        };
        for row in 0..images.table.count() {
            let (bytes, image) = images.open(row)?;
            let size = images.preprocess.size(&image);
            images.size = if row == 0 { size } else { images.size };
            ensure!(
                size == images.size,
                Data,
                "{} comes out as {size:?} pixels, but the first as {:?}; the preprocessing must give one size",
                images.table.locate(row)?,
                images.size
            );
            images.digest = xxh3_64_with_seed(&bytes, images.digest);
        }
        Ok(images)
    }

    fn open(&self, row: usize) -> Result<(Vec<u8>, DynamicImage)> {
        let name = self.table.with_row(row, |place, cells| {
            Ok(self.table.cell(place, cells, self.column)?.trim().to_string())
        })?;
        let path = self.folder.join(name);
        let read = || -> ImageResult<_> {
            let bytes = std::fs::read(&path)?;
            decode(&bytes).map(|image| (bytes, image))
        };
        read().or_else(|why| {
            Err(error!(
                Data,
                "{}: cannot read '{}' as an image: {why}",
                self.table.locate(row)?,
                path.display()
            ))
        })
    }

    fn shape_of(&self, count: usize) -> Vec<usize> {
        let mut shape = vec![count, self.size[0], self.size[1]];
        shape.insert(if self.pixels.channels_last { 3 } else { 1 }, self.pixels.channels);
        shape
    }
}

impl Column for Images {
    fn dtype(&self) -> DType {
        DType::F32
    }

    fn shape(&self) -> Vec<usize> {
        self.shape_of(self.table.count())
    }

    fn digest(&self) -> u64 {
        self.digest
    }

    fn take(&self, rows: &[usize], cut: BatchOptions) -> Result<Tensor> {
        let mut batch = Tensor::zeros(DType::F32, &self.shape_of(rows.len()))?;
        let (area, Pixels { channels, channels_last }) = (self.size[0] * self.size[1], self.pixels);
        let levels = self.preprocess.levels();
        let values: &mut [f32] = bytemuck::cast_slice_mut(batch.bytes_mut()?);
        for (into, &row) in values.chunks_exact_mut(area * channels).zip(rows) {
            let image = self.open(row)?.1;
            let image = if channels == 1 { image.into_luma8().into() } else { image };
            let random = cut
                .seed
                .map(|seed| (self.augment, fastrand::Rng::with_seed(mix(seed, row as u64))));
            let rgba = self.preprocess.apply(image, self.size, random)?;
            for (at, pixel) in rgba.chunks_exact(4).enumerate() {
                for channel in 0..channels {
                    let place =
                        if channels_last { at * channels + channel } else { channel * area + at };
                    into[place] = levels[channel][usize::from(pixel[channel])];
                }
            }
        }
        Ok(batch)
    }
}
