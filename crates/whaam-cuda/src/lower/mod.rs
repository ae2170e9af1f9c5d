//! Turns each node into views, kernels and library calls.

mod attention;
mod composites;
mod conv;
mod group;
mod index;
mod product;
mod recurrent;
mod reduce;
mod window;

use whaam_compile::bind::{Lowering, View, channels_last, group_of, leading_order, rows_first};
use whaam_compile::{KernelInfo, LayoutProposal};
use whaam_ir::{Combine, Composite, DType, Graph, HostOp, Node, Op, Reduction, Result, bail};

use crate::Arithmetic;
use crate::code::{Code, as_bits, scalar};
use crate::work::Work;

pub(crate) type Binder<'s> = whaam_compile::bind::Binder<'s, Cuda>;

pub(crate) struct Cuda {
    pub arithmetic: Arithmetic,
    /// The nodes that may fail on the device, by the numbers that they report.
    pub checks: Vec<Node>,
}

impl Lowering for Cuda {
    type Kernel = Work;
    /// What the driver's own allocations have, and cuBLASLt's fastest kernels expect.
    const ALIGNMENT: usize = 256;

    fn copy(&mut self, source: &View, target: &View) -> Work {
        let source = [as_bits(source)];
        Work::Launch(
            group::map(&[as_bits(target)], &source, |code, at| vec![code.element(&source[0], at)])
                .finish(),
        )
    }

    fn lower(b: &mut Binder<'_>) -> Result<Vec<View>> {
        lower(b)
    }
}

fn emit(b: &mut Binder<'_>, name: &str, code: Code) {
    let launch = code.finish();
    if launch.blocks[0] > 0 {
        b.push(KernelInfo::new(name, b.node), Work::Launch(launch));
    }
}

/// Whether [`lower`] keeps `node` on the device, or it is a host op that cannot fail.
pub(crate) fn has_kernel(graph: &Graph, node: &Node) -> bool {
    let result = graph.ty(node.outputs[0]).dtype;
    let is_f32 = result == DType::F32;
    match &node.op {
        Op::Const(_) | Op::Dims { .. } | Op::Iota(_) | Op::Fused | Op::Concat(_) => true,
        Op::CheckIndex { .. } | Op::Gather(_) | Op::DynamicSlice { .. } => true,
        Op::UpdateSlice(_, combine) | Op::DynamicUpdate { combine, .. } => {
            *combine == Combine::Replace || scalar::is_arithmetic(result)
        }
        Op::Host(op) => op.direct.is_some(),
        op if op.is_view() => true,
        op if op.is_elementwise() => scalar::can_express(graph, node),
        Op::Reduce(..) | Op::SumTo(_) | Op::CumSum(_) | Op::ScatterAdd(_) | Op::Scatter(_) => {
            scalar::is_arithmetic(result)
        }
        Op::ArgMax(_) => graph.ty(node.inputs[0]).dtype == DType::F32,
        Op::MatMul(_) | Op::Unfold { .. } | Op::Fold { .. } => is_f32,
        Op::Conv { .. } | Op::ConvInputGrad { .. } | Op::ConvWeightGrad { .. } => is_f32,
        Op::Composite(Composite::Attention(_) | Composite::AttentionGrad(_)) => {
            let width = |position: usize| graph.ty(node.inputs[position]).shape[3].size();
            is_f32
                && [0, 2]
                    .into_iter()
                    .all(|at| width(at).is_some_and(|width| width <= attention::WIDEST))
        }
        Op::Composite(Composite::QuantizedMatMul(_) | Composite::SparseAdam) => false,
        Op::Composite(_) => is_f32,
        _ => false,
    }
}

/// A convolution needs its layout. A product reads either, and a gather would like whole rows.
pub(crate) fn preferred_order(
    graph: &Graph,
    node: &Node,
    position: usize,
) -> Option<LayoutProposal> {
    let ty = graph.ty(node.inputs[position]);
    let (order, priority) = match (&node.op, position) {
        (&Op::Conv { groups, .. } | &Op::ConvInputGrad { groups, .. }, 1) => {
            match conv::is_depthwise(&ty.shape, groups) {
                true => (window::depthwise_order(ty.rank()), 1),
                false => (channels_last(ty.rank()), 1),
            }
        }
        (Op::MatMul(_) | Op::Composite(Composite::LiveMatMul), 0 | 1) => (Vec::new(), 0),
        (&Op::Gather(axis), 0) => (rows_first(ty.rank(), axis), -1),
        _ => return None,
    };
    Some(LayoutProposal { order, priority })
}

