//! Fused kernels for the parts of a neural network that work row by row or element by element.

pub mod adam;
pub mod layer_norm;
pub mod softmax;
