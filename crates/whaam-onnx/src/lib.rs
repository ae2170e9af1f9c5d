//! Reads ONNX files, lowers them to core ops, and writes weights back.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod document;
mod edit;
mod external;
mod gradient;
mod import;
mod known;
mod node;
mod ops;
mod order;
mod parameters;
mod proto;
mod save;
mod tensor;
mod variables;

pub use document::{Declared, DeclaredDim, Document};
pub use edit::{Attribute, Editor};
pub use gradient::Differentiate;
pub use import::import;
pub use parameters::{Parameter, ParameterTable};
pub use save::write_atomically;
