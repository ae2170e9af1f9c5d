//! Turns the cells of a table into arrays.

use std::sync::Arc;

use serde_json::Value;
use whaam_ir::{DType, Result};

use super::Table;
use crate::Array;
use crate::column::Stored;
use crate::column::records::Writer;
use crate::table::number::DecimalMark;

/// Appends the numbers in nested lists.
fn flatten(value: &Value, numbers: &mut Vec<f64>) -> Result<(), String> {
    match value {
        Value::Array(items) => return items.iter().try_for_each(|item| flatten(item, numbers)),
        Value::Bool(is_set) => numbers.push(f64::from(*is_set)),
        _ => {
            numbers.push(value.as_f64().ok_or_else(|| format!("expected numbers, found {value}"))?)
        }
    }
    Ok(())
}

impl Table {
    /// Appends the number in `cell`, or those in a list such as `[1, 2]`.
    fn read_numbers(&self, cell: &str, numbers: &mut Vec<f64>) -> Result<(), String> {
        if !cell.starts_with('[') {
            return self.mark.read(cell).map(|number| numbers.push(number));
        }
        let list = serde_json::from_str(cell);
        flatten(&list.map_err(|why| format!("expected a list of numbers: {why}"))?, numbers)
    }

    /// These columns as float64 numbers, of shape `[rows, numbers in a row]`. With `padding`, the
    /// rows may differ in length.
    pub fn numbers(&self, columns: &[usize], padding: Option<f64>) -> Result<Array> {
        let (mut writer, mut numbers) = (Writer::default(), Vec::new());
        let (mut lengths, mut longest, mut is_ragged) = (Vec::new(), 0, false);
        self.scan(|place, cells| {
            numbers.clear();
            for (position, &column) in columns.iter().enumerate() {
                let (start, bad) = (numbers.len(), |why| self.bad_cell(place, column, why));
                self.read_numbers(cells[column].trim(), &mut numbers).map_err(bad)?;
                let found = numbers.len() - start;
                lengths.extend((lengths.len() == position).then_some(found));
                let expected = lengths[position];
                is_ragged |= found != expected;
                if found != expected && (padding.is_none() || columns.len() > 1) {
                    return Err(bad(format!(
                        "expected {expected} numbers, as in the first row, found {found}"
                    )));
                }
            }
            longest = longest.max(numbers.len());
            writer.push(bytemuck::cast_slice(&numbers))
        })?;
        let (padding, records) = (padding.filter(|_| is_ragged), writer.finish()?);
        Ok(Arc::new(Stored { dtype: DType::F64, row: vec![longest], padding, records }))
    }

    /// One column as text.
    pub fn text(&self, column: usize) -> Result<Array> {
        let mut writer = Writer::default();
        self.scan(|place, cells| writer.push(self.cell(place, cells, column)?.trim().as_bytes()))?;
        let records = writer.finish()?;
        Ok(Arc::new(Stored { dtype: DType::String, row: Vec::new(), padding: None, records }))
    }

    /// Whether most of a column is numbers, so that a stray word there is reported.
    pub fn is_numeric(&self, column: usize) -> Result<bool> {
        let mut numbers = 0;
        self.scan(|_, cells| {
            let cell = cells[column].trim();
            let is_list = cell.starts_with('[') && self.read_numbers(cell, &mut Vec::new()).is_ok();
            numbers += usize::from(is_list || DecimalMark::is_number(cell));
            Ok(())
        })?;
        Ok(2 * numbers > self.count())
    }
}
