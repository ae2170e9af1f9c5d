//! Rows of bytes that are written once and read in any order, in constant memory.

use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::sync::{Mutex, PoisonError};

use tempfile::SpooledTempFile;
use whaam_ir::{Error, Result, error};
use xxhash_rust::xxh3::Xxh3;

/// Beyond this many bytes, records move to a temporary file.
pub(crate) const SPOOLED: usize = 4 << 20;

fn failed(why: io::Error) -> Error {
    let folder = std::env::temp_dir();
    error!(Io, "cannot keep the data in '{}': {why}; TMPDIR names another folder", folder.display())
}

pub(crate) struct Writer {
    data: BufWriter<SpooledTempFile>,
    /// The start and the length of each record.
    index: BufWriter<SpooledTempFile>,
    written: u64,
    count: usize,
    hasher: Xxh3,
}

pub(crate) struct Records {
    files: Mutex<[SpooledTempFile; 2]>,
    pub count: usize,
    pub digest: u64,
}

impl Default for Writer {
    fn default() -> Self {
        let [data, index] =
            [SPOOLED, SPOOLED / 4].map(|limit| BufWriter::new(SpooledTempFile::new(limit)));
        Self { data, index, written: 0, count: 0, hasher: Xxh3::new() }
    }
}

impl Writer {
    pub fn push(&mut self, record: &[u8]) -> Result<()> {
        let span = [self.written, record.len() as u64];
        [bytemuck::bytes_of(&span), record].iter().for_each(|part| self.hasher.update(part));
        (self.written, self.count) = (span[0] + span[1], self.count + 1);
        self.index
            .write_all(bytemuck::bytes_of(&span))
            .and(self.data.write_all(record))
            .map_err(failed)
    }

    pub fn finish(self) -> Result<Records> {
        let flushed =
            |file: BufWriter<_>| file.into_inner().map_err(|why| failed(why.into_error()));
        let files = Mutex::new([flushed(self.data)?, flushed(self.index)?]);
        Ok(Records { files, count: self.count, digest: self.hasher.digest() })
    }
}

impl Records {
    fn read(&self, file: usize, start: u64, into: &mut [u8]) -> Result<()> {
        let file = &mut self.files.lock().unwrap_or_else(PoisonError::into_inner)[file];
        file.seek(SeekFrom::Start(start)).and_then(|_| file.read_exact(into)).map_err(failed)
    }

    fn span(&self, position: usize) -> Result<[u64; 2]> {
        let mut span = [0_u64; 2];
        self.read(1, (position * size_of_val(&span)) as u64, bytemuck::bytes_of_mut(&mut span))?;
        Ok(span)
    }

    /// The number of bytes in one record.
    pub fn size(&self, position: usize) -> Result<usize> {
        Ok(self.span(position)?[1] as usize)
    }

    pub fn get(&self, position: usize) -> Result<Vec<u8>> {
        let [start, len] = self.span(position)?;
        let mut record = vec![0; len as usize];
        self.read(0, start, &mut record).map(|()| record)
    }

    pub fn text(&self, position: usize) -> Result<String> {
        String::from_utf8(self.get(position)?).map_err(|why| failed(io::Error::other(why)))
    }
}
