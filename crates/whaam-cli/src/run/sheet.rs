//! Writes outputs as CSV, a batch at a time.

use std::io::{self, Write};

use whaam::internal::Table;
use whaam::internal::ir::Tensor;

use super::values::{cells, inert};

pub(super) struct Sheet<'s> {
    writer: csv::Writer<&'s mut dyn Write>,
    /// Its rows stand before the outputs.
    table: Option<&'s Table>,
    written: usize,
}

fn unwrap_io(error: csv::Error) -> io::Error {
    match error.into_kind() {
        csv::ErrorKind::Io(why) => why,
        other => io::Error::other(format!("{other:?}")),
    }
}

impl<'s> Sheet<'s> {
    pub fn new(out: &'s mut dyn Write, table: Option<&'s Table>) -> Self {
        Self { writer: csv::Writer::from_writer(out), table, written: 0 }
    }

    /// Adds one row for each of `count` examples, with a column for each element of each output.
    pub fn add(&mut self, outputs: &[(String, Tensor)], count: usize) -> io::Result<()> {
        let rows_of = |tensor: &Tensor| tensor.shape().first().copied().unwrap_or(1);
        let rows = outputs.first().map_or(1, |output| rows_of(&output.1));
        let rows =
            if outputs.iter().all(|output| rows_of(&output.1) == rows) { rows.max(1) } else { 1 };
        let table = self.table.filter(|_| rows == count);
        let columns = table.map(Table::named_columns).unwrap_or_default();
        if self.written == 0 {
            let mut header: Vec<_> =
                columns.iter().filter_map(|&at| Some(inert(table?.name(at)))).collect();
            for (name, tensor) in outputs {
                let name = if table.is_some_and(|table| table.has(name)) {
                    format!("predicted_{name}")
                } else {
                    inert(name)
                };
                let width = tensor.count() / rows;
                header.extend(
                    (0..width)
                        .map(|at| if width == 1 { name.clone() } else { format!("{name}_{at}") }),
                );
            }
            self.writer.write_record(header).map_err(unwrap_io)?;
        }
        let blocks: Vec<_> = outputs.iter().map(|output| cells(&output.1)).collect();
        for row in 0..rows {
            let given = |table: &Table| {
                table.with_row(self.written + row, |_, cells| {
                    Ok(Vec::from_iter(columns.iter().map(|&at| inert(cells[at]))))
                })
            };
            let given = table.map(given).transpose().map_err(io::Error::other)?.unwrap_or_default();
            let computed = blocks
                .iter()
                .flat_map(|cells| &cells[cells.len() / rows * row..][..cells.len() / rows]);
            self.writer.write_record(given.iter().chain(computed)).map_err(unwrap_io)?;
        }
        self.written += rows;
        self.writer.flush()
    }
}
