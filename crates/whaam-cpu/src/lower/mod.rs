//! Turns each node of a schedule into views and kernels.
//!
//! The shared binder walks over the nodes and decides where values live. For each node it calls
//! `lower_node`, which hands over to the file for that family of ops. There, a function asks the
//! binder for the inputs in the layout that its kernel needs, and for memory for the outputs. It then
//! emits a closure that holds their slots, and returns the outputs' views. `composites::softmax` is a
//! short example.

mod adam;
mod attention;
mod blockwise;
mod checks;
mod composites;
mod conv;
mod dynamic_slice;
mod elementwise;
mod emit;
mod epilogue;
mod gather;
mod host;
mod matmul;
pub(crate) mod narrow;
pub(crate) mod prepacked;
mod projected_loss;
mod recurrent;
mod reduce;
mod rounded;
mod sequential;

use std::collections::HashMap;

use whaam_compile::bind::{Lowering, View, rows_first};
use whaam_compile::{Layout, LayoutProposal, Schedule};
use whaam_ir::{Combine, Composite, DType, Graph, HostOp, Node, Op, Reduction, Result, bail};
use whaam_kernels::Isa;
use whaam_kernels::conv::Direction;
use whaam_kernels::gemm::Prepacked;

use self::epilogue::OpenMatMul;
use crate::machine::Machine;
use crate::plan::Kernel;
use crate::tiled::Routine;
use crate::view::InMemory;

// Where ops disagree about the layout of a weight, the highest priority wins.
/// Training keeps a quantised weight as the file has it, so that the model to export shares its memory.
const SHARES_LAYOUT: i32 = 2;
/// The kernel would have to copy the weight in each run.
const NEEDS_LAYOUT: i32 = 1;
/// A matmul reads any layout, and would rather that the weight were not moved.
const KEEPS_LAYOUT: i32 = 0;
/// A gather is faster on whole rows, but costs less than a matmul on the same table.
const LIKES_LAYOUT: i32 = -1;

pub(crate) type Binder<'s> = whaam_compile::bind::Binder<'s, CpuLowering>;

/// What the CPU adds to the shared binder.
pub(crate) struct CpuLowering {
    isa: Isa,
    threads: usize,
    /// The last kernel, if it is a matmul whose epilogue can still take further nodes.
    open_matmul: Option<OpenMatMul>,
    /// The sizes of each packed weight, by its buffer. The views of such a buffer describe the weight
    /// that it stands for, and not its bytes.
    packed_weights: HashMap<usize, Prepacked>,
}

impl CpuLowering {
    /// Prepares to lower `schedule`, whose state is stored in `layouts`.
    pub fn new(schedule: &Schedule, layouts: &[Layout], machine: &Machine) -> Result<Self> {
        let graph = &schedule.graph;
        let mut packed_weights = HashMap::new();
        // An input's buffer has the same number as the input.
        for (buffer, layout) in (schedule.feed_count..graph.inputs.len()).zip(layouts) {
            if layout.is_packed {
                let shape = graph.ty(graph.inputs[buffer]).sizes()?;
                packed_weights.insert(buffer, prepacked::matrix(&shape, &layout.order));
            }
        }
        Ok(Self { isa: machine.isa, threads: machine.threads, open_matmul: None, packed_weights })
    }
}

impl Lowering for CpuLowering {
    type Kernel = Kernel;

    fn copy(&mut self, source: &View, target: &View) -> Kernel {
        // The copy becomes the last kernel.
        self.open_matmul = None;
        // The target is written in the order of its memory.
        let order = target.order();
        let source_walk = source.permuted(&order).walk();
        let target_walk = target.permuted(&order).walk();
        let element_size = source.dtype.size();
        let source = source.whole_buffer();
        let target = target.whole_buffer();
        Box::new(move |frame, workers| {
            let source = frame.read(source);
            source_walk.copy(workers, element_size, source, &target_walk, frame.write(target));
            Ok(())
        })
    }

    fn lower(binder: &mut Binder<'_>) -> Result<Vec<View>> {
        lower_node(binder)
    }

    fn substitute(binder: &mut Binder<'_>, position: usize) -> Option<View> {
        prepacked::unpack_if_needed(binder, position)
            .or_else(|| narrow::widen_if_needed(binder, position))
    }
}

