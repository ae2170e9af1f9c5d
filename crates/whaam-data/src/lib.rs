//! Reads and writes data sets.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

pub mod npz;
mod number;
mod table;

pub use table::Table;

/// One named part of a data set, with a row for each example.
#[derive(Clone, Debug)]
pub enum Array {
    /// Numbers.
    Numbers(whaam_ir::Tensor),
    /// One piece of text for each example.
    Text(Vec<String>),
}
