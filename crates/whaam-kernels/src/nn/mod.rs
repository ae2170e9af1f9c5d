//! Fused kernels for the parts of a neural network that work row by row or element by element.
//!
//! Each does in one or two passes over a row, while that is in cache, what would otherwise take half
//! a dozen passes over the whole tensor.

pub mod adam;
pub mod layer_norm;
pub mod softmax;

/// One row of an input, or `None` if that input is found in the output.
#[inline]
fn optional_row(input: Option<&[f32]>, index: usize, width: usize) -> Option<&[f32]> {
    input.map(|input| &input[index * width..][..width])
}
