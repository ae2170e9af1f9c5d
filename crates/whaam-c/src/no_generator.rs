//! The functions of `whaam_generator` in a library without the feature `text`. They exist so that a
//! program links with either library.

use std::ffi::c_void;

use whaam::{Model, Result};
use whaam_ir::bail;

use crate::ffi::{Function, Out, OwnedBytes, Status, Text, giving, giving_if_wanted};

fn refuse<T>() -> Result<T> {
    bail!(Unsupported, "generation needs a library that was built with the feature 'text'")
}

#[unsafe(no_mangle)]
extern "C" fn whaam_generator_new(
    _model: Option<&Model>,
    _options: Text<'_>,
    generator: Out<'_, c_void>,
) -> Status {
    giving(generator, refuse)
}

#[unsafe(no_mangle)]
extern "C" fn whaam_generator_generate(
    _generator: *const c_void,
    _prompt: Text<'_>,
    _options: Text<'_>,
    _function: Function,
    _context: *mut c_void,
    json: Out<'_, OwnedBytes>,
) -> Status {
    giving_if_wanted(json, refuse)
}

#[unsafe(no_mangle)]
extern "C" fn whaam_generator_free(_generator: *mut c_void) {}
