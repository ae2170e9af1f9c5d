//! Moves slices up through whatever works position by position, so that a classifier's last layer
//! computes only the token that it reads.

use std::collections::HashMap;

use whaam_ir::{Builder, Graph, Node, Op, Result, Span, Val, ValueId};

use super::follow;

#[derive(Clone, Copy, PartialEq)]
enum Demand {
    Nothing,
    Part(Span),
    All,
}

/// What a node that computes only a part needs of each input, or `None` if it runs whole.
fn needs(graph: &Graph, node: &Node, demands: &[Demand]) -> Option<Vec<Option<Span>>> {
    let Demand::Part(span) = demands[node.outputs[0].index()] else { return None };
    let reads_others =
        node.outputs[1..].iter().any(|output| demands[output.index()] != Demand::Nothing);
    // A broadcast or a slice costs nothing as it is.
    let gains = !reads_others
        && !matches!(node.op, Op::Slice(_))
        && span.len != graph.ty(node.outputs[0]).shape[span.axis];
    let axes = follow(graph, node, span.axis).filter(|_| gains)?;
    Some(axes.into_iter().map(|axis| Some(Span { axis: axis?, ..span })).collect())
}

pub(crate) fn dead_rows(graph: Graph) -> Result<Graph> {
    let mut demands = vec![Demand::Nothing; graph.value_count()];
    graph.outputs.iter().for_each(|output| demands[output.index()] = Demand::All);
    let mut parts = HashMap::<ValueId, _>::new();
    for node in graph.nodes().iter().rev() {
        let spans = needs(&graph, node, &demands);
        for (position, input) in node.inputs.iter().enumerate() {
            let wanted = match (&node.op, &spans) {
                // A span cannot move ahead of the measurement that it needs.
                (&Op::Slice(span), _) if node.measurements().is_empty() => Demand::Part(span),
                (_, Some(spans)) => spans[position].map_or(Demand::All, Demand::Part),
                _ => Demand::All,
            };
            let demand = &mut demands[input.index()];
            *demand = if [Demand::Nothing, wanted].contains(demand) { wanted } else { Demand::All };
        }
        parts.extend(spans.map(|spans| (node.outputs[0], spans)));
    }
    if parts.is_empty() {
        return Ok(graph);
    }
    let b = Builder::default();
    let outputs = b.replay(&graph, &b.inputs_like(&graph), |node, inputs| {
        let part_of = |position: usize, span: Option<Span>| -> Val<'_> {
            let span = span.filter(|_| !parts.contains_key(&node.inputs[position]));
            span.map_or(inputs[position], |span| inputs[position].slice(span))
        };
        Ok(match (node.op.clone(), parts.get(&node.outputs[0]), demands[node.outputs[0].index()]) {
            (Op::Slice(span), ..) => vec![part_of(0, Some(span))],
            (mut op, Some(spans), Demand::Part(span)) => {
                if let Op::Reshape(shape) | Op::Broadcast(shape) = &mut op {
                    shape[span.axis] = span.len;
                }
                let inputs: Vec<_> =
                    spans.iter().enumerate().map(|(at, &span)| part_of(at, span)).collect();
                b.node(op, &inputs, Vec::new())
            }
            _ => b.copy(node, inputs),
        })
    })?;
    b.finish(&outputs)
}
