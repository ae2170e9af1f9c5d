//! whaam's C interface. `include/whaam.h` documents each function, and what its caller guarantees.
//!
//! Those guarantees are what the `unsafe` code here relies on. `ffi` turns C's values into Rust's and
//! back, `options` reads JSON, and each other module has the functions of one kind of handle.

// WebAssembly has no files, so the functions that need them are left out, and with them much code.
#![cfg_attr(target_family = "wasm", allow(dead_code, unused_imports))]

mod ffi;
#[cfg(not(target_family = "wasm"))]
#[cfg_attr(not(feature = "text"), path = "no_generator.rs")]
mod generator;
#[cfg(not(target_family = "wasm"))]
mod jobs;
mod model;
mod options;
mod session;
mod trainer;
#[cfg(target_family = "wasm")]
mod wasm;
