//! Writes predictions as CSV, a batch at a time, beside the rows of the table that they are for.

use std::collections::HashSet;
use std::io::{self, Write};
use std::path::Path;

use whaam_data::Table;
use whaam_onnx::write_atomically;

use crate::Result;
use crate::task::job::predict::values::{cells, escape_formula};
use crate::tensor::NamedTensor;

/// What goes before the name of a result if that name is taken.
pub(super) const RENAMING_PREFIX: &str = "predicted_";

pub(super) struct Sheet<'a> {
    writer: csv::Writer<&'a mut dyn Write>,
    /// Its cells stand before the results.
    table: Option<&'a Table>,
    rows_written: usize,
}

impl<'a> Sheet<'a> {
    pub fn new(out: &'a mut dyn Write, delimiter: u8, table: Option<&'a Table>) -> Self {
        let writer = csv::WriterBuilder::new().delimiter(delimiter).from_writer(out);
        Self { writer, table, rows_written: 0 }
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

/// Atomically saves what `write` writes. Its outer error is a failure to compute, and the inner one a
/// failure to write.
pub(super) fn save_sheet(
    path: &Path,
    write: &mut dyn FnMut(&mut dyn Write) -> Result<io::Result<()>>,
) -> Result<()> {
    // A failure to compute must abandon the file too, but keeps its own message.
    let mut failure = None;
    let written = write_atomically(path, |file| {
        write(file).unwrap_or_else(|error| {
            failure = Some(error);
            Err(io::ErrorKind::Other.into())
        })
    });
    failure.map_or(written, Err)
}

/// The length of the first axis, if all `results` agree on it. Otherwise they make one long row.
fn common_row_count(results: &[NamedTensor]) -> usize {
    let mut counts =
        results.iter().map(|result| result.tensor.shape().first().copied().unwrap_or(1));
    let first = counts.next().unwrap_or(1);
    if counts.all(|count| count == first) { first.max(1) } else { 1 }
}

/// The names of the table's columns, and then those of the results, which repeat none before them.
fn header(table: Option<&Table>, results: &[NamedTensor], row_count: usize) -> Vec<String> {
    let mut header = Vec::new();
    if let Some(table) = table {
        for column in table.named_columns() {
            header.push(escape_formula(table.name(column)));
        }
    }

    let is_in_table = |name: &String| table.is_some_and(|table| table.has(name));
    let mut taken: HashSet<_> = header.iter().cloned().collect();
    for result in results {
        let width = result.tensor.count() / row_count;
        let mut stem = result.name.clone();
        let mut names = column_names(&stem, width);
        while is_in_table(&stem)
            || names.iter().any(|name| is_in_table(name) || taken.contains(name))
        {
            stem.insert_str(0, RENAMING_PREFIX);
            names = column_names(&stem, width);
        }
        taken.extend(names.iter().cloned());
        header.extend(names);
    }
    header
}

fn column_names(stem: &str, width: usize) -> Vec<String> {
    let stem = escape_formula(stem);
    if width == 1 {
        return vec![stem];
    }
    (0..width).map(|element| format!("{stem}_{element}")).collect()
}
