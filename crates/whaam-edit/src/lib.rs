//! Edits a user's ONNX graph: finds its parameters, repairs it, and adds heads, adapters and losses.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod editor;
mod head;
mod lora;
mod loss;
mod parameters;
mod repair;

pub use editor::Editor;
pub use head::classifier::{class_labels, scores};
pub use head::{Head, Pool, with_head};
pub use lora::Adapter;
pub use lora::linear::{Layer, features_of, linear_layers};
pub use parameters::batch_norm::BatchNorm;
pub use parameters::{find_parameters, role};
pub use repair::{Repair, Repaired, repair};
