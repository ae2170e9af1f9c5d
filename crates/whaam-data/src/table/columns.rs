//! Turns the text in a table's cells into the [`Array`]s that batches are taken from.
//!
//! Every cell is read here, once, so that a bad one is reported before training starts.

use std::sync::Arc;

use whaam_ir::{DType, Result};

use super::gaps::{Marker, is_missing};
use super::number::{DecimalMark, FIRST_LONG_INTEGER, MarkEvidence, Number};
use super::{SEPARATOR, Table, list};
use crate::Array;
use crate::column::StoredColumn;
use crate::column::records::RecordWriter;

/// How columns are read as numbers.
#[derive(Clone, Copy, Default)]
pub struct NumberOptions<'a> {
    /// With it, the lists of a single column may differ in length.
    pub padding: Option<f64>,
    /// The type that the numbers are for, if that is known.
    pub dtype: Option<DType>,
    /// What [takes the place](Marker::at) of a missing number. Without a marker, that is an error.
    pub markers: &'a [Option<Marker>],
    /// What the other columns in use show of the decimal mark: see [`Table::mark_evidence`].
    pub beside: MarkEvidence,
}

/// Chooses the text that a model is fed, from a cell's position among the columns and its contents.
/// With `None`, the cell is reported as empty.
pub type TextReader<'a> = dyn for<'c> Fn(usize, &'c str) -> Option<String> + 'a;

impl Table {
    /// These columns as numbers, of shape `[rows, numbers in a row]`. A cell holds one number or a
    /// list of them. With `padding`, the lists of a single column may differ in length.
    ///
    /// They are float64, unless that could round some and int64 or uint64 holds them all.
    pub fn numbers(&self, columns: &[usize], padding: Option<f64>) -> Result<Array> {
        self.numbers_with(columns, NumberOptions { padding, ..NumberOptions::default() })
    }

    /// Like [`numbers`](Self::numbers), with all options.
    pub fn numbers_with(&self, columns: &[usize], options: NumberOptions<'_>) -> Result<Array> {
        let in_use = options.beside.or(self.mark_evidence(columns));
        let marks = columns.iter().map(|&column| {
            DecimalMark::settle(self.mark_evidence(&[column]), in_use, self.has_decimal_commas)
        });
        let mut reader = NumberReader {
            table: self,
            columns,
            marks: marks.collect(),
            options,
            summary: Summary::default(),
        };
        let floats = reader.store(DType::F64)?;
        match reader.summary.integer_type() {
            Some(dtype) if !options.dtype.is_some_and(DType::is_float) => reader.store(dtype),
            _ => Ok(floats),
        }
    }

    /// What the numbers in `columns` show of the decimal mark.
    pub fn mark_evidence(&self, columns: &[usize]) -> MarkEvidence {
        let each = columns.iter().filter_map(|&column| self.marks.get(column).copied());
        each.fold(MarkEvidence::default(), MarkEvidence::or)
    }

    /// One column as strings, without the spaces around them.
    pub fn text(&self, column: usize) -> Result<Array> {
        self.texts(&[column], &|_, cell| match cell.trim() {
            "" => None,
            text => Some(text.into()),
        })
    }

    /// These columns as the strings that `read` makes of their cells. One column gives a vector, and
    /// several a matrix.
    pub fn texts(&self, columns: &[usize], read: &TextReader<'_>) -> Result<Array> {
        let mut writer = RecordWriter::default();
        self.scan(|place, cells| {
            let mut texts = Vec::with_capacity(columns.len());
            for (position, &column) in columns.iter().enumerate() {
                let text = read(position, cells[column]);
                texts.push(text.ok_or_else(|| self.bad_cell(place, column, "the cell is empty"))?);
            }
            writer.push(texts.join(&SEPARATOR.to_string()).as_bytes())
        })?;
        Ok(Arc::new(StoredColumn {
            dtype: DType::String,
            row_shape: if columns.len() == 1 { Vec::new() } else { vec![columns.len()] },
            padding: None,
            records: writer.finish()?,
        }))
    }

    /// For each column, the shape of the list in the first row. A single value has no axes.
    pub fn first_shapes(&self) -> Result<Vec<Vec<usize>>> {
        let shape = |cell: &&str| match cell.trim() {
            // A broken list is reported when it is read.
            cell if cell.starts_with('[') => {
                list::parse(cell).map_or(vec![1], |list| list::shape(&list))
            }
            _ => Vec::new(),
        };
        self.with_row(0, |_, cells| Ok(cells.iter().map(shape).collect()))
    }

    /// Whether most of a column's cells are numbers. It asks for most and not all, so that a stray
    /// word among numbers is reported, and does not turn them all into names of classes.
    pub fn is_numeric(&self, column: usize) -> Result<bool> {
        let mut numeric_cells = 0;
        self.scan(|_, cells| {
            numeric_cells += usize::from(holds_numbers(cells[column].trim()));
            Ok(())
        })?;
        Ok(2 * numeric_cells > self.count())
    }

    /// Those of `columns` that hold words: at most half of their cells are numbers or dates.
    pub fn columns_of_words(&self, columns: &[usize]) -> Result<Vec<usize>> {
        let mut other_cells = vec![0; columns.len()];
        self.scan(|_, cells| {
            for (count, &column) in other_cells.iter_mut().zip(columns) {
                let cell = cells[column].trim();
                *count += usize::from(holds_numbers(cell) || is_date(cell));
            }
            Ok(())
        })?;
        let counted = columns.iter().zip(other_cells);
        Ok(counted
            .filter(|(_, count)| 2 * count <= self.count())
            .map(|(&column, _)| column)
            .collect())
    }
}

fn holds_numbers(cell: &str) -> bool {
    if !cell.starts_with('[') {
        return DecimalMark::is_number(cell);
    }
    list::parse(cell).and_then(|list| list::for_each_number(&list, &mut |_| Ok(()))).is_ok()
}

/// Whether `cell` is a date as ISO 8601 has it, perhaps with a time.
fn is_date(cell: &str) -> bool {
    let has_hyphens = matches!(cell.as_bytes(), [_, _, _, _, b'-', _, _, b'-', _, _, ..]);
    has_hyphens && cell.bytes().all(|byte| byte.is_ascii_digit() || b"-+:. TZ".contains(&byte))
}

struct NumberReader<'a> {
    table: &'a Table,
    columns: &'a [usize],
    /// One for each of the columns.
    marks: Vec<DecimalMark>,
    options: NumberOptions<'a>,
    summary: Summary,
}

