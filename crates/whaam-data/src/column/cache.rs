//! Keeps bytes that were computed for some rows of a data set, in a temporary file.

use std::collections::HashMap;
use std::io::{self, Read, Seek, SeekFrom, Write};

use tempfile::SpooledTempFile;

use super::records::MAX_BYTES_IN_MEMORY;

/// One record of a fixed size for each row that has been stored. Rows may come in any order.
pub struct RowCache {
    file: SpooledTempFile,
    record_size: usize,
    /// Where each row's record starts.
    starts: HashMap<usize, u64>,
}

impl RowCache {
    /// An empty cache for records of this many bytes.
    pub fn new(record_size: usize) -> Self {
        let file = SpooledTempFile::new(MAX_BYTES_IN_MEMORY);
        Self { file, record_size, starts: HashMap::new() }
    }

    /// Whether `row` has been stored.
    pub fn contains(&self, row: usize) -> bool {
        self.starts.contains_key(&row)
    }

    /// Stores the record of `row`, unless there is one. After a failure, the others are still whole.
    pub fn insert(&mut self, row: usize, record: &[u8]) -> io::Result<()> {
        assert_eq!(record.len(), self.record_size);
        if self.contains(row) {
            return Ok(());
        }
        let start = self.starts.len() as u64 * self.record_size as u64;
        self.file.seek(SeekFrom::Start(start))?;
        self.file.write_all(record)?;
        self.starts.insert(row, start);
        Ok(())
    }

    /// The record of `row`.
    pub fn get(&mut self, row: usize) -> io::Result<Vec<u8>> {
        let start = self.starts.get(&row).ok_or(io::ErrorKind::NotFound)?;
        let mut record = vec![0; self.record_size];
        self.file.seek(SeekFrom::Start(*start))?;
        self.file.read_exact(&mut record)?;
        Ok(record)
    }
}
