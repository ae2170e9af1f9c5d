//! Tables, as people save them. Every format becomes rows of text.

mod columns;
mod delimited;
#[cfg(feature = "excel")]
mod excel;
mod json;
mod number;
#[cfg(feature = "parquet")]
mod parquet;

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::fs::File;
use std::path::Path;

use serde_json::{Map, Value};
use whaam_ir::{Error, Result, bail, ensure, error};

use crate::column::records::{Records, Writer};
use crate::table::number::DecimalMark;
use crate::unreadable;

/// How many rows decide the delimiter and the position of the header.
const SAMPLED_ROWS: usize = 100;
/// Stands between the cells of a stored row.
const SEPARATOR: char = '\0';

/// A header and rows of cells, without blank rows and titles.
pub struct Table {
    header: Vec<String>,
    /// Each starts with its place in the file.
    records: Records,
    /// How many records come before the first row.
    skipped: usize,
    /// What a place is called, such as a line.
    unit: &'static str,
    mark: DecimalMark,
    /// What the user should know about how it was read.
    pub notes: Vec<String>,
}

/// A table that is being read.
pub(crate) struct Rows {
    writer: Writer,
    unit: &'static str,
    pub notes: Vec<String>,
}

fn filled<'c>(cells: impl IntoIterator<Item = &'c str>) -> usize {
    cells.into_iter().filter(|cell| !cell.trim().is_empty()).count()
}

/// The commonest of `counts`, and how often it occurs.
fn commonest(counts: impl Iterator<Item = usize>) -> (usize, usize) {
    let mut tally = BTreeMap::<usize, usize>::new();
    counts.for_each(|count| *tally.entry(count).or_default() += 1);
    tally.into_iter().max_by_key(|&(_, times)| times).unwrap_or_default()
}

fn same_name(a: &str, b: &str) -> bool {
    let words = |name: &str| {
        crate::composed(name).split_whitespace().map(str::to_lowercase).collect::<Vec<_>>()
    };
    words(a) == words(b)
}

impl Rows {
    pub fn new(unit: &'static str) -> Self {
        Self { writer: Writer::default(), unit, notes: Vec::new() }
    }

    /// Adds a row, unless it is blank.
    pub fn push(
        &mut self,
        place: impl Display,
        cells: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<()> {
        let (mut record, mut is_blank) = (place.to_string(), true);
        for cell in cells {
            let cell = cell.as_ref();
            ensure!(!cell.contains(SEPARATOR), Data, "{} {place} holds a NUL character", self.unit);
            is_blank &= cell.trim().is_empty();
            let _ = write!(record, "{SEPARATOR}{cell}");
        }
        if is_blank { Ok(()) } else { self.writer.push(record.as_bytes()) }
    }

    /// For a format that names its columns.
    pub fn named(self, header: Vec<String>) -> Result<Table> {
        let Self { writer, unit, notes } = self;
        let (records, mark) = (writer.finish()?, DecimalMark::Point);
        ensure!(records.count > 0, Data, "the table is empty");
        Ok(Table { header, records, skipped: 0, unit, mark, notes })
    }

    /// For a grid of cells, in which the header must be found.
    fn with_header(self) -> Result<Table> {
        let mut table = self.named(Vec::new())?;
        let count = |row| table.with_row(row, |_, cells| Ok(filled(cells.iter().copied())));
        let counts = (0..table.count().min(SAMPLED_ROWS)).map(count).collect::<Result<Vec<_>>>()?;
        // A title has far fewer cells than the rows below it.
        let (usual, unit) = (commonest(counts.iter().copied()).0, table.unit);
        let first = counts.iter().position(|count| 2 * count > usual).unwrap_or(0);
        table.header = table.with_row(first, |place, cells| {
            let is_name =
                |cell: &&str| !cell.trim().is_empty() && !DecimalMark::is_number(cell.trim());
            ensure!(
                cells.iter().any(is_name),
                Data,
                "{unit} {place} holds only numbers; expected a header row that names the columns"
            );
            Ok(cells.iter().map(|cell| cell.trim().into()).collect())
        })?;
        table.skipped = first + 1;
        ensure!(table.count() > 0, Data, "the table has a header but no rows");
        for row in 0..table.count() {
            let record = table.records.text(table.skipped + row)?;
            let cells: Vec<_> = record.split(SEPARATOR).map(str::trim).collect();
            let (place, found, expected) = (cells[0], cells.len() - 1, table.header.len());
            let fits = filled(cells.iter().copied().skip(expected + 1)) == 0
                && table.header.iter().skip(found).all(String::is_empty);
            ensure!(fits, Data, "{unit} {place} has {found} cells, but the header has {expected}");
            if table.mark == DecimalMark::Point {
                table.mark = DecimalMark::of(cells[1..].iter().copied());
            }
        }
        Ok(table)
    }
}

impl Table {
    /// Reads a table in the format that its extension names, or else as delimited text. Without an
    /// `encoding` or a byte-order mark, text must be UTF-8.
    pub fn open(path: &Path, encoding: Option<&str>) -> Result<Self> {
        let file = File::open(path).map_err(unreadable)?;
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
            "json" | "jsonl" | "ndjson" => json::read(delimited::decoded(file, encoding)?),
            "npy" => bail!(Data, ".npy files are not supported; write an .npz with numpy.savez"),
            "gz" | "zip" => bail!(Data, "it is compressed; unpack it first"),
            _ => Self::parse(file, encoding),
        }
    }

