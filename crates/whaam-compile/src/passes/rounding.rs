//! The pass `round-activations`, which has 4-bit matmuls work in integers where their file allows it.
//!
//! The kernel for that reads a weight in tiles. A tiled layout is an order of more axes than the
//! weight has, so the weight's bytes get a new slot of state with those axes.

use whaam_ir::{Builder, Composite, DType, Dim, Graph, Node, Op, Program, Result, Rounded, Tensor};

use super::duplicates::merge_duplicates;
use super::frozen::replace_by_state;
use crate::KernelSet;
use crate::analysis::ValueTable;

/// Replaces each quantised matmul that may round its input, and whose weight never changes.
pub fn round_activations(program: Program, kernels: &dyn KernelSet) -> Result<Program> {
    let Some(tile_width) = kernels.rounded_tile_width() else { return Ok(program) };
    if !program.graph.nodes().iter().any(may_round) {
        return Ok(program);
    }
    let program = program.rewritten(Ok)?;
    let graph = &program.graph;
    let frozen = frozen_sources(&program);
    let builder = Builder::default();
    let outputs = builder.replay(graph, &builder.inputs_like(graph), |node, operands| {
        let Some(form) = rounded_form(graph, &frozen, node, tile_width) else {
            return Ok(builder.copy(node, operands));
        };
        let &[x, codes, scales, zero_points] = operands else {
            return Ok(builder.copy(node, operands));
        };
        let width = Dim::from(tile_width);
        let tiles = codes.dim(0).floor_div(width);
        let word = Dim::from(Rounded::WORD_BYTES);
        let codes = codes.reshape(&[tiles, width, codes.dim(1).floor_div(word), word]);
        let per_block = [tiles, width, scales.dim(1)];
        let operands = [x, codes, scales.reshape(&per_block), zero_points.reshape(&per_block)];
        Ok(vec![builder.op(Composite::RoundedMatMul(form), &operands)])
    })?;
    // A weight that several matmuls share must get only one slot.
    let rewritten = merge_duplicates(&builder.finish(&outputs)?)?;
    with_slots_for_tiles(program.with_graph(rewritten))
}

fn may_round(node: &Node) -> bool {
    matches!(node.op, Op::Composite(Composite::QuantizedMatMul(format)) if format.may_round)
}

/// What `node` can become, if it is a matmul of whole blocks and tiles that may round.
fn rounded_form(
    graph: &Graph,
    frozen: &FrozenSources<'_>,
    node: &Node,
    tile_width: usize,
) -> Option<Rounded> {
    let Op::Composite(Composite::QuantizedMatMul(format)) = node.op else { return None };
    let block = format.block?;
    let x = graph.ty(node.inputs[0]);
    let codes = graph.ty(node.inputs[1]);
    let fits = format.may_round
        && format.bits == 4
        && x.dtype == DType::F32
        && codes.dtype == DType::U8
        && block.is_multiple_of(Rounded::GROUP)
        && x.shape.last()?.size()?.is_multiple_of(block)
        && codes.shape[0].size()?.is_multiple_of(tile_width)
        && frozen[node.inputs[1]].is_some();
    fits.then_some(Rounded { block })
}

/// Gives each tiled operand that is frozen state in another shape a slot, which shares its bytes.
fn with_slots_for_tiles(program: Program) -> Result<Program> {
    let graph = &program.graph;
    let mut frozen = frozen_sources(&program);
    let mut values = Vec::new();
    let mut tensors = Vec::new();
    for node in graph.nodes() {
        if !matches!(node.op, Op::Composite(Composite::RoundedMatMul(_))) {
            continue;
        }
        for &value in &node.inputs[1..] {
            // Taken, so that a value with several readers is listed once.
            if let Some(tensor) = frozen[value].take() {
                values.push(value);
                tensors.push(tensor.clone().reshaped(&graph.ty(value).sizes()?)?);
            }
        }
    }
    replace_by_state(program, &values, tensors)
}

/// For each value, the frozen state that it is but for its shape.
type FrozenSources<'p> = ValueTable<Option<&'p Tensor>>;

fn frozen_sources(program: &Program) -> FrozenSources<'_> {
    let mut sources = ValueTable::new(&program.graph, None);
    for slot in program.state.iter().filter(|slot| slot.is_frozen) {
        sources[slot.port.value] = slot.initial.as_ref();
    }
    for node in program.graph.nodes() {
        if matches!(node.op, Op::Reshape(_)) {
            sources[node.outputs[0]] = sources[node.inputs[0]];
        }
    }
    sources
}
