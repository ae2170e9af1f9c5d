//! Gather, as in an embedding's lookup, and ScatterAdd, which is its gradient.
//!
//! Both take the table in whatever layout it has, so that a matmul on the same weight may choose that.

use whaam_compile::bind::{View, rows_first};
use whaam_kernels::AxisSplit;
use whaam_kernels::movement::gather;

use super::emit::Emit;
use super::{Binder, prepacked};
use crate::view::InMemory;

/// How a table is indexed along one axis, when it lies in memory in a given order.
struct Indexing {
    /// The numbers of its elements before, along and after that axis.
    split: AxisSplit,
    /// The matching layout of what is gathered: the axes of the indices take the place of that axis.
    gathered_order: Vec<usize>,
}

impl Indexing {
    fn new(table_shape: &[usize], table_order: &[usize], axis: usize, index_rank: usize) -> Self {
        let place = table_order.iter().position(|&other| other == axis).unwrap_or(0);
        let outer_axes = &table_order[..place];
        let inner_axes = &table_order[place + 1..];
        let count = |axes: &[usize]| axes.iter().map(|&axis| table_shape[axis]).product();
        let split = AxisSplit {
            outer: count(outer_axes),
            len: table_shape[axis],
            inner: count(inner_axes),
        };

        let renumbered = |&other: &usize| if other > axis { other + index_rank - 1 } else { other };
        let mut gathered_order: Vec<_> = outer_axes.iter().map(renumbered).collect();
        gathered_order.extend(axis..axis + index_rank);
        gathered_order.extend(inner_axes.iter().map(renumbered));
        Self { split, gathered_order }
    }
}

/// Looks up each index of the second input along `axis` of the first.
pub(super) fn gather(binder: &mut Binder<'_>, axis: usize) -> View {
    // A frozen table that a matmul also reads may exist only in that kernel's packed layout.
    if let Some(packed) = prepacked::packed_input(binder, 0) {
        return prepacked::gather(binder, axis, packed);
    }
    let order = binder.input(0).order();
    let indices = binder.dense_input(1);
    let table = binder.dense(&binder.input(0), &order);
    let indexing = Indexing::new(&table.shape, &order, axis, indices.rank());
    let output = binder.output_in(0, &indexing.gathered_order);

    // The kernel moves bytes, so that one serves all types.
    let split = AxisSplit { inner: indexing.split.inner * table.dtype.size(), ..indexing.split };
    let table = table.slot();
    let indices = indices.slot();
    let result = output.slot();
    binder.emit("Gather", move |frame, workers| {
        gather::gather(workers, split, frame.read(table), frame.read(indices), frame.write(result));
    });
    output
}

/// Adds the third input to the first, at the second's indices along `axis`. It works in place where
/// that is allowed.
pub(super) fn scatter_add(binder: &mut Binder<'_>, axis: usize) -> View {
    let base = binder.input(0);
    let indices = binder.dense_input(1);
    // A broadcast, such as the zeros that a gradient starts from, has no layout to keep.
    let order = if base.is_broadcast() { rows_first(base.rank(), axis) } else { base.order() };
    let Indexing { split, gathered_order } =
        Indexing::new(&base.shape, &order, axis, indices.rank());
    let updates = binder.dense(&binder.input(2), &gathered_order).slot();
    // The kernel only adds, so the output must start out as the base, in its memory or in a copy. The
    // two zeros are the positions of that input and that output.
    let output = binder.output_holding(0, 0, &order);

    let indices = indices.slot();
    let table = output.slot();
    binder.emit("ScatterAdd", move |frame, workers| {
        let indices = frame.read(indices);
        gather::scatter_add(workers, split, indices, frame.read(updates), frame.write(table));
    });
    output
}
