//! The kinds of file that predictions are written to, which a file's name chooses between.

use std::path::Path;

use whaam_ir::bail;

use crate::Result;

#[derive(Clone, Copy)]
pub(super) enum FileFormat {
    /// The raw outputs, as NumPy's `.npz`.
    Archive,
    /// A row for each example.
    Sheet { delimiter: u8 },
}

impl FileFormat {
    pub fn of(path: &Path) -> Result<Self> {
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        Ok(match extension.as_str() {
            "npz" => Self::Archive,
            "tsv" => Self::Sheet { delimiter: b'\t' },
            // The others promise no format, so no program is misled by finding CSV in them.
            "csv" | "" | "txt" | "dat" | "out" | "tmp" => Self::Sheet { delimiter: b',' },
            _ => bail!(
                Options,
                "cannot write '{}': predictions are written as .csv, .tsv or .npz, not as .{extension}",
                path.display()
            ),
        })
    }
}
