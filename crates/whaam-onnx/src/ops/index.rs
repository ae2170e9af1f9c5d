//! Ops that read a tensor at given indices: the gathers and ReverseSequence.
//!
//! The core op Gather indexes one axis. An op that indexes several merges them into one first, which
//! is a [`FlatIndex`]. The scatters find their targets in the same way.

use whaam_ir::{Dim, FlatIndex, Result, Val, ensure};

use crate::import::node::{Node, axes, checked_indices};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "Gather" 1 Exact => gather(n)?;
    "GatherElements" 11 Exact => index_by_elements(n)?.gather();
    "GatherND" 11 Exact => index_by_tuples(n, n.int("batch_dims", 0)? as usize)?.gather();
    "ReverseSequence" 10 Exact => reverse_sequence(n)?;
}

fn gather<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let indices = n.integers(1)?;
    let axis = n.axis(0, x.rank())?;
    // One constant index, as for a classifier's first token, is a view.
    if indices.rank() == 0
        && let Some(index) = n.scope.constant_number(indices)
    {
        let index = index as i64;
        return Ok(x.layer(axis, if index < 0 { x.dim(axis) + index } else { index.into() }));
    }
    Ok(x.gather(axis, checked_indices(indices, x.dim(axis))))
}

/// The indexing of GatherElements and ScatterElements. Each index in input 1 says where to go on the
/// node's axis of input 0, and keeps its position on the other axes.
pub(super) fn index_by_elements<'b>(n: &Node<'_, 'b>) -> Result<FlatIndex<'b>> {
    let x = n.input(0)?;
    let indices = n.integers(1)?;
    ensure!(
        indices.rank() == x.rank(),
        Model,
        "indices {} do not have the rank of {}",
        indices.ty(),
        x.ty()
    );
    let indexed_axis = n.axis(0, x.rank())?;
    let shape = indices.shape();
    let mut per_axis = Vec::new();
    for axis in 0..x.rank() {
        // The other axes are checked too, since the indices may be longer there than the data.
        let index = if axis == indexed_axis { indices } else { n.b.positions(&shape, axis) };
        per_axis.push(checked_indices(index, x.dim(axis)));
    }
    Ok(x.indexed_by(&per_axis, &shape))
}

/// The indexing of GatherND and ScatterND. The last axis of input 1 holds tuples of indices into the
/// axes of input 0 that follow its `batch_axes`.
pub(super) fn index_by_tuples<'b>(n: &Node<'_, 'b>, batch_axes: usize) -> Result<FlatIndex<'b>> {
    let x = n.input(0)?;
    n.input_with_min_rank(1, 1)?;
    let indices = n.integers(1)?;
    let tuple_axis = indices.last_axis();
    let tuple_len = n.fixed(indices.last_dim(), "the length of a tuple of indices")?;
    let fits = batch_axes <= tuple_axis.min(x.rank()) && tuple_len <= x.rank() - batch_axes;
    ensure!(fits, Model, "indices {} do not fit {}", indices.ty(), x.ty());

    let shape = indices.dims_before(tuple_axis);
    let mut per_axis = Vec::new();
    for axis in 0..batch_axes + tuple_len {
        let index = if axis < batch_axes {
            n.b.positions(&shape, axis)
        } else {
            indices.layer(tuple_axis, axis - batch_axes)
        };
        per_axis.push(checked_indices(index, x.dim(axis)));
    }
    Ok(x.indexed_by(&per_axis, &shape))
}

/// An input with the length of each sequence in a batch. The run fails if one exceeds `longest`.
pub(super) fn sequence_lengths<'b>(
    n: &Node<'_, 'b>,
    position: usize,
    longest: Dim,
) -> Result<Val<'b>> {
    let lens = n.integers(position)?.ravel();
    let message = "a sequence's length is negative or longer than its tensor";
    Ok(lens.provided(lens.is_within(longest + 1), message))
}

/// Reverses the first `lens` steps of each sequence in `[steps, batch, ...]`. The padding stays.
pub(super) fn reverse_each<'b>(x: Val<'b>, lens: Val<'b>) -> Val<'b> {
    let shape = [x.dim(0), x.dim(1)];
    let steps = x.builder.positions(&shape, 0);
    let lens = lens.reshape(&[x.dim(1)]);
    let source_steps = steps.less(lens).select(lens - steps - 1.0, steps);
    x.indexed_by(&[source_steps, x.builder.positions(&shape, 1)], &shape).gather()
}

fn reverse_sequence<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input_with_min_rank(0, 2)?;
    // At most the first two axes swap, so the permutation is its own inverse.
    let mut order = axes(&[n.int("time_axis", 0)?, n.int("batch_axis", 1)?], 2)?;
    order.extend(2..x.rank());
    let time_first = x.permute(&order);
    let lens = sequence_lengths(n, 1, time_first.dim(0))?;
    Ok(reverse_each(time_first, lens).permute(&order))
}