fn lower(b: &mut Binder<'_>) -> Result<Vec<View>> {
    let node = b.node;
    if let Some(outputs) = b.empty_outputs() {
        return Ok(outputs);
    }
    // A result from no elements at all is rare enough to be left to the CPU.
    let takes_empty = node.op.is_check()
        || matches!(
            node.op,
            Op::Concat(_) | Op::UpdateSlice(..) | Op::ScatterAdd(_) | Op::MatMul(_)
        );
    let lacks_elements = !takes_empty && b.inputs().iter().any(|view| view.count() == 0);
    if let Op::Host(HostOp { name, collective: Some(collective), .. }) = &node.op {
        // Never state, since a collective goes ahead after a failed check.
        let source = b.dense_input(0);
        let outputs = vec![b.allocate(source.dtype, &b.output_shape(0), &[0]), b.output(1)];
        b.push(
            KernelInfo::new(format!("nccl:{name}"), node),
            Work::Collective(collective.clone(), [source, outputs[0].clone()]),
        );
        return Ok(outputs);
    } else if matches!(node.op, Op::Host(_)) || lacks_elements || !has_kernel(b.graph, node) {
        let whaam_compile::bind::DenseOperands { inputs, outputs } = b.dense_operands();
        b.push(
            KernelInfo::new(format!("cpu:{}", node.op.name()), node),
            Work::OnHost(node.clone().into(), [inputs, outputs.clone()]),
        );
        return Ok(outputs);
    } else if let Some(output) = b.lower_as_view(&node.op, &b.inputs(), &b.output_shape(0))? {
        return Ok(vec![output]);
    }
    Ok(vec![match &node.op {
        Op::Fused => group::fused(b, &node.regions[0])?,
        op if op.is_elementwise() => group::fused(b, &group_of(op, &b.inputs())?)?,
        Op::Concat(axis) => b.concat(*axis),
        Op::UpdateSlice(span, combine) => {
            let output = b.output_holding(0, 0, &leading_order(&b.inputs()));
            let terms = [output.span(span)?, b.input(1)];
            match combine {
                Combine::Replace => b.copy(&terms[1], &terms[0]),
                Combine::Add if terms[0].count() == 0 => {}
                Combine::Add => {
                    group::compute(b, "Add", [&terms, &terms[..1]], |_, x| Ok(vec![x[0] + x[1]]))?
                }
            }
            output
        }
        Op::Assert { .. } if b.input(1).count() == 0 => b.input(0),
        Op::Assert { .. } => index::assert(b),
        Op::CheckIndex { .. } if b.input(0).count() == 0 => b.output(0),
        Op::CheckIndex { len, kind } => index::check_index(b, len.bound()?, *kind),
        Op::Gather(axis) => index::gather(b, *axis),
        Op::ScatterAdd(axis) => index::scatter(b, *axis, Reduction::Sum),
        Op::Scatter(reduction) => index::scatter(b, 0, *reduction),
        Op::DynamicSlice { axes, .. } => index::dynamic_slice(b, axes),
        Op::DynamicUpdate { axes, combine, .. } => index::dynamic_update(b, axes, *combine),
        Op::SumTo(_) => reduce::reduce(b, Reduction::Sum),
        Op::Reduce(reduction, _) => reduce::reduce(b, *reduction),
        Op::ArgMax(axis) => reduce::arg_max(b, *axis),
        Op::CumSum(axis) => reduce::cumulative_sum(b, *axis),
        Op::Unfold { window, fill } => {
            let output = b.output_in(0, &channels_last(window.len() + 3));
            let patches = window::with_taps_apart(b, &output, window);
            window::unfold(b, (window, fill.0), &b.input(0), &patches).map(|()| output)?
        }
        Op::Fold { window, .. } => {
            let output = b.output_in(0, &channels_last(window.len() + 2));
            let patches = window::with_taps_apart(b, &b.input(0), window);
            window::fold(b, window, &patches, None, &output).map(|()| output)?
        }
        Op::MatMul(_) | Op::Composite(Composite::LiveMatMul) => product::matmul(b)?,
        Op::Conv { window, groups }
        | Op::ConvInputGrad { window, groups, .. }
        | Op::ConvWeightGrad { window, groups } => conv::lower(b, window, *groups)?,
        Op::Composite(composite) => return composites::lower(b, composite),
        op => bail!(Internal, "{} has no lowering", op.name()),
    }])
}
