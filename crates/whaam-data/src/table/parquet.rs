//! Parquet, a row at a time.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};

use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use whaam_ir::{Result, error};

use super::{Rows, Table, json};

fn cell(field: &Field) -> String {
    match field {
        // JSON would turn a NaN into an empty cell.
        Field::Float(number) => number.to_string(),
        Field::Double(number) => number.to_string(),
        Field::Bytes(bytes) => String::from_utf8(bytes.data().into())
            .ok()
            .filter(|text| !text.contains('\0'))
            .unwrap_or_default(),
        other => json::cell(other.to_json_value()),
    }
}

fn read_rows(file: File) -> Result<Table> {
    let damaged = |why: ParquetError| error!(Data, "not a Parquet file that can be read: {why}");
    let reader = SerializedFileReader::new(file).map_err(damaged)?;
    let fields = reader.metadata().file_metadata().schema().get_fields();
    // pandas stores its row numbers under such a name.
    let name =
        |name: &str| if name.starts_with("__index_level_") { "" } else { name.trim() }.into();
    let (header, mut rows) =
        (fields.iter().map(|field| name(field.name())).collect(), Rows::new("row"));
    for (number, row) in (1_u64..).zip(reader.get_row_iter(None).map_err(damaged)?) {
        rows.push(number, row.map_err(damaged)?.get_column_iter().map(|field| cell(field.1)))?;
    }
    rows.named(header)
}

pub(super) fn read(file: File) -> Result<Table> {
    // The library's row reader panics at types that it does not know.
    catch_unwind(AssertUnwindSafe(|| read_rows(file))).unwrap_or_else(|_| {
        Err(error!(Data, "it is damaged, or has a column of an unsupported type"))
    })
}
