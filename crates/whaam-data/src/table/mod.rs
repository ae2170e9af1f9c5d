//! Tables, as people save them: CSV, JSON Lines, Excel, Parquet or CoNLL.
//!
//! Each format has a reader, which turns its rows into cells of text and hands them to a
//! [`TableBuilder`]. So all that follows is written once: finding a column by its name, reading
//! numbers, and naming a bad cell, as in `line 3, column 'size': the cell is empty`.

mod columns;
mod conll;
mod delimited;
mod embedded;
#[cfg(feature = "excel")]
mod excel;
mod gaps;
mod grid;
mod header;
mod json;
mod json_text;
mod list;
mod number;
#[cfg(feature = "excel")]
mod ods;
mod orients;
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

pub use self::columns::NumberOptions;
pub use self::gaps::{Marker, is_missing};
use self::header::Header;
pub use self::number::{MarkEvidence, Number, is_wide_integer};
pub(crate) use self::rows::TableBuilder;
use crate::column::records::Records;
use crate::unreadable;

/// Stands before each cell of a stored row. No cell may hold it.
const SEPARATOR: char = '\0';

/// A header and rows of cells, without blank rows and titles.
///
/// Each row remembers its *place*: where the user finds it in the file, such as a line's number.
pub struct Table {
    header: Header,
    /// One for each row: its place, and then its cells.
    records: Records,
    /// One for each row that was set aside since all its cells are empty.
    blank_rows: Records,
    /// The files that cells hold, by column, with a record for each row.
    files: BTreeMap<usize, Records>,
    /// The record of the first row. Any title and the header come before it.
    first_record: usize,
    /// What messages put before a place: "line", "row", "record" or "image".
    place_name: &'static str,
    /// Whether the file is a grid of cells, and not a list of records.
    is_grid: bool,
    /// For each column of a grid, what its numbers show of the decimal mark.
    marks: Vec<MarkEvidence>,
    /// Whether any column shows a decimal comma.
    has_decimal_commas: bool,
    /// Whether the format stores every number as a float64.
    rounds_long_integers: bool,
    /// See [`Table::class_names`].
    class_names: BTreeMap<usize, Vec<String>>,
    /// See [`Table::caution`].
    cautions: BTreeMap<usize, String>,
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
            "parquet" | "pq" => parquet::read(file),
            #[cfg(not(feature = "parquet"))]
            "parquet" | "pq" => bail!(Unsupported, "it needs the crate's feature 'parquet'"),
            "json" | "jsonl" | "ndjson" => {
                json::read(&mut delimited::to_utf8(&mut file, encoding)?)
            }
            "conll" | "conllu" | "iob" | "iob2" | "bio" => {
                conll::read(&mut delimited::to_lines(&mut file, encoding)?)
            }
            "npy" => bail!(Data, ".npy files are not supported; write an .npz with numpy.savez"),
            "arrow" | "feather" | "pkl" | "pickle" | "rds" | "rdata" | "h5" | "hdf5" => {
                bail!(Data, "this format is not supported; save the table as Parquet or CSV")
            }
            "gz" | "zip" | "bz2" | "xz" | "zst" => bail!(Data, "it is compressed; unpack it first"),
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
        if cells.len() < self.header.names.len() {
            cells.resize(self.header.names.len(), "");
        }
        (place, cells)
    }

    /// What messages call a row, such as `line 3`.
    pub fn locate(&self, row: usize) -> Result<String> {
        self.with_row(row, |place, _| Ok(format!("{} {place}", self.place_name)))
    }

    /// The names that the file gives to the classes 0, 1 and so on in `column`.
    pub fn class_names(&self, column: usize) -> Option<&[String]> {
        self.class_names.get(&column).map(Vec::as_slice)
    }

    /// Gives [names](Self::class_names) to the classes in the column called `name`, if there is one.
    pub fn set_class_names(&mut self, name: &str, class_names: Vec<String>) {
        if let Ok(column) = self.column(name)
            && !class_names.is_empty()
        {
            self.class_names.insert(column, class_names);
        }
    }

    /// What the user should know before relying on `column`.
    pub fn caution(&self, column: usize) -> Option<String> {
        let caution = self.cautions.get(&column)?;
        Some(format!("column '{}': {caution}", self.name(column)))
    }

    /// An error about the cell in `column` of the row at `place`.
    pub fn bad_cell(&self, place: &str, column: usize, why: impl Display) -> Error {
        error!(Data, "{} {place}, column '{}': {why}", self.place_name, self.name(column))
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
