//! Turns each node of a schedule into views, generated kernels and calls of cuBLASLt.
//!
//! The shared binder walks over the nodes and decides where values live. For each node it calls
//! `lower_node`, which hands over to the file for that family of ops. There, a function asks the
//! binder for the views of the inputs and for memory for the outputs, adds its kernels, and returns
//! the outputs' views.

mod attention;
mod checks;
mod composites;
mod cross_entropy;
mod elementwise;
mod epilogue;
mod fusion;
mod index;
mod matmul;
mod narrow;
mod quantized;
mod recurrent;
mod reduce;
mod rotary;
mod rounded;
mod scatter;
mod window;

use std::collections::BTreeMap;

use whaam_compile::bind::{DenseOperands, Lowering, View, group_of, leading_order, rows_first};
use whaam_compile::{KernelInfo, LayoutProposal};
use whaam_ir::{
    Collective, Combine, Composite, DType, Graph, HostOp, Node, Op, Reduction, Result, Span, bail,
};

pub(crate) use self::narrow::{reads_narrow, writes_narrow};
use crate::Arithmetic;
use crate::codegen::{Code, scalar};
use crate::plan::{Rounding, Work};

// Where ops disagree about the layout of a weight, the highest priority wins. A convolution would
// have to copy it, and a quantised matmul would load single bytes. Any other matmul reads any layout,
// and a gather is only a little faster on whole rows.
const CONV_PRIORITY: i32 = 1;
const CODES_PRIORITY: i32 = 1;
const MATMUL_PRIORITY: i32 = 0;
const GATHER_PRIORITY: i32 = -1;

pub(crate) type Binder<'s> = whaam_compile::bind::Binder<'s, CudaLowering>;

/// What the GPU adds to the shared binder.
pub(crate) struct CudaLowering {
    pub arithmetic: Arithmetic,
    /// The nodes that may fail on the device. Each reports its position in this list.
    pub checks: Vec<Node>,
    /// The latest depthwise convolution, which may yet take over an activation.
    pub last_depthwise: Option<window::Depthwise>,
    /// The switch of the same name, for copies, which have no binder to ask.
    pub wide_loads: bool,
    /// The type in which cuBLASLt's ReLU is known to pass a NaN on.
    pub relu_keeps_nan_in: Option<DType>,
    /// The bf16 copies of buffers, by the number of the original.
    pub roundings: BTreeMap<usize, Rounding>,
}

impl Lowering for CudaLowering {
    type Kernel = Work;
    /// What the driver's allocations have, and what cuBLASLt's fastest kernels expect.
    const ALIGNMENT: usize = 256;

    fn copy(&mut self, source: &View, target: &View) -> Work {
        Work::Launch(elementwise::copy(self.wide_loads, source, target).finish())
    }

    fn lower(binder: &mut Binder<'_>) -> Result<Vec<View>> {
        lower_node(binder)
    }

    fn substitute(binder: &mut Binder<'_>, position: usize) -> Option<View> {
        narrow::widen_if_needed(binder, position)
    }
}

/// Whether the back end takes `node` as it is: it stays on the device, or it is a host op that
/// cannot fail. Any other node is decomposed if it can be, and else runs in the interpreter.
pub(crate) fn has_kernel(graph: &Graph, node: &Node) -> bool {
    let dtype = graph.ty(node.outputs[0]).dtype;
    let is_f32 = dtype == DType::F32;
    match &node.op {
        Op::Const(_) | Op::Dims { .. } | Op::Iota(_) | Op::Fused | Op::Concat(_) => true,
        Op::CheckIndex { .. } | Op::Gather(_) | Op::DynamicSlice { .. } => true,
        Op::UpdateSlice(_, combine) | Op::DynamicUpdate { combine, .. } => {
            *combine == Combine::Replace || scalar::is_arithmetic(dtype)
        }
        Op::Host(op) => op.direct.is_some(),
        op if op.is_view() => true,
        op if op.is_elementwise() => scalar::can_express(graph, node),
        Op::Reduce(..) | Op::SumTo(_) | Op::CumSum(_) | Op::ScatterAdd(_) | Op::Scatter(_) => {
            scalar::is_arithmetic(dtype)
        }
        Op::ArgMax(_) => graph.ty(node.inputs[0]).dtype == DType::F32,
        Op::MatMul(_) | Op::Unfold { .. } | Op::Fold { .. } => is_f32,
        Op::Conv { .. } | Op::ConvInputGrad { .. } | Op::ConvWeightGrad { .. } => is_f32,
        Op::Composite(Composite::Attention(_) | Composite::AttentionGrad(_)) => {
            is_f32 && attention::heads_fit(graph, node)
        }
        Op::Composite(Composite::ProjectedLoss(form)) => is_f32 && form.is_plain(),
        &Op::Composite(
            Composite::QuantizedMatMul(format) | Composite::QuantizedMatMulGrad(format),
        ) => is_f32 && quantized::takes(format),
        Op::Composite(
            Composite::LiveMatMul | Composite::RoundedMatMul(_) | Composite::SparseAdam,
        ) => false,
        Op::Composite(_) => is_f32,
        _ => false,
    }
}

