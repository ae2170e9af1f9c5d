//! Graphcore's ops that depend on the order of values: Sort, ReduceMedian and Bucketize.
//!
//! Their indices are int32, as all of PopART's integers are.

use whaam_ir::{DType, Dim, Op, Result, Val, element_count};

use crate::import::node::{Node, axes, first_axes};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "Sort" 1 Exact => sort(n)?;
    "ReduceMedian" 1 Exact => median(n)?;
    "Bucketize" 1 None => bucketize(n)?;
}

/// The sorted values, and the index that each had.
fn sort<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    // TopK is always stable.
    n.ignore(&["stable"]);
    let x = n.input(0)?;
    let axis = n.axis(-1, x.rank())?;
    let largest = n.flag("descending", false)?;
    let indices = x.apply(Op::TopK { axis, count: x.dim(axis), largest });
    Ok(vec![x.take_along(axis, indices), indices.cast(DType::I32)])
}

/// The median, which of an even number of values is the lower middle one, and its index. The index
/// counts through all reduced axes as if they were one.
fn median<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let x = n.input(0)?;
    let keeps_dims = n.flag("keepdims", true)?;
    let mut reduced = axes(&n.ints("axes")?.unwrap_or_else(|| first_axes(x.rank())), x.rank())?;
    reduced.sort_unstable();

    let mut kept = Vec::new();
    let mut shape = Vec::new();
    for axis in 0..x.rank() {
        if !reduced.contains(&axis) {
            kept.push(axis);
            shape.push(x.dim(axis));
        } else if keeps_dims {
            shape.push(Dim::ONE);
        }
    }

    // The median of a row is the last of its lower half.
    let rows = x.permute(&[&kept[..], &reduced].concat()).flatten(kept.len());
    let half = rows.dim(1).ceil_div(2);
    let lower_half = rows.apply(Op::TopK { axis: 1, count: half, largest: false });
    let index = lower_half.narrow(1, half - 1, 1);
    let median = rows.take_along(1, index);
    let index = index.cast(DType::I32);
    Ok(vec![median.reshape(&shape), index.reshape(&shape)])
}

/// For each element, how many of the ascending boundaries lie below it. With `right`, those that equal
/// it count too.
fn bucketize<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let mut x = n.input(0)?;
    let mut boundaries = n.input(1)?.ravel();
    if x.dtype() != boundaries.dtype() {
        x = x.cast(DType::F64);
        boundaries = boundaries.cast(DType::F64);
    }
    let count = n.fixed(element_count(&boundaries.shape()), "the number of boundaries")?;
    let counts_equal = n.flag("right", false)?;

    // A binary search for all elements at once, which finds the result's bits from the highest down.
    let mut passed = n.b.filled(DType::I64, &x.shape(), 0.0);
    let bits = usize::BITS - count.leading_zeros();
    for bit in (0..bits).rev() {
        let candidate = passed + Dim::from(1_usize << bit);
        let boundary = boundaries.gather(0, candidate - 1.0);
        let stops_before = if counts_equal { x.less(boundary) } else { x.at_most(boundary) };
        let is_too_far = stops_before | candidate.greater(Dim::from(count));
        passed = is_too_far.select(passed, candidate);
    }
    Ok(passed.cast(DType::I32))
}
