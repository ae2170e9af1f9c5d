//! Turns the text in a table's cells into the [`Array`]s that batches are taken from.
//!
//! Every cell is read here, once, so that a bad one is reported before training starts.

use std::sync::Arc;

use serde_json::Value;
use whaam_ir::{DType, Result};

use super::Table;
use super::number::{DecimalMark, Number};
use crate::Array;
use crate::column::StoredColumn;
use crate::column::records::RecordWriter;

impl Table {
    /// These columns as numbers, of shape `[rows, numbers in a row]`. A cell holds one number or a
    /// list of them. With `padding`, the lists of a single column may differ in length.
    ///
    /// They are float64, unless that could round some and int64 or uint64 holds them all.
    pub fn numbers(&self, columns: &[usize], padding: Option<f64>) -> Result<Array> {
        let mut summary = Summary::default();
        let floats = self.store_numbers(columns, padding, DType::F64, &mut summary)?;
        match summary.integer_type() {
            Some(dtype) => self.store_numbers(columns, padding, dtype, &mut summary),
            None => Ok(floats),
        }
    }

    fn store_numbers(
        &self,
        columns: &[usize],
        padding: Option<f64>,
        dtype: DType,
        summary: &mut Summary,
    ) -> Result<Array> {
        let may_be_ragged = padding.is_some() && columns.len() == 1;
        let mut writer = RecordWriter::default();
        // How many numbers each of the columns has in the first row.
        let mut first_counts = Vec::new();
        let mut is_ragged = false;
        let mut longest = 0;

        let mut numbers = Vec::new();
        let mut bytes = Vec::new();
        for row in 0..self.count() {
            let record = self.record(row)?;
            let (place, cells) = self.split_record(&record);
            numbers.clear();
            for (position, &column) in columns.iter().enumerate() {
                let count_before = numbers.len();
                self.append_numbers(cells[column].trim(), &mut numbers)
                    .map_err(|why| self.bad_cell(place, column, why))?;
                let found = numbers.len() - count_before;
                if row == 0 {
                    first_counts.push(found);
                }
                let expected = first_counts[position];
                is_ragged |= found != expected;
                if is_ragged && !may_be_ragged {
                    let why =
                        format!("expected {expected} numbers, as in the first row, found {found}");
                    return Err(self.bad_cell(place, column, why));
                }
            }
            longest = longest.max(numbers.len());
            bytes.clear();
            for &number in &numbers {
                summary.add(number);
                bytes.extend(to_bytes(number, dtype));
            }
            writer.push(&bytes)?;
        }

        Ok(Arc::new(StoredColumn {
            dtype,
            row_shape: vec![longest],
            padding: if is_ragged { padding } else { None },
            records: writer.finish()?,
        }))
    }

    /// One column as strings, without the spaces around them.
    pub fn text(&self, column: usize) -> Result<Array> {
        let mut writer = RecordWriter::default();
        self.scan(|place, cells| writer.push(self.cell(place, cells, column)?.trim().as_bytes()))?;
        Ok(Arc::new(StoredColumn {
            dtype: DType::String,
            row_shape: Vec::new(),
            padding: None,
            records: writer.finish()?,
        }))
    }

    /// Whether most of a column's cells are numbers. It asks for most and not all, so that a stray
    /// word among numbers is reported, and does not turn them all into names of classes.
    pub fn is_numeric(&self, column: usize) -> Result<bool> {
        let mut numeric_cells = 0;
        self.scan(|_, cells| {
            numeric_cells += usize::from(self.holds_numbers(cells[column].trim()));
            Ok(())
        })?;
        Ok(2 * numeric_cells > self.count())
    }

    fn holds_numbers(&self, cell: &str) -> bool {
        let is_list = cell.starts_with('[') && self.append_numbers(cell, &mut Vec::new()).is_ok();
        is_list || DecimalMark::is_number(cell)
    }

    /// Appends the number in `cell`, or those in a list such as `[1, 2]`. An error says what is wrong
    /// with the cell.
    fn append_numbers(&self, cell: &str, numbers: &mut Vec<Number>) -> Result<(), String> {
        if cell.starts_with('[') {
            let list = serde_json::from_str(cell)
                .map_err(|why| format!("expected a list of numbers: {why}"))?;
            return append_flattened(&list, numbers);
        }
        numbers.push(self.decimal_mark.read(cell)?);
        Ok(())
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

/// Appends the numbers in nested lists, in row-major order.
fn append_flattened(value: &Value, numbers: &mut Vec<Number>) -> Result<(), String> {
    match value {
        Value::Array(items) => {
            for item in items {
                append_flattened(item, numbers)?;
            }
        }
        Value::Bool(truth) => numbers.push(Number::Float(f64::from(*truth))),
        _ => match json_number(value) {
            Some(number) => numbers.push(number),
            None => return Err(format!("expected numbers, found {value}")),
        },
    }
    Ok(())
}

fn json_number(value: &Value) -> Option<Number> {
    let number = value.as_number()?;
    match number.as_i128() {
        Some(integer) => Some(Number::integer(integer)),
        None => number.as_f64().map(Number::Float),
    }
}
