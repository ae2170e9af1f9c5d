//! Records: strings of bytes that are written once and then read in any order, in constant memory.
//!
//! Data sets of every format end up here, one record for each row. That is what lets a set be larger
//! than memory, and still be shuffled. The records lie end to end in one temporary file, and a second
//! file has the place of each. Small files stay in memory.

use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::sync::{Mutex, PoisonError};

use tempfile::SpooledTempFile;
use whaam_ir::{Error, Result, error};
use xxhash_rust::xxh3::Xxh3;

/// Beyond this many bytes, records move to a temporary file.
pub(crate) const MAX_BYTES_IN_MEMORY: usize = 4 << 20;

/// Where one record is in the file of data. The index is an array of these.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Extent {
    start: u64,
    len: u64,
}

fn storage_error(why: io::Error) -> Error {
    let folder = std::env::temp_dir();
    error!(Io, "cannot keep the data in '{}': {why}; TMPDIR names another folder", folder.display())
}

/// Records that are being written.
pub struct RecordWriter {
    data: BufWriter<SpooledTempFile>,
    index: BufWriter<SpooledTempFile>,
    bytes_written: u64,
    count: usize,
    hasher: Xxh3,
}

impl Default for RecordWriter {
    fn default() -> Self {
        Self {
            data: BufWriter::new(SpooledTempFile::new(MAX_BYTES_IN_MEMORY)),
            index: BufWriter::new(SpooledTempFile::new(MAX_BYTES_IN_MEMORY / 4)),
            bytes_written: 0,
            count: 0,
            hasher: Xxh3::new(),
        }
    }
}

impl RecordWriter {
    /// Adds a record at the end.
    pub fn push(&mut self, record: &[u8]) -> Result<()> {
        let extent = Extent { start: self.bytes_written, len: record.len() as u64 };
        self.bytes_written += extent.len;
        self.count += 1;

        // With the extent in the digest, the same bytes cut into other records give another one.
        self.hasher.update(bytemuck::bytes_of(&extent));
        self.hasher.update(record);

        self.index.write_all(bytemuck::bytes_of(&extent)).map_err(storage_error)?;
        self.data.write_all(record).map_err(storage_error)
    }

    /// Ends the writing.
    pub fn finish(self) -> Result<Records> {
        Ok(Records {
            data: SharedFile::new(self.data)?,
            index: SharedFile::new(self.index)?,
            count: self.count,
            digest: self.hasher.digest(),
        })
    }
}

/// Records that can be read, from any thread.
pub struct Records {
    data: SharedFile,
    index: SharedFile,
    /// How many there are.
    pub count: usize,
    /// A hash of all records.
    pub digest: u64,
}

impl Records {
    /// The number of bytes in the record at `position`.
    pub fn size(&self, position: usize) -> Result<usize> {
        Ok(self.extent(position)?.len as usize)
    }

    /// The record at `position`.
    pub fn get(&self, position: usize) -> Result<Vec<u8>> {
        let extent = self.extent(position)?;
        let mut record = vec![0; extent.len as usize];
        self.data.read_at(extent.start, &mut record)?;
        Ok(record)
    }

    /// The record at `position`, which was written from a string.
    pub fn text(&self, position: usize) -> Result<String> {
        String::from_utf8(self.get(position)?).map_err(|why| storage_error(io::Error::other(why)))
    }

    fn extent(&self, position: usize) -> Result<Extent> {
        let mut extent = Extent::default();
        let start = position * size_of::<Extent>();
        self.index.read_at(start as u64, bytemuck::bytes_of_mut(&mut extent))?;
        Ok(extent)
    }
}

/// A file with a lock around its cursor.
struct SharedFile(Mutex<SpooledTempFile>);

impl SharedFile {
    fn new(writer: BufWriter<SpooledTempFile>) -> Result<Self> {
        let file = writer.into_inner().map_err(|why| storage_error(why.into_error()))?;
        Ok(Self(Mutex::new(file)))
    }

    fn read_at(&self, start: u64, buffer: &mut [u8]) -> Result<()> {
        // Each read sets the cursor first, so a thread that panicked has left nothing broken.
        let mut file = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(start)).map_err(storage_error)?;
        file.read_exact(buffer).map_err(storage_error)
    }
}
