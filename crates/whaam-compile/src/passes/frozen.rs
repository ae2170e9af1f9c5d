//! Computes once what depends only on weights that never change.

use std::collections::HashMap;

use whaam_ir::{
    Builder, Graph, Node, Op, Port, Program, Result, StateSlot, Tensor, ValueId, element_count,
};

use crate::is_cut;
use crate::sizes::{Sizes, dependents};

/// A result up to this size is kept even if it is larger than what it is made from.
const SMALL_BYTES: u64 = 64 << 10;

/// The values to compute: the last that depend on frozen state and on nothing that changes.
fn foldable(program: &Program) -> Vec<ValueId> {
    let (graph, sizes) = (&program.graph, Sizes::of(&program.graph));
    let frozen: Vec<_> =
        program.state.iter().filter(|slot| slot.is_frozen).map(|slot| slot.port.value).collect();
    let (on_frozen, mut is_fixed) = (dependents(graph, &frozen), vec![false; graph.value_count()]);
    frozen.iter().for_each(|value| is_fixed[value.index()] = true);
    let folds = |node: &Node, is_fixed: &[bool]| {
        let sources = sizes.total(node.inputs.iter().map(|&input| sizes.owner(input)));
        let is_bound = |dim: &mut whaam_ir::Dim| dim.known().is_some();
        node.inputs.iter().all(|input| is_fixed[input.index()])
            && !node.op.is_check()
            && !matches!(node.op, Op::IsTraining | Op::Host(_))
            && !is_cut(graph, node)
            && node.regions.is_empty()
            && node.op.clone().dims_mut().into_iter().all(is_bound)
            && node
                .outputs
                .iter()
                .all(|&output| element_count(&graph.ty(output).shape).size().is_some())
            && (node.op.is_view()
                || sizes.total(node.outputs.iter().copied()) <= sources.max(SMALL_BYTES))
    };
    let mut read = graph.outputs.clone();
    for node in graph.nodes() {
        match folds(node, &is_fixed) {
            true => node.outputs.iter().for_each(|output| is_fixed[output.index()] = true),
            false => read.extend(&node.inputs),
        }
    }
    // Views cost nothing, and a copy of one would keep a weight twice.
    let mut values: Vec<_> = read.into_iter().map(|value| sizes.owner(value)).collect();
    values.retain(|&value| {
        is_fixed[value.index()] && on_frozen[value.index()] && graph.producer(value).is_some()
    });
    values.sort();
    values.dedup();
    values
}

/// Turns those values into frozen state. `evaluate` runs a graph on tensors for its inputs.
pub fn fold_frozen(
    program: Program,
    evaluate: impl FnOnce(Graph, &[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<Program> {
    if !program.state.iter().any(|slot| slot.is_frozen) {
        return Ok(program);
    }
    let mut program = program.rewritten(Ok)?;
    let values = foldable(&program);
    if values.is_empty() {
        return Ok(program);
    }
    let frozen = program.state.iter().filter(|slot| slot.is_frozen);
    let (ports, tensors): (Vec<_>, Vec<_>) =
        frozen.filter_map(|slot| Some((slot.port.value, slot.initial.clone()?))).unzip();
    let mut recipe = program.graph.clone();
    recipe.inputs = ports;
    let results = evaluate(recipe.sliced(&values), &tensors)?;

    let b = Builder::extending(std::mem::take(&mut program.graph));
    let mut replacements = HashMap::new();
    for (value, tensor) in values.into_iter().zip(results) {
        let port = Port { name: String::new(), ty: tensor.ty(), value: b.input(tensor.ty()).id };
        replacements.insert(value, b.graph().inputs.len() - 1);
        program.state.push(StateSlot {
            port,
            initial: Some(tensor),
            layout_of: None,
            is_frozen: true,
        });
    }
    let outputs: Vec<_> = b.graph().outputs.iter().map(|&output| b.val(output)).collect();
    let graph = b.finish(&outputs)?;
    let inputs = b.inputs_like(&graph);
    let outputs = b.replay(&graph, &inputs, |node, operands| {
        let results = node.outputs.iter().zip(b.copy(node, operands));
        Ok(results
            .map(|(old, new)| replacements.get(old).map_or(new, |&input| inputs[input]))
            .collect())
    })?;
    let folded = b.finish(&outputs)?;
    Ok(Program { graph, ..program }.with_graph(folded.sliced(&folded.outputs)))
}
