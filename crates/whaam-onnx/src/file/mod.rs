//! An ONNX file in memory: reading it, looking things up in it, and writing it back.
//!
//! [`Document`](document::Document) is the file. Nothing here knows what an op computes; that is
//! the importer's job.

pub(crate) mod declared;
pub(crate) mod document;
mod external;
mod load;
pub(crate) mod order;
pub(crate) mod parameters;
pub mod proto;
pub(crate) mod quantization;
pub(crate) mod save;
pub(crate) mod tensor;
