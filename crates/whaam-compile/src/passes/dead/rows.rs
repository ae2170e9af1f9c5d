//! The pass `dead-rows`, which moves a slice up through whatever works position by position.
//!
//! A BERT classifier reads only the first token of its last layer. With this pass that layer's
//! queries, feed-forward network and norms are computed for that token alone:
//!
//! ```text
//! Slice(Relu(MatMul(x, w)))  ->  Relu(MatMul(Slice(x), w))
//! ```

use std::collections::HashMap;

use whaam_ir::{Builder, Graph, Node, Op, Result, Span, Val, ValueId};

use super::input_axes;
use crate::analysis::ValueTable;

/// What the readers of a value need of it.
#[derive(Clone, Copy, PartialEq)]
enum Demand {
    Nothing,
    /// All of them need this one slice.
    Part(Span),
    All,
}

impl Demand {
    fn add(&mut self, other: Self) {
        *self = if *self == Self::Nothing || *self == other { other } else { Self::All };
    }
}

/// How a node computes only a slice of its first output.
struct Narrowing {
    result: Span,
    /// The slice that it needs of each input, or `None` for all of it.
    inputs: Vec<Option<Span>>,
}

pub(crate) fn dead_rows(graph: Graph) -> Result<Graph> {
    let narrowings = find_narrowings(&graph);
    if narrowings.is_empty() {
        return Ok(graph);
    }

    let builder = Builder::default();
    let outputs = builder.replay(&graph, &builder.inputs_like(&graph), |node, inputs| {
        let sliced_input = |position: usize, span: Option<Span>| -> Val<'_> {
            // An input that was narrowed itself already is that slice.
            let is_narrowed = narrowings.contains_key(&node.inputs[position]);
            match span {
                Some(span) if !is_narrowed => inputs[position].slice(span),
                _ => inputs[position],
            }
        };

        if let Op::Slice(span) = node.op {
            return Ok(vec![sliced_input(0, Some(span))]);
        }
        let Some(narrowing) = narrowings.get(&node.outputs[0]) else {
            return Ok(builder.copy(node, inputs));
        };

        let mut op = node.op.clone();
        if let Op::Reshape(shape) | Op::Broadcast(shape) = &mut op {
            shape[narrowing.result.axis] = narrowing.result.len;
        }
        let mut operands = Vec::new();
        for (position, &span) in narrowing.inputs.iter().enumerate() {
            operands.push(sliced_input(position, span));
        }
        Ok(builder.node(op, &operands, Vec::new()))
    })?;
    builder.finish(&outputs)
}

/// The nodes that can compute just a slice, by their first output.
fn find_narrowings(graph: &Graph) -> HashMap<ValueId, Narrowing> {
    let mut narrowings = HashMap::new();
    let mut demands = ValueTable::new(graph, Demand::Nothing);
    demands.set_all(&graph.outputs, Demand::All);

    for node in graph.nodes().iter().rev() {
        if let Some(narrowing) = narrow(graph, node, &demands) {
            for (&input, span) in node.inputs.iter().zip(&narrowing.inputs) {
                demands[input].add(span.map_or(Demand::All, Demand::Part));
            }
            narrowings.insert(node.outputs[0], narrowing);
            continue;
        }

        let demand = match node.op {
            // A span that depends on data cannot move ahead of the measurement that it needs.
            Op::Slice(span) if node.measurements().is_empty() => Demand::Part(span),
            _ => Demand::All,
        };
        for &input in &node.inputs {
            demands[input].add(demand);
        }
    }
    narrowings
}

/// How `node` computes only what is demanded of it, or `None` if it runs whole.
fn narrow(graph: &Graph, node: &Node, demands: &ValueTable<Demand>) -> Option<Narrowing> {
    let Demand::Part(result) = demands[node.outputs[0]] else { return None };

    let other_outputs_are_read =
        node.outputs[1..].iter().any(|&output| demands[output] != Demand::Nothing);
    let is_whole_axis = result.len == graph.ty(node.outputs[0]).shape[result.axis];
    // A slice costs nothing as it is, and makes a demand of its own.
    if other_outputs_are_read || is_whole_axis || matches!(node.op, Op::Slice(_)) {
        return None;
    }

    let axes = input_axes(graph, node, result.axis)?;
    let inputs = axes.into_iter().map(|axis| axis.map(|axis| Span { axis, ..result })).collect();
    Some(Narrowing { result, inputs })
}
