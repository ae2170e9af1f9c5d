//! JSON Lines, or one JSON list of objects.

use std::collections::HashMap;
use std::io::{BufReader, Read};

use serde_json::{Deserializer, Value};
use whaam_ir::{Result, bail, error};

use super::{Rows, Table};

/// Lists and objects stay JSON.
pub(super) fn cell(value: Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text,
        other => other.to_string(),
    }
}

pub(super) fn read(source: impl Read) -> Result<Table> {
    let (mut rows, mut header, mut columns) = (Rows::new("record"), Vec::new(), HashMap::new());
    let mut number = 0;
    for value in Deserializer::from_reader(BufReader::new(source)).into_iter() {
        let records = match value.map_err(|why| error!(Data, "it is not JSON in UTF-8: {why}"))? {
            Value::Array(records) => records,
            record => vec![record],
        };
        for record in records {
            number += 1;
            let Value::Object(fields) = record else {
                bail!(
                    Data,
                    "record {number} is no object; expected one such as {{\"text\": \"...\"}}"
                )
            };
            let mut cells = vec![String::new(); header.len()];
            for (name, value) in fields {
                let column = *columns.entry(name).or_insert_with_key(|name| {
                    header.push(name.trim().to_string());
                    header.len() - 1
                });
                cells.resize(header.len(), String::new());
                cells[column] = cell(value);
            }
            rows.push(number, cells)?;
        }
    }
    rows.named(header)
}
