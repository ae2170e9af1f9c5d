//! Carries arrays, options, custom ops and errors between Python and Rust.

pub(crate) mod config;
pub(crate) mod custom;
pub(crate) mod error;
pub(crate) mod tensor;
