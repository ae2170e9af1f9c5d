//! Sound clips as a column of a data set.
//!
//! Like pictures, clips stay in their files, and are decoded whenever a batch needs them. `decode`
//! makes one channel at the model's rate of a file, and `features` makes the model's input of that.

mod alphabet;
mod decode;
mod features;
mod folder;
mod mel;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use whaam_ir::{DType, Result, Tensor, ensure, error};
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub use self::alphabet::{Alphabet, Spelling};
use self::features::Extractor;
pub use self::features::Features;
pub use self::folder::{AUDIO_COLUMN, is_named_like_a_clip, list};
use crate::{BatchOptions, Column, Table};

/// The window of the usual features, and of wav2vec2's convolutions. A shorter clip gives no frame.
const SHORTEST_SECONDS: f64 = 0.025;

/// The clips that one column of a table holds or names.
pub struct Clips {
    table: Arc<Table>,
    column: usize,
    /// Where the paths start from.
    folder: PathBuf,
    extractor: Extractor,
    /// The number of samples in each, at the model's rate.
    lengths: Vec<u32>,
    longest: usize,
    /// A hash of the settings and of all the files.
    digest: u64,
}

impl Clips {
    /// Decodes each clip once, so that a bad one is found before training starts. The paths in
    /// `column` start from `folder`.
    pub fn new(
        table: Arc<Table>,
        column: usize,
        folder: &Path,
        features: &Features,
    ) -> Result<Self> {
        let mut clips = Self::unread(table, column, folder, features)?;
        let mut digest = xxh3_64_with_seed(&serde_json::to_vec(features).unwrap_or_default(), 0);
        for row in 0..clips.table.count() {
            let length = clips.with_file(row, |file| {
                digest = xxh3_64_with_seed(&file, digest);
                let sound = decode::decode(file)?;
                let seconds = sound.seconds();
                ensure!(seconds >= SHORTEST_SECONDS, Data, "it lasts only {seconds:.3} s");
                Ok(sound.length_at(features.sampling_rate))
            })?;
            clips.lengths.push(length as u32);
            clips.longest = clips.longest.max(length);
        }
        Ok(Self { digest, ..clips })
    }

    /// The `features` of the clips in only these `rows`, if those have a fixed shape.
    pub fn features_of(
        table: Arc<Table>,
        column: usize,
        folder: &Path,
        features: &Features,
        rows: &[usize],
    ) -> Result<Tensor> {
        Self::unread(table, column, folder, features)?.batch(rows, BatchOptions::default())
    }

    fn unread(
        table: Arc<Table>,
        column: usize,
        folder: &Path,
        features: &Features,
    ) -> Result<Self> {
        Ok(Self {
            table,
            column,
            folder: folder.into(),
            extractor: Extractor::new(features)?,
            lengths: Vec::new(),
            longest: 0,
            digest: 0,
        })
    }

    /// The features of `rows`. Waveforms are padded to the width in `options`.
    fn batch(&self, rows: &[usize], options: BatchOptions) -> Result<Tensor> {
        let row_shape = self.row_shape(options.width);
        let row_len = row_shape.iter().product::<usize>().max(1);
        let mut batch = Tensor::zeros(DType::F32, &[vec![rows.len()], row_shape].concat())?;
        let values: &mut [f32] = bytemuck::cast_slice_mut(batch.bytes_mut()?);
        for (position, example) in values.chunks_exact_mut(row_len).enumerate() {
            if !options.needs(position) {
                continue;
            }
            let row = rows[position];
            let samples = self.with_file(row, |file| {
                let samples = decode::decode(file)?.resampled(self.extractor.sampling_rate())?;
                let is_same =
                    self.lengths.get(row).is_none_or(|&len| len as usize == samples.len());
                ensure!(is_same, Data, "it has changed since it was first read");
                Ok(samples)
            })?;
            self.extractor.write(samples, example);
        }
        Ok(batch)
    }

    /// The number of samples in the clip of `row`.
    pub fn sample_count(&self, row: usize) -> usize {
        self.lengths[row] as usize
    }

    /// Calls `read` on the file of `row`, and adds to its error which that is.
    fn with_file<R>(&self, row: usize, read: impl FnOnce(Vec<u8>) -> Result<R>) -> Result<R> {
        let embedded = self.table.file(row, self.column)?;
        self.table.with_row(row, |place, cells| {
            let unreadable = |what: &str, why| {
                self.table.bad_cell(
                    place,
                    self.column,
                    format!("cannot read {what} as audio: {why}"),
                )
            };
            if let Some(file) = embedded {
                return read(file).map_err(|why| unreadable("it", why));
            }
            let path = self.folder.join(self.table.cell(place, cells, self.column)?.trim());
            let file = std::fs::read(&path).map_err(|why| error!(Data, "{why}"));
            file.and_then(read).map_err(|why| unreadable(&format!("'{}'", path.display()), why))
        })
    }

    /// The shape of one row, in a batch whose longest clip has `longest` samples.
    fn row_shape(&self, longest: usize) -> Vec<usize> {
        self.extractor.fixed_shape().map_or_else(|| vec![longest], Vec::from)
    }
}

impl Column for Clips {
    fn dtype(&self) -> DType {
        DType::F32
    }

    fn shape(&self) -> Vec<usize> {
        [vec![self.lengths.len()], self.row_shape(self.longest)].concat()
    }

    fn digest(&self) -> u64 {
        self.digest
    }

    fn take(&self, rows: &[usize], options: BatchOptions) -> Result<Tensor> {
        let longest = rows.iter().map(|&row| self.sample_count(row)).max().unwrap_or(0);
        self.batch(rows, BatchOptions { width: longest.max(options.width), ..options })
    }

    fn length(&self, row: usize) -> Result<Option<usize>> {
        Ok(self.extractor.fixed_shape().is_none().then(|| self.sample_count(row)))
    }
}

/// The attention mask of some waveforms: 1 for each sample, and 0 for padding.
pub struct SampleMask(pub Arc<Clips>);

impl Column for SampleMask {
    fn dtype(&self) -> DType {
        DType::U8
    }

    fn shape(&self) -> Vec<usize> {
        vec![self.0.lengths.len(), self.0.longest]
    }

    fn digest(&self) -> u64 {
        self.0.digest
    }

    fn take(&self, rows: &[usize], options: BatchOptions) -> Result<Tensor> {
        let lengths = rows.iter().map(|&row| self.0.sample_count(row));
        let width = lengths.clone().max().unwrap_or(0).max(options.width);
        let mut mask = Tensor::zeros(DType::U8, &[rows.len(), width])?;
        for (row, length) in mask.bytes_mut()?.chunks_exact_mut(width.max(1)).zip(lengths) {
            row[..length].fill(1);
        }
        Ok(mask)
    }

    fn length(&self, row: usize) -> Result<Option<usize>> {
        Ok(Some(self.0.sample_count(row)))
    }
}
