//! Writes predictions as CSV, a batch at a time, beside the rows of the table that they are for.

use std::io::{self, Write};

use whaam_data::Table;

use crate::task::job::predict::values::{cells, escape_formula};
use crate::tensor::NamedTensor;

pub(super) struct Sheet<'a> {
    writer: csv::Writer<&'a mut dyn Write>,
    /// Its cells stand before the results.
    table: Option<&'a Table>,
    rows_written: usize,
}

impl<'a> Sheet<'a> {
    pub fn new(out: &'a mut dyn Write, table: Option<&'a Table>) -> Self {
        Self { writer: csv::Writer::from_writer(out), table, rows_written: 0 }
    }

    /// Adds the `results` of `example_count` examples, with a column for each element of a row.
    pub fn add(&mut self, results: &[NamedTensor], example_count: usize) -> io::Result<()> {
        let row_count = common_row_count(results);
        // The table's rows would mislead beside results that are not for them.
        let table = if row_count == example_count { self.table } else { None };
        let table_columns = table.map(Table::named_columns).unwrap_or_default();
        if self.rows_written == 0 {
            self.write_row(&header(table, results, row_count))?;
        }

        let result_cells: Vec<_> = results.iter().map(|result| cells(&result.tensor)).collect();
        for row in 0..row_count {
            let mut record = Vec::new();
            if let Some(table) = table {
                let copied = table.with_row(self.rows_written + row, |_, cells| {
                    Ok(table_columns.iter().map(|&column| escape_formula(cells[column])).collect())
                });
                record = copied.map_err(io::Error::other)?;
            }
            for cells in &result_cells {
                let width = cells.len() / row_count;
                record.extend_from_slice(&cells[row * width..][..width]);
            }
            self.write_row(&record)?;
        }
        self.rows_written += row_count;
        self.writer.flush()
    }

    fn write_row(&mut self, cells: &[String]) -> io::Result<()> {
        self.writer.write_record(cells).map_err(|error| match error.into_kind() {
            csv::ErrorKind::Io(why) => why,
            other => io::Error::other(format!("{other:?}")),
        })
    }
}

/// The length of the first axis, if all `results` agree on it. Otherwise they make one long row.
fn common_row_count(results: &[NamedTensor]) -> usize {
    let mut counts =
        results.iter().map(|result| result.tensor.shape().first().copied().unwrap_or(1));
    let first = counts.next().unwrap_or(1);
    if counts.all(|count| count == first) { first.max(1) } else { 1 }
}

fn header(table: Option<&Table>, results: &[NamedTensor], row_count: usize) -> Vec<String> {
    let mut header = Vec::new();
    if let Some(table) = table {
        for column in table.named_columns() {
            header.push(escape_formula(table.name(column)));
        }
    }
    for NamedTensor { name, tensor } in results {
        let is_taken = table.is_some_and(|table| table.has(name));
        let name = if is_taken { format!("predicted_{name}") } else { escape_formula(name) };
        match tensor.count() / row_count {
            1 => header.push(name),
            width => header.extend((0..width).map(|element| format!("{name}_{element}"))),
        }
    }
    header
}
