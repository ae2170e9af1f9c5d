//! Parquet files, read a row at a time. That is slower than reading columns through Arrow, but needs
//! none of Arrow's large crates.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};

use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use whaam_ir::{Error, Result, bail, error};

use super::embedded::EmbeddedFile;
use super::{Table, TableBuilder, json};

/// How many rows the library decodes at once. Its default of 1,024 is too many pictures to hold.
const ROWS_AT_ONCE: usize = 64;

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
    let rows = reader.get_row_iter(None).map_err(damaged)?.with_batch_size(ROWS_AT_ONCE);
    for (number, row) in (1_u64..).zip(rows) {
        let row = row.map_err(damaged)?;
        let mut cells = Vec::new();
        let mut files = Vec::new();
        for (column, (_, field)) in row.get_column_iter().enumerate() {
            let Some(file) = as_file(field) else {
                cells.push(cell_text(field));
                continue;
            };
            cells.push(file.path.to_string());
            if let Some(bytes) = file.bytes {
                files.push(EmbeddedFile { column, bytes });
            }
        }
        table.push_with_files(&number, &cells, &files)?;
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

/// A cell that holds a file, or names one, or both.
struct FileCell<'a> {
    path: &'a str,
    bytes: Option<&'a [u8]>,
}

/// Reads binary data, and the struct of `bytes` and `path` in which Hugging Face's `datasets` keeps a
/// picture.
fn as_file(field: &Field) -> Option<FileCell<'_>> {
    match field {
        Field::Bytes(bytes) => {
            // Some writers store text as bytes.
            let is_text = str::from_utf8(bytes.data()).is_ok_and(|text| !text.contains('\0'));
            if is_text { None } else { Some(FileCell { path: "", bytes: Some(bytes.data()) }) }
        }
        Field::Group(members) if members.len() == 2 => {
            let mut file = FileCell { path: "", bytes: None };
            for (name, member) in members.get_column_iter() {
                match (name.as_str(), member) {
                    ("bytes", Field::Bytes(bytes)) => file.bytes = Some(bytes.data()),
                    ("path", Field::Str(path)) => file.path = path,
                    ("bytes" | "path", Field::Null) => {}
                    _ => return None,
                }
            }
            Some(file)
        }
        _ => None,
    }
}

fn cell_text(field: &Field) -> String {
    match field {
        // Going through JSON would turn a NaN into an empty cell.
        Field::Float(number) => number.to_string(),
        Field::Double(number) => number.to_string(),
        Field::Bytes(bytes) => String::from_utf8_lossy(bytes.data()).into_owned(),
        other => json::cell_text(other.to_json_value()),
    }
}
