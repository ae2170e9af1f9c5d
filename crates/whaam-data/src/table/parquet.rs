//! Parquet files, read a row at a time. That is slower than reading columns through Arrow, but needs
//! none of Arrow's large crates.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};

use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use whaam_ir::{Error, Result, bail, error};

use super::{Table, TableBuilder, json};

pub(super) fn read(file: File) -> Result<Table> {
    // The library's row reader panics at types that it does not know.
    match catch_unwind(AssertUnwindSafe(|| read_rows(file))) {
        Ok(result) => result,
        Err(_) => bail!(Data, "it is damaged, or has a column of an unsupported type"),
    }
}

fn read_rows(file: File) -> Result<Table> {
    let reader = SerializedFileReader::new(file).map_err(damaged)?;
    let columns = reader.metadata().file_metadata().schema().get_fields();
    let header = columns.iter().map(|column| column_name(column.name())).collect();

    let mut table = TableBuilder::new("row");
    for (number, row) in (1_u64..).zip(reader.get_row_iter(None).map_err(damaged)?) {
        let row = row.map_err(damaged)?;
        let cells: Vec<_> = row.get_column_iter().map(|(_, field)| cell_text(field)).collect();
        table.push(&number, &cells)?;
    }
    table.finish_with_header(header)
}

fn damaged(why: ParquetError) -> Error {
    error!(Data, "not a Parquet file that can be read: {why}")
}

/// pandas stores its row numbers as a column. Without a name, that is not taken for data.
fn column_name(stored_name: &str) -> String {
    if stored_name.starts_with("__index_level_") {
        return String::new();
    }
    stored_name.trim().to_string()
}

fn cell_text(field: &Field) -> String {
    match field {
        // Going through JSON would turn a NaN into an empty cell.
        Field::Float(number) => number.to_string(),
        Field::Double(number) => number.to_string(),
        // Some writers store text as bytes. Real binary data, such as a picture, is left out.
        Field::Bytes(bytes) => match str::from_utf8(bytes.data()) {
            Ok(text) if !text.contains('\0') => text.to_string(),
            _ => String::new(),
        },
        other => json::cell_text(other.to_json_value()),
    }
}
