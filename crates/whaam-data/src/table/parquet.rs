//! Parquet files, read a row at a time. That is slower than reading columns through Arrow, but needs
//! none of Arrow's large crates.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};

use parquet::basic::{ConvertedType, LogicalType};
use parquet::errors::ParquetError;
use parquet::file::metadata::FileMetaData;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::schema::types::Type;
use serde::Deserialize;
use serde_json::Value;
use whaam_ir::{Error, Result, bail, error};

use super::embedded::EmbeddedFile;
use super::number::float_text;
use super::{Table, TableBuilder, json, json_text};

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
                cells.push(typed_cell_text(&columns[column], field));
                continue;
            };
            cells.push(file.path.to_string());
            if let Some(bytes) = file.bytes {
                files.push(EmbeddedFile { column, bytes });
            }
        }
        table.push_with_files(&number, &cells, &files)?;
    }
    let mut table = table.finish_with_header(header)?;
    read_metadata(reader.metadata().file_metadata(), &mut table)?;
    Ok(table)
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

/// The text of a cell, with what only its column's type tells.
fn typed_cell_text(column: &Type, field: &Field) -> String {
    if let Field::Group(_) | Field::ListInternal(_) = field {
        let mut value = to_json(field);
        parse_json_members(column, &mut value);
        return json::cell_text(value);
    }
    cell_text(as_time(column, field).as_ref().unwrap_or(field))
}

/// Replaces the texts in `value` whose type is JSON by what they spell. Hugging Face's `datasets`
/// stores objects so if their keys differ from row to row, as a tool's arguments do.
fn parse_json_members(ty: &Type, value: &mut Value) {
    match value {
        Value::String(text) if ty.get_basic_info().converted_type() == ConvertedType::JSON => {
            if let Ok(parsed) = json_text::value(text) {
                *value = parsed;
            }
        }
        Value::Object(members) if ty.is_group() => {
            for member_type in ty.get_fields() {
                if let Some(member) = members.get_mut(member_type.name()) {
                    parse_json_members(member_type, member);
                }
            }
        }
        Value::Array(items) => {
            // A list is a group that holds a repeated group, which holds the item.
            if let Some(item_type) = only_member(ty).and_then(only_member) {
                for item in items {
                    parse_json_members(item_type, item);
                }
            }
        }
        _ => {}
    }
}

fn only_member(ty: &Type) -> Option<&Type> {
    match ty {
        Type::GroupType { fields, .. } if fields.len() == 1 => Some(&fields[0]),
        _ => None,
    }
}

fn cell_text(field: &Field) -> String {
    match field {
        // Its shortest digits would spell another integer.
        Field::Float(number) if number.abs() >= (1 << f32::MANTISSA_DIGITS) as f32 => {
            float_text((*number).into())
        }
        // Going through JSON would turn a NaN or an infinity into an empty cell.
        Field::Float(number) => number.to_string(),
        Field::Double(number) => float_text(*number),
        Field::Float16(number) => number.to_f64().to_string(),
        Field::Bytes(bytes) => String::from_utf8_lossy(bytes.data()).into_owned(),
        // The library ends a whole decimal with a point.
        Field::Decimal(_) => json::cell_text(field.to_json_value()).trim_end_matches('.').into(),
        other => json::cell_text(to_json(other)),
    }
}

/// Like the library's conversion, but a list's decimals stay numbers and its infinities do not
/// become gaps.
fn to_json(field: &Field) -> Value {
    let is_infinite = match field {
        Field::ListInternal(list) => return list.elements().iter().map(to_json).collect(),
        Field::Decimal(_) => {
            return cell_text(field).parse().unwrap_or_else(|_| field.to_json_value());
        }
        Field::Float16(number) => number.is_infinite(),
        Field::Float(number) => number.is_infinite(),
        Field::Double(number) => number.is_infinite(),
        _ => false,
    };
    if is_infinite { cell_text(field).into() } else { field.to_json_value() }
}

/// The library gives a time in nanoseconds as an ordinary integer. This gives it as a time.
fn as_time(column: &Type, field: &Field) -> Option<Field> {
    let &Field::Long(nanoseconds) = field else { return None };
    let microseconds = nanoseconds.div_euclid(1000);
    match column.get_basic_info().logical_type_ref()? {
        LogicalType::Timestamp { .. } => Some(Field::TimestampMicros(microseconds)),
        LogicalType::Time { .. } => Some(Field::TimeMicros(microseconds)),
        _ => None,
    }
}

/// Reads what pandas and Hugging Face's `datasets` say of the columns.
fn read_metadata(metadata: &FileMetaData, table: &mut Table) -> Result<()> {
    let entry = |key: &str| -> Result<Value> {
        let mut entries = metadata.key_value_metadata().into_iter().flatten();
        match entries.find(|entry| entry.key == key).and_then(|entry| entry.value.as_ref()) {
            Some(text) => json_text::value(text)
                .map_err(|why| error!(Data, "its metadata '{key}' is not JSON: {why}")),
            None => Ok(Value::Null),
        }
    };

    let pandas = entry("pandas")?;
    // An index that only counts the rows is described by an object, and has no column.
    for name in pandas["index_columns"].as_array().into_iter().flatten().filter_map(Value::as_str) {
        table.header.declare_index(name);
    }

    let datasets = entry("huggingface")?;
    for (name, feature) in datasets["info"]["features"].as_object().into_iter().flatten() {
        // A column of lists describes its items.
        let item = feature.get("feature").or(feature.get(0)).unwrap_or(feature);
        if item["_type"] == "ClassLabel"
            && let Ok(names) = Vec::deserialize(&item["names"])
        {
            table.set_class_names(name, names);
        }
    }
    Ok(())
}
