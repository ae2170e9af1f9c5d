//! Files inside a table's cells, such as the pictures in a Parquet file.
//!
//! They are kept apart from the rows' text, so that reading a label does not read a picture. The text
//! of such a cell is the file's name, if it has one.

use std::collections::BTreeMap;

use whaam_ir::Result;

use super::Table;
use crate::column::records::{RecordWriter, Records};

/// The file in one of a row's cells.
pub(crate) struct EmbeddedFile<'a> {
    pub column: usize,
    pub bytes: &'a [u8],
}

/// The files of a table that is being read, by column.
#[derive(Default)]
pub(super) struct FileWriter {
    columns: BTreeMap<usize, ColumnWriter>,
}

/// One record for each row up to the last that has a file. The other rows' records are empty.
#[derive(Default)]
struct ColumnWriter {
    records: RecordWriter,
    rows: usize,
}

impl FileWriter {
    /// Rows must come in order.
    pub fn push(&mut self, row: usize, file: &EmbeddedFile<'_>) -> Result<()> {
        let column = self.columns.entry(file.column).or_default();
        for _ in column.rows..row {
            column.records.push(&[])?;
        }
        column.rows = row + 1;
        column.records.push(file.bytes)
    }

    pub fn finish(self) -> Result<BTreeMap<usize, Records>> {
        let mut files = BTreeMap::new();
        for (column, writer) in self.columns {
            files.insert(column, writer.records.finish()?);
        }
        Ok(files)
    }
}

impl Table {
    /// Whether any cell of `column` holds a file.
    pub fn holds_files(&self, column: usize) -> bool {
        self.files.contains_key(&column)
    }

    /// The file that a cell holds, if any.
    pub fn file(&self, row: usize, column: usize) -> Result<Option<Vec<u8>>> {
        let Some(files) = self.files.get(&column) else { return Ok(None) };
        if row >= files.count {
            return Ok(None);
        }
        let bytes = files.get(row)?;
        Ok(if bytes.is_empty() { None } else { Some(bytes) })
    }
}
