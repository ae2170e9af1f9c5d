//! Turns each node into views and kernels.

mod attention;
mod composites;
mod conv;
mod elementwise;
mod epilogue;
mod matmul;
mod movement;
pub(crate) mod prepacked;
mod reduce;
mod sequential;
mod window;

use whaam_compile::{KernelInfo, LayoutProposal};
use whaam_ir::{
    Combine, Composite, DType, Graph, HostOp, Node, Op, Reduction, Result, Tensor, TensorView, bail,
};
use whaam_kernels::attention::MAX_WIDTH;
use whaam_kernels::conv::Direction;

use crate::binder::{Binder, Emit};
use crate::tiled;
use crate::view::{InMemory, View, rows_first};

/// Whether the op has a scalar kernel for floats and integers, if no better one.
fn is_sequential(op: &Op) -> bool {
    matches!(
        op,
        Op::SumTo(_)
            | Op::Reduce(..)
            | Op::CumSum(_)
            | Op::ScatterAdd(_)
            | Op::Scatter(_)
            | Op::ArgMax(_)
            | Op::TopK { .. }
    )
}

/// Whether [`lower`] has a tuned kernel for `node`, or needs none.
pub(crate) fn has_kernel(graph: &Graph, node: &Node) -> bool {
    let is_f32 = graph.ty(node.outputs[0]).dtype == DType::F32;
    match &node.op {
        Op::Const(_) | Op::Dims { .. } | Op::Iota(_) | Op::Fused => true,
        Op::Host(op) => op.direct.is_some(),
        Op::Concat(_)
        | Op::UpdateSlice(_, Combine::Replace)
        | Op::CheckIndex { .. }
        | Op::Gather(_) => true,
        Op::DynamicSlice { .. } | Op::DynamicUpdate { combine: Combine::Replace, .. } => true,
        op if op.is_view() => true,
        op if op.is_elementwise() => tiled::routine(graph, node).is_some(),
        Op::UpdateSlice(..) | Op::DynamicUpdate { .. } | Op::MatMul(_) => is_f32,
        op if is_sequential(op) => {
            matches!(graph.ty(node.inputs[0]).dtype, DType::F32 | DType::I64)
        }
        Op::Conv { window, .. }
        | Op::ConvInputGrad { window, .. }
        | Op::ConvWeightGrad { window, .. }
        | Op::Composite(Composite::MaxPool(window) | Composite::MaxPoolGrad { window, .. }) => {
            is_f32 && matches!(window.len(), 1 | 2)
        }
        Op::Composite(Composite::Attention(_) | Composite::AttentionGrad(_)) => {
            let fits = |position: usize| {
                graph.ty(node.inputs[position]).shape[3]
                    .size()
                    .is_some_and(|width| width <= MAX_WIDTH)
            };
            is_f32 && fits(0) && fits(2)
        }
        Op::Composite(composite) => is_f32 && *composite != Composite::LogSoftmax,
        _ => false,
    }
}

/// A convolution needs its layout. A product reads any, and would rather that nothing were moved.
/// A gather would like whole rows, but is the smallest cost of the three.
pub(crate) fn preferred_order(
    graph: &Graph,
    node: &Node,
    position: usize,
) -> Option<LayoutProposal> {
    let rank = graph.ty(node.inputs[position]).rank();
    let (order, priority) = match (&node.op, position) {
        (Op::Conv { .. } | Op::ConvInputGrad { .. }, 1) => (conv::weight_order(rank), 1),
        (Op::MatMul(_) | Op::Composite(Composite::LiveMatMul), 0 | 1) => (Vec::new(), 0),
        (Op::Composite(Composite::QuantizedMatMul(_)), 1..) => (matmul::COLUMNS_LAST.into(), 1),
        (&Op::Gather(axis), 0) => (rows_first(rank, axis), -1),
        _ => return None,
    };
    has_kernel(graph, node).then_some(LayoutProposal { order, priority })
}

