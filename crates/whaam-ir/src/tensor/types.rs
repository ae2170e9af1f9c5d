//! Shapes and tensor types.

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

/// The shape that both shapes stretch to under NumPy's rules.
pub fn broadcast_shapes(left: &[Dim], right: &[Dim]) -> Result<Shape> {
    let rank = left.len().max(right.len());
    let at = |shape: &[Dim], axis: usize| {
        (axis + shape.len()).checked_sub(rank).map_or(Dim::ONE, |axis| shape[axis])
    };
    (0..rank)
        .map(|axis| match at(left, axis).broadcast(at(right, axis)) {
            Some(dim) => Ok(dim),
            None => bail!(Model, "shapes {left:?} and {right:?} do not broadcast"),
        })
        .collect()
}

/// The permutation that undoes `permutation`.
pub fn inverse_permutation(permutation: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; permutation.len()];
    for (position, &axis) in permutation.iter().enumerate() {
        inverse[axis] = position;
    }
    inverse
}
