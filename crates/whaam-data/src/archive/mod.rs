//! Files of named arrays.

pub mod npz;
pub mod safetensors;
