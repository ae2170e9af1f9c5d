//! Frozen weights that are kept only in the layout of the micro-kernel.

use whaam_compile::{AxisOrder, PackedUse};
use whaam_ir::{Composite, DType, Graph, Node, Op};
use whaam_kernels::gemm::Prepacked;

use super::{conv, has_kernel};
use crate::binder::{Binder, Emit};
use crate::view::{InMemory, View, row_major};

/// Fewer columns would be mostly padding.
const FEWEST_COLUMNS: usize = 8;

/// The matrix whose columns are the last axis of `order`.
pub(crate) fn matrix(shape: &[usize], order: &[usize]) -> Prepacked {
    let columns = order.last().map_or(1, |&axis| shape[axis]);
    Prepacked { depth: shape.iter().product::<usize>() / columns, columns }
}

/// The order of the matrix that the kernel of `node` could read packed at `position`.
pub(crate) fn packed_use(graph: &Graph, node: &Node, position: usize) -> Option<PackedUse> {
    let ty = graph.ty(node.inputs[position]);
    let (order, gains): (AxisOrder, _) = match (&node.op, position, ty.rank()) {
        (Op::MatMul(None) | Op::Composite(Composite::LiveMatMul), 1, 2) => (row_major(2), true),
        (Op::Conv { groups: 1, .. }, 1, rank) => (conv::weight_order(rank), true),
        (&Op::Gather(axis), 0, 2) => (vec![1 - axis, axis], false),
        _ => return None,
    };
    let shape = ty.sizes().ok().filter(|shape| !shape.contains(&0))?;
    let fits = ty.dtype == DType::F32 && matrix(&shape, &order).columns >= FEWEST_COLUMNS;
    (fits && has_kernel(graph, node)).then_some(PackedUse { order, is_faster: gains })
}

/// Whether the current node reads its input at `position`, which is in a packed buffer, as it is.
pub(crate) fn reads_packed(b: &Binder<'_>, position: usize, packed: Prepacked) -> bool {
    let (view, node) = (b.input(position), b.node);
    let is_plain = !b.inputs().iter().any(|input| input.count() == 0);
    let fits = |order: AxisOrder| {
        is_plain && view.is_dense_in(&order) && matrix(&view.shape, &order) == packed
    };
    matches!(node.op, Op::Permute(_))
        || packed_use(b.graph, node, position).is_some_and(|wanted| fits(wanted.order))
}

pub(super) fn gather(b: &mut Binder<'_>, axis: usize, packed: Prepacked) -> View {
    let (table, indices) = (b.input(0).whole_buffer(), b.dense_input(1));
    let order = if axis == 0 {
        row_major(indices.rank() + 1)
    } else {
        (1..=indices.rank()).chain([0]).collect()
    };
    let output = b.output_in(0, &order);
    let (indices, out) = (indices.slot(), output.slot());
    b.emit("Gather", 0, move |frame, workers| {
        packed.gather_columns(workers, frame.read(table), frame.read(indices), frame.write(out))
    });
    output
}
