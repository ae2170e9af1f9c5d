//! Collects the rows that a format's reader finds, and makes a [`Table`] of them.
//!
//! Blank rows are set aside. They are no examples, unless the model fills in every missing value.

use std::collections::BTreeMap;
use std::fmt::Display;

use whaam_ir::{Result, ensure};

use super::embedded::{EmbeddedFile, FileWriter};
use super::header::Header;
use super::{SEPARATOR, Table};
use crate::column::records::RecordWriter;

/// How many rows decide the delimiter and the position of the header.
pub(super) const SAMPLED_ROWS: usize = 100;

/// A table that is being read.
pub(crate) struct TableBuilder {
    writer: RecordWriter,
    blank_rows: RecordWriter,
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
            blank_rows: RecordWriter::default(),
            files: FileWriter::default(),
            row_count: 0,
            place_name,
            notes: Vec::new(),
        }
    }

    /// Adds a row. `place` says where the user finds it, such as a line's number.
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
            let next_record = self.row_count.to_ne_bytes();
            return self.blank_rows.push(&[&next_record, place.to_string().as_bytes()].concat());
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
        let blank_rows = self.blank_rows.finish()?;
        ensure!(records.count + blank_rows.count > 0, Data, "the table is empty");
        Ok(Table {
            header: Header::new(header),
            records,
            blank_rows,
            files: self.files.finish()?,
            first_record: 0,
            place_name: self.place_name,
            is_grid: false,
            marks: Vec::new(),
            has_decimal_commas: false,
            rounds_long_integers: false,
            class_names: BTreeMap::new(),
            cautions: BTreeMap::new(),
            notes: self.notes,
        })
    }
}

/// A row whose cells are all empty.
struct BlankRow {
    /// The position among the records of the next row that is not blank.
    next_record: usize,
    place: String,
}

impl Table {
    fn blank_row(&self, position: usize) -> Result<BlankRow> {
        let record = self.blank_rows.get(position)?;
        let (next_record, place) = record.split_at(size_of::<usize>());
        Ok(BlankRow {
            next_record: bytemuck::pod_read_unaligned(next_record),
            place: String::from_utf8_lossy(place).into_owned(),
        })
    }

    /// Says that blank rows are skipped, where that could surprise. In a grid of several columns they
    /// are only spacing.
    pub fn skipped_rows_warning(&self) -> Result<Option<String>> {
        if (self.is_grid && self.header.names.len() > 1) || self.blank_rows.count == 0 {
            return Ok(None);
        }
        Ok(Some(format!(
            "{} rows are skipped since all their cells are empty, first {} {}",
            self.blank_rows.count,
            self.place_name,
            self.blank_row(0)?.place
        )))
    }

    /// The same table with its blank rows as rows, if it has any. The files in cells are left out.
    pub fn with_blank_rows(&self) -> Result<Option<Self>> {
        if self.blank_rows.count == 0 {
            return Ok(None);
        }
        let mut writer = RecordWriter::default();
        let mut next_record = self.first_record;
        for position in 0..self.blank_rows.count {
            let blank = self.blank_row(position)?;
            if blank.next_record < self.first_record {
                continue;
            }
            for record in next_record..blank.next_record {
                writer.push(&self.records.get(record)?)?;
            }
            next_record = blank.next_record;
            writer.push(blank.place.as_bytes())?;
        }
        for record in next_record..self.records.count {
            writer.push(&self.records.get(record)?)?;
        }
        Ok(Some(Self {
            header: self.header.clone(),
            records: writer.finish()?,
            blank_rows: RecordWriter::default().finish()?,
            files: BTreeMap::new(),
            first_record: 0,
            marks: self.marks.clone(),
            class_names: self.class_names.clone(),
            cautions: self.cautions.clone(),
            notes: self.notes.clone(),
            ..*self
        }))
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
