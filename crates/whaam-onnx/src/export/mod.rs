//! Writes a model that computes gradients in standard ops only, so that other runtimes can run it.
//!
//! Few runtimes have ONNX's Gradient op. So the whole model is imported, which differentiates it, and
//! its core ops are written back as ONNX nodes. That also frees it from the original's opset.
//!
//! | File | Its part |
//! |---|---|
//! | `simplify` | Rewrites the core ops that no standard op matches |
//! | `writer` | Collects the nodes, and makes up names for their outputs |
//! | `nodes` | Picks the standard ops for each core op |
//! | `control`, `indexing`, `windows` | The cases of If and loops, gather and scatter, and convolution |
//! | `sizes` | Computes symbolic dimensions from the shapes of the inputs |

mod control;
mod indexing;
mod nodes;
mod simplify;
mod sizes;
mod windows;
mod writer;

use std::collections::{HashMap, HashSet};

use whaam_ir::{Result, ValueId, ensure};

use crate::proto::{GraphProto, NodeProto, OperatorSetIdProto, text};
use crate::{Document, ImportSettings, Imported, ParameterTable, import};
use writer::Writer;

/// Every op that is written has had its present form since this opset.
const OLDEST_OPSET: i64 = 18;
/// The version of the file format that came with [`OLDEST_OPSET`].
const OLDEST_IR_VERSION: i64 = 8;

/// `document` with its Gradient ops spelled out. It keeps its inputs, its initializers and the names of
/// the tensors that are still there. It fails if it needs something that no standard op does.
pub fn expand_gradients(
    document: &Document,
    table: &ParameterTable,
    settings: &ImportSettings<'_>,
) -> Result<Document> {
    let imported = import(document, table, &document.graph().output_names(), settings)?;
    ensure!(
        imported.program.entries[0].updates.is_empty(),
        Unsupported,
        "standard ops cannot repeat whaam's random numbers, or update a variable"
    );
    let nodes = write_program(&imported, document.graph())?;
    Ok(with_nodes(document, nodes))
}

/// A value of the imported program, with its name in the file.
#[derive(Clone, Copy)]
struct NamedValue<'n> {
    name: &'n str,
    value: ValueId,
}

/// The nodes that compute what `imported` does, from the inputs and initializers of `source`.
fn write_program(imported: &Imported, source: &GraphProto) -> Result<Vec<NodeProto>> {
    let input_names = source.input.iter().map(|input| text(&input.name));
    let given: HashSet<_> = input_names.chain(source.stored_names()).collect();
    let inputs = given_values(imported, &given);
    let results = computed_values(imported, &given);

    let mut graph = imported.program.graph.clone();
    graph.inputs = inputs.iter().map(|input| input.value).collect();
    let result_values: Vec<_> = results.iter().map(|result| result.value).collect();
    let graph = simplify::simplified(&graph.sliced(&result_values))?;

    let mut writer = Writer::new(imported);
    let input_names: Vec<_> = inputs.iter().map(|input| input.name).collect();
    let written = writer.graph(&graph, &input_names)?;
    let result_names: Vec<_> = results.iter().map(|result| result.name).collect();
    Ok(writer.finish(written, &result_names))
}

/// The values that the nodes will read from the file's `given` inputs and initializers.
fn given_values<'i>(imported: &'i Imported, given: &HashSet<&str>) -> Vec<NamedValue<'i>> {
    let program = &imported.program;
    let ports = program.feeds.iter().chain(program.state.iter().map(|slot| &slot.port));
    let port_names: HashMap<_, _> = ports.map(|port| (port.value, port.name.as_str())).collect();
    let mut values = Vec::new();
    for &value in &program.graph.inputs {
        values.push(NamedValue { name: port_names[&value], value });
    }

    // Small initializers were imported as constants. They are still in the file, so read them there.
    for (name, value) in &imported.names {
        let is_constant = program.graph.producer(*value).is_some_and(|node| node.inputs.is_empty());
        if is_constant && given.contains(name.as_str()) && !port_names.contains_key(value) {
            values.push(NamedValue { name, value: *value });
        }
    }
    values
}

/// The tensors that have a name in the file and that its outputs need, sorted by name.
fn computed_values<'i>(imported: &'i Imported, given: &HashSet<&str>) -> Vec<NamedValue<'i>> {
    let program = &imported.program;
    let is_needed = program.graph.needed(&program.entries[0].outputs);
    let mut values = Vec::new();
    for (name, value) in &imported.names {
        if is_needed[value.index()] && !given.contains(name.as_str()) {
            values.push(NamedValue { name, value: *value });
        }
    }
    values.sort_unstable_by_key(|value| value.name);
    values
}

/// `document` with the standard `nodes` in place of its nodes and functions.
fn with_nodes(document: &Document, nodes: Vec<NodeProto>) -> Document {
    let mut result = document.clone();
    result.losses.clear();

    let opset = document.opset().unwrap_or(0).max(OLDEST_OPSET);
    let model = result.model_mut();
    model.opset_import = vec![OperatorSetIdProto::of("", opset)];
    model.ir_version = model.ir_version.max(Some(OLDEST_IR_VERSION));
    model.functions.clear();

    // Many of the other tensors whose types the file declares are gone.
    let graph = result.graph_mut();
    let stored: HashSet<_> = graph.initializer.iter().map(|tensor| &tensor.name).collect();
    graph.value_info.retain(|info| stored.contains(&info.name));
    graph.node = nodes;
    result
}
