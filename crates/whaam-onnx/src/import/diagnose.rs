//! Finds all that keeps a model from running, and where its gradients stop, for `whaam inspect`.
//!
//! An ordinary import stops at the first unsupported node. This one goes on, so that a user learns
//! of every missing op at once.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashSet};

use whaam_ir::{Error, ErrorKind, Graph, Node, Op, Port, Result, Unary, ValueId};

use crate::import::functions::Functions;
use crate::import::import_skipping;
use crate::proto::all_nodes;
use crate::{Document, ImportSettings, Imported, ParameterTable, ops};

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

/// Examines a model. It fails only for one that is not valid. Gradients are followed only if the
/// whole model can be imported.
pub fn diagnose(
    document: &Document,
    table: &ParameterTable,
    settings: &ImportSettings<'_>,
) -> Result<Diagnosis> {
    let outputs = document.graph().output_names();
    let skipped = RefCell::default();
    let problems = match import_skipping(document, table, &outputs, settings, Some(&skipped)) {
        Ok(imported) if skipped.borrow().is_empty() => {
            let unsupported = unsupported(document, &[])?;
            return Ok(Diagnosis { unsupported, ..follow_gradients(&imported, table) });
        }
        Ok(_) => skipped.into_inner(),
        Err(error) if error.kind() == ErrorKind::Unsupported => vec![error],
        Err(error) => return Err(error),
    };
    Ok(Diagnosis { unsupported: unsupported(document, &problems)?, ..Diagnosis::default() })
}

/// The messages of `problems`, and one for each unknown op, however many nodes use it.
fn unsupported(document: &Document, problems: &[Error]) -> Result<Vec<String>> {
    // The import never reaches a node that needs a skipped one, so the file is searched as well.
    let model = &document.model;
    let functions = Functions::of(model)?;
    let mut nodes = all_nodes(&model.graph.node);
    for function in &model.functions {
        nodes.extend(all_nodes(&function.node));
    }
    let mut unknown_ops = BTreeSet::new();
    for node in nodes {
        if functions.find(node).is_none() && ops::find(node).is_none() {
            unknown_ops.insert(ops::refusal(node).to_string());
        }
    }

    let mut messages = Vec::new();
    for problem in problems {
        let message = problem.to_string();
        let is_unknown_op = unknown_ops.iter().any(|refusal| message.ends_with(refusal));
        // A session gets past a problem that awaits inputs.
        if !is_unknown_op && !problem.awaits_inputs() {
            messages.push(message);
        }
    }
    messages.extend(unknown_ops);
    Ok(messages)
}

fn follow_gradients(imported: &Imported, table: &ParameterTable) -> Diagnosis {
    let program = &imported.program;
    let trainable = table.parameters.iter().filter(|parameter| parameter.trainable);
    let trainable: HashSet<_> = trainable.map(|parameter| &parameter.name).collect();
    let ports = program.state.iter().map(|slot| &slot.port);
    let weights: Vec<_> = ports.filter(|port| trainable.contains(&port.name)).collect();

    let varies = varying_with(&program.graph, &weights);
    let is_reached = reached_from(&program.graph, &program.entries[0].outputs, &varies);
    let unreached = weights.iter().filter(|weight| !is_reached[weight.value.index()]);
    Diagnosis {
        unsupported: Vec::new(),
        gradient_stops: gradient_stops(imported, &varies),
        unreached: unreached.map(|weight| weight.name.clone()).collect(),
    }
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

/// For each value, whether a gradient can pass from it back to one of `weights`.
fn varying_with(graph: &Graph, weights: &[&Port]) -> Vec<bool> {
    let mut varies = vec![false; graph.value_count()];
    for weight in weights {
        varies[weight.value.index()] = true;
    }
    for node in graph.nodes() {
        if passes_gradients(node) && node.inputs.iter().any(|input| varies[input.index()]) {
            for &output in &node.outputs {
                varies[output.index()] = graph.ty(output).dtype.is_differentiable();
            }
        }
    }
    varies
}

/// For each value, whether a gradient gets to it from one of `outputs`, along values that vary.
fn reached_from(graph: &Graph, outputs: &[ValueId], varies: &[bool]) -> Vec<bool> {
    let mut is_reached = vec![false; graph.value_count()];
    for output in outputs {
        is_reached[output.index()] = varies[output.index()];
    }
    for node in graph.nodes().iter().rev() {
        if node.outputs.iter().any(|output| is_reached[output.index()]) {
            for input in &node.inputs {
                is_reached[input.index()] = varies[input.index()];
            }
        }
    }
    is_reached
}

/// The ONNX nodes that read a value that varies, and have no output that does.
///
/// All core nodes of one ONNX node are judged together, by its named outputs. It may stop a gradient
/// inside itself, as a softmax does at its maximum, and still pass one.
fn gradient_stops(imported: &Imported, varies: &[bool]) -> Vec<String> {
    let named: HashSet<_> = imported.names.iter().map(|&(_, value)| value).collect();
    let graph = &imported.program.graph;

    let mut stops = Vec::new();
    for nodes in graph.nodes().chunk_by(|left, right| left.origin.source == right.origin.source) {
        let mut inputs = nodes.iter().flat_map(|node| &node.inputs);
        let outputs = nodes.iter().flat_map(|node| &node.outputs);
        let outputs: Vec<_> = outputs.filter(|output| named.contains(output)).collect();
        let stops_gradients = inputs.any(|input| varies[input.index()])
            && !outputs.is_empty()
            && !outputs.iter().any(|output| varies[output.index()]);

        // A quantised op's named outputs are integers, but gradients pass through floats beside them.
        let may_be_quantised = nodes.iter().any(|node| {
            matches!(node.op, Op::Unary(Unary::RoundThrough) | Op::MatMul(_) | Op::Conv { .. })
        });
        if stops_gradients
            && !may_be_quantised
            && let Some(source) = &nodes[0].origin.source
        {
            stops.push(source.to_string());
        }
    }
    stops
}