impl NumberReader<'_> {
    fn store(&mut self, dtype: DType) -> Result<Array> {
        let table = self.table;
        let may_be_ragged = self.options.padding.is_some() && self.columns.len() == 1;
        let mut writer = RecordWriter::default();
        // How many numbers each of the columns has in the first row.
        let mut first_counts = Vec::new();
        let mut is_ragged = false;
        let mut longest = 0;

        let mut numbers = Vec::new();
        let mut bytes = Vec::new();
        for row in 0..table.count() {
            let record = table.record(row)?;
            let (place, cells) = table.split_record(&record);
            numbers.clear();
            for (position, &column) in self.columns.iter().enumerate() {
                let count_before = numbers.len();
                self.append(cells[column].trim(), self.marks[position], &mut numbers)
                    .map_err(|why| table.bad_cell(place, column, why))?;
                let found = numbers.len() - count_before;
                if row == 0 {
                    first_counts.push(found);
                }
                let expected = first_counts[position];
                is_ragged |= found != expected;
                if is_ragged && !may_be_ragged {
                    let why =
                        format!("expected {expected} numbers, as in the first row, found {found}");
                    return Err(table.bad_cell(place, column, why));
                }
            }
            longest = longest.max(numbers.len());
            bytes.clear();
            for &number in &numbers {
                self.summary.add(number);
                bytes.extend(to_bytes(number, dtype));
            }
            writer.push(&bytes)?;
        }

        Ok(Arc::new(StoredColumn {
            dtype,
            row_shape: vec![longest],
            padding: if is_ragged { self.options.padding } else { None },
            records: writer.finish()?,
        }))
    }

    /// Appends to `row` the number in `cell`, or those in a list such as `[1, 2]`. An error says what
    /// is wrong with the cell.
    fn append(&self, cell: &str, mark: DecimalMark, row: &mut Vec<Number>) -> Result<(), String> {
        if cell.starts_with('[') {
            return list::for_each_number(&list::parse(cell)?, &mut |number| {
                let number = number.or_else(|| self.marker(row.len()));
                row.push(self.checked(number.ok_or("expected numbers, found a missing value")?)?);
                Ok(())
            });
        }
        let number = match mark.read(cell) {
            Ok(number) => self.checked(number)?,
            Err(why) if !is_missing(cell) || self.options.markers.is_empty() => return Err(why),
            Err(why) => self.marker(row.len()).ok_or_else(|| {
                format!("{why}. The model fills in missing values, but not in this column")
            })?,
        };
        row.push(number);
        Ok(())
    }

    fn marker(&self, position: usize) -> Option<Number> {
        match Marker::at(self.options.markers, position)? {
            Marker::Number(number) => Some(*number),
            Marker::Text(_) => None,
        }
    }

    /// Refuses a long integer that cannot arrive as it was meant.
    fn checked(&self, number: Number) -> Result<Number, String> {
        let dtype = self.options.dtype;
        match number {
            _ if dtype.is_some_and(DType::is_float) => {}
            Number::Float(value) => {
                if self.table.rounds_long_integers && value.abs() >= FIRST_LONG_INTEGER as f64 {
                    return Err(format!(
                        "a workbook keeps only 15 digits of a number such as {value:e}; store it as text"
                    ));
                }
            }
            Number::LongInteger(value) => {
                if let Some(dtype) = dtype.filter(|dtype| dtype.is_integer()) {
                    let (lowest, highest) = dtype.integer_range();
                    if value < lowest || highest < value {
                        return Err(format!("{value} is not a value of {dtype}"));
                    }
                }
            }
        }
        Ok(number)
    }
}

/// What decides the type that some numbers are stored in.
#[derive(Default)]
struct Summary {
    has_long_integers: bool,
    has_fractions: bool,
    lowest: i128,
    highest: i128,
}

impl Summary {
    fn add(&mut self, number: Number) {
        self.has_long_integers |= matches!(number, Number::LongInteger(_));
        match number.to_integer() {
            Some(integer) => {
                self.lowest = self.lowest.min(integer);
                self.highest = self.highest.max(integer);
            }
            None => self.has_fractions = true,
        }
    }

    /// The type that holds them all exactly, if float64 may not.
    fn integer_type(&self) -> Option<DType> {
        if !self.has_long_integers || self.has_fractions {
            return None;
        }
        [DType::I64, DType::U64].into_iter().find(|dtype| {
            let (lowest, highest) = dtype.integer_range();
            lowest <= self.lowest && self.highest <= highest
        })
    }
}

/// `number` as a float64, or as an int64 or a uint64 that is known to hold it.
fn to_bytes(number: Number, dtype: DType) -> [u8; 8] {
    if dtype != DType::F64
        && let Some(integer) = number.to_integer()
    {
        return (integer as u64).to_ne_bytes();
    }
    number.to_float().to_ne_bytes()
}
