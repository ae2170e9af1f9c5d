//! Gives each text a number that equal texts share, so that duplicates are found without the texts.

use std::sync::Arc;

use whaam_ir::{DType, Result};
use xxhash_rust::xxh3::xxh3_64;

use crate::column::StoredColumn;
use crate::column::records::RecordWriter;
use crate::{Array, BatchOptions};

/// The hashes are short enough for a float64 to hold them exactly.
const DROPPED_BITS: u32 = 12;

/// For each row, a hash of its tokens in each of `columns`. Texts that differ only where the
/// tokenizer does not look, as in letter case, are the same to the model, and so count as equal.
pub fn text_hashes(columns: &[Array]) -> Result<Array> {
    let row_count = columns.first().map_or(0, |column| column.shape()[0]);
    let mut writer = RecordWriter::default();
    for row in 0..row_count {
        let mut hashes = Vec::new();
        for column in columns {
            let tokens = column.take(&[row], BatchOptions::default())?;
            hashes.push(xxh3_64(tokens.bytes()) >> DROPPED_BITS);
        }
        writer.push(bytemuck::cast_slice(&hashes))?;
    }
    Ok(Arc::new(StoredColumn {
        dtype: DType::I64,
        row_shape: vec![columns.len()],
        padding: None,
        records: writer.finish()?,
    }))
}
