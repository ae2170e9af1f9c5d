//! NumPy's `.npz` archives, as `numpy.savez` writes them: zip files with an entry `NAME.npy` for
//! each array.

use std::fs::File;
use std::io::{self, BufReader, Seek, Write};
use std::path::Path;

use whaam_ir::{Result, Tensor, ensure, error};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::npy;
use crate::{Array, unreadable};

/// An open archive.
pub struct Archive {
    zip: ZipArchive<BufReader<File>>,
}

impl Archive {
    /// Opens the archive at `path`.
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(unreadable)?;
        let zip = ZipArchive::new(BufReader::new(file)).map_err(|why| {
            error!(Data, "not a whole .npz archive ({why}); write one with numpy.savez")
        })?;
        Ok(Self { zip })
    }

    /// The names of the arrays.
    pub fn names(&self) -> Vec<String> {
        let mut names = Vec::new();
        for file_name in self.zip.file_names().flatten() {
            if let Some(name) = file_name.strip_suffix(".npy") {
                names.push(name.to_string());
            }
        }
        names
    }

    /// Reads one array. A large one moves to a temporary file, from which batches are read.
    pub fn read(&mut self, name: &str) -> Result<Array> {
        let names = self.names();
        let exists = names.iter().any(|listed| listed == name);
        ensure!(exists, Data, "there is no array '{name}'; found {names:?}");
        self.read_entry(name).map_err(|error| error.within(format!("array '{name}'")))
    }

    fn read_entry(&mut self, name: &str) -> Result<Array> {
        let entry =
            self.zip.by_name(&format!("{name}.npy")).map_err(|why| error!(Data, "{why}"))?;
        let stored_bytes = entry.size();
        npy::read(&mut BufReader::new(entry), stored_bytes)
    }
}

/// Writes an uncompressed archive of numbers and strings.
pub fn write(writer: impl Write + Seek, arrays: &[(String, Tensor)]) -> io::Result<()> {
    let mut zip = ZipWriter::new(writer);
    let options =
        SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (name, tensor) in arrays {
        zip.start_file(format!("{name}.npy"), options)?;
        npy::write(&mut zip, tensor)?;
    }
    zip.finish()?;
    Ok(())
}
