//! The files of the pictures that one column of a table holds or names.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use whaam_ir::{Result, bail, error};

use super::folder::is_named_like_an_image;
use crate::Table;

/// A column of pictures' files.
#[derive(Clone)]
pub struct Files {
    /// The table.
    pub table: Arc<Table>,
    /// The position of the column.
    pub column: usize,
    /// Where its paths start from.
    pub folder: PathBuf,
}

impl Files {
    /// The number of rows.
    pub fn count(&self) -> usize {
        self.table.count()
    }

    /// Whether the column holds files, or its first cell is named like a picture's.
    pub fn look_like_pictures(&self) -> bool {
        let is_named_so =
            |path: Option<PathBuf>| path.is_some_and(|path| is_named_like_an_image(&path));
        self.table.holds_files(self.column)
            || (self.count() > 0 && self.path(0).is_ok_and(is_named_so))
    }

    /// The path in `row` as it is written, unless the cell holds the file itself.
    pub fn path(&self, row: usize) -> Result<Option<PathBuf>> {
        if self.table.file(row, self.column)?.is_some() {
            return Ok(None);
        }
        self.table.with_row(row, |place, cells| {
            Ok(Some(Path::new(self.table.cell(place, cells, self.column)?.trim()).into()))
        })
    }

    /// What messages call the file of `row`.
    pub fn describe(&self, row: usize) -> Result<String> {
        Ok(match self.path(row)? {
            Some(path) => format!("'{}'", path.display()),
            None => {
                format!("{}, column '{}'", self.table.locate(row)?, self.table.name(self.column))
            }
        })
    }

    /// What `decode` makes of the file of `row`, which messages call `kind`, such as "an image".
    pub(super) fn read<T>(
        &self,
        row: usize,
        kind: &str,
        decode: impl FnOnce(Vec<u8>) -> Result<T>,
    ) -> Result<T> {
        if let Some(file) = self.table.file(row, self.column)? {
            return decode(file).or_else(|why| {
                bail!(Data, "{}: cannot read it as {kind}: {why}", self.describe(row)?)
            });
        }
        let path = self.folder.join(self.path(row)?.unwrap_or_default());
        let file = std::fs::read(&path).map_err(|why| error!(Data, "{why}"));
        file.and_then(decode).or_else(|why| {
            let place = self.table.locate(row)?;
            bail!(Data, "{place}: cannot read '{}' as {kind}: {why}", path.display())
        })
    }
}
