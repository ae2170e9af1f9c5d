//! Reads options from JSON, with errors that name the option.
//!
//! Values are written as on the command line: a device by its name, a size as `"800MB"`, and a
//! single glob without a list around it.

use std::fmt::Display;
use std::str::FromStr;

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use whaam_ir::{bail, error};

use crate::Result;

pub(crate) type Object = Map<String, Value>;

pub(crate) fn object(text: &str) -> Result<Object> {
    serde_json::from_str(text)
        .map_err(|why| error!(Options, "the options are no JSON object: {why}"))
}

/// Reads a struct all of whose fields have defaults. A null stands for the default.
pub(crate) fn read<T: DeserializeOwned>(mut object: Object) -> Result<T> {
    object.retain(|_, value| !value.is_null());

    // Serde's errors do not say which field they are about, so each is first read alone.
    for (key, value) in &object {
        let alone = Object::from_iter([(key.clone(), value.clone())]);
        if let Err(why) = serde_json::from_value::<T>(alone.into()) {
            let shown =
                value.as_str().map_or_else(|| value.to_string(), |text| format!("'{text}'"));
            bail!(Options, "{key} cannot be {shown}: {why}");
        }
    }
    serde_json::from_value(object.into()).map_err(|why| error!(Options, "{why}"))
}

/// Reads a flattened struct that refuses unknown keys, which serde's own flattening cannot.
pub(crate) fn from_other_keys<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: DeserializeOwned,
{
    serde_json::from_value(Object::deserialize(deserializer)?.into()).map_err(D::Error::custom)
}

/// Reads a value from its name.
pub(crate) fn by_name<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: Display>,
{
    String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
}

/// Like [`by_name`], for an option that has no default.
pub(crate) fn some_by_name<'de, D, T>(deserializer: D) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: Display>,
{
    by_name(deserializer).map(Some)
}

/// Reads a list of texts, or one text as a list of one.
pub(crate) fn one_or_many<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string or a list of strings")]
    enum Texts {
        One(String),
        Many(Vec<String>),
    }

    Ok(match Texts::deserialize(deserializer)? {
        Texts::One(text) => vec![text],
        Texts::Many(texts) => texts,
    })
}

/// Reads a number of bytes, or a size with its unit.
pub(crate) fn byte_count<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<usize>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a number of bytes, or a size such as 800MB")]
    enum Size {
        Bytes(u64),
        WithUnit(String),
    }

    let bytes = match Size::deserialize(deserializer)? {
        Size::Bytes(bytes) => bytes,
        Size::WithUnit(text) => parse_size::parse_size(text).map_err(D::Error::custom)?,
    };
    Ok(Some(bytes.try_into().unwrap_or(usize::MAX)))
}