/// The layout in which `node` would like the weight that is its input at `position`.
pub(crate) fn preferred_order(
    graph: &Graph,
    node: &Node,
    position: usize,
) -> Option<LayoutProposal> {
    let ty = graph.ty(node.inputs[position]);
    match (&node.op, position) {
        (&Op::Conv { groups, .. } | &Op::ConvInputGrad { groups, .. }, 1) => {
            let order = window::conv::weight_order(&ty.shape, groups);
            Some(LayoutProposal { order, priority: CONV_PRIORITY })
        }
        (
            Op::Composite(Composite::QuantizedMatMul(_) | Composite::QuantizedMatMulGrad(_)),
            quantized::CODES,
        ) => Some(LayoutProposal { order: vec![0, 1], priority: CODES_PRIORITY }),
        // No wish, but it outranks a gather's, as for a tied embedding.
        (Op::MatMul(_) | Op::Composite(Composite::ProjectedLoss(_)), 0 | 1) => {
            Some(LayoutProposal { order: Vec::new(), priority: MATMUL_PRIORITY })
        }
        (&Op::Gather(axis), 0) => {
            Some(LayoutProposal { order: rows_first(ty.rank(), axis), priority: GATHER_PRIORITY })
        }
        _ => None,
    }
}

/// Adds the kernel `code` to the plan under `name`, unless it has no threads.
fn emit(binder: &mut Binder<'_>, name: &str, code: Code) {
    let launch = code.finish();
    if launch.blocks[0] > 0 {
        binder.push(KernelInfo::new(name, binder.node), Work::Launch(launch));
    }
}

/// The number of operations of a kernel that does `per_position` for each position of `sizes`.
fn count_flops(per_position: u64, sizes: &[usize]) -> u64 {
    let mut flops = per_position;
    for &size in sizes {
        flops = flops.saturating_mul(size as u64);
    }
    flops
}

/// Adds the work of the binder's current node, and returns where its outputs are.
fn lower_node(binder: &mut Binder<'_>) -> Result<Vec<View>> {
    let node = binder.node;
    if let Some(outputs) = binder.empty_outputs() {
        return Ok(outputs);
    }
    if let Op::Host(HostOp { name, collective: Some(collective), .. }) = &node.op {
        return Ok(lower_collective(binder, name, collective));
    }
    if runs_on_host(binder) {
        return Ok(lower_on_host(binder));
    }
    if let Some(view) = binder.lower_as_view(&node.op, &binder.inputs(), &binder.output_shape(0))? {
        return Ok(vec![view]);
    }
    if let Some(view) = window::epilogue::absorb(binder)? {
        return Ok(vec![view]);
    }

    let output = match &node.op {
        Op::Fused => return fusion::lower(binder, &node.regions[0]),
        op if op.is_elementwise() => return lower_as_group(binder),
        Op::SumTo(_) | Op::Reduce(Reduction::Sum, _) if reduce::sums_columns(binder) => {
            return lower_as_group(binder);
        }
        Op::Concat(axis) => concat(binder, *axis),
        Op::UpdateSlice(span, combine) => update_slice(binder, span, *combine)?,
        Op::Assert { .. } => checks::assert(binder),
        Op::CheckIndex { len, kind } => checks::check_index(binder, *len, *kind)?,
        Op::Gather(axis) => index::gather(binder, *axis),
        Op::ScatterAdd(axis) => scatter::scatter(binder, *axis, Reduction::Sum),
        Op::Scatter(reduction) => scatter::scatter(binder, 0, *reduction),
        Op::DynamicSlice { axes, .. } => index::dynamic_slice(binder, axes),
        Op::DynamicUpdate { axes, combine, .. } => index::dynamic_update(binder, axes, *combine),
        Op::SumTo(_) => reduce::reduce(binder, Reduction::Sum),
        Op::Reduce(reduction, _) => reduce::reduce(binder, *reduction),
        Op::ArgMax(axis) => reduce::arg_max(binder, *axis),
        Op::CumSum(axis) => reduce::cumulative_sum(binder, *axis),
        Op::Unfold { window, fill } => window::patches::lower_unfold(binder, window, fill.0)?,
        Op::Fold { window, .. } => window::patches::lower_fold(binder, window)?,
        Op::MatMul(_) => matmul::lower(binder)?,
        Op::Conv { window, groups }
        | Op::ConvInputGrad { window, groups, .. }
        | Op::ConvWeightGrad { window, groups } => window::conv::lower(binder, window, *groups)?,
        Op::Composite(composite) => return composites::lower(binder, composite),
        op => bail!(Internal, "{} has no lowering", op.name()),
    };
    Ok(vec![output])
}

