//! Frozen weights that are stored only in the layout of the matmul kernel.
//!
//! A matmul first *packs* its right operand: it copies it into panels that the inner loop reads in
//! order. A weight that never changes can be packed once, when it is loaded. To save memory no plain
//! copy is kept, so this file also serves the other ops that read such a weight.

use whaam_compile::bind::{View, row_major};
use whaam_compile::{PackedUse, drops_first_axis};
use whaam_ir::{Composite, DType, Graph, Node, Op};
use whaam_kernels::gemm::Prepacked;
use whaam_kernels::recurrent::Recurrent;

use super::emit::Emit;
use super::{Binder, conv, has_empty_input, has_kernel, recurrent};
use crate::view::InMemory;

/// With fewer columns, a panel would be mostly padding.
const MIN_COLUMNS: usize = 8;

/// A tensor of `shape` as the matrix whose columns are the last axis of `order`.
pub(crate) fn matrix(shape: &[usize], order: &[usize]) -> Prepacked {
    let columns = order.last().map_or(1, |&axis| shape[axis]);
    Prepacked { depth: shape.iter().product::<usize>() / columns, columns }
}

/// How the kernel of `node` could read its input at `position` packed, if it could.
pub(crate) fn packed_use(graph: &Graph, node: &Node, position: usize) -> Option<PackedUse> {
    let ty = graph.ty(node.inputs[position]);
    let packed_use = match (&node.op, position, ty.rank()) {
        (Op::MatMul(None) | Op::Composite(Composite::LiveMatMul), 1, 2) => {
            PackedUse { order: row_major(2), is_faster: true }
        }
        (Op::Conv { groups: 1, .. }, 1, rank) => {
            PackedUse { order: conv::weight_order(rank), is_faster: true }
        }
        (Op::Composite(Composite::Lstm | Composite::Gru), recurrent::WEIGHT, 2)
            if ty.shape[1].size().is_some_and(Recurrent::takes_packed_weight) =>
        {
            PackedUse { order: vec![1, 0], is_faster: true }
        }
        // A gather gains nothing, but does not stand in the way of a tied embedding's matmul.
        (&Op::Gather(axis), 0, 2) => PackedUse { order: vec![1 - axis, axis], is_faster: false },
        _ => return None,
    };

    let shape = ty.sizes().ok()?;
    let is_packable = ty.dtype == DType::F32
        && !shape.contains(&0)
        && matrix(&shape, &packed_use.order).columns >= MIN_COLUMNS;
    if is_packable && has_kernel(graph, node) { Some(packed_use) } else { None }
}

/// The sizes of the current node's input at `position`, if that lies in a packed buffer.
pub(super) fn packed_input(binder: &Binder<'_>, position: usize) -> Option<Prepacked> {
    binder.device.packed_weights.get(&binder.input(position).buffer).copied()
}

/// A plain copy of the input at `position`, if that is packed and the current node cannot read it so.
/// Weights are packed only if all their readers can, so it takes a late rewrite for this to happen.
pub(super) fn unpack_if_needed(binder: &mut Binder<'_>, position: usize) -> Option<View> {
    let packed = packed_input(binder, position)?;
    if reads_packed(binder, position, packed) {
        return None;
    }
    let view = binder.input(position);
    let source = view.whole_buffer();
    let plain = binder.temporary(packed.depth * packed.columns);
    binder.emit("Unpack", move |frame, workers| {
        packed.unpack(workers, frame.read(source), frame.write(plain))
    });
    Some(View { buffer: plain.buffer, ..view })
}

/// Whether the current node can take its input at `position` as the `packed` matrix that it is.
fn reads_packed(binder: &Binder<'_>, position: usize, packed: Prepacked) -> bool {
    // A transpose reads nothing. It only makes another view, whose readers are asked in turn. The same
    // holds for dropping a first axis of length 1.
    if matches!(binder.node.op, Op::Permute(_)) || drops_first_axis(binder.graph, binder.node) {
        return true;
    }
    // With an empty input, the node may run in the interpreter.
    if has_empty_input(binder) {
        return false;
    }
    let Some(wanted) = packed_use(binder.graph, binder.node, position) else { return false };
    let view = binder.input(position);
    view.is_dense_in(&wanted.order) && matrix(&view.shape, &wanted.order) == packed
}

/// Lowers a Gather from a packed table, in which `axis` is the columns.
pub(super) fn gather(binder: &mut Binder<'_>, axis: usize, packed: Prepacked) -> View {
    let table = binder.input(0).whole_buffer();
    let indices = binder.dense_input(1);
    // The kernel writes each looked-up vector contiguously, so the table's other axis comes last.
    let mut order = row_major(indices.rank() + 1);
    if axis != 0 {
        order.rotate_left(1);
    }
    let output = binder.output_in(0, &order);

    let indices = indices.slot();
    let result = output.slot();
    binder.emit("Gather", move |frame, workers| {
        packed.gather_columns(workers, frame.read(table), frame.read(indices), frame.write(result))
    });
    output
}
