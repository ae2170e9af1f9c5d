//! Columns: the arrays of a data set, with one example in each row.
//!
//! Training only ever asks a column for some of its rows. So a column may be a tensor in memory, rows
//! in a temporary file (`stored.rs`), or pictures that are decoded on demand (`images`).

mod cache;
pub(crate) mod records;
mod stored;

use std::ops::Range;
use std::sync::Arc;

use whaam_ir::{DType, Result, Tensor};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

pub use self::cache::RowCache;
pub use self::stored::Sequences;
pub(crate) use self::stored::StoredColumn;

/// How a batch is made.
#[derive(Clone, Copy, Default)]
pub struct BatchOptions {
    /// What sequences are padded to, if that is more than the longest in the batch.
    pub width: usize,
    /// Decides random flips and crops. Without it there are none.
    pub seed: Option<u64>,
    /// Set by [`needing`](Self::needing).
    pub needed: Option<NeededRows>,
}

/// The positions in a batch that will be read. Unlike a `Range`, it can be copied.
#[derive(Clone, Copy)]
pub struct NeededRows {
    start: usize,
    end: usize,
}

impl BatchOptions {
    /// For a reader of only these `positions` in the batch, such as one rank of several. The batch has
    /// its whole shape all the same, but a column may leave its other rows blank.
    #[must_use]
    pub fn needing(self, positions: Range<usize>) -> Self {
        Self { needed: Some(NeededRows { start: positions.start, end: positions.end }), ..self }
    }

    /// Whether the row at this `position` in the batch must be filled.
    pub(crate) fn needs(self, position: usize) -> bool {
        self.needed.is_none_or(|needed| (needed.start..needed.end).contains(&position))
    }
}

/// An array with one example in each row.
pub trait Column: Send + Sync {
    /// The type of the elements.
    fn dtype(&self) -> DType;

    /// The shape of all rows together, with sequences at their longest.
    fn shape(&self) -> Vec<usize>;

    /// A hash of the data, by which a resumed run notices that its data has changed.
    fn digest(&self) -> u64;

    /// The rows at these positions, as one batch.
    fn take(&self, rows: &[usize], options: BatchOptions) -> Result<Tensor>;

    /// The length of one row before padding, if rows differ in length.
    fn length(&self, _row: usize) -> Result<Option<usize>> {
        Ok(None)
    }

    /// Whether [`BatchOptions::seed`] changes the rows.
    fn is_augmented(&self) -> bool {
        false
    }

    /// All rows as one tensor.
    fn whole(&self) -> Result<Tensor> {
        self.take(&Vec::from_iter(0..self.shape()[0]), BatchOptions::default())
    }
}

/// Any column.
pub type Array = Arc<dyn Column>;

impl Column for Tensor {
    fn dtype(&self) -> DType {
        self.dtype()
    }

    fn shape(&self) -> Vec<usize> {
        self.shape().into()
    }

    fn digest(&self) -> u64 {
        if self.dtype() != DType::String {
            return xxh3_64(self.bytes());
        }
        let mut digest = 0;
        for text in self.texts() {
            digest = xxh3_64_with_seed(text.as_bytes(), digest);
        }
        digest
    }

    fn take(&self, rows: &[usize], _: BatchOptions) -> Result<Tensor> {
        let mut shape = self.shape().to_vec();
        let row_len = self.count() / shape[0].max(1);
        shape[0] = rows.len();

        if self.dtype().is_object() {
            let mut objects = Vec::new();
            for row in rows {
                objects.extend_from_slice(&self.objects()[row * row_len..][..row_len]);
            }
            return Tensor::from_objects(self.dtype(), &shape, objects.into());
        }

        let row_size = row_len * self.dtype().size();
        let mut batch = Tensor::zeros(self.dtype(), &shape)?;
        for (target, row) in batch.bytes_mut()?.chunks_exact_mut(row_size.max(1)).zip(rows) {
            target.copy_from_slice(&self.bytes()[row * row_size..][..row_size]);
        }
        Ok(batch)
    }

    fn whole(&self) -> Result<Tensor> {
        Ok(self.clone())
    }
}
