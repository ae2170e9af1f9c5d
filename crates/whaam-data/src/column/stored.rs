//! Columns whose rows are kept as [records](super::records), and read back for each batch.

use std::sync::Arc;

use whaam_ir::{DType, Result, Tensor};

use super::records::{RecordWriter, Records};
use super::{Array, BatchOptions, Column};

/// A column with one record for each row: its strings with NULs between them, or the bytes of its numbers.
pub(crate) struct StoredColumn {
    pub dtype: DType,
    /// The shape of the largest row.
    pub row_shape: Vec<usize>,
    /// If rows are vectors of unequal length, what fills up the shorter ones in a batch.
    pub padding: Option<f64>,
    pub records: Records,
}

impl StoredColumn {
    fn take_texts(&self, rows: &[usize]) -> Result<Tensor> {
        let mut texts = Vec::with_capacity(rows.len());
        for &row in rows {
            texts.extend(self.records.text(row)?.split('\0').map(String::from));
        }
        Tensor::from_texts(&[&[rows.len()], &self.row_shape[..]].concat(), texts)
    }

    /// A tensor with room for `rows`, which holds only padding so far.
    fn empty_batch(&self, rows: &[usize], options: BatchOptions) -> Result<Tensor> {
        let count = rows.len();
        let Some(padding) = self.padding else {
            return Tensor::zeros(self.dtype, &[&[count], &self.row_shape[..]].concat());
        };
        // A batch is only as wide as its own longest row, so that less padding is computed on.
        let mut width = options.width;
        for &row in rows {
            width = width.max(self.records.size(row)? / self.dtype.size());
        }
        let values = std::iter::repeat_n(padding, count * width);
        Tensor::from_floats(self.dtype, &[count, width], values)
    }
}

impl Column for StoredColumn {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> Vec<usize> {
        [&[self.records.count], &self.row_shape[..]].concat()
    }

    fn digest(&self) -> u64 {
        self.records.digest
    }

    fn take(&self, rows: &[usize], options: BatchOptions) -> Result<Tensor> {
        if self.dtype == DType::String {
            return self.take_texts(rows);
        }
        let mut batch = self.empty_batch(rows, options)?;
        let bytes = batch.bytes_mut()?;
        let row_size = bytes.len() / rows.len().max(1);
        for (position, &row) in rows.iter().enumerate() {
            if options.needs(position) {
                let record = self.records.get(row)?;
                bytes[position * row_size..][..record.len()].copy_from_slice(&record);
            }
        }
        Ok(batch)
    }

    fn length(&self, row: usize) -> Result<Option<usize>> {
        if self.padding.is_none() {
            return Ok(None);
        }
        Ok(Some(self.records.size(row)? / self.dtype.size()))
    }
}

/// Builds a column from rows of integers of unequal length, such as the tokens of texts.
#[derive(Default)]
pub struct Sequences {
    writer: RecordWriter,
    longest: usize,
}

impl Sequences {
    /// Adds a row.
    pub fn push(&mut self, row: &[i32]) -> Result<()> {
        self.longest = self.longest.max(row.len());
        self.writer.push(bytemuck::cast_slice(row))
    }

    /// The column, whose batches are filled up with `padding`.
    pub fn finish(self, padding: i32) -> Result<Array> {
        Ok(Arc::new(StoredColumn {
            dtype: DType::I32,
            row_shape: vec![self.longest],
            padding: Some(padding.into()),
            records: self.writer.finish()?,
        }))
    }
}
