//! Reads ONNX files, lowers them to core ops, and writes weights and graphs back.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod attributes;
mod batch_norm;
mod calls;
mod captures;
mod classifier;
mod custom;
mod declared;
mod document;
mod edit;
mod export;
mod external;
mod form;
mod functions;
mod gradient;
mod head;
mod import;
mod known;
mod linear;
mod lora;
mod node;
mod ops;
mod order;
mod parameters;
mod popart;
mod proto;
mod repair;
mod save;
mod scope;
mod sources;
mod survey;
mod tensor;
mod variables;

pub use attributes::Attribute;
pub use batch_norm::BatchNorm;
pub use calls::Judge;
pub use custom::{Attributes, CustomOp, Definition, OpenType};
pub use declared::{Declared, DeclaredDim};
pub use document::Document;
pub use edit::Editor;
pub use export::expand_gradients;
pub use gradient::Differentiate;
pub use head::{Head, Pool};
pub use import::{Foresight, Guards, Imported, Settings, import};
pub use linear::Layer;
pub use lora::Adapter;
pub use ops::supported;
pub use parameters::{Parameter, ParameterTable};
pub use popart::Dialect;
pub use repair::{Repair, Repaired};
pub use save::write_atomically;
pub use survey::{Survey, survey};
