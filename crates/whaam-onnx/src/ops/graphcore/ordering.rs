//! Ops that depend on the order of values.

use whaam_ir::{DType, Dim, Op, Result, Val, element_count};

use crate::import::node::{Node, axes};

operators! { n:
    "Sort" 1 Exact => {
        // It is always stable.
        n.ignore(&["stable"]);
        let x = n.input(0)?;
        let axis = n.axis(-1, x.rank())?;
        let indices = x.apply(Op::TopK { axis, count: x.dim(axis), largest: n.flag("descending", false)? });
        vec![x.take_along(axis, indices), indices.cast(DType::I32)]
    };
    "ReduceMedian" 1 Exact => median(n)?;
    "Bucketize" 1 None => buckets(n)?;
}

/// The index counts through all reduced axes.
fn median<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let (x, keeps) = (n.input(0)?, n.flag("keepdims", true)?);
    let mut reduced = axes(&n.ints("axes")?.unwrap_or((0..x.rank() as i64).collect()), x.rank())?;
    reduced.sort_unstable();
    let kept: Vec<_> = (0..x.rank()).filter(|axis| !reduced.contains(axis)).collect();
    let rows = x.permute(&[&kept[..], &reduced].concat()).flatten(kept.len());
    let count = rows.dim(1).ceil_div(2);
    let index = rows.apply(Op::TopK { axis: 1, count, largest: false }).narrow(1, count - 1, 1);
    let len =
        |axis| if kept.contains(&axis) { Some(x.dim(axis)) } else { keeps.then_some(Dim::ONE) };
    let shape: Vec<_> = (0..x.rank()).filter_map(len).collect();
    Ok([rows.take_along(1, index), index.cast(DType::I32)].map(|y| y.reshape(&shape)).into())
}

/// A binary search for all elements at once.
fn buckets<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (mut x, mut boundaries) = (n.input(0)?, n.input(1)?.ravel());
    if x.dtype() != boundaries.dtype() {
        (x, boundaries) = (x.cast(DType::F64), boundaries.cast(DType::F64));
    }
    let count = n.fixed(element_count(&boundaries.shape()), "the number of boundaries")?;
    let (is_right, mut passed) = (n.flag("right", false)?, n.b.filled(DType::I64, &x.shape(), 0.0));
    for bit in (0..usize::BITS - count.leading_zeros()).rev() {
        let further = passed + Dim::from(1_usize << bit);
        let boundary = boundaries.gather(0, further - 1.0);
        let stops = if is_right { x.less(boundary) } else { x.at_most(boundary) };
        passed = (stops | further.greater(Dim::from(count))).select(passed, further);
    }
    Ok(passed.cast(DType::I32))
}
