//! Feeds a model from columns of numbers.
//!
//! The columns are dealt out to the inputs in order: an input of `[batch, 8, 8]` takes the next 64.
//! A cell may also hold a whole list, such as `[1, 2, 3]`.

use whaam_data::NumberOptions;
use whaam_ir::{DType, Port, bail, ensure, error};

use crate::data::table::Encoder;
use crate::{Error, Result};

impl Encoder<'_> {
    /// Adds every input to the examples, and returns the columns that it read.
    pub(super) fn encode_numbers(&mut self) -> Result<Vec<usize>> {
        self.examples.holds_users_numbers = true;
        let columns = self.number_columns()?;
        let mut remaining = &columns[..];
        for port in self.ports.clone() {
            let row_shape = row_shape(port);
            ensure!(
                row_shape.is_some() || port.ty.rank() == 2,
                Data,
                "a table cannot feed '{}' of {}; use an .npz archive, or images with their preprocessing",
                port.name,
                port.ty
            );
            let wanted = match &row_shape {
                _ if self.ports.len() == 1 => remaining.len(),
                Some(row_shape) if columns.len() != self.ports.len() => element_count(row_shape),
                _ => 1,
            };
            let taken = remaining.split_off(..wanted).unwrap_or_default();
            if taken.is_empty() || !self.can_fill(row_shape.as_deref(), taken)? {
                return Err(self.wrong_column_count(columns.len()));
            }
            self.add_numbers(port, taken, row_shape)?;
        }
        if !remaining.is_empty() {
            return Err(self.wrong_column_count(columns.len()));
        }
        Ok(columns)
    }

    /// The chosen columns; or those named after the inputs, if there are several; or else all.
    fn number_columns(&self) -> Result<Vec<usize>> {
        let source = self.source;
        if self.ports.iter().any(|port| port.name == "input_ids" && !source.table.has(&port.name)) {
            bail!(Data, "the model takes tokens, so its text needs a tokenizer");
        }
        if let Some(chosen) = &self.chosen_columns {
            return Ok(chosen.clone());
        }
        if self.ports.len() > 1 {
            let input_names: Vec<_> = self.ports.iter().map(|port| &port.name).collect();
            return source.positions(&input_names);
        }
        // Looking them up by name refuses two of the same name, which no export could record.
        source.positions(&source.names(&self.candidate_columns))
    }

    /// Whether `columns` can make rows of `row_shape`. Lists are measured later, as they are read.
    fn can_fill(&self, row_shape: Option<&[usize]>, columns: &[usize]) -> Result<bool> {
        let has_lists = self.source.table.with_row(0, |_, cells| {
            Ok(columns.iter().any(|&column| cells[column].trim().starts_with('[')))
        })?;
        Ok(has_lists || row_shape.is_none_or(|shape| element_count(shape) == columns.len()))
    }

    fn add_numbers(
        &mut self,
        port: &Port,
        columns: &[usize],
        row_shape: Option<Vec<usize>>,
    ) -> Result<()> {
        let table = &self.source.table;
        let array = match columns {
            &[column] if port.ty.dtype == DType::String => table.text(column)?,
            _ => {
                // Only an input of open length can take lists of different lengths.
                let padding = if row_shape.is_none() { Some(0.0) } else { None };
                table.numbers_with(
                    columns,
                    NumberOptions {
                        padding,
                        dtype: Some(port.ty.dtype),
                        ..NumberOptions::default()
                    },
                )?
            }
        };
        // Rows of the wrong size keep their own shape, which the error then shows.
        let found_elements = element_count(&array.shape()[1..]);
        let row_shape = row_shape.filter(|shape| element_count(shape) == found_elements);
        self.examples.add_input(port, array, row_shape)
    }

    fn wrong_column_count(&self, found: usize) -> Error {
        let mut needed: usize = 0;
        let mut inputs = Vec::new();
        for port in &self.ports {
            needed =
                needed.saturating_add(row_shape(port).map_or(1, |shape| element_count(&shape)));
            inputs.push(format!("'{}' of {}", port.name, port.ty));
        }
        error!(
            Data,
            "expected {needed} columns beside the label, for {}; found {found}. Name the columns to use",
            inputs.join(" and ")
        )
    }
}

/// The shape of one example of `port`, if the model fixes it.
fn row_shape(port: &Port) -> Option<Vec<usize>> {
    port.ty.shape.iter().skip(1).map(|dim| dim.size()).collect()
}

/// It saturates, since the shape may come from a damaged model.
fn element_count(shape: &[usize]) -> usize {
    shape.iter().copied().fold(1, usize::saturating_mul)
}
