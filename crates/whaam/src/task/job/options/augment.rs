//! The random changes that a job can make to pictures, and their names.

use std::fmt;
use std::str::FromStr;

use serde::Deserializer;
use whaam_ir::bail;

use crate::options::json;
use crate::{Error, Result};

/// A random change to the images that train.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Augment {
    /// See [`Data::flip`](crate::Data::flip).
    Flip,
    /// See [`Data::crop`](crate::Data::crop).
    Crop,
}

pub(super) fn from_names<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<Augment>, D::Error> {
    let names = json::one_or_many(deserializer)?;
    names.iter().map(|name| name.parse().map_err(serde::de::Error::custom)).collect()
}

impl FromStr for Augment {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "flip" => Ok(Self::Flip),
            "crop" => Ok(Self::Crop),
            _ => bail!(Options, "there is no augmentation '{name}'; expected flip or crop"),
        }
    }
}

impl fmt::Display for Augment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Flip => "flip",
            Self::Crop => "crop",
        })
    }
}
