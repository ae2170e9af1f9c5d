//! Regular expressions, for names and short strings.
//!
//! This is the simplest engine of the `regex` crate. Its time is linear too, and the faster ones would
//! add a quarter of a megabyte to the C library.

use std::error::Error as _;

use regex_automata::nfa::thompson::{self, pikevm::PikeVM};
use regex_automata::util::syntax;
use whaam_ir::{Result, error};

/// The most bytes of a compiled pattern, as in the `regex` crate.
const MAX_SIZE: usize = 10 << 20;

/// A compiled regular expression.
#[derive(Clone, Debug)]
pub struct Pattern(PikeVM);

impl Pattern {
    /// Compiles `source`, which may use `(?-u)` to match single bytes.
    pub fn new(source: &str) -> Result<Self> {
        let compiled = PikeVM::builder()
            .syntax(syntax::Config::new().utf8(false))
            .thompson(thompson::Config::new().nfa_size_limit(Some(MAX_SIZE)))
            .build(source);
        compiled.map(Self).map_err(|failure| {
            let why = failure.source().unwrap_or(&failure);
            error!(Model, "cannot read the pattern: {why}")
        })
    }

    /// Whether it matches any part of `text`.
    pub fn is_match(&self, text: &str) -> bool {
        self.0.is_match(&mut self.0.create_cache(), text)
    }
}
