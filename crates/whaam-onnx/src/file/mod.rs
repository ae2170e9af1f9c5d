//! An ONNX file in memory: reading it, looking things up in it, and writing it back.

pub(crate) mod declared;
pub(crate) mod document;
mod external;
pub(crate) mod order;
pub(crate) mod parameters;
pub mod proto;
pub(crate) mod save;
pub(crate) mod tensor;
