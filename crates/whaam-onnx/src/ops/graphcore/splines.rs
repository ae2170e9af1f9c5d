//! The B-spline kernels of SplineCNN (Fey et al., 2018).

use whaam_ir::{Binary, DType, Dim, IndexKind, Op, Result, Val, ensure};

use crate::import::node::Node;

operators! { n:
    "SplineBasis" 1 Exact Wide => basis(n)?;
    "SplineWeighting" 1 Exact Wide => weighting(n)?;
}

/// Each one multiplies the size of the basis.
const MOST_DIMENSIONS: usize = 16;

/// The uniform B-splines of `degree` that are not zero at the fraction `v` of an interval.
fn pieces(v: Val<'_>, degree: i64) -> Vec<Val<'_>> {
    let rest = 1.0 - v;
    let middle = |v| (4.0 + v * v * (3.0 * v - 6.0)) / 6.0;
    match degree {
        1 => vec![rest, v],
        2 => vec![rest * rest * 0.5, v * rest + 0.5, v * v * 0.5],
        _ => vec![rest * rest * rest / 6.0, middle(v), middle(rest), v * v * v / 6.0],
    }
}

fn basis<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let ((pseudo, [edges, width]), degree) = (n.shaped(0)?, n.count("degree", Some(1))?);
    let dimensions = n.fixed(width, "the number of dimensions")?;
    let fits = degree <= 3 && dimensions <= MOST_DIMENSIONS;
    ensure!(fits, Unsupported, "expected a degree up to 3, in up to {MOST_DIMENSIONS} dimensions");
    let sizes = n.integers(1)?.reshape(&[width]);
    let intervals = sizes - n.input(2)?.reshape(&[width]).cast(DType::I64) * Dim::from(degree);
    let places = pseudo * intervals.cast(pseudo.dtype());
    let mut basis = n.b.filled(pseudo.dtype(), &[edges, Dim::ONE], 1.0);
    let (mut index, mut stride) = (basis.cast(DType::I64).zeros_like(), n.b.dim_value(Dim::ONE));
    for dimension in 0..dimensions {
        let (place, size) = (places.narrow(1, dimension, 1), sizes.layer(0, dimension));
        let own = n.b.concat(&pieces(place - place.floor(), degree), 1);
        let knots = (place.cast(DType::I64) + n.b.iota(degree + 1)).binary(Binary::Rem, size);
        basis = (own.unsqueeze(2) * basis.unsqueeze(1)).flatten(1);
        index = ((knots * stride).unsqueeze(2) + index.unsqueeze(1)).flatten(1);
        stride = stride * size;
    }
    Ok(vec![basis, index.cast(n.input(1)?.dtype())])
}

/// Spreads the basis over all of the kernel's weights, which leaves one product.
fn weighting<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let ((x, [edges, _]), (weight, [len, ..])) = (n.shaped(0)?, n.shaped::<3>(1)?);
    let (basis, shape) = n.shaped::<2>(2)?;
    let index =
        n.integers(3)?.reshape(&shape).apply(Op::CheckIndex { len, kind: IndexKind::Start });
    let whaam_ir::FlatIndex { rows: blank, indices: flat } =
        n.b.filled(x.dtype(), &[edges, len], 0.0).indexed_along(1, index);
    let shares = blank.scatter_add(0, flat, basis).reshape(&[edges, len, Dim::ONE]);
    Ok((shares * x.unsqueeze(1)).flatten(1).matmul(weight.flatten(2)))
}
