//! Writes a model that computes gradients in standard ops only, so that other runtimes can run it.
//!
//! The whole graph is imported and written anew, which frees it from the original's opset.

mod nodes;
mod simplify;
mod sizes;
mod windows;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use whaam_ir::{DType, Dim, Graph, Result, Tensor, TensorType, ValueId, ensure};

use crate::proto::{
    AttributeProto, GraphProto, NodeProto, OperatorSetIdProto, TensorProto, ValueInfoProto, text,
};
use crate::{Attribute, Document, ImportSettings, ParameterTable, import};

/// Every op that is written has had its present form since this opset.
const OLDEST_OPSET: i64 = 18;
const OLDEST_IR_VERSION: i64 = 8;

/// Writes the nodes of one graph, and those of its subgraphs meanwhile.
struct Writer {
    nodes: Vec<NodeProto>,
    /// The names that may not be made up, and how many have been.
    taken: HashSet<String>,
    made_up: usize,
    /// The int64 scalars that hold dimensions, in this graph and those around it.
    sizes: HashMap<Dim, String>,
    /// For each symbol, the input and the axis that it is the length of.
    axes: HashMap<Dim, (String, usize)>,
}

impl Writer {
    fn fresh(&mut self) -> String {
        loop {
            self.made_up += 1;
            let name = format!("t{}", self.made_up);
            if !self.taken.contains(&name) {
                return name;
            }
        }
    }

    fn node(
        &mut self,
        op_type: &str,
        inputs: &[&str],
        attribute: Vec<AttributeProto>,
        outputs: usize,
    ) -> Vec<String> {
        let (input, output): (_, Vec<_>) = (
            inputs.iter().map(|&name| name.into()).collect(),
            (0..outputs).map(|_| self.fresh()).collect(),
        );
        self.nodes.push(NodeProto {
            op_type: Some(op_type.into()),
            input,
            output: output.clone(),
            attribute,
            ..Default::default()
        });
        output
    }

