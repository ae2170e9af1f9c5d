//! Reads and writes data sets.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod archive;
mod column;
#[cfg(feature = "images")]
pub mod images;
mod order;
mod table;
#[cfg(feature = "text")]
pub mod text;

use std::io;

pub use archive::{npz, safetensors};
pub use column::{Array, BatchOptions, Column, Sequences};
pub use order::{Order, mix, prefetched, shuffled};
pub use table::Table;
use unicode_normalization::UnicodeNormalization;
use whaam_ir::{Error, error};

/// `name` with each accent in one form, since some systems write it as a character of its own.
pub fn composed(name: &str) -> String {
    name.nfc().collect()
}

fn unreadable(why: io::Error) -> Error {
    error!(Io, "cannot read it: {why}")
}

/// The JSON in the file at `path`.
#[cfg(any(feature = "images", feature = "text"))]
fn read_json(path: &std::path::Path) -> whaam_ir::Result<serde_json::Value> {
    let parse = |text: String| {
        serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|why| error!(Data, "it is not JSON: {why}"))
    };
    let parsed = std::fs::read_to_string(path).map_err(unreadable).and_then(parse);
    parsed.map_err(|error| error.within(path.display()))
}
