//! Values of f32 whose memory holds 16-bit floats.
//!
//! Such a value's view has the narrow type. A kernel that can widen as it loads gets that view, and
//! any other gets a widened copy. A kernel that can round as it stores takes over the Cast after it.

use whaam_compile::bind::View;
use whaam_ir::{Composite, DType, Graph, Node, Op};

use super::{Binder, attention, elementwise, emit, has_kernel, rounded, runs_on_host};

/// Whether the kernel of `node` can take its input at `position` in 16 bits.
pub(crate) fn reads_narrow(graph: &Graph, node: &Node, position: usize) -> bool {
    let can_read = match &node.op {
        Op::Conv { .. } | Op::ConvInputGrad { .. } | Op::ConvWeightGrad { .. } => true,
        Op::Unfold { .. } | Op::Fold { .. } => true,
        Op::Composite(Composite::MaxPool(_) | Composite::MaxPoolGrad { .. }) => true,
        Op::Composite(Composite::ProjectedLoss(_)) => position < 2,
        Op::MatMul(_) | Op::Concat(_) | Op::SumTo(_) | Op::Reduce(..) => true,
        Op::Composite(Composite::LayerNorm { .. } | Composite::LayerNormGrad { .. }) => true,
        Op::Composite(Composite::Attention(_) | Composite::AttentionGrad(_)) => {
            attention::reads_narrow(node, position)
        }
        Op::Composite(Composite::Rotary(_)) => true,
        Op::Composite(Composite::QuantizedMatMul(_) | Composite::QuantizedMatMulGrad(_)) => true,
        Op::Composite(
            Composite::Lstm | Composite::LstmGrad | Composite::Gru | Composite::GruGrad,
        ) => true,
        // Without a region it stands for the caller, who gets f32.
        Op::Fused => !node.regions.is_empty(),
        op => op.is_elementwise(),
    };
    can_read && has_kernel(graph, node)
}

/// Whether the kernel of `node` takes its outputs from [`output_in`], or is elementwise.
pub(crate) fn writes_narrow(graph: &Graph, node: &Node) -> bool {
    let can_write = match &node.op {
        Op::Conv { .. } | Op::ConvInputGrad { .. } => true,
        Op::Unfold { .. } | Op::Fold { .. } => true,
        Op::Composite(Composite::MaxPool(_) | Composite::MaxPoolGrad { .. }) => true,
        Op::MatMul(_) | Op::Concat(_) | Op::Composite(Composite::CrossEntropyGrad) => true,
        Op::Composite(Composite::ProjectedLoss(_)) => true,
        Op::Composite(Composite::LayerNorm { .. } | Composite::LayerNormGrad { .. }) => true,
        Op::Composite(Composite::Attention(_) | Composite::AttentionGrad(_)) => true,
        Op::Composite(Composite::Lstm | Composite::LstmGrad | Composite::GruGrad) => true,
        Op::Composite(Composite::Rotary(_)) => true,
        Op::Composite(Composite::QuantizedMatMul(_) | Composite::QuantizedMatMulGrad(_)) => true,
        op => op.is_elementwise(),
    };
    can_write && has_kernel(graph, node)
}

/// The type in which to store the output at `position`: bf16 if it would be rounded at once.
pub(super) fn output_type(binder: &Binder<'_>, position: usize) -> DType {
    let dtype = binder.graph.ty(binder.node.outputs[position]).dtype;
    if dtype == DType::F32 && binder.is_only_cast_to_bf16(position) { DType::BF16 } else { dtype }
}

/// Memory of the [`output_type`] for the output at `position`, in the layout `order`.
pub(super) fn output_in(binder: &mut Binder<'_>, position: usize, order: &[usize]) -> View {
    if output_type(binder, position) == DType::BF16 {
        binder.allocate(DType::BF16, &binder.output_shape(position), order)
    } else {
        binder.output_in(position, order)
    }
}

/// Like [`output_in`], but it is the memory of `input` if that may be overwritten.
pub(super) fn output_over(
    binder: &mut Binder<'_>,
    input: usize,
    output: usize,
    order: &[usize],
) -> View {
    let in_place = binder.overwritable_as(output_type(binder, output), input, output, order);
    in_place.unwrap_or_else(|| output_in(binder, output, order))
}

/// A copy in f32 of the input at `position`, if that is stored narrow and the current node cannot
/// read it so.
pub(super) fn widen_if_needed(binder: &mut Binder<'_>, position: usize) -> Option<View> {
    if !binder.computes_with_narrow(position) {
        return None;
    }
    if reads_narrow(binder.graph, binder.node, position) && !runs_on_host(binder) {
        return None;
    }
    Some(converted(binder, &binder.input(position), DType::F32))
}

/// The floats of `view` as `dtype`: itself, or a copy in the same layout. Library calls get their
/// operands in bf16 from here, weights included.
pub(super) fn converted(binder: &mut Binder<'_>, view: &View, dtype: DType) -> View {
    if view.dtype == dtype {
        return view.clone();
    }
    if dtype == DType::BF16
        && let Some(copy) = rounded::view_of_copy(binder, view)
    {
        return copy;
    }
    let copy = binder.allocate(dtype, &view.shape, &view.order());
    if copy.count() > 0 {
        emit(binder, "Cast", elementwise::copy(binder.device.wide_loads, view, &copy));
    }
    copy
}
