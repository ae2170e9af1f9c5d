//! Collects the ONNX nodes of an export, and makes up the names of their outputs.
//!
//! ONNX connects nodes by name. So each method of a [`Writer`] takes the names of its operands, adds
//! one or more nodes, and returns the name of the result: `t1`, `t2` and so on. The other files of
//! this folder add their own methods.

use std::collections::{HashMap, HashSet};

use whaam_ir::{DType, Dim, Graph, Result, Tensor, TensorType, ValueId};

use crate::proto::{AttributeProto, GraphProto, NodeProto, ValueInfoProto};
use crate::{Attribute, Imported, dtype_code};

/// The nodes of an export so far.
pub(super) struct Writer {
    /// The nodes of the graph or subgraph that is being written.
    nodes: Vec<NodeProto>,
    /// The model's own names, which must not be made up.
    taken: HashSet<String>,
    /// The number in the last name that was made up.
    last_number: usize,
    /// The int64 scalars that hold dimensions, in this graph and those around it.
    pub sizes: HashMap<Dim, String>,
    /// Where each symbol, such as `batch`, is read from.
    pub symbols: HashMap<Dim, InputAxis>,
}

/// One axis of one of the model's inputs.
#[derive(Clone)]
pub(super) struct InputAxis {
    pub input: String,
    pub axis: usize,
}

/// A tensor that has been written, with its type.
#[derive(Clone)]
pub(super) struct Typed {
    pub name: String,
    pub ty: TensorType,
}

/// An integer attribute.
pub(super) fn int(name: &str, value: usize) -> AttributeProto {
    Attribute::Int(value as i64).named(name)
}

/// An attribute that lists integers.
pub(super) fn ints(name: &str, values: &[usize]) -> AttributeProto {
    Attribute::Ints(values.iter().map(|&value| value as i64).collect()).named(name)
}

/// A string attribute.
pub(super) fn string(name: &str, value: &str) -> AttributeProto {
    Attribute::Text(value.into()).named(name)
}

/// Single nodes.
impl Writer {
    /// Adds a node, and returns the names of its outputs.
    pub fn node(
        &mut self,
        op_type: &str,
        inputs: &[&str],
        attributes: Vec<AttributeProto>,
        output_count: usize,
    ) -> Vec<String> {
        let outputs: Vec<_> = (0..output_count).map(|_| self.fresh_name()).collect();
        self.nodes.push(NodeProto {
            op_type: Some(op_type.into()),
            input: inputs.iter().map(|&name| name.into()).collect(),
            output: outputs.clone(),
            attribute: attributes,
            ..Default::default()
        });
        outputs
    }

    /// Adds a node with one output.
    pub fn op_with(
        &mut self,
        op_type: &str,
        inputs: &[&str],
        attributes: Vec<AttributeProto>,
    ) -> String {
        self.node(op_type, inputs, attributes, 1).swap_remove(0)
    }

    /// Adds a node with one output and no attributes.
    pub fn op(&mut self, op_type: &str, inputs: &[&str]) -> String {
        self.op_with(op_type, inputs, Vec::new())
    }

    pub fn cast(&mut self, x: &str, dtype: DType) -> String {
        let code = dtype_code(dtype).unwrap_or(0);
        self.op_with("Cast", &[x], vec![Attribute::Int(code.into()).named("to")])
    }

    pub fn constant(&mut self, tensor: Tensor) -> String {
        self.op_with("Constant", &[], vec![Attribute::Tensor(tensor).named("value")])
    }

    pub fn transpose(&mut self, x: &str, axes: &[usize]) -> String {
        self.op_with("Transpose", &[x], vec![ints("perm", axes)])
    }

    fn fresh_name(&mut self) -> String {
        loop {
            self.last_number += 1;
            let name = format!("t{}", self.last_number);
            if !self.taken.contains(&name) {
                return name;
            }
        }
    }
}

/// Whole graphs.
impl Writer {
    /// A writer for the model that was `imported`.
    pub fn new(imported: &Imported) -> Self {
        let mut symbols = HashMap::new();
        for feed in &imported.program.feeds {
            for (axis, &dim) in feed.ty.shape.iter().enumerate() {
                symbols.insert(dim, InputAxis { input: feed.name.clone(), axis });
            }
        }
        let taken = imported.names.iter().map(|(name, _)| name.clone()).collect();
        Self { nodes: Vec::new(), taken, last_number: 0, sizes: HashMap::new(), symbols }
    }

    /// Writes the nodes of `graph` on these inputs, and returns the names of its outputs.
    pub fn graph(&mut self, graph: &Graph, inputs: &[&str]) -> Result<Vec<String>> {
        let mut names: HashMap<ValueId, String> = HashMap::new();
        names.extend(graph.inputs.iter().copied().zip(inputs.iter().map(|&name| name.into())));
        for node in graph.nodes() {
            let operands: Vec<_> = node.inputs.iter().map(|input| names[input].as_str()).collect();
            let written = self.core_node(graph, node, &operands);
            let outputs = written.map_err(|error| node.origin.blame(error))?;
            names.extend(node.outputs.iter().copied().zip(outputs));
        }
        Ok(graph.outputs.iter().map(|output| names[output].clone()).collect())
    }

    /// A subgraph with inputs of these types. `body` takes their names, and gives its outputs.
    pub fn subgraph(
        &mut self,
        input_types: &[TensorType],
        body: impl FnOnce(&mut Self, &[String]) -> Result<Vec<Typed>>,
    ) -> Result<GraphProto> {
        let outer_nodes = std::mem::take(&mut self.nodes);
        let outer_sizes = self.sizes.clone();

        let mut subgraph = GraphProto::default();
        let mut input_names = Vec::new();
        for ty in input_types {
            let name = self.fresh_name();
            subgraph.input.push(ValueInfoProto::of(&name, ty));
            input_names.push(name);
        }
        for output in body(self, &input_names)? {
            // Each output must come from a node of the subgraph, and not from a graph around it.
            let copy = self.op("Identity", &[&output.name]);
            subgraph.output.push(ValueInfoProto::of(&copy, &output.ty));
        }
        subgraph.name = Some(self.fresh_name());

        // The sizes that were computed in the subgraph cannot be read outside it.
        self.sizes = outer_sizes;
        subgraph.node = std::mem::replace(&mut self.nodes, outer_nodes);
        Ok(subgraph)
    }

    /// The nodes, in which the tensors that were `written` have the model's `names` again. A later
    /// gradient can then be taken with respect to them.
    pub fn finish(mut self, written: Vec<String>, names: &[&str]) -> Vec<NodeProto> {
        let mut renamed = HashMap::new();
        for (tensor, &name) in written.into_iter().zip(names) {
            let has_name = self.taken.contains(&tensor) || renamed.contains_key(&tensor);
            let unnamed = if has_name { self.op("Identity", &[&tensor]) } else { tensor };
            renamed.insert(unnamed, name);
        }

        let mut graph = GraphProto { node: self.nodes, ..Default::default() };
        graph.rename(|name| {
            if let Some(&new_name) = renamed.get(name) {
                *name = new_name.into();
            }
        });
        graph.node
    }
}
