//! Values of f32 whose memory holds 16-bit floats.
//!
//! The result of Widen is such a value: its view keeps the narrow type. A kernel that can widen as it
//! loads gets that view, and any other gets a widened copy.

use whaam_compile::bind::{View, group_of};
use whaam_ir::{Composite, DType, Graph, Node, Op, Reduction};
use whaam_kernels::nn::layer_norm::MAX_NARROW_WIDTH;
use whaam_kernels::{Disjoint, Floats, FloatsMut, NarrowType};

use super::elementwise::emit_tiled;
use super::{Binder, attention, has_empty_input, has_kernel};
use crate::frame::{Frame, Slot};
use crate::view::InMemory;

/// Whether the kernel of `node` can take its input at `position` in 16 bits.
pub(crate) fn reads_narrow(graph: &Graph, node: &Node, position: usize) -> bool {
    let can_read = match &node.op {
        Op::MatMul(_) | Op::Composite(Composite::LiveMatMul) => position < 2,
        Op::Composite(Composite::ProjectedLoss(form)) => position < 2 && form.format.is_none(),
        Op::Conv { .. } | Op::ConvInputGrad { .. } => position == 0,
        Op::ConvWeightGrad { .. } => true,
        Op::SumTo(_) | Op::Reduce(Reduction::Sum | Reduction::Max | Reduction::Min, _) => true,
        Op::Composite(Composite::LayerNorm { .. }) => position == 0 && rows_fit(graph, node),
        Op::Composite(Composite::LayerNormGrad { .. }) => {
            matches!(position, 0 | 4) && rows_fit(graph, node)
        }
        Op::Composite(Composite::Attention(_) | Composite::AttentionGrad(_)) => {
            attention::reads_narrow(node, position)
        }
        // Without a region it stands for the caller, who gets f32.
        Op::Fused => !node.regions.is_empty(),
        op => op.is_elementwise(),
    };
    can_read && has_kernel(graph, node)
}

/// Whether the kernel of `node` can round its result to bf16 as it writes it.
pub(crate) fn writes_narrow(graph: &Graph, node: &Node) -> bool {
    match &node.op {
        Op::Composite(Composite::LayerNorm { .. } | Composite::LayerNormGrad { .. }) => {
            rows_fit(graph, node)
        }
        op => op.is_elementwise() || op.is_matmul_like(),
    }
}

fn rows_fit(graph: &Graph, norm: &Node) -> bool {
    let width = graph.ty(norm.inputs[0]).shape.last().and_then(|width| width.size());
    width.is_some_and(|width| width <= MAX_NARROW_WIDTH)
}

/// A copy in f32 of the input at `position`, if that is stored narrow and the current node cannot
/// read it so.
pub(super) fn widen_if_needed(binder: &mut Binder<'_>, position: usize) -> Option<View> {
    if !binder.computes_with_narrow(position) {
        return None;
    }
    // With an empty input, the node may run in the interpreter.
    if reads_narrow(binder.graph, binder.node, position) && !has_empty_input(binder) {
        return None;
    }
    Some(widened(binder, &binder.input(position)))
}

/// `view` in f32: itself, or a copy in the same layout.
pub(super) fn widened(binder: &mut Binder<'_>, view: &View) -> View {
    if view.dtype == DType::F32 {
        return view.clone();
    }
    let copy = binder.allocate(DType::F32, &view.shape, &view.order());
    if copy.count() > 0 {
        let inputs = [view.clone()];
        let cast = group_of(&Op::Cast(DType::F32), &inputs).expect("a float can be cast");
        emit_tiled(binder, &cast, &inputs, &copy).expect("that cast has a routine");
    }
    copy
}

/// [`Floats`] or [`FloatsMut`], with a slot in place of a slice.
#[derive(Clone, Copy)]
pub(super) struct FloatSlot {
    pub slot: Slot,
    dtype: DType,
}

impl FloatSlot {
    /// The elements of `view`, which must have no gaps.
    pub fn of(view: &View) -> Self {
        Self { slot: view.slot(), dtype: view.dtype }
    }

    /// All of the buffer that `view` looks at.
    pub fn whole_buffer(view: &View) -> Self {
        Self { slot: view.whole_buffer(), dtype: view.dtype }
    }

    pub fn read<'f>(self, frame: &'f Frame<'_>) -> Floats<'f> {
        match self.dtype {
            DType::F16 => Floats::Narrow(NarrowType::F16, frame.read(self.slot)),
            DType::BF16 => Floats::Narrow(NarrowType::Bf16, frame.read(self.slot)),
            _ => Floats::F32(frame.read(self.slot)),
        }
    }

    pub fn write<'f>(self, frame: &'f Frame<'_>) -> FloatsMut<'f> {
        match self.dtype {
            DType::BF16 => FloatsMut::Bf16(Disjoint::new(frame.write(self.slot))),
            _ => FloatsMut::F32(Disjoint::new(frame.write(self.slot))),
        }
    }
}
