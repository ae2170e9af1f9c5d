//! Lists of numbers in a single cell: as JSON has them, or as Python and NumPy print them.
//!
//! pandas writes a column of lists to CSV as `[1.0, nan]`, and one of arrays as `[1. 2.]`.

use serde_json::Value;

use super::gaps::is_missing;
use super::number::{DecimalMark, Number};

/// NumPy's arrays have no more axes than this.
const DEEPEST_NESTING: usize = 64;

/// The nested lists in `cell`, or what is wrong with it.
pub(super) fn parse(cell: &str) -> Result<Value, String> {
    serde_json::from_str(cell).or_else(|why| {
        parse_printed(cell).ok_or_else(|| {
            if cell.contains("...") {
                return "the list was cut short with '...' when it was saved; use Parquet".into();
            }
            format!("expected a list of numbers: {why}")
        })
    })
}

fn parse_printed(cell: &str) -> Option<Value> {
    let has_commas = cell.contains(',');
    let separates = |character: char| {
        if has_commas { character == ',' } else { character.is_whitespace() }
    };
    // The first holds the whole list once that is closed.
    let mut open_lists = vec![Vec::new()];
    for piece in cell.split(separates) {
        let item = piece.trim_start_matches(['[', ' ']).trim_end_matches([']', ' ']);
        let opened = piece.matches('[').count();
        if open_lists.len() + opened > DEEPEST_NESTING || (has_commas && item.is_empty()) {
            return None;
        }
        open_lists.resize(open_lists.len() + opened, Vec::new());
        if !item.is_empty() {
            open_lists.last_mut()?.push(parse_item(item)?);
        }
        for _ in piece.matches(']') {
            let closed = open_lists.pop()?;
            open_lists.last_mut()?.push(Value::Array(closed));
        }
    }
    let [outermost] = <[_; 1]>::try_from(open_lists).ok()?;
    let [list] = <[_; 1]>::try_from(outermost).ok()?;
    Some(list)
}

fn parse_item(item: &str) -> Option<Value> {
    if is_missing(item) {
        return Some(Value::Null);
    }
    match DecimalMark::Point.read(item).ok()? {
        Number::Float(float) => Some(float.into()),
        Number::LongInteger(integer) => serde_json::Number::from_i128(integer).map(Value::Number),
    }
}

/// The lengths of the first list at each depth.
pub(super) fn shape(mut list: &Value) -> Vec<usize> {
    let mut shape = Vec::new();
    while let Value::Array(items) = list {
        shape.push(items.len());
        let Some(first) = items.first() else { break };
        list = first;
    }
    shape
}

/// Calls `visit` on the numbers in nested lists, in row-major order, and with `None` for each null.
pub(super) fn for_each_number(
    value: &Value,
    visit: &mut dyn FnMut(Option<Number>) -> Result<(), String>,
) -> Result<(), String> {
    match value {
        Value::Array(items) => items.iter().try_for_each(|item| for_each_number(item, visit)),
        Value::Null => visit(None),
        Value::Bool(truth) => visit(Some(Number::Float(f64::from(*truth)))),
        Value::Number(number) => match number.as_i128() {
            Some(integer) => visit(Some(Number::integer(integer))),
            None => visit(number.as_f64().map(Number::Float)),
        },
        _ => Err(format!("expected numbers, found {value}")),
    }
}
