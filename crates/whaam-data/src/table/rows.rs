//! Collects the rows that a format's reader finds, and makes a [`Table`] of them.
//!
//! Some formats name their columns. CSV files and worksheets are only grids of cells, often with a
//! title above the data, so for those the header row has to be found.

use std::collections::BTreeMap;
use std::fmt::Display;

use whaam_ir::{Result, ensure};

use super::embedded::{EmbeddedFile, FileWriter};
use super::number::DecimalMark;
use super::{SEPARATOR, Table};
use crate::column::records::RecordWriter;

/// How many rows decide the delimiter and the position of the header.
pub(super) const SAMPLED_ROWS: usize = 100;

/// A table that is being read.
pub(crate) struct TableBuilder {
    writer: RecordWriter,
    files: FileWriter,
    row_count: usize,
    /// See [`Table::place_name`].
    place_name: &'static str,
    /// See [`Table::notes`].
    pub notes: Vec<String>,
}

impl TableBuilder {
    /// `place_name` is what messages call a row of this format, such as "line".
    pub fn new(place_name: &'static str) -> Self {
        Self {
            writer: RecordWriter::default(),
            files: FileWriter::default(),
            row_count: 0,
            place_name,
            notes: Vec::new(),
        }
    }

    /// Adds a row, unless it is blank. `place` says where the user finds it, such as a line's number.
    pub fn push(&mut self, place: &dyn Display, cells: &[impl AsRef<str>]) -> Result<()> {
        self.push_with_files(place, cells, &[])
    }

    /// Adds a row, some of whose cells hold `files`.
    pub(super) fn push_with_files(
        &mut self,
        place: &dyn Display,
        cells: &[impl AsRef<str>],
        files: &[EmbeddedFile<'_>],
    ) -> Result<()> {
        let mut record = place.to_string();
        let mut is_blank = files.is_empty();
        for cell in cells {
            let cell = cell.as_ref();
            let place_name = self.place_name;
            ensure!(!cell.contains(SEPARATOR), Data, "{place_name} {place} holds a NUL character");
            is_blank &= cell.trim().is_empty();
            record.push(SEPARATOR);
            record.push_str(cell);
        }
        if is_blank {
            return Ok(());
        }
        for file in files {
            self.files.push(self.row_count, file)?;
        }
        self.row_count += 1;
        self.writer.push(record.as_bytes())
    }

    /// Finishes the table of a format that names its columns.
    pub fn finish_with_header(self, header: Vec<String>) -> Result<Table> {
        let records = self.writer.finish()?;
        ensure!(records.count > 0, Data, "the table is empty");
        Ok(Table {
            header,
            records,
            files: self.files.finish()?,
            first_record: 0,
            place_name: self.place_name,
            decimal_mark: DecimalMark::Point,
            notes: self.notes,
        })
    }

    /// Finishes a grid of cells, in which one of the first rows is the header.
    pub(super) fn finish_grid(self) -> Result<Table> {
        let mut table = self.finish_with_header(Vec::new())?;
        let header_row = find_header_row(&table)?;
        table.header = read_header(&table, header_row)?;
        table.first_record = header_row + 1;
        ensure!(table.count() > 0, Data, "the table has a header but no rows");

        for row in 0..table.count() {
            let record = table.record(row)?;
            let parts: Vec<_> = record.split(SEPARATOR).map(str::trim).collect();
            let cells = &parts[1..];
            check_width(&table, parts[0], cells)?;
            // One number that must have a decimal comma settles it for the whole table.
            if table.decimal_mark == DecimalMark::Point {
                table.decimal_mark = DecimalMark::detect(cells);
            }
        }
        Ok(table)
    }
}

/// The most common of some numbers.
#[derive(Default)]
pub(super) struct Mode {
    pub value: usize,
    pub occurrences: usize,
}

impl Mode {
    /// Of equally common numbers, the largest wins.
    pub fn of(numbers: &[usize]) -> Self {
        let mut tally = BTreeMap::<usize, usize>::new();
        for &number in numbers {
            *tally.entry(number).or_default() += 1;
        }
        let mut mode = Self::default();
        for (value, occurrences) in tally {
            if occurrences >= mode.occurrences {
                mode = Self { value, occurrences };
            }
        }
        mode
    }
}

/// A title fills far fewer cells than the rows below it. So the header is the first row that fills
/// more than half as many as most rows do.
fn find_header_row(grid: &Table) -> Result<usize> {
    let count_filled = |cells: &[&str]| cells.iter().filter(|cell| !cell.trim().is_empty()).count();
    let mut filled_counts = Vec::new();
    for row in 0..grid.count().min(SAMPLED_ROWS) {
        filled_counts.push(grid.with_row(row, |_, cells| Ok(count_filled(cells)))?);
    }
    let usual = Mode::of(&filled_counts).value;
    Ok(filled_counts.iter().position(|filled| 2 * filled > usual).unwrap_or(0))
}

fn read_header(grid: &Table, row: usize) -> Result<Vec<String>> {
    grid.with_row(row, |place, cells| {
        let names: Vec<_> = cells.iter().map(|cell| cell.trim().to_string()).collect();
        ensure!(
            names.iter().any(|name| !name.is_empty() && !DecimalMark::is_number(name)),
            Data,
            "{} {place} holds only numbers; expected a header row that names the columns",
            grid.place_name
        );
        Ok(names)
    })
}

/// A row may be longer or shorter than the header, as long as only empty cells stick out.
fn check_width(table: &Table, place: &str, cells: &[&str]) -> Result<()> {
    let found = cells.len();
    let expected = table.header.len();
    let has_extra_values = cells.iter().skip(expected).any(|cell| !cell.is_empty());
    let lacks_named_columns = table.header.iter().skip(found).any(|name| !name.is_empty());
    ensure!(
        !has_extra_values && !lacks_named_columns,
        Data,
        "{} {place} has {found} cells, but the header has {expected}",
        table.place_name
    );
    Ok(())
}
