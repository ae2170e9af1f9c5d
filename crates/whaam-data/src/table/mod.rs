//! Tables, as people save them: CSV, JSON Lines, Excel or Parquet.
//!
//! Each format has a reader, which turns its rows into cells of text and hands them to a
//! [`TableBuilder`]. So all that follows is written once: finding a column by its name, reading
//! numbers, and naming a bad cell, as in `line 3, column 'size': the cell is empty`.

mod columns;
mod delimited;
mod embedded;
#[cfg(feature = "excel")]
mod excel;
mod json;
mod number;
#[cfg(feature = "parquet")]
mod parquet;
mod rows;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde_json::{Map, Value};
use whaam_ir::{Error, Result, bail, error};

use self::number::DecimalMark;
pub(crate) use self::rows::TableBuilder;
use crate::column::records::Records;
use crate::{composed, unreadable};

/// Stands before each cell of a stored row. No cell may hold it.
const SEPARATOR: char = '\0';

/// A header and rows of cells, without blank rows and titles.
///
/// Each row remembers its *place*: where the user finds it in the file, such as a line's number.
pub struct Table {
    header: Vec<String>,
    /// One for each row: its place, and then its cells.
    records: Records,
    /// The files that cells hold, by column, with a record for each row.
    files: BTreeMap<usize, Records>,
    /// The record of the first row. Any title and the header come before it.
    first_record: usize,
    /// What messages put before a place: "line", "row", "record" or "image".
    place_name: &'static str,
    decimal_mark: DecimalMark,
    /// What the user should know about how it was read.
    pub notes: Vec<String>,
}

impl Table {
    /// Reads a table in the format that its extension names, or else as delimited text. Without an
    /// `encoding` or a byte-order mark, text must be UTF-8.
    pub fn open(path: &Path, encoding: Option<&str>) -> Result<Self> {
        let mut file = File::open(path).map_err(unreadable)?;
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        match extension.to_str().unwrap_or_default() {
            #[cfg(feature = "excel")]
            "xlsx" | "xlsm" | "xlsb" | "xls" | "ods" => excel::read(file),
            #[cfg(not(feature = "excel"))]
            "xlsx" | "xlsm" | "xlsb" | "xls" | "ods" => {
                bail!(Unsupported, "it needs the crate's feature 'excel'")
            }
            #[cfg(feature = "parquet")]
            "parquet" => parquet::read(file),
            #[cfg(not(feature = "parquet"))]
            "parquet" => bail!(Unsupported, "it needs the crate's feature 'parquet'"),
            "json" | "jsonl" | "ndjson" => {
                json::read(&mut delimited::to_utf8(&mut file, encoding)?)
            }
            "npy" => bail!(Data, ".npy files are not supported; write an .npz with numpy.savez"),
            "gz" | "zip" => bail!(Data, "it is compressed; unpack it first"),
            _ => delimited::read(&mut file, encoding),
        }
    }

    /// Reads delimited text.
    pub fn parse(mut source: impl Read, encoding: Option<&str>) -> Result<Self> {
        delimited::read(&mut source, encoding)
    }

    /// The table that a JSON Lines file of these `rows` would give.
    pub fn from_json_rows(rows: impl IntoIterator<Item = Map<String, Value>>) -> Result<Self> {
        let mut table = json::JsonRows::new();
        for row in rows {
            table.push(row)?;
        }
        table.finish()
    }

    /// The table of `rows` of cells, each of which has one cell for each name in `header`. It is the
    /// table that [`from_json_rows`](Self::from_json_rows) would give.
    pub fn from_cells(
        header: &[String],
        rows: impl IntoIterator<Item = Vec<Value>>,
    ) -> Result<Self> {
        let mut table = json::JsonRows::new();
        for cells in rows {
            table.push_cells(header, cells)?;
        }
        table.finish()
    }

    /// The number of rows.
    pub fn count(&self) -> usize {
        self.records.count - self.first_record
    }

