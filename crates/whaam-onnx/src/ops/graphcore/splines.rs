//! The two ops of a spline convolution on a graph (SplineCNN, Fey et al., 2018).
//!
//! Its kernel is a grid of weight matrices. Each edge has coordinates from 0 to 1 in that grid, and its
//! matrix is a B-spline blend of the few grid points nearby. SplineBasis finds those points and their
//! shares, and SplineWeighting multiplies each edge's features by the blend.

use whaam_ir::{Binary, DType, Dim, Result, Val, ensure};

use crate::import::node::{Node, checked_labels};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "SplineBasis" 1 Exact Wide => spline_basis(n)?;
    "SplineWeighting" 1 Exact Wide => spline_weighting(n)?;
}

/// Each dimension multiplies the number of grid points that an edge blends.
const MAX_DIMENSIONS: usize = 16;

/// Takes coordinates `[edges, dimensions]`, the grid's size in each dimension, and whether each
/// dimension is open, or else wraps around. It gives the share and the flat index of each of an edge's
/// `(degree + 1) ^ dimensions` grid points.
fn spline_basis<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let (coordinates, [edges, width]) = n.shaped(0)?;
    let degree = n.count("degree", Some(1))?;
    let dimensions = n.fixed(width, "the number of dimensions")?;
    let fits = degree <= 3 && dimensions <= MAX_DIMENSIONS;
    ensure!(fits, Unsupported, "expected a degree up to 3, in up to {MAX_DIMENSIONS} dimensions");

    // An open spline has `degree` fewer intervals than points.
    let grid_sizes = n.integers(1)?.reshape(&[width]);
    let is_open = n.input(2)?.reshape(&[width]).cast(DType::I64);
    let intervals = grid_sizes - is_open * Dim::from(degree);
    let positions = coordinates * intervals.cast(coordinates.dtype());

    // Each dimension takes an outer product with the shares so far, and an outer sum with the indices.
    let mut shares = n.b.filled(coordinates.dtype(), &[edges, Dim::ONE], 1.0);
    let mut indices = shares.cast(DType::I64).zeros_like();
    let mut stride = n.b.dim_value(Dim::ONE);
    for dimension in 0..dimensions {
        let position = positions.narrow(1, dimension, 1);
        let grid_size = grid_sizes.layer(0, dimension);
        let splines = n.b.concat(&b_splines(position - position.floor(), degree), 1);
        let points = position.cast(DType::I64) + n.b.iota(degree + 1);
        let points = points.binary(Binary::Rem, grid_size);
        shares = (splines.unsqueeze(2) * shares.unsqueeze(1)).flatten(1);
        indices = ((points * stride).unsqueeze(2) + indices.unsqueeze(1)).flatten(1);
        stride = stride * grid_size;
    }
    Ok(vec![shares, indices.cast(n.input(1)?.dtype())])
}

/// The `degree + 1` uniform B-splines that are not zero at the fraction `t` of an interval.
fn b_splines(t: Val<'_>, degree: i64) -> Vec<Val<'_>> {
    let rest = 1.0 - t;
    // The cubic ones are symmetric, so the two in the middle share a formula.
    let middle = |t| (4.0 + t * t * (3.0 * t - 6.0)) / 6.0;
    match degree {
        1 => vec![rest, t],
        2 => vec![rest * rest * 0.5, t * rest + 0.5, t * t * 0.5],
        _ => vec![rest * rest * rest / 6.0, middle(t), middle(rest), t * t * t / 6.0],
    }
}

/// Takes features `[edges, inputs]`, weights `[points, inputs, outputs]`, and SplineBasis's results.
fn spline_weighting<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (features, [edges, _]) = n.shaped(0)?;
    let (weights, [points, _, _]) = n.shaped(1)?;
    let shares = n.input_with_rank(2, 2)?;
    let indices = checked_labels(n.integers(3)?.reshape(&shares.shape()), points);

    // With the shares spread over all grid points, one matmul is left, and no weight is gathered.
    let zeros = n.b.filled(features.dtype(), &[edges, points], 0.0).indexed_along(1, indices);
    let spread = zeros.rows.scatter_add(0, zeros.indices, shares);
    let scaled_features = spread.reshape(&[edges, points, Dim::ONE]) * features.unsqueeze(1);
    Ok(scaled_features.flatten(1).matmul(weights.flatten(2)))
}
