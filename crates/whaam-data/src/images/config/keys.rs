//! Reads the values of a JSON object by their type, and knows which keys nothing has read.

use serde_json::{Map, Value};
use whaam_ir::{Result, bail, error};

use crate::images::preprocess::pillow;

/// An object that is being read. A key whose value is null counts as missing, unless a method says
/// otherwise.
pub(super) struct Keys<'a> {
    members: &'a Map<String, Value>,
    read_keys: Vec<&'static str>,
}

impl<'a> Keys<'a> {
    pub fn of(object: &'a Value) -> Result<Self> {
        let Some(members) = object.as_object() else { bail!(Data, "expected a JSON object") };
        Ok(Self { members, read_keys: Vec::new() })
    }

    pub fn take(&mut self, key: &'static str) -> Option<&'a Value> {
        self.read_keys.push(key);
        self.members.get(key).filter(|value| !value.is_null())
    }

    pub fn is_null(&self, key: &str) -> bool {
        self.members.get(key).is_some_and(Value::is_null)
    }

    /// Passes over keys that are known to leave the pixels as they are.
    pub fn skip(&mut self, keys: &[&'static str]) {
        self.read_keys.extend(keys);
    }

    /// The value of `key`, if there is one. It is an error if `convert` makes nothing of it.
    pub fn read<T>(
        &mut self,
        key: &'static str,
        expected: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.take(key) else { return Ok(None) };
        convert(value)
            .map(Some)
            .ok_or_else(|| error!(Data, "'{key}' is {value}; expected {expected}"))
    }

    pub fn flag(&mut self, key: &'static str) -> Result<Option<bool>> {
        self.read(key, "true or false", Value::as_bool)
    }

    /// A flag as Transformers reads it: null is false, and only a missing key gives the `default`.
    pub fn switch(&mut self, key: &'static str, default: bool) -> Result<bool> {
        Ok(self.flag(key)?.unwrap_or(default && !self.is_null(key)))
    }

    pub fn text(&mut self, key: &'static str) -> Result<Option<&'a str>> {
        self.read(key, "a name", Value::as_str)
    }

    pub fn factor(&mut self, key: &'static str) -> Result<Option<f64>> {
        self.read(key, "a number above 0", |value| value.as_f64().filter(|&number| number > 0.0))
    }

    pub fn side(&mut self, key: &'static str) -> Result<Option<usize>> {
        self.read(key, "a number of pixels", side)
    }

    pub fn height_and_width(&mut self, key: &'static str) -> Result<Option<[usize; 2]>> {
        self.read(key, "a height and a width", height_and_width)
    }

    /// One number for each channel, or one for all.
    pub fn statistic(&mut self, key: &'static str) -> Result<Option<Vec<f64>>> {
        self.read(key, "a number for each channel", |value| match value {
            Value::Array(items) if !items.is_empty() => items.iter().map(Value::as_f64).collect(),
            _ => Some(vec![value.as_f64()?]),
        })
    }

    /// A resampling filter of Pillow's, by its number or its name.
    pub fn filter(&mut self, key: &'static str) -> Result<Option<u64>> {
        self.read(key, "one of Pillow's filters 0 to 5, or its name", |value| {
            match value.as_str() {
                Some(name) => pillow::filter_named(name),
                None => value.as_u64().filter(|&number| number <= pillow::HAMMING),
            }
        })
    }

    /// The unread keys that could change the pixels, as a list for a message. A step that is switched
    /// off cannot, and a name with a leading underscore is the tool's own bookkeeping.
    pub fn unknown(&self) -> Option<String> {
        let mut names = Vec::new();
        for (key, value) in self.members {
            let is_off = matches!(value, Value::Null | Value::Bool(false));
            if !is_off && !key.starts_with('_') && !self.read_keys.contains(&key.as_str()) {
                names.push(format!("'{}'", key.escape_debug()));
            }
        }
        if names.is_empty() { None } else { Some(names.join(", ")) }
    }
}

/// Reads `224` or `224.0`. The bound keeps sums and products of sides from overflowing.
pub(super) fn side(value: &Value) -> Option<usize> {
    let number = value.as_f64()?;
    let is_side = number.fract() == 0.0 && (1.0..=f64::from(u32::MAX)).contains(&number);
    is_side.then_some(number as usize)
}

/// Reads `{"height": 224, "width": 224}`, `[224, 224]` or `224`.
pub(super) fn height_and_width(value: &Value) -> Option<[usize; 2]> {
    let [height, width] = match value {
        Value::Object(_) => [&value["height"], &value["width"]],
        Value::Array(_) => [&value[0], &value[1]],
        _ => [value, value],
    };
    Some([side(height)?, side(width)?])
}
