//! Reads the records in JSON text, without what a JSON parser would lose or refuse.
//!
//! A parser keeps only the last of two equal keys, rounds an integer beyond 64 bits, and refuses the
//! `NaN` that Python's `json` writes for a missing value.

use std::fmt;
use std::io::Read;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};
use whaam_ir::{Result, error};

use crate::python_json;

/// A value at the top of the text.
pub(super) enum Records {
    One(Map<String, Value>),
    List(Vec<Records>),
    /// A number, a text, a truth value or null, which is no record.
    Scalar,
}

/// The values in `source`, which follow one another as in JSON Lines.
pub(super) fn records(source: &mut dyn Read) -> impl Iterator<Item = Result<Records>> {
    let values = serde_json::Deserializer::from_reader(python_json::standard(source)).into_iter();
    values.map(|value| {
        value.map_err(|why| {
            if why.is_data() {
                error!(Data, "{why}")
            } else {
                error!(Data, "it is not JSON in UTF-8: {why}")
            }
        })
    })
}

/// The one value in `text`.
#[cfg(feature = "parquet")]
pub(super) fn value(text: &str) -> serde_json::Result<Value> {
    serde_json::from_slice(&python_json::respelled(
        text.as_bytes(),
        python_json::WideIntegers::Quoted,
    ))
}

impl<'de> Deserialize<'de> for Records {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(RecordsVisitor)
    }
}

struct RecordsVisitor;

impl<'de> Visitor<'de> for RecordsVisitor {
    type Value = Records;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"an object for each example, such as {"text": "..."}"#)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Records, A::Error> {
        let mut record = Map::new();
        while let Some((key, value)) = entries.next_entry::<String, Value>()? {
            if record.get(&key).is_some_and(|earlier| *earlier != value) {
                return Err(de::Error::custom(format!("the key '{key}' has two values")));
            }
            record.insert(key, value);
        }
        Ok(Records::One(record))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Records, A::Error> {
        let mut list = Vec::new();
        while let Some(item) = items.next_element()? {
            list.push(item);
        }
        Ok(Records::List(list))
    }

    fn visit_bool<E>(self, _: bool) -> Result<Records, E> {
        Ok(Records::Scalar)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Records, E> {
        Ok(Records::Scalar)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Records, E> {
        Ok(Records::Scalar)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Records, E> {
        Ok(Records::Scalar)
    }

    fn visit_str<E>(self, _: &str) -> Result<Records, E> {
        Ok(Records::Scalar)
    }

    fn visit_unit<E>(self) -> Result<Records, E> {
        Ok(Records::Scalar)
    }
}
