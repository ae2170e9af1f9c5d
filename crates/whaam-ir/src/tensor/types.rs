//! The types of the values in a graph, such as `float32[batch, 4]`, and arithmetic on shapes.

use std::fmt;

use crate::{DType, Dim, Result, bail, error};

/// The length of each axis. The rank is always known.
pub type Shape = Vec<Dim>;

/// An element type and a shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorType {
    /// The element type.
    pub dtype: DType,
    /// The length of each axis.
    pub shape: Shape,
}

impl TensorType {
    /// A type whose dimensions may be symbolic.
    pub fn new(dtype: DType, shape: impl Into<Shape>) -> Self {
        Self { dtype, shape: shape.into() }
    }

    /// A type whose dimensions are all numbers.
    pub fn known(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.iter().map(|&len| len.into()).collect() }
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The shape as numbers, which fails if a dimension is symbolic.
    pub fn sizes(&self) -> Result<Vec<usize>> {
        let sizes: Option<_> = self.shape.iter().map(|dim| dim.size()).collect();
        sizes.ok_or_else(|| error!(Internal, "the size of {self} is not known"))
    }

    /// This element type with another shape.
    pub fn with_shape(&self, shape: impl Into<Shape>) -> Self {
        Self::new(self.dtype, shape)
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

/// The number of elements in a shape.
pub fn element_count(shape: &[Dim]) -> Dim {
    shape.iter().fold(Dim::ONE, |count, &dim| count * dim)
}

/// The shape that both shapes broadcast to under NumPy's rules.
pub fn broadcast_shapes(left: &[Dim], right: &[Dim]) -> Result<Shape> {
    let rank = left.len().max(right.len());
    let mut shape = Shape::with_capacity(rank);
    for axis in 0..rank {
        match padded_dim(left, rank, axis).broadcast(padded_dim(right, rank, axis)) {
            Some(dim) => shape.push(dim),
            None => bail!(Model, "shapes {left:?} and {right:?} do not broadcast"),
        }
    }
    Ok(shape)
}

/// The length of `axis`, once leading axes of length 1 have brought `shape` up to `rank`.
fn padded_dim(shape: &[Dim], rank: usize, axis: usize) -> Dim {
    let padding = rank - shape.len();
    if axis < padding { Dim::ONE } else { shape[axis - padding] }
}

/// How many elements apart the neighbours along each axis of a row-major tensor are.
pub fn row_major_strides(shape: &[usize]) -> Vec<usize> {
    let mut strides = vec![1_usize; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
    }
    strides
}

/// The permutation that undoes `permutation`.
pub fn inverse_permutation(permutation: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; permutation.len()];
    for (position, &axis) in permutation.iter().enumerate() {
        inverse[axis] = position;
    }
    inverse
}
