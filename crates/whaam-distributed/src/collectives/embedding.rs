//! Sums the gradient of an embedding table over the ranks, without sending the table.
//!
//! That gradient is zero except in the rows that the batch looked up, which are usually few. So the
//! ranks exchange those rows with their indices, and each adds them all up itself.

use std::ops::Range;

use whaam_ir::{DType, Op, Transfer, Val};

use super::{Chain, Reduction, element_count};
use crate::Job;

/// A gradient that consists of rows added to a table of zeros.
#[derive(Clone, Copy)]
pub(crate) struct TableGradient<'b> {
    dense: Val<'b>,
    indices: Val<'b>,
    rows: Val<'b>,
}

impl<'b> TableGradient<'b> {
    /// The parts of `gradient`, if it has that form.
    pub fn recognize(gradient: Val<'b>) -> Option<Self> {
        let [base, indices, rows] = gradient.operands_of(Op::ScatterAdd(0))?;
        let is_table = base.as_number() == Some(0.0)
            && gradient.dtype() == DType::F32
            && element_count(&gradient.ty()) > 0;
        is_table.then_some(Self { dense: gradient, indices, rows })
    }
}

impl<'b> Chain<'b> {
    /// The sum of `gradient` over the ranks, or this rank's shard of that, divided by `divisor`.
    pub fn sum_table(
        &self,
        gradient: TableGradient<'b>,
        divisor: Val<'b>,
        reduction: Reduction,
    ) -> Val<'b> {
        let TableGradient { dense, indices, rows } = gradient;
        let len = element_count(&dense.ty());
        let height = dense.dim(0).size().unwrap_or(1);
        let mut table = Table { height, width: len / height, kept: 0..len };
        let mut result_type = dense.ty();
        if reduction == Reduction::ReduceScatter {
            table.kept = self.local_shard(dense);
            result_type = self.shard_type(dense);
        }

        let rows = rows / divisor.cast(rows.dtype());
        let op = self.host_op("GatherRows", vec![result_type], move |context, inputs, outputs| {
            table.sum(context.job, inputs[0].bytes(), inputs[1].bytes(), outputs[0]);
        });
        self.append(op, &[indices.cast(DType::I64), rows])[0]
    }
}

/// A table of f32, of which this rank may want only a part.
struct Table {
    height: usize,
    width: usize,
    /// The wanted elements of the flattened table.
    kept: Range<usize>,
}

impl Table {
    /// Fills `result` with the kept part of the sum of all ranks' `rows`, each at its i64 index.
    fn sum(&self, job: Job, indices: &[u8], rows: &[u8], result: &mut [u8]) {
        const FLOAT_BYTES: usize = size_of::<f32>();

        // With more rows than the table has, it is cheaper to send the table after all.
        let row_count: usize = job.gather_numbers(indices.len() / size_of::<i64>()).iter().sum();
        if row_count >= self.height {
            let len = self.height * self.width;
            let mut dense = vec![0; len * FLOAT_BYTES];
            Self { kept: 0..len, ..*self }.add_rows(indices, rows, &mut dense);
            let sum = job.transfer(Transfer::Sum(DType::F32), dense);
            result
                .copy_from_slice(&sum[self.kept.start * FLOAT_BYTES..self.kept.end * FLOAT_BYTES]);
            return;
        }

        result.fill(0);
        let all_indices = job.gather(indices);
        let all_rows = job.gather(rows);
        for (indices, rows) in all_indices.iter().zip(&all_rows) {
            self.add_rows(indices, rows, result);
        }
    }

    /// Adds `rows` at `indices` to `sums`, which holds the kept elements. As in ScatterAdd, a row
    /// whose index is out of range is dropped.
    fn add_rows(&self, indices: &[u8], rows: &[u8], sums: &mut [u8]) {
        let kept = &self.kept;
        let sums = sums.as_chunks_mut().0;
        let rows = rows.as_chunks().0.chunks(self.width);
        for (index, row) in indices.as_chunks().0.iter().zip(rows) {
            let Ok(index) = usize::try_from(i64::from_ne_bytes(*index)) else { continue };
            let row_start = index.saturating_mul(self.width);
            let start = row_start.max(kept.start);
            let end = row_start.saturating_add(self.width).min(kept.end);
            if start >= end {
                continue;
            }
            let row_sums = &mut sums[start - kept.start..end - kept.start];
            for (sum, term) in row_sums.iter_mut().zip(&row[start - row_start..]) {
                *sum = (f32::from_ne_bytes(*sum) + f32::from_ne_bytes(*term)).to_ne_bytes();
            }
        }
    }
}
