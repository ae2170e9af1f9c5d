//! The arrays of a data set, which are read a batch at a time.

pub(crate) mod records;

use std::sync::Arc;

use whaam_ir::{DType, Result, Tensor};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::column::records::{Records, Writer};

/// How a batch is made.
#[derive(Clone, Copy, Default)]
pub struct BatchOptions {
    /// What sequences are padded to, if that is more than the longest in the batch.
    pub width: usize,
    /// Decides random flips and crops. Without it there are none.
    pub seed: Option<u64>,
}

/// An array with one example in each row.
pub trait Column: Send + Sync {
    /// The type of the elements.
    fn dtype(&self) -> DType;

    /// The shape of all rows together, with sequences at their longest.
    fn shape(&self) -> Vec<usize>;

    /// Differs between columns that hold other data.
    fn digest(&self) -> u64;

    /// The rows at these positions.
    fn take(&self, rows: &[usize], cut: BatchOptions) -> Result<Tensor>;

    /// The length of one row, if rows are padded.
    fn length(&self, _row: usize) -> Result<Option<usize>> {
        Ok(None)
    }

    /// All of it.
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
        match self.dtype() {
            DType::String => {
                self.texts().fold(0, |all, own| xxh3_64_with_seed(own.as_bytes(), all))
            }
            _ => xxh3_64(self.bytes()),
        }
    }

    fn take(&self, rows: &[usize], _: BatchOptions) -> Result<Tensor> {
        let (shape, width) =
            ([&[rows.len()], &self.shape()[1..]].concat(), self.count() / self.shape()[0].max(1));
        if self.dtype().is_object() {
            let objects = rows.iter().flat_map(|row| &self.objects()[row * width..][..width]);
            return Tensor::from_objects(self.dtype(), &shape, objects.cloned().collect());
        }
        let (mut taken, size) = (Tensor::zeros(self.dtype(), &shape)?, width * self.dtype().size());
        for (into, row) in taken.bytes_mut()?.chunks_exact_mut(size.max(1)).zip(rows) {
            into.copy_from_slice(&self.bytes()[row * size..][..size]);
        }
        Ok(taken)
    }

    fn whole(&self) -> Result<Tensor> {
        Ok(self.clone())
    }
}

/// Rows in records: one text each, or numbers.
pub(crate) struct Stored {
    pub dtype: DType,
    /// The shape of the largest row.
    pub row: Vec<usize>,
    /// What fills up vectors of unequal length.
    pub padding: Option<f64>,
    pub records: Records,
}

impl Column for Stored {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> Vec<usize> {
        [&[self.records.count], &self.row[..]].concat()
    }

    fn digest(&self) -> u64 {
        self.records.digest
    }

    fn take(&self, rows: &[usize], cut: BatchOptions) -> Result<Tensor> {
        if self.dtype == DType::String {
            let texts = rows.iter().map(|&row| self.records.text(row));
            return Tensor::from_texts(&[rows.len()], texts.collect::<Result<Vec<_>>>()?);
        }
        let records = rows.iter().map(|&row| self.records.get(row)).collect::<Result<Vec<_>>>()?;
        let mut taken = match self.padding {
            Some(padding) => {
                let lengths = records.iter().map(|record| record.len() / self.dtype.size());
                let width = lengths.fold(cut.width, usize::max);
                let filled = std::iter::repeat_n(padding, rows.len() * width);
                Tensor::from_floats(self.dtype, &[rows.len(), width], filled)?
            }
            None => Tensor::zeros(self.dtype, &[&[rows.len()], &self.row[..]].concat())?,
        };
        let size = (taken.bytes().len() / rows.len().max(1)).max(1);
        for (into, record) in taken.bytes_mut()?.chunks_exact_mut(size).zip(&records) {
            into[..record.len()].copy_from_slice(record);
        }
        Ok(taken)
    }

    fn length(&self, row: usize) -> Result<Option<usize>> {
        self.padding.map(|_| Ok(self.records.size(row)? / self.dtype.size())).transpose()
    }
}

/// Collects rows of integers of unequal length.
#[derive(Default)]
pub struct Sequences {
    writer: Writer,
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
        let (row, records) = (vec![self.longest], self.writer.finish()?);
        Ok(Arc::new(Stored { dtype: DType::I32, row, padding: Some(padding.into()), records }))
    }
}
