//! Lowers an ONNX model to a program of core ops.
//!
//! [`import`] declares the model's inputs and its stored tensors, walks the nodes that the wanted
//! outputs need, and hands each to the function in `ops/` that lowers it. Shapes are inferred as the
//! nodes are made, over dimensions that may be symbols.
//!
//! | File | Its part |
//! |---|---|
//! | `settings` | What the caller decides |
//! | `inputs`, `state`, `variables` | The program's feeds, and the tensors that it keeps between runs |
//! | `scope`, `walk` | The names that a graph can read, and the walk over its nodes |
//! | `node`, `attributes`, `annotations`, `dialect` | One node, as its lowering sees it |
//! | `static_values`, `symbolic`, `partial_type` | What is known of values before the model runs |
//! | `functions`, `captures` | Calls of the model's functions, and subgraphs |
//! | `custom`, `gradient`, `loss` | Nodes whose lowering comes from outside this crate |
//! | `diagnose` | An import that lists every problem instead of stopping at the first |

pub(crate) mod annotations;
pub(crate) mod attributes;
pub(crate) mod captures;
pub(crate) mod custom;
pub(crate) mod diagnose;
pub(crate) mod dialect;
pub(crate) mod functions;
pub(crate) mod gradient;
pub(crate) mod inputs;
pub(crate) mod loss;
pub(crate) mod node;
pub(crate) mod partial_type;
pub(crate) mod scope;
pub(crate) mod settings;
mod state;
pub(crate) mod static_values;
mod symbolic;
pub(crate) mod variables;
mod walk;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;

use whaam_ir::{Builder, DType, Entry, Error, Program, Result, ValueId, ensure};

use crate::import::functions::Frame;
use crate::import::inputs::Feeds;
use crate::import::scope::{Context, Named, Scope};
use crate::import::state::State;
use crate::{Document, Guards, ImportSettings, ParameterTable};

/// The versions of the standard operator set that whaam reads.
pub const OPSETS: RangeInclusive<i64> = 1..=29;

/// The result of an import.
pub struct Imported {
    /// A program with one entry, which gives the tensors that were asked for and updates all
    /// variables. Its slots of state have the names of their initializers.
    pub program: Program,
    /// What the import took for granted about the inputs.
    pub guards: Guards,
    /// The value of each name in the main graph.
    pub names: Vec<(String, ValueId)>,
    /// The slot of state that holds the random ops' seed and count of runs, if there are such ops.
    pub random: Option<usize>,
}

/// The program that gives the tensors called `outputs`.
pub fn import(
    document: &Document,
    table: &ParameterTable,
    outputs: &[&str],
    settings: &ImportSettings<'_>,
) -> Result<Imported> {
    import_skipping(document, table, outputs, settings, None)
}

/// Like [`import`]. With a list for the `skipped` nodes, each unsupported node of the main graph
/// adds its error to that, and the program leaves out whatever needs the node.
fn import_skipping(
    document: &Document,
    table: &ParameterTable,
    outputs: &[&str],
    settings: &ImportSettings<'_>,
    skipped: Option<&RefCell<Vec<Error>>>,
) -> Result<Imported> {
    let opset = checked_opset(document)?;
    let context = Context::new(document, settings, skipped)?;
    let frame = Frame { opset, path: String::new(), attributes: HashMap::new() };
    let builder = Builder::default();
    let mut scope = Scope::new(&builder, &context, &frame);

    let Feeds { ports, open_types } = Feeds::declare(&mut scope, document)?;
    let state = State::declare(&mut scope, document, table)?;
    check_names(document, &scope, outputs)?;

    // Variables are updated by every run, whether or not an output needs their new values.
    let variables = variables::find(document.graph())?;
    let mut wanted = outputs.to_vec();
    wanted.extend(variables.iter().map(|variable| variable.last_value));
    scope.lower(&document.graph().node, &wanted)?;

    let entry = Entry {
        feeds: (0..ports.len()).collect(),
        outputs: entry_outputs(&scope, outputs)?,
        updates: state.updates(&scope, &variables),
        evaluates: false,
    };
    let mut names = Vec::new();
    for (&name, named) in &scope.names {
        if let Named::Value(value) = named {
            names.push((name.into(), value.id));
        }
    }
    let guards = Guards { ports: ports.clone(), open_types, values: context.guards.take() };
    let random = state.random.map(|update| update.slot);
    let graph = builder.finish(&[])?;
    let program = Program { graph, feeds: ports, state: state.slots, entries: vec![entry] };
    Ok(Imported { program, guards, names, random })
}

fn checked_opset(document: &Document) -> Result<i64> {
    let oldest = *OPSETS.start();
    let newest = *OPSETS.end();
    // A model that uses only other domains need not import the standard one.
    let opset = document.opset().unwrap_or(newest);
    ensure!(
        OPSETS.contains(&opset),
        Unsupported,
        "it uses opset {opset}; whaam reads opsets {oldest} to {newest}"
    );
    // The imports follow the graph in the file, so a download that stops between them still parses.
    let has_imports = !document.model.opset_import.is_empty();
    ensure!(has_imports, Model, "it names no opset, so it may be truncated");
    Ok(opset)
}

/// Blames the caller, and not the model, for asking for a tensor that the model never mentions.
fn check_names(document: &Document, scope: &Scope<'_, '_>, wanted: &[&str]) -> Result<()> {
    let graph = document.graph();
    let declared = graph.output_names();
    let computed = graph.node.iter().flat_map(|node| &node.output).map(String::as_str);
    let computed: HashSet<_> = computed.collect();
    for name in wanted {
        ensure!(
            computed.contains(name) || scope.names.contains_key(name) || declared.contains(name),
            Options,
            "there is no tensor '{name}'; the outputs are {declared:?}"
        );
    }
    Ok(())
}

/// The values called `names`, each made to depend on the nodes with side effects.
fn entry_outputs(scope: &Scope<'_, '_>, names: &[&str]) -> Result<Vec<ValueId>> {
    let facts = scope.facts.borrow();
    let mut outputs = Vec::new();
    for name in names {
        if !scope.is_skipped(name) {
            outputs.push(facts.after_effects(scope.look_up(name)?).id);
        }
    }
    if scope.context.settings.outputs_effects {
        outputs.push(facts.after_effects(scope.b.scalar(DType::Bool, 1.0)).id);
    }
    Ok(outputs)
}
