//! Files that hold several named arrays: NumPy's `.npz`, for data sets and a model's outputs, and
//! safetensors, for checkpoints and adapters.

mod npy;
pub mod npz;
pub mod safetensors;