/// Whether the back end has a kernel for `node`, or needs none. Any other node is decomposed if it can
/// be, and else runs in the reference interpreter.
pub(crate) fn has_kernel(graph: &Graph, node: &Node) -> bool {
    let is_f32 = graph.ty(node.outputs[0]).dtype == DType::F32;
    match &node.op {
        Op::Const(_) | Op::Dims { .. } | Op::Iota(_) | Op::Fused => true,
        Op::Host(op) => op.direct.is_some(),
        // These only move bytes, so they take any type.
        Op::Concat(_)
        | Op::UpdateSlice(_, Combine::Replace)
        | Op::Gather(_)
        | Op::DynamicSlice { .. }
        | Op::DynamicUpdate { combine: Combine::Replace, .. } => true,
        Op::CheckIndex { .. } => true,
        op if op.is_view() => true,
        op if op.is_elementwise() => Routine::for_node(graph, node).is_some(),
        Op::UpdateSlice(..) | Op::DynamicUpdate { .. } | Op::MatMul(_) => is_f32,
        op if sequential::handles(op) => {
            matches!(graph.ty(node.inputs[0]).dtype, DType::F32 | DType::I64)
        }
        Op::Conv { window, .. }
        | Op::ConvInputGrad { window, .. }
        | Op::ConvWeightGrad { window, .. }
        | Op::Composite(Composite::MaxPool(window) | Composite::MaxPoolGrad { window, .. }) => {
            is_f32 && matches!(window.len(), 1 | 2)
        }
        Op::Composite(Composite::Attention(_) | Composite::AttentionGrad(_)) => {
            is_f32 && attention::heads_fit(graph, node)
        }
        Op::Composite(Composite::LogSoftmax) => false,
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
    let rank = graph.ty(node.inputs[position]).rank();
    let proposal = match (&node.op, position) {
        (Op::Conv { .. } | Op::ConvInputGrad { .. }, 1) => {
            LayoutProposal { order: conv::weight_order(rank), priority: NEEDS_LAYOUT }
        }
        (Op::Composite(Composite::QuantizedMatMulGrad(_)), 1..) => {
            LayoutProposal { order: Vec::new(), priority: SHARES_LAYOUT }
        }
        (Op::Composite(Composite::QuantizedMatMul(_)), 1..) => {
            LayoutProposal { order: matmul::COLUMNS_LAST.into(), priority: NEEDS_LAYOUT }
        }
        (Op::Composite(Composite::RoundedMatMul(_)), 1..) => {
            LayoutProposal { order: rounded::tile_order(rank), priority: NEEDS_LAYOUT }
        }
        (Op::MatMul(_) | Op::Composite(Composite::LiveMatMul), 0 | 1) => {
            LayoutProposal { order: Vec::new(), priority: KEEPS_LAYOUT }
        }
        (&Op::Gather(axis), 0) => {
            LayoutProposal { order: rows_first(rank, axis), priority: LIKES_LAYOUT }
        }
        _ => return None,
    };
    if has_kernel(graph, node) { Some(proposal) } else { None }
}

/// Adds the kernels of the binder's current node, and returns where its outputs are.
fn lower_node(binder: &mut Binder<'_>) -> Result<Vec<View>> {
    let node = binder.node;
    if let Some(outputs) = binder.empty_outputs() {
        return Ok(outputs);
    }
    if let Op::Host(op @ HostOp { direct: Some(_), .. }) = &node.op {
        return Ok(host::call_directly(binder, op));
    }
    if needs_interpreter(binder) {
        return Ok(host::interpret(binder));
    }
    if let Some(view) = binder.lower_as_view(&node.op, &binder.inputs(), &binder.output_shape(0))? {
        return Ok(vec![view]);
    }

    let is_f32 =
        node.inputs.first().is_some_and(|&input| binder.graph.ty(input).dtype == DType::F32);
    let output = match &node.op {
        Op::Fused => elementwise::lower_group(binder, &node.regions[0])?,
        op if op.is_elementwise() => elementwise::lower_single(binder)?,
        Op::Assert { diverged, message } => {
            checks::assert(binder, Op::assertion_failure(*diverged, message))
        }
        Op::CheckIndex { len, kind } => checks::check_index(binder, len.bound()?, *kind),

        Op::Concat(axis) => binder.concat(*axis),
        Op::UpdateSlice(span, combine) => elementwise::update_slice(binder, span, *combine)?,
        Op::DynamicSlice { axes, .. } => dynamic_slice::slice(binder, axes),
        Op::DynamicUpdate { axes, combine, .. } => dynamic_slice::update(binder, axes, *combine),
        Op::Gather(axis) => gather::gather(binder, *axis),

        // These have faster kernels for floats than the sequential ones below.
        Op::ScatterAdd(axis) if is_f32 => gather::scatter_add(binder, *axis),
        Op::SumTo(_) if is_f32 => reduce::reduce(binder, Reduction::Sum),
        Op::Reduce(reduction, _) if is_f32 && *reduction != Reduction::Product => {
            reduce::reduce(binder, *reduction)
        }
        Op::ArgMax(axis) if is_f32 => reduce::arg_max(binder, *axis),
        op if sequential::handles(op) => sequential::lower(binder),

        Op::MatMul(_) | Op::Composite(Composite::LiveMatMul) => matmul::matmul(binder),
        Op::Composite(Composite::QuantizedMatMul(format)) => matmul::quantized(binder, *format),
        Op::Composite(Composite::RoundedMatMul(form)) => rounded::matmul(binder, *form),
        Op::Composite(Composite::QuantizedMatMulGrad(format)) => {
            blockwise::input_gradient(binder, *format)
        }
        Op::Conv { window, groups } => conv::conv(binder, window, *groups, Direction::Forward)?,
        Op::ConvInputGrad { window, groups, .. } => {
            conv::conv(binder, window, *groups, Direction::InputGrad)?
        }
        Op::ConvWeightGrad { window, groups } => {
            conv::conv(binder, window, *groups, Direction::WeightGrad)?
        }
        Op::Composite(composite) => return composites::lower(binder, composite),
        op => bail!(Internal, "{} has no lowering", op.name()),
    };
    Ok(vec![output])
}

/// Whether the current node is left to the reference interpreter.
fn needs_interpreter(binder: &Binder<'_>) -> bool {
    let node = binder.node;
    if !has_kernel(binder.graph, node) {
        return true;
    }
    // A result from an empty input, such as a sum of nothing, is too rare for each kernel to handle.
    let handles_empty_inputs = node.op.is_check()
        || matches!(
            node.op,
            Op::Concat(_) | Op::UpdateSlice(..) | Op::ScatterAdd(_) | Op::MatMul(_) | Op::Fused
        );
    !handles_empty_inputs && has_empty_input(binder)
}

fn has_empty_input(binder: &Binder<'_>) -> bool {
    binder.inputs().iter().any(|view| view.count() == 0)
}
