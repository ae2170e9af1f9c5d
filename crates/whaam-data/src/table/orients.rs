//! JSON files that are one object for the whole table, as most `orient`s of pandas' `to_json` give.

use serde_json::{Map, Value};
use whaam_ir::{Result, bail};

use super::Table;
use super::json::JsonRows;

type Object = Map<String, Value>;

/// The table in a file whose only value is `object`. Unless that has a frame's form, it is one record.
pub(super) fn read(object: Object) -> Result<Table> {
    let has_only = |keys: &[&str]| object.keys().all(|key| keys.contains(&key.as_str()));
    let data = object.get("data").and_then(Value::as_array);
    if let Some(rows) = data
        && let Some(Value::Array(columns)) = object.get("columns")
        && has_only(&["columns", "index", "data"])
    {
        return read_split(columns, rows);
    }
    if let Some(records) = data.and_then(|rows| objects(rows.iter()))
        && has_only(&["schema", "data"])
    {
        return read_table(&records, object.get("schema"));
    }
    if let Some(members) = objects(object.values())
        && members.iter().all(|member| member.keys().eq(members[0].keys()))
    {
        // A frame's default index counts its rows, which tells them from its columns.
        let are_numbers = |object: &Object| object.keys().all(|key| key.parse::<i64>().is_ok());
        match (are_numbers(&object), are_numbers(members[0])) {
            (false, true) => return read_columns(&object, members[0]),
            (true, false) => return read_table(&members, None),
            _ if members.len() > 1 => bail!(
                Data,
                "it is one object of objects, which could be the columns or the rows; \
                 write one object for each example, as pandas does with orient=\"records\""
            ),
            _ => {}
        }
    }
    read_record(object)
}

/// The `values` as objects, if there are some and all are.
fn objects<'v>(values: impl Iterator<Item = &'v Value>) -> Option<Vec<&'v Object>> {
    let objects: Vec<_> = values.map(Value::as_object).collect::<Option<_>>()?;
    if objects.is_empty() { None } else { Some(objects) }
}

/// `{"columns": ["a"], "index": [0, 1], "data": [[1.5], [2.5]]}`
fn read_split(columns: &[Value], rows: &[Value]) -> Result<Table> {
    let header: Vec<_> = columns.iter().cloned().map(super::json::cell_text).collect();
    let mut table = JsonRows::new();
    for (number, row) in (1..).zip(rows) {
        let Value::Array(cells) = row else { bail!(Data, "record {number} is no list of cells") };
        table.push_cells(&header, cells.clone())?;
    }
    table.finish()
}

/// `{"schema": {"primaryKey": ["index"]}, "data": [{"index": 0, "a": 1.5}]}`
fn read_table(records: &[&Object], schema: Option<&Value>) -> Result<Table> {
    let mut rows = JsonRows::new();
    for &record in records {
        rows.push(record.clone())?;
    }
    let mut table = rows.finish()?;
    let index = schema.and_then(|schema| schema["primaryKey"].as_array());
    for name in index.into_iter().flatten().filter_map(Value::as_str) {
        table.header.declare_index(name);
    }
    Ok(table)
}

/// `{"a": {"0": 1.5, "1": 2.5}}`
fn read_columns(columns: &Object, first_column: &Object) -> Result<Table> {
    let mut table = JsonRows::new();
    for index in first_column.keys() {
        table.push(
            columns.iter().map(|(name, cells)| (name.clone(), cells[index].clone())).collect(),
        )?;
    }
    table.finish()
}

fn read_record(record: Object) -> Result<Table> {
    let lengths: Vec<_> = record.values().map(|value| value.as_array().map(Vec::len)).collect();
    let is_chat = record.values().any(|value| value[0].is_object());
    let could_be_columns = matches!(lengths.first(), Some(Some(2..)))
        && lengths.iter().all(|len| *len == lengths[0])
        && !is_chat;

    let mut rows = JsonRows::new();
    rows.push(record)?;
    let mut table = rows.finish()?;
    if could_be_columns {
        let note = "it is read as a single example whose cells are lists. \
                    If those are columns, write one object for each example";
        table.notes.push(note.into());
    }
    Ok(table)
}
