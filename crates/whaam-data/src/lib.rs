//! Reads data sets, in the forms that people have them, and serves them a batch at a time.
//!
//! | Module | Its job |
//! |---|---|
//! | `table` | Reads CSV, JSON Lines, Excel and Parquet files into a [`Table`] of text cells |
//! | `text`, `images` | Turn a table's texts into tokens, and the pictures that it names into pixels |
//! | `audio` | Turns the clips that a table names into samples or spectrograms |
//! | `archive` | Reads and writes files of named arrays: [`npz`] and [`safetensors`] |
//! | `column` | [`Column`], which all of those give: an array whose rows can be taken in any order |
//! | `python_json` | Makes standard JSON of what Python writes |
//! | `order` | Which rows make up each batch of an epoch |
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod archive;
#[cfg(feature = "audio")]
pub mod audio;
mod column;
pub mod destination;
#[cfg(feature = "images")]
pub mod images;
mod order;
mod python_json;
mod table;
#[cfg(feature = "text")]
pub mod text;

use std::io;

pub use archive::{npz, safetensors};
pub use column::records::{RecordWriter, Records};
pub use column::{Array, BatchOptions, Column, NeededRows, RowCache, Sequences};
pub use order::{Order, mix, prefetched, shuffled};
pub use python_json::parse_settings;
pub use table::{MarkEvidence, Marker, Number, NumberOptions, Table, is_missing, is_wide_integer};
use unicode_normalization::UnicodeNormalization;
use whaam_ir::{Error, error};

/// `name` in Unicode's composed form (NFC), for comparing names. Some systems, such as macOS, write
/// `é` as an `e` and a separate accent.
pub fn composed(name: &str) -> String {
    name.nfc().collect()
}

/// The error for a file that cannot be read. The caller adds the file's name.
fn unreadable(why: io::Error) -> Error {
    error!(Io, "cannot read it: {why}")
}

/// The JSON in the file at `path`.
#[cfg(any(feature = "audio", feature = "images", feature = "text"))]
fn read_json(path: &std::path::Path) -> whaam_ir::Result<serde_json::Value> {
    let text =
        std::fs::read_to_string(path).map_err(|why| unreadable(why).within(path.display()))?;
    parse_settings(&text)
        .map_err(|why| error!(Data, "it is not JSON: {why}").within(path.display()))
}
