//! The text form of a graph, for tests and for reading what a pass did.
//!
//! ```text
//! input %x: float32[n, 4]
//! %t = Permute([1,0]) %x : float32[4, n]
//! %y = Fused %t {
//!   input %a: float32[4, n]
//!   %b = Unary(Exp) %a
//!   return %b
//! }
//! return %y
//! ```
//!
//! Ops are written in RON, with symbolic dimensions and constants as strings. The types after a
//! node are comments: the reader infers them.

mod literal;
mod parse;
mod print;

/// RON without its doubled parentheses: `Slice(axis:0,..)` and not `Slice((axis:0,..))`.
fn op_syntax() -> ron::Options {
    ron::Options::default()
        .with_default_extension(ron::extensions::Extensions::UNWRAP_VARIANT_NEWTYPES)
}
