//! The pictures that a model should make of others, such as clean ones for noisy ones.

use std::sync::Arc;

use whaam_ir::{DType, Result, Tensor, bail};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::caveats::Caveats;
use super::{Files, Images, Picture, Pixels, PlacedRow, Preprocess, size_in_words, size_of_image};
use crate::{BatchOptions, Column};

/// A column of targets. Each is cropped and flipped as its picture is, and normalised likewise.
pub struct TargetPictures {
    files: Files,
    inputs: Arc<Images>,
    preprocess: Preprocess,
    pixels: Pixels,
    /// The size of the model's output.
    canvas: [usize; 2],
    sizes: Vec<[u32; 2]>,
    digest: u64,
    caveats: Caveats,
}

impl TargetPictures {
    /// Decodes and checks each target. The model gives `pixels` of the size `canvas`.
    pub fn new(
        files: Files,
        inputs: Arc<Images>,
        pixels: Pixels,
        canvas: [usize; 2],
    ) -> Result<Self> {
        let preprocess = Preprocess { first_crop: None, ..inputs.preprocess.clone() };
        preprocess.check(pixels.channels)?;
        let mut sizes = Vec::new();
        let mut digest = 0;
        let mut caveats = Caveats::default();
        for row in 0..files.count() {
            let target = Picture::open(&files, row)?;
            let found = size_of_image(&target.image);
            let original = inputs.original(row);
            let taken = inputs.canvas(row);
            let expected = [0, 1].map(|axis| original[axis] * canvas[axis] / taken[axis]);
            // To teach enlarging, one large picture may be shrunk for the input and serve as the target.
            let is_large_twin = found == original && (0..2).all(|axis| found[axis] >= canvas[axis]);
            if found != expected && !is_large_twin {
                bail!(
                    Data,
                    "the target {} is {} pixels, but its image {} is {}, of which the model makes {}",
                    files.describe(row)?,
                    size_in_words(found),
                    inputs.files.describe(row)?,
                    size_in_words(original),
                    size_in_words(expected)
                );
            }
            sizes.push(found.map(|side| side as u32));
            caveats.look_at(row, &target);
            digest = xxh3_64_with_seed(&target.file, digest);
        }
        Ok(Self { files, inputs, preprocess, pixels, canvas, sizes, digest, caveats })
    }

    /// What the user should know about how the targets were read.
    pub fn warnings(&self) -> Result<Vec<String>> {
        let warnings = self.caveats.warnings(&self.files.table)?;
        Ok(warnings.iter().map(|warning| format!("among the targets, {warning}")).collect())
    }
}

impl Column for TargetPictures {
    fn dtype(&self) -> DType {
        DType::F32
    }

    fn shape(&self) -> Vec<usize> {
        self.pixels.shape(self.sizes.len(), self.canvas)
    }

    fn digest(&self) -> u64 {
        self.digest
    }

    fn take(&self, rows: &[usize], options: BatchOptions) -> Result<Tensor> {
        let mut placed = Vec::new();
        for &row in rows {
            let size = self.sizes[row].map(|side| side as usize);
            let placement = self.inputs.placement(row, options.seed).rescaled(size, self.canvas);
            placed.push(PlacedRow { row, placement });
        }
        self.preprocess.batch(&self.files, &placed, self.pixels, options)
    }
}
