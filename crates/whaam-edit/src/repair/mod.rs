//! Undoes what exporters do to a model's parameters. No repair changes its outputs.

mod biases;
mod retie;
mod untie;

use std::collections::HashMap;
use std::str::FromStr;

use whaam_ir::{Error, Result, Tensor, bail};

use whaam_onnx::proto::{NodeProto, text};
use whaam_onnx::{Document, ParameterTable};

use crate::Editor;
use crate::parameters::{add_attributes, find_parameters};

/// How much of an exporter's damage is undone before training.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Repair {
    /// The initializers train as they are stored.
    None,
    /// What the file itself attests, by metadata or structure.
    #[default]
    Proven,
    /// Also reties large equal tables, and unties shared tensors that hold a single value.
    All,
}

impl FromStr for Repair {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "none" => Ok(Self::None),
            "proven" => Ok(Self::Proven),
            "all" => Ok(Self::All),
            _ => bail!(Options, "there is no repair '{name}'; expected proven, all or none"),
        }
    }
}

/// A model that is ready to train.
pub struct Repaired {
    /// The graph.
    pub document: Document,
    /// Its parameters.
    pub table: ParameterTable,
    /// A line for each repair.
    pub repairs: Vec<String>,
}

/// Whether all elements are the same, as in a fresh bias or scale.
fn is_uniform(tensor: &Tensor) -> bool {
    let (bytes, size) = (tensor.bytes(), tensor.dtype().size());
    bytes.get(size..).is_none_or(|rest| bytes.starts_with(rest))
}

/// Moves the float initializers of subgraphs to the main graph, where they can train. Both branches
/// of an If then share one that has the same name and value.
fn hoist(editor: &mut Editor, repairs: &mut Vec<String>) {
    let mut nodes = std::mem::take(&mut editor.document.graph_mut().node);
    let mut moved: HashMap<String, (String, Tensor)> = HashMap::new();
    for subgraph in nodes.iter_mut().flat_map(NodeProto::subgraphs_mut) {
        subgraph.visit(&mut |graph| {
            let mut names = HashMap::new();
            for proto in std::mem::take(&mut graph.initializer) {
                let name = text(&proto.name).to_string();
                let is_weight =
                    |value: &Tensor| value.dtype().is_float() && !value.shape().is_empty();
                let is_listed = graph.input.iter().any(|input| input.name == proto.name);
                let Some(value) =
                    proto.decode().ok().filter(|value| is_weight(value) && !is_listed)
                else {
                    graph.initializer.push(proto);
                    continue;
                };
                if moved.get(&name).is_none_or(|earlier| earlier.1 != value) {
                    // The same name may stand for something else in another subgraph.
                    let new = editor.store_new(&format!("{name}_merged_0"), value.clone());
                    repairs.push(format!("moved '{name}' out of its subgraph, as '{new}'"));
                    moved.insert(name.clone(), (new, value));
                }
                names.insert(name.clone(), moved[&name].0.clone());
            }
            // A subgraph's output must be made inside it.
            for output in &mut graph.output {
                if let Some(new) = names.get(text(&output.name)) {
                    let copy = editor.unique(new);
                    graph.node.push(NodeProto::of(("", "Identity"), &[new], &[&copy], Vec::new()));
                    output.name = Some(copy);
                }
            }
            if !names.is_empty() {
                graph.rename(|name| {
                    names.get(name).into_iter().for_each(|new| name.clone_from(new))
                });
            }
        });
    }
    editor.document.graph_mut().node = nodes;
}

/// The model with its repairs made.
pub fn repair(document: &Document, level: Repair) -> Result<Repaired> {
    let (mut document, mut repairs) = (document.clone(), Vec::new());
    if level != Repair::None {
        let mut editor = Editor::new(document);
        hoist(&mut editor, &mut repairs);
        untie::aliases(&mut editor, &mut repairs);
        untie::shared(&mut editor, level, &mut repairs);
        biases::restore(&mut editor, &mut repairs)?;
        document = editor.document;
    }
    let mut table = find_parameters(&document);
    add_attributes(&mut table, &document);
    if level != Repair::None {
        retie::retie(&document, &mut table, level, &mut repairs)?;
    }
    Ok(Repaired { document, table, repairs })
}