/// Whether the current node is left to the interpreter.
fn runs_on_host(binder: &Binder<'_>) -> bool {
    let node = binder.node;
    // A result from an empty input, such as a sum of nothing, is too rare for each kernel to handle.
    let handles_empty_inputs = node.op.is_check()
        || matches!(
            node.op,
            Op::Concat(_) | Op::UpdateSlice(..) | Op::ScatterAdd(_) | Op::MatMul(_)
        );
    let has_empty_input = binder.inputs().iter().any(|view| view.count() == 0);
    matches!(node.op, Op::Host(_))
        || (has_empty_input && !handles_empty_inputs)
        || !has_kernel(binder.graph, node)
}

fn lower_on_host(binder: &mut Binder<'_>) -> Vec<View> {
    let node = binder.node;
    let DenseOperands { inputs, outputs } = binder.dense_operands();
    let info = KernelInfo::new(format!("cpu:{}", node.op.name()), node);
    let work = Work::OnHost { node: Box::new(node.clone()), inputs, outputs: outputs.clone() };
    binder.push(info, work);
    outputs
}

/// The outputs are the exchanged vector, and the token that orders the next collective.
fn lower_collective(binder: &mut Binder<'_>, name: &str, collective: &Collective) -> Vec<View> {
    let source = binder.dense_input(0);
    // The result never goes straight into state, because a collective goes ahead after a failed check.
    let target = binder.allocate(source.dtype, &binder.output_shape(0), &[0]);
    let token = binder.output(1);

    let info = KernelInfo::new(format!("nccl:{name}"), binder.node);
    let work = Work::Collective { collective: collective.clone(), source, target: target.clone() };
    binder.push(info, work);
    vec![target, token]
}

/// Lowers the current node as a fused group that holds nothing else.
fn lower_as_group(binder: &mut Binder<'_>) -> Result<Vec<View>> {
    let node = binder.node;
    let mut operands = binder.inputs();
    for (view, &input) in operands.iter_mut().zip(&node.inputs) {
        view.dtype = binder.graph.ty(input).dtype;
    }
    fusion::lower(binder, &group_of(&node.op, &operands)?)
}

/// Copies each input to its part of the output, and rounds or widens it on the way.
fn concat(binder: &mut Binder<'_>, axis: usize) -> View {
    if let Some(joined) = joined(&binder.inputs(), axis)
        && joined.dtype == narrow::output_type(binder, 0)
    {
        return joined;
    }
    let output = narrow::output_in(binder, 0, &leading_order(&binder.inputs()));
    binder.concat_into(axis, &output);
    output
}

/// All `parts` as one view, if they already follow each other along `axis`, as attention's gradients do.
fn joined(parts: &[View], axis: usize) -> Option<View> {
    let mut whole = parts.first()?.clone();
    whole.shape[axis] = parts.iter().map(|part| part.shape[axis]).sum();
    let mut start = 0;
    for part in parts {
        let len = part.shape[axis];
        let is_next = len > 0 && whole.sliced(axis, start, len, 1).coincides(part);
        if !is_next || part.dtype != whole.dtype || whole.strides[axis] <= 0 {
            return None;
        }
        start += len;
    }
    Some(whole)
}

/// Writes or adds the second input to a span of the first, in place where that is allowed.
fn update_slice(binder: &mut Binder<'_>, span: &Span, combine: Combine) -> Result<View> {
    let output = binder.output_holding(0, 0, &leading_order(&binder.inputs()));
    let part = output.span(span)?;
    let update = binder.input(1);
    match combine {
        Combine::Replace => binder.copy(&update, &part),
        Combine::Add if part.count() == 0 => {}
        Combine::Add => {
            let terms = [part.clone(), update];
            fusion::emit_formula(binder, "Add", &terms, &[part], &|_, terms| {
                Ok(vec![terms[0] + terms[1]])
            })?;
        }
    }
    Ok(output)
}