    fn op_with(
        &mut self,
        op_type: &str,
        inputs: &[&str],
        attributes: impl IntoIterator<Item = (&'static str, Attribute)>,
    ) -> String {
        self.node(
            op_type,
            inputs,
            attributes.into_iter().map(|(name, value)| value.named(name)).collect(),
            1,
        )
        .swap_remove(0)
    }

    fn op(&mut self, op_type: &str, inputs: &[&str]) -> String {
        self.op_with(op_type, inputs, [])
    }

    fn cast(&mut self, x: &str, dtype: DType) -> String {
        self.op_with(
            "Cast",
            &[x],
            [("to", Attribute::Int(crate::file::tensor::code(dtype).unwrap_or(0).into()))],
        )
    }

    fn constant(&mut self, tensor: Tensor) -> String {
        self.op_with("Constant", &[], [("value", Attribute::Tensor(tensor))])
    }

    /// Gives the value called `from` a second name.
    fn alias(&mut self, from: &str, name: &str) {
        self.op("Identity", &[from]);
        self.nodes.last_mut().into_iter().for_each(|node| node.output = vec![name.into()]);
    }

    /// Writes `graph` on these inputs, and returns the names of its outputs.
    fn graph(&mut self, graph: &Graph, inputs: &[String]) -> Result<Vec<String>> {
        let mut names: HashMap<ValueId, String> =
            graph.inputs.iter().copied().zip(inputs.iter().cloned()).collect();
        for node in graph.nodes() {
            let inputs: Vec<_> = node.inputs.iter().map(|input| names[input].clone()).collect();
            let outputs =
                self.write(graph, node, &inputs).map_err(|error| node.origin.blame(error))?;
            names.extend(node.outputs.iter().copied().zip(outputs));
        }
        Ok(graph.outputs.iter().map(|output| names[output].clone()).collect())
    }

    /// A subgraph with inputs of these types. `body` takes their names, and gives its outputs.
    fn subgraph(
        &mut self,
        inputs: &[TensorType],
        body: impl FnOnce(&mut Self, &[String]) -> Result<Vec<(String, TensorType)>>,
    ) -> Result<GraphProto> {
        let (outer, sizes) = (std::mem::take(&mut self.nodes), self.sizes.clone());
        let names: Vec<_> = inputs.iter().map(|_| self.fresh()).collect();
        let output = body(self, &names)?
            .iter()
            .map(|(name, ty)| ValueInfoProto::of(&self.op("Identity", &[name]), ty))
            .collect();
        let input =
            names.iter().zip(inputs).map(|(name, ty)| ValueInfoProto::of(name, ty)).collect();
        self.sizes = sizes;
        Ok(GraphProto {
            name: Some(self.fresh()),
            node: std::mem::replace(&mut self.nodes, outer),
            input,
            output,
            ..Default::default()
        })
    }
}

/// `document` with its Gradient ops spelled out. It keeps its inputs, its initializers and the names of
/// the tensors that are still there. It fails if it needs something that no standard op does.
pub fn expand_gradients(
    document: &Document,
    table: &ParameterTable,
    settings: &ImportSettings<'_>,
) -> Result<Document> {
    let source = document.graph();
    let outputs: Vec<_> = source.output.iter().map(|output| text(&output.name)).collect();
    let imported = import(document, table, &outputs, settings)?;
    let (program, entry) = (&imported.program, &imported.program.entries[0]);
    ensure!(
        entry.updates.is_empty(),
        Unsupported,
        "standard ops cannot repeat whaam's random numbers, or update a variable"
    );
    let inputs: HashMap<_, _> = program
        .feeds
        .iter()
        .chain(program.state.iter().map(|slot| &slot.port))
        .map(|port| (port.value, &port.name))
        .collect();
    let given: HashSet<_> =
        source.input.iter().map(|input| text(&input.name)).chain(source.stored_names()).collect();

    let needed = program.graph.needed(&entry.outputs);
    let mut named: Vec<_> = imported
        .names
        .iter()
        .filter(|(name, value)| needed[value.index()] && !given.contains(name.as_str()))
        .collect();
    named.sort_unstable();
    let stored = imported
        .names
        .iter()
        .filter(|(name, value)| given.contains(name.as_str()) && !inputs.contains_key(value));
    // Small initializers were imported as constants, and are read from the file again.
    let is_constant =
        |value: ValueId| program.graph.producer(value).is_some_and(|node| node.inputs.is_empty());
    let stored: Vec<_> = stored.filter(|own| is_constant(own.1)).collect();
    let mut graph = program.graph.clone();
    graph.inputs.extend(stored.iter().map(|own| own.1));
    let graph =
        simplify::simplified(&graph.sliced(&named.iter().map(|own| own.1).collect::<Vec<_>>()))?;

    let symbols = program.feeds.iter().flat_map(|port| {
        port.ty.shape.iter().enumerate().map(|(axis, &dim)| (dim, (port.name.clone(), axis)))
    });
    let taken = imported.names.iter().map(|own| own.0.clone()).collect();
    let mut writer = Writer {
        nodes: Vec::new(),
        taken,
        made_up: 0,
        sizes: HashMap::new(),
        axes: symbols.collect(),
    };
    let names = program
        .graph
        .inputs
        .iter()
        .map(|input| inputs[input].clone())
        .chain(stored.iter().map(|own| own.0.clone()));
    let results = writer.graph(&graph, &names.collect::<Vec<_>>())?;
    writer.adopt(results.into_iter().zip(named.iter().map(|own| own.0.as_str())));

    let mut result = document.clone();
    let model = Arc::make_mut(&mut result.model);
    let version = document.opset().unwrap_or(0).max(OLDEST_OPSET);
    model.opset_import = vec![OperatorSetIdProto::of("", version)];
    (model.ir_version, model.functions) =
        (model.ir_version.max(Some(OLDEST_IR_VERSION)), Vec::new());
    let graph = model.graph.get_or_insert_default();
    let is_stored: HashSet<_> =
        graph.initializer.iter().map(|tensor: &TensorProto| tensor.name.clone()).collect();
    graph.value_info.retain(|info| is_stored.contains(&info.name));
    graph.node = writer.nodes;
    Ok(result)
}

impl Writer {
    /// Renames made-up names to the user's own, so that a later gradient can be taken through them.
    fn adopt<'n>(&mut self, pairs: impl Iterator<Item = (String, &'n str)>) {
        fn rename(nodes: &mut [NodeProto], names: &HashMap<String, &str>) {
            for node in nodes {
                for name in node.input.iter_mut().chain(&mut node.output) {
                    names.get(name).into_iter().for_each(|own| *name = own.to_string());
                }
                node.attribute
                    .iter_mut()
                    .filter_map(|attribute| attribute.g.as_option_mut())
                    .for_each(|graph| rename(&mut graph.node, names));
            }
        }
        let mut names = HashMap::new();
        for (written, name) in pairs {
            match self.taken.contains(&written) || names.contains_key(&written) {
                true => self.alias(&written, name),
                false => _ = names.insert(written, name),
            }
        }
        rename(&mut self.nodes, &names);
    }
}
