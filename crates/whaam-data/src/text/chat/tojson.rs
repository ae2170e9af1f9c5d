//! The filter `tojson`, which in Transformers is Python's `json.dumps`.
//!
//! Jinja's own filter sorts keys and escapes HTML, which would teach a model other tool calls than
//! those that it was trained on.

use std::fmt::Write;

use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Error, State, Value};

use super::python::{arguments, failure, float, float_repr, is_set};

/// JSON that whaam reads is nested at most 128 deep, so only a template's own values get here.
const MAX_DEPTH: usize = 200;
const MAX_INDENT: usize = 64;

struct Dumper<'a> {
    /// Whose fuel pays for each value.
    state: &'a State<'a, 'a>,
    ensure_ascii: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    sort_keys: bool,
    text: String,
}

pub(super) fn tojson(
    state: &State,
    value: &Value,
    args: Rest<ValueOrKwargs>,
) -> Result<String, Error> {
    let given =
        arguments(&args.into_values(), ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let [ensure_ascii, indent, separators, sort_keys] =
        given.map(|argument| argument.filter(|argument| !argument.is_none()));
    let indent = indent.map(indentation).transpose()?;

    let mut dumper = Dumper {
        state,
        ensure_ascii: is_set(ensure_ascii),
        item_separator: if indent.is_some() { "," } else { ", " }.into(),
        key_separator: ": ".into(),
        indent,
        sort_keys: is_set(sort_keys),
        text: String::new(),
    };
    if let Some(separators) = separators {
        dumper.item_separator = separators.get_item_by_index(0)?.to_string();
        dumper.key_separator = separators.get_item_by_index(1)?.to_string();
    }
    dumper.write(value, 0)?;
    Ok(dumper.text)
}

/// The argument `indent` is a text, or a number of spaces.
fn indentation(indent: Value) -> Result<String, Error> {
    match (indent.as_str(), indent.as_usize()) {
        (Some(text), _) if text.len() <= MAX_INDENT => Ok(text.into()),
        (None, Some(spaces)) if spaces <= MAX_INDENT => Ok(" ".repeat(spaces)),
        _ => Err(failure(format!("tojson cannot indent by {indent}"))),
    }
}

impl Dumper<'_> {
    fn write(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(failure(format!("tojson's value is nested more than {MAX_DEPTH} deep")));
        }
        self.state.consume_fuel(1 + value.as_str().map_or(0, str::len) as u64 / 16)?;
        match value.kind() {
            ValueKind::String => self.write_text(value.as_str().unwrap_or_default())?,
            ValueKind::Seq | ValueKind::Iterable => self.write_list(value, depth)?,
            ValueKind::Map => self.write_dict(value, depth)?,
            _ => self.text.push_str(&scalar(value)?),
        }
        Ok(())
    }

    fn write_list(&mut self, list: &Value, depth: usize) -> Result<(), Error> {
        let items: Vec<_> = list.try_iter()?.collect();
        self.text.push('[');
        for (position, item) in items.iter().enumerate() {
            self.start_item(position, depth + 1);
            self.write(item, depth + 1)?;
        }
        if !items.is_empty() {
            self.start_line(depth);
        }
        self.text.push(']');
        Ok(())
    }

    fn write_dict(&mut self, dict: &Value, depth: usize) -> Result<(), Error> {
        let mut keys: Vec<_> = dict.try_iter()?.collect();
        if self.sort_keys {
            keys.sort();
        }
        self.text.push('{');
        for (position, key) in keys.iter().enumerate() {
            self.start_item(position, depth + 1);
            match key.as_str() {
                Some(name) => self.write_text(name)?,
                None => self.write_text(&scalar(key)?)?,
            }
            self.text.push_str(&self.key_separator);
            self.write(&dict.get_item(key)?, depth + 1)?;
        }
        if !keys.is_empty() {
            self.start_line(depth);
        }
        self.text.push('}');
        Ok(())
    }

    fn start_item(&mut self, position: usize, depth: usize) {
        if position > 0 {
            self.text.push_str(&self.item_separator);
        }
        self.start_line(depth);
    }

    fn start_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.text.push('\n');
            self.text.push_str(&indent.repeat(depth));
        }
    }

    fn write_text(&mut self, text: &str) -> Result<(), Error> {
        for character in serde_json::Value::from(text).to_string().chars() {
            if !self.ensure_ascii || character <= '~' {
                self.text.push(character);
                continue;
            }
            for unit in character.encode_utf16(&mut [0; 2]) {
                write!(self.text, "\\u{unit:04x}")?;
            }
        }
        Ok(())
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    if let Some(number) = float(value) {
        return Ok(float_repr(number));
    }
    match value.kind() {
        ValueKind::None => Ok("null".into()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number => Ok(value.to_string()),
        kind => Err(failure(format!("tojson cannot write a value that is {kind}"))),
    }
}
