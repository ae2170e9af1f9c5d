//! Turns the text in a table's cells into the [`Array`]s that batches are taken from.
//!
//! Every cell is read here, once, so that a bad one is reported before training starts.

use std::sync::Arc;

use serde_json::Value;
use whaam_ir::{DType, Result};

use super::Table;
use super::number::DecimalMark;
use crate::Array;
use crate::column::StoredColumn;
use crate::column::records::RecordWriter;

impl Table {
    /// These columns as float64 numbers, of shape `[rows, numbers in a row]`. A cell holds one number
    /// or a list of them. With `padding`, the lists of a single column may differ in length.
    pub fn numbers(&self, columns: &[usize], padding: Option<f64>) -> Result<Array> {
        let may_be_ragged = padding.is_some() && columns.len() == 1;
        let mut writer = RecordWriter::default();
        // How many numbers each of the columns has in the first row.
        let mut first_counts = Vec::new();
        let mut is_ragged = false;
        let mut longest = 0;

        let mut numbers = Vec::new();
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
            writer.push(bytemuck::cast_slice(&numbers))?;
        }

        Ok(Arc::new(StoredColumn {
            dtype: DType::F64,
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
    fn append_numbers(&self, cell: &str, numbers: &mut Vec<f64>) -> Result<(), String> {
        if cell.starts_with('[') {
            let list = serde_json::from_str(cell)
                .map_err(|why| format!("expected a list of numbers: {why}"))?;
            return append_flattened(&list, numbers);
        }
        numbers.push(self.decimal_mark.read(cell)?);
        Ok(())
    }
}

/// Appends the numbers in nested lists, in row-major order.
fn append_flattened(value: &Value, numbers: &mut Vec<f64>) -> Result<(), String> {
    match value {
        Value::Array(items) => {
            for item in items {
                append_flattened(item, numbers)?;
            }
        }
        Value::Bool(truth) => numbers.push(f64::from(*truth)),
        _ => match value.as_f64() {
            Some(number) => numbers.push(number),
            None => return Err(format!("expected numbers, found {value}")),
        },
    }
    Ok(())
}
