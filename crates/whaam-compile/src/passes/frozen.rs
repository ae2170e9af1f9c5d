//! The pass `fold-frozen`, which computes once what depends only on weights that never change.
//!
//! A frozen batch norm's `scale / sqrt(variance + epsilon)` is an example. Each such value is
//! computed when the program is loaded, and becomes a new slot of frozen state. Weights are state
//! and not constants, so `fold-constants` cannot do this.

use std::collections::HashMap;

use whaam_ir::{
    Builder, Graph, Node, Op, Port, Program, Result, StateSlot, Tensor, ValueId, element_count,
};

use crate::analysis::{MemoryEstimate, ValueTable, dependents};
use crate::is_cut;

/// A result up to this size is kept even if it is larger than what it is made from.
const SMALL_BYTES: u64 = 64 << 10;

/// Runs a graph on tensors for its inputs.
type Evaluate<'a> = dyn Fn(Graph, &[Tensor]) -> Result<Vec<Tensor>> + 'a;

/// Turns what follows from frozen state into more frozen state, which `evaluate` computes.
pub fn fold_frozen(program: Program, evaluate: &Evaluate<'_>) -> Result<Program> {
    if !program.state.iter().any(|slot| slot.is_frozen) {
        return Ok(program);
    }
    // This leaves only what the entries need, with their results as the graph's outputs.
    let program = program.rewritten(Ok)?;
    let values = foldable_values(&program);
    if values.is_empty() {
        return Ok(program);
    }

    let mut recipe = program.graph.clone();
    recipe.inputs.clear();
    let mut weights = Vec::new();
    for slot in program.state.iter().filter(|slot| slot.is_frozen) {
        if let Some(tensor) = &slot.initial {
            recipe.inputs.push(slot.port.value);
            weights.push(tensor.clone());
        }
    }
    let tensors = evaluate(recipe.sliced(&values), &weights)?;
    replace_by_state(program, &values, tensors)
}

/// The values to compute: those that depend on frozen state and on nothing that changes, and that
/// the rest of the graph reads.
fn foldable_values(program: &Program) -> Vec<ValueId> {
    let graph = &program.graph;
    let memory = MemoryEstimate::of(graph);
    let frozen_slots = program.state.iter().filter(|slot| slot.is_frozen);
    let frozen: Vec<_> = frozen_slots.map(|slot| slot.port.value).collect();

    let mut never_changes = ValueTable::new(graph, false);
    never_changes.set_all(&frozen, true);
    let mut read_in_each_run = graph.outputs.clone();
    for node in graph.nodes() {
        if node.inputs.iter().all(|&input| never_changes[input])
            && can_run_at_load_time(graph, node)
            && is_worth_storing(&memory, node)
        {
            never_changes.set_all(&node.outputs, true);
        } else {
            read_in_each_run.extend(&node.inputs);
        }
    }

    // Views cost nothing, and a copy of one would keep a weight twice.
    let mut values: Vec<_> = read_in_each_run.iter().map(|&value| memory.owner(value)).collect();
    let depends_on_frozen = dependents(graph, &frozen);
    values.retain(|&value| {
        never_changes[value] && depends_on_frozen[value] && graph.producer(value).is_some()
    });
    values.sort();
    values.dedup();
    values
}

/// Whether the node needs nothing from a run: no input's size, no mode, and no chance to fail.
fn can_run_at_load_time(graph: &Graph, node: &Node) -> bool {
    let has_known_size =
        |&output: &ValueId| element_count(&graph.ty(output).shape).size().is_some();
    !node.op.is_check()
        && !matches!(node.op, Op::IsTraining | Op::Host(_))
        && !is_cut(graph, node)
        && node.regions.is_empty()
        && node.dims().iter().all(|dim| dim.known().is_some())
        && node.outputs.iter().all(has_known_size)
}

/// Whether the node's results take no more memory than its inputs. This keeps int8 weights from
/// being stored as floats, for example.
fn is_worth_storing(memory: &MemoryEstimate, node: &Node) -> bool {
    let input_bytes = memory.total_bytes(node.inputs.iter().map(|&input| memory.owner(input)));
    let output_bytes = memory.total_bytes(node.outputs.iter().copied());
    node.op.is_view() || output_bytes <= input_bytes.max(SMALL_BYTES)
}

/// Adds a slot of frozen state for each of `tensors`, which stands in for its entry of `values`.
pub(super) fn replace_by_state(
    mut program: Program,
    values: &[ValueId],
    tensors: Vec<Tensor>,
) -> Result<Program> {
    // First the graph gets its new inputs. Extending it keeps the ids that the program refers to.
    let builder = Builder::extending(std::mem::take(&mut program.graph));
    let mut input_positions = HashMap::new();
    for (&value, tensor) in values.iter().zip(tensors) {
        input_positions.insert(value, builder.graph().inputs.len());
        let input = builder.input(tensor.ty());
        let port = Port { name: String::new(), ty: tensor.ty(), value: input.id };
        let slot = StateSlot { port, initial: Some(tensor), layout_of: None, is_frozen: true };
        program.state.push(slot);
    }
    let outputs: Vec<_> = builder.graph().outputs.iter().map(|&id| builder.val(id)).collect();
    program.graph = builder.finish(&outputs)?;

    // Then the readers of the folded values are pointed at those inputs.
    let builder = Builder::default();
    let new_inputs = builder.inputs_like(&program.graph);
    let outputs = builder.replay(&program.graph, &new_inputs, |node, operands| {
        let mut results = builder.copy(node, operands);
        for (result, output) in results.iter_mut().zip(&node.outputs) {
            if let Some(&position) = input_positions.get(output) {
                *result = new_inputs[position];
            }
        }
        Ok(results)
    })?;
    let folded = builder.finish(&outputs)?;
    Ok(program.with_graph(folded.sliced(&folded.outputs)))
}
