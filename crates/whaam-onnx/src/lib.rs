//! Reads ONNX files, lowers them to core ops, and writes weights and graphs back.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod export;
mod file;
mod import;
mod ops;

pub use export::expand_gradients;
pub use file::declared::{Declared, DeclaredDim};
pub use file::document::Document;
pub use file::order::needed_nodes;
pub use file::parameters::{Parameter, ParameterTable, Place, Site};
pub use file::proto;
pub use file::save::write_atomically;
pub use file::tensor::code as dtype_code;
pub use import::annotations::pattern_for_popart_name;
pub use import::attributes::Attribute;
pub use import::custom::{Attributes, CustomOp, Definition, OpenType};
pub use import::diagnose::{Diagnosis, diagnose};
pub use import::dialect::{Dialect, DialectNode};
pub use import::gradient::{DOMAIN as GRADIENT_DOMAIN, Differentiate};
pub use import::loss::{INTERNAL_DOMAIN, LowerLoss};
pub use import::node::axis as resolve_axis;
pub use import::variables::is_update as is_variable_update;
pub use import::{Assume, Guards, ImportSettings, Imported, OPSETS, import};
pub use ops::supported;