/// Adds the kernels of the binder's current node, and returns where its outputs are.
pub(crate) fn lower(b: &mut Binder<'_>) -> Result<Vec<View>> {
    let node = b.node;
    if let Some(outputs) = b.empty_outputs() {
        return Ok(outputs);
    }
    if let Op::Host(HostOp { name, direct: Some(fill), .. }) = &node.op {
        let fill = fill.clone();
        return Ok(in_place(b, name, move |inputs, outputs| fill(inputs, outputs)));
    }
    // A result from no elements at all is rare enough to be left to the reference.
    let takes_empty = node.op.is_check()
        || matches!(
            node.op,
            Op::Concat(_) | Op::UpdateSlice(..) | Op::ScatterAdd(_) | Op::MatMul(_) | Op::Fused
        );
    if !has_kernel(b.graph, node)
        || (!takes_empty && b.inputs().iter().any(|view| view.count() == 0))
    {
        return Ok(on_reference(b));
    }
    if let Some(output) = b.lower_as_view(&node.op, &b.inputs(), &b.output_shape(0))? {
        return Ok(vec![output]);
    }
    let is_f32 = node.inputs.first().is_some_and(|&input| b.graph.ty(input).dtype == DType::F32);
    Ok(vec![match &node.op {
        Op::Fused => elementwise::fused(b, &node.regions[0])?,
        op if op.is_elementwise() => elementwise::single(b)?,
        Op::Assert { diverged, message } => {
            movement::assert(b, Op::assertion_failure(*diverged, message))
        }
        Op::Concat(axis) => b.concat(*axis),
        Op::UpdateSlice(span, combine) => movement::update_slice(b, span, *combine)?,
        Op::DynamicSlice { axes, .. } => window::slice(b, axes),
        Op::DynamicUpdate { axes, combine, .. } => window::update(b, axes, *combine),
        Op::CheckIndex { len, kind } => movement::check_index(b, len.bound()?, *kind),
        Op::Gather(axis) => match b.packed(0) {
            Some(packed) => prepacked::gather(b, *axis, packed),
            None => movement::gather(b, *axis),
        },
        Op::ScatterAdd(axis) if is_f32 => movement::scatter_add(b, *axis),
        Op::SumTo(_) if is_f32 => reduce::reduce(b, Reduction::Sum),
        Op::Reduce(reduction @ (Reduction::Sum | Reduction::Max | Reduction::Min), _) if is_f32 => {
            reduce::reduce(b, *reduction)
        }
        Op::ArgMax(axis) if is_f32 => reduce::arg_max(b, *axis),
        op if is_sequential(op) => sequential::lower(b),
        Op::MatMul(_) | Op::Composite(Composite::LiveMatMul) => matmul::matmul(b),
        &Op::Composite(Composite::QuantizedMatMul(form)) => matmul::quantized(b, form),
        Op::Conv { window, groups } => conv::conv(b, window, *groups, Direction::Forward)?,
        Op::ConvInputGrad { window, groups, .. } => {
            conv::conv(b, window, *groups, Direction::InputGrad)?
        }
        Op::ConvWeightGrad { window, groups } => {
            conv::conv(b, window, *groups, Direction::WeightGrad)?
        }
        Op::Composite(composite) => return composites::lower(b, composite),
        op => bail!(Internal, "{} has no lowering", op.name()),
    }])
}

/// Lets `fill` work on the node's inputs and outputs where they are.
fn in_place(
    b: &mut Binder<'_>,
    name: &str,
    fill: impl Fn(&[TensorView<'_>], &mut [&mut [u8]]) + Send + Sync + 'static,
) -> Vec<View> {
    let whaam_compile::bind::DenseOperands { inputs, outputs } = b.dense_operands();
    let targets: Vec<_> = outputs.iter().map(View::slot).collect();
    b.emit(name, 0, move |frame, _| {
        let read =
            |view: &View| TensorView::from_bytes(view.dtype, &view.shape, frame.read(view.slot()));
        let inputs = inputs.iter().map(|view| read(view).expect("a dense view has its own size"));
        fill(
            &Vec::from_iter(inputs),
            &mut Vec::from_iter(targets.iter().map(|&target| frame.write(target))),
        );
    });
    outputs
}

/// Runs the node on the reference interpreter, inside the plan.
fn on_reference(b: &mut Binder<'_>) -> Vec<View> {
    let node = b.node.clone();
    let whaam_compile::bind::DenseOperands { inputs, outputs } = b.dense_operands();
    let targets: Vec<_> = outputs.iter().map(View::slot).collect();
    b.emit_fallible(KernelInfo::reference(&node), move |frame, _| {
        let read =
            |view: &View| Tensor::from_bytes(view.dtype, &view.shape, frame.read(view.slot()));
        let inputs = inputs.iter().map(read).collect::<Result<Vec<_>>>()?;
        for (result, &target) in
            whaam_reference::evaluate(&node.op, &node.regions, &inputs)?.iter().zip(&targets)
        {
            frame.write(target).copy_from_slice(result.bytes());
        }
        Ok(())
    });
    outputs
}
