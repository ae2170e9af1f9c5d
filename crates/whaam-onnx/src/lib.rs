//! Reads ONNX files, lowers them to core ops, and writes weights and graphs back.
//!
//! | Folder | Its job |
//! |---|---|
//! | `file` | The file in memory, as a [`Document`]: parsing it, its parameters, and saving it |
//! | `import` | The walk that turns a document into a program: see [`import()`] |
//! | `ops` | One function for each ONNX op, which builds it from core ops |
//! | `export` | The way back from core ops to ONNX, for models that compute gradients |
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod export;
mod file;
mod import;
mod ops;
mod pattern;

pub use export::expand_gradients;
pub use file::declared::{Declared, DeclaredDim, unnamed_axis};
pub use file::document::Document;
pub use file::order::needed_nodes;
pub use file::parameters::{Parameter, ParameterTable, Place, Site};
pub use file::proto;
pub use file::quantization::Quantization;
pub use file::save::write_atomically;
pub use file::tensor::{code as dtype_code, dtype as dtype_of_code};
pub use import::annotations::pattern_for_popart_name;
pub use import::attributes::Attribute;
pub use import::custom::{Attributes, CustomOp, Definition, GradientArguments, OutputType};
pub use import::diagnose::{Diagnosis, diagnose};
pub use import::dialect::{Dialect, DialectNode};
pub use import::gradient::{DOMAIN as GRADIENT_DOMAIN, Differentiate};
pub use import::inputs::Guards;
pub use import::loss::{INTERNAL_DOMAIN, LowerLoss};
pub use import::node::axis as resolve_axis;
pub use import::settings::{Assume, ImportSettings};
pub use import::variables::is_update as is_variable_update;
pub use import::{Imported, OPSETS, import};
pub use ops::supported;
pub use pattern::Pattern;
