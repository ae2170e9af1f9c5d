//! Tables whose rows are JSON objects: JSON Lines, one JSON list of objects, or rows held in memory.
//!
//! There is no header row. Each key becomes a column when it first appears, and a row that lacks a
//! key has an empty cell there.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, Value};
use whaam_ir::{Result, bail, ensure};

use super::embedded::EmbeddedFile;
use super::json_text::{self, Records};
use super::{Table, TableBuilder, orients};

/// Each row has a cell for every key so far, so records that all have keys of their own would take
/// quadratic room. Beyond this many columns, the fullest record must have a hundredth of them.
const MOST_SPARSE_COLUMNS: usize = 10_000;

/// The text of the cell that holds `value`. Lists and objects stay JSON.
pub(super) fn cell_text(value: Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text,
        other => other.to_string(),
    }
}

/// A cell that holds a file, or names one, or both.
struct FileCell {
    path: String,
    bytes: Option<Vec<u8>>,
}

/// Reads `{"bytes": ..., "path": ...}`, in which Hugging Face's `datasets` keeps a picture. The bytes
/// are in Base64.
fn as_file(value: &Value) -> Option<FileCell> {
    let members = value.as_object().filter(|members| members.len() == 2)?;
    let path = match members.get("path")? {
        Value::Null => String::new(),
        path => path.as_str()?.to_string(),
    };
    let bytes = match members.get("bytes")? {
        Value::Null => None,
        bytes => Some(STANDARD.decode(bytes.as_str()?).ok()?),
    };
    Some(FileCell { path, bytes })
}

/// A table that is being built from JSON objects.
pub(super) struct JsonRows {
    table: TableBuilder,
    header: Vec<String>,
    /// The position in `header` of each key, as it was spelled.
    column_of_key: HashMap<String, usize>,
    /// The number of objects so far, blank ones included. Messages name a row by it.
    count: usize,
    /// The most keys in one object.
    most_keys: usize,
}

impl JsonRows {
    pub fn new() -> Self {
        Self {
            table: TableBuilder::new("record"),
            header: Vec::new(),
            column_of_key: HashMap::new(),
            count: 0,
            most_keys: 0,
        }
    }

    /// Adds a row, and a column for each key that is new.
    pub fn push(&mut self, fields: Map<String, Value>) -> Result<()> {
        self.count += 1;
        self.most_keys = self.most_keys.max(fields.len());
        ensure!(
            self.header.len() <= MOST_SPARSE_COLUMNS.max(100 * self.most_keys),
            Data,
            "the records share few keys, and have more different ones than the limit of {MOST_SPARSE_COLUMNS}"
        );
        let mut cells = vec![String::new(); self.header.len()];
        let mut contents = BTreeMap::new();
        for (key, value) in fields {
            let column = *self.column_of_key.entry(key).or_insert_with_key(|key| {
                self.header.push(key.trim().to_string());
                self.header.len() - 1
            });
            cells.resize(self.header.len(), String::new());
            let Some(file) = as_file(&value) else {
                cells[column] = cell_text(value);
                continue;
            };
            cells[column] = file.path;
            if let Some(bytes) = file.bytes {
                contents.insert(column, bytes);
            }
        }
        let files: Vec<_> =
            contents.iter().map(|(&column, bytes)| EmbeddedFile { column, bytes }).collect();
        self.table.push_with_files(&self.count, &cells, &files)
    }

    /// Adds the row that has these `cells` under these `keys`.
    pub fn push_cells(&mut self, keys: &[String], cells: Vec<Value>) -> Result<()> {
        let number = self.count + 1;
        let found = cells.len();
        let expected = keys.len();
        ensure!(
            found == expected,
            Data,
            "record {number} has {found} cells, but the header has {expected}"
        );
        let mut fields = Map::new();
        for (key, value) in keys.iter().zip(cells) {
            let is_new = fields.insert(key.clone(), value).is_none();
            ensure!(is_new, Data, "more than one column is called '{key}'");
        }
        self.push(fields)
    }

    pub fn finish(self) -> Result<Table> {
        self.table.finish_with_header(self.header)
    }
}

/// Reads a stream of JSON values, each of which is one row or a list of rows.
pub(super) fn read(source: &mut dyn Read) -> Result<Table> {
    let mut values = json_text::records(source).peekable();
    let first = match values.next() {
        Some(Ok(Records::One(object))) if values.peek().is_none() => return orients::read(object),
        first => first,
    };
    let mut table = JsonRows::new();
    for value in first.into_iter().chain(values) {
        let records = match value? {
            Records::List(records) => records,
            record => vec![record],
        };
        for record in records {
            let Records::One(fields) = record else {
                let number = table.count + 1;
                bail!(
                    Data,
                    "record {number} is no object; expected an object for each example, such as {{\"text\": \"...\"}}"
                )
            };
            table.push(fields)?;
        }
    }
    table.finish()
}