    /// Gives `read` the place of a row in the file, and its cells as they were written.
    pub fn with_row<R>(
        &self,
        row: usize,
        read: impl FnOnce(&str, &[&str]) -> Result<R>,
    ) -> Result<R> {
        let record = self.record(row)?;
        let (place, cells) = self.split_record(&record);
        read(place, &cells)
    }

    /// Gives `read` each row in turn, as [`with_row`](Self::with_row) does.
    pub fn scan(&self, mut read: impl FnMut(&str, &[&str]) -> Result<()>) -> Result<()> {
        for row in 0..self.count() {
            self.with_row(row, &mut read)?;
        }
        Ok(())
    }

    fn record(&self, row: usize) -> Result<String> {
        self.records.text(self.first_record + row)
    }

    /// The place and the cells in `record`. A short row is filled up to the header's width.
    fn split_record<'r>(&self, record: &'r str) -> (&'r str, Vec<&'r str>) {
        let mut parts = record.split(SEPARATOR);
        let place = parts.next().unwrap_or_default();
        let mut cells: Vec<_> = parts.collect();
        if cells.len() < self.header.len() {
            cells.resize(self.header.len(), "");
        }
        (place, cells)
    }

    /// What messages call a row, such as `line 3`.
    pub fn locate(&self, row: usize) -> Result<String> {
        self.with_row(row, |place, _| Ok(format!("{} {place}", self.place_name)))
    }

    /// The positions of the columns. One without a name, such as a row number, is left out.
    pub fn named_columns(&self) -> Vec<usize> {
        self.columns_where(&|name| !name.is_empty())
    }

    /// Whether a column has this name, whatever its letter case and spacing.
    pub fn has(&self, name: &str) -> bool {
        self.header.iter().any(|candidate| is_same_name(candidate, name))
    }

    /// The position of the column called `name`. If none is spelled just so, letter case and spacing
    /// do not count.
    pub fn column(&self, name: &str) -> Result<usize> {
        let mut matches = self.columns_where(&|candidate| candidate == name);
        if matches.is_empty() {
            matches = self.columns_where(&|candidate| is_same_name(candidate, name));
        }
        match matches[..] {
            [column] => Ok(column),
            [] => bail!(
                Data,
                "there is no column '{name}'; found {}",
                self.list_names(&self.named_columns())
            ),
            _ => bail!(Data, "more than one column is called '{name}'"),
        }
    }

    fn columns_where(&self, accepts_name: &dyn Fn(&str) -> bool) -> Vec<usize> {
        (0..self.header.len()).filter(|&column| accepts_name(&self.header[column])).collect()
    }

    /// The names of `columns` for a message. Of a long list, only the start and the end are shown.
    pub fn list_names(&self, columns: &[usize]) -> String {
        const FIRST_SHOWN: usize = 8;
        const LAST_SHOWN: usize = 3;
        let names: Vec<_> = columns.iter().map(|&column| self.name(column)).collect();
        if names.len() <= FIRST_SHOWN + 1 + LAST_SHOWN {
            return names.join(", ");
        }
        [&names[..FIRST_SHOWN], &["..."], &names[names.len() - LAST_SHOWN..]].concat().join(", ")
    }

    /// The name of the column at `position`.
    pub fn name(&self, position: usize) -> &str {
        &self.header[position]
    }

    /// An error about the cell in `column` of the row at `place`.
    pub fn bad_cell(&self, place: &str, column: usize, why: impl Display) -> Error {
        error!(Data, "{} {place}, column '{}': {why}", self.place_name, self.header[column])
    }

    /// One of a row's `cells`, which must not be blank.
    pub fn cell<'c>(&self, place: &str, cells: &[&'c str], column: usize) -> Result<&'c str> {
        let cell = cells[column];
        if cell.trim().is_empty() {
            return Err(self.bad_cell(place, column, "the cell is empty"));
        }
        Ok(cell)
    }
}

/// Whether two names differ only in letter case, spacing or how accents are encoded.
fn is_same_name(first: &str, second: &str) -> bool {
    let words = |name: &str| -> Vec<String> {
        composed(name).split_whitespace().map(str::to_lowercase).collect()
    };
    words(first) == words(second)
}
