//! Sums the gradient of an embedding table by sending the rows that were looked up.

use std::ops::Range;

use whaam_ir::{DType, Op, TensorType, Transfer, Val};

use super::collectives::{Chain, element_count};

/// The indices and the rows of which `gradient` consists, if it is a table's.
pub(super) fn looked_up(gradient: Val<'_>) -> Option<[Val<'_>; 2]> {
    let [base, indices, rows] = gradient.operands_of(Op::ScatterAdd(0))?;
    let is_plain = base.as_number() == Some(0.0) && gradient.dtype() == DType::F32;
    (is_plain && element_count(&gradient.ty()) > 0).then_some([indices, rows])
}

/// Adds `rows` of `width` floats, at `indices`, to the elements `kept` of a flat table.
fn add_rows(table: &mut [u8], kept: &Range<usize>, width: usize, [indices, rows]: [&[u8]; 2]) {
    let table = table.as_chunks_mut().0;
    for (index, row) in indices.as_chunks().0.iter().zip(rows.as_chunks().0.chunks(width)) {
        let Ok(index) = usize::try_from(i64::from_ne_bytes(*index)) else { continue };
        let start = index.saturating_mul(width);
        let (first, end) = (start.max(kept.start), start.saturating_add(width).min(kept.end));
        if first < end {
            let sums = &mut table[first - kept.start..end - kept.start];
            for (sum, term) in sums.iter_mut().zip(&row[first - start..]) {
                *sum = (f32::from_ne_bytes(*sum) + f32::from_ne_bytes(*term)).to_ne_bytes();
            }
        }
    }
}

impl<'b> Chain<'b> {
    /// The sum of a table's `gradient` over the ranks, or this rank's shard of it. Where the rows
    /// are more than the table, the table travels.
    pub(super) fn sum_rows(
        &self,
        gradient: Val<'b>,
        [indices, rows]: [Val<'b>; 2],
        is_sharded: bool,
    ) -> Val<'b> {
        let (count, height) = (element_count(&gradient.ty()), gradient.dim(0).size().unwrap_or(1));
        let kept = if is_sharded { self.own_shard(gradient) } else { 0..count };
        let ty =
            if is_sharded { TensorType::known(DType::F32, &[kept.len()]) } else { gradient.ty() };
        let width = count / height;
        self.op(
            "GatherRows",
            &[indices.cast(DType::I64), rows],
            vec![ty],
            move |link, inputs, outputs| {
                let own = [inputs[0].bytes(), inputs[1].bytes()];
                if link.job.gather_numbers(own[0].len() / 8).iter().sum::<usize>() >= height {
                    let mut table = vec![0; count * 4];
                    add_rows(&mut table, &(0..count), width, own);
                    let table = link.job.transfer(Transfer::Sum(DType::F32), table);
                    return outputs[0].copy_from_slice(&table[kept.start * 4..kept.end * 4]);
                }
                outputs[0].fill(0);
                for (indices, rows) in link.job.gather(own[0]).iter().zip(link.job.gather(own[1])) {
                    add_rows(outputs[0], &kept, width, [indices, &rows]);
                }
            },
        )[0]
    }
}