    /// Reads delimited text.
    pub fn parse(source: impl std::io::Read, encoding: Option<&str>) -> Result<Self> {
        delimited::read(source, encoding)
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
        self.records.count - self.skipped
    }

    /// Gives `read` the place of a row in the file, and its cells as they were written.
    pub fn with_row<R>(
        &self,
        row: usize,
        read: impl FnOnce(&str, &[&str]) -> Result<R>,
    ) -> Result<R> {
        let record = self.records.text(self.skipped + row)?;
        let mut cells: Vec<_> = record.split(SEPARATOR).collect();
        cells.resize(cells.len().max(self.header.len() + 1), "");
        read(cells[0], &cells[1..])
    }

    /// Gives `read` each row in turn.
    pub fn scan(&self, mut read: impl FnMut(&str, &[&str]) -> Result<()>) -> Result<()> {
        (0..self.count()).try_for_each(|row| self.with_row(row, &mut read))
    }

    /// What messages call a row.
    pub fn locate(&self, row: usize) -> Result<String> {
        self.with_row(row, |place, _| Ok(format!("{} {place}", self.unit)))
    }

    /// The positions of the columns. One without a name, such as a row number, is left out.
    pub fn named_columns(&self) -> Vec<usize> {
        (0..self.header.len()).filter(|&at| !self.header[at].is_empty()).collect()
    }

    /// Whether a column has this name, whatever its letter case and spacing.
    pub fn has(&self, name: &str) -> bool {
        self.header.iter().any(|own| same_name(own, name))
    }

    /// The position of the column called `name`, whatever its letter case and spacing.
    pub fn column(&self, name: &str) -> Result<usize> {
        let matching = |matches: &dyn Fn(&str) -> bool| {
            (0..self.header.len()).filter(|&at| matches(&self.header[at])).collect::<Vec<_>>()
        };
        let exact = matching(&|own| own == name);
        match if exact.is_empty() { matching(&|own| same_name(own, name)) } else { exact }[..] {
            [only] => Ok(only),
            [] => {
                let mut names: Vec<_> =
                    self.named_columns().iter().map(|&at| self.name(at)).collect();
                if names.len() > 12 {
                    names.splice(8..names.len() - 3, ["..."]);
                }
                bail!(Data, "there is no column '{name}'; found {}", names.join(", "))
            }
            _ => bail!(Data, "more than one column is called '{name}'"),
        }
    }

    /// The name of the column at `position`.
    pub fn name(&self, position: usize) -> &str {
        &self.header[position]
    }

    /// An error about one cell.
    pub fn bad_cell(&self, place: &str, column: usize, why: impl Display) -> Error {
        error!(Data, "{} {place}, column '{}': {why}", self.unit, self.header[column])
    }

    /// One of a row's `cells`, which must not be blank.
    pub fn cell<'c>(&self, place: &str, cells: &[&'c str], column: usize) -> Result<&'c str> {
        match cells[column].trim() {
            "" => Err(self.bad_cell(place, column, "the cell is empty")),
            _ => Ok(cells[column]),
        }
    }
}
