//! Finds all that keeps a model from running, and where its gradients stop.

use std::collections::{BTreeSet, HashSet};

use whaam_ir::{ErrorKind, Graph, Node, Op, Result, Unary};

use crate::import::functions::Functions;
use crate::import::import_or_list;
use crate::proto::{all_nodes, text};
use crate::{Document, ImportSettings, ParameterTable, ops};

/// What stands between a model and training.
#[derive(Default)]
pub struct Diagnosis {
    /// A message for each thing that whaam lacks.
    pub unsupported: Vec<String>,
    /// The nodes that read something trainable, but pass no gradient back to it.
    pub gradient_stops: Vec<String>,
    /// The trainable parameters that no gradient from the outputs reaches.
    pub unreached: Vec<String>,
}

fn passes_gradients(node: &Node) -> bool {
    match &node.op {
        Op::StopGradient
        | Op::BitCast(_)
        | Op::Unary(Unary::Sign | Unary::Floor | Unary::Ceil | Unary::Round) => false,
        Op::Host(op) => op.gradient.is_some(),
        _ => true,
    }
}

/// For each value, whether a gradient can pass from it to one of those that are set already.
fn varying(graph: &Graph, mut varies: Vec<bool>) -> Vec<bool> {
    for node in graph.nodes().iter().filter(|node| passes_gradients(node)) {
        let any = node.inputs.iter().any(|input| varies[input.index()]);
        node.outputs.iter().for_each(|&output| {
            varies[output.index()] = any && graph.ty(output).dtype.is_differentiable()
        });
    }
    varies
}

/// Fails only for a model that is not valid.
pub fn diagnose(
    document: &Document,
    table: &ParameterTable,
    settings: &ImportSettings<'_>,
) -> Result<Diagnosis> {
    let names: Vec<_> = document.graph().output.iter().map(|output| text(&output.name)).collect();
    let (imported, problems) = match import_or_list(document, table, &names, settings, true) {
        Ok((imported, problems)) => (Some(imported), problems),
        Err(error) if error.kind() == ErrorKind::Unsupported => (None, vec![error]),
        Err(error) => return Err(error),
    };
    let mut diagnose = Diagnosis::default();
    // Lowering never reaches an op that needs the result of an unsupported one.
    let (model, functions) = (&document.model, Functions::of(&document.model)?);
    let bodies = model.functions.iter().map(|function| &function.node).chain([&model.graph.node]);
    let unknown = bodies
        .flat_map(|nodes| all_nodes(nodes))
        .filter(|node| functions.find(node).is_none() && ops::find(node).is_none());
    let unknown: BTreeSet<_> = unknown.map(|node| ops::refusal(node).to_string()).collect();
    let others =
        problems.iter().filter(|problem| !problem.awaits_inputs()).map(ToString::to_string);
    diagnose
        .unsupported
        .extend(others.filter(|message| !unknown.iter().any(|own| message.ends_with(own))));
    diagnose.unsupported.extend(unknown);
    let Some(imported) = imported.filter(|_| problems.is_empty()) else { return Ok(diagnose) };

    let (program, graph) = (&imported.program, &imported.program.graph);
    let trainable: HashSet<_> =
        table.parameters.iter().filter(|own| own.trainable).map(|own| &own.name).collect();
    let weights = || {
        program.state.iter().map(|slot| &slot.port).filter(|port| trainable.contains(&port.name))
    };
    let (mut varies, mut is_reached) =
        (vec![false; graph.value_count()], vec![false; graph.value_count()]);
    weights().for_each(|port| varies[port.value.index()] = true);
    let varies = varying(graph, varies);
    program.entries[0]
        .outputs
        .iter()
        .for_each(|output| is_reached[output.index()] = varies[output.index()]);
    for node in graph.nodes().iter().rev() {
        if node.outputs.iter().any(|output| is_reached[output.index()]) {
            node.inputs.iter().for_each(|input| is_reached[input.index()] = varies[input.index()]);
        }
    }
    diagnose.unreached = weights()
        .filter(|port| !is_reached[port.value.index()])
        .map(|port| port.name.clone())
        .collect();

    // A node may stop a gradient inside itself, as a softmax does at its maximum, and still pass one.
    let is_named: HashSet<_> = imported.names.iter().map(|name| name.1).collect();
    for nodes in graph.nodes().chunk_by(|a, b| a.origin.source == b.origin.source) {
        let reads = nodes.iter().flat_map(|node| &node.inputs).any(|input| varies[input.index()]);
        let outputs: Vec<_> = nodes
            .iter()
            .flat_map(|node| &node.outputs)
            .filter(|output| is_named.contains(output))
            .collect();
        let quantises = nodes.iter().any(|node| {
            node.op == Op::Unary(Unary::RoundThrough)
                || matches!(node.op, Op::MatMul(_) | Op::Conv { .. })
        });
        if reads
            && !quantises
            && !outputs.is_empty()
            && !outputs.iter().any(|output| varies[output.index()])
        {
            diagnose
                .gradient_stops
                .extend(nodes[0].origin.source.as_ref().map(ToString::to_string));
        }
    }
    Ok(diagnose)
}
