//! The walk over a graph's nodes, which lowers each and defines the names of its outputs.

use std::sync::Arc;

use whaam_ir::{ErrorKind, Origin, Phase, Result, Source, Val, bail, ensure};

use crate::file::order::needed_nodes;
use crate::file::tensor::MAX_RANK;
use crate::import::annotations;
use crate::import::node::Node;
use crate::import::scope::{Named, Scope};
use crate::ops;
use crate::proto::{GraphProto, NodeProto, text};

/// The most ONNX nodes, with each call of a function and each attempt at a loop's body counted.
/// Without a limit, a small file of nested calls could keep an import busy for ever.
pub(super) const MAX_NODES: usize = 4_000_000;
/// The most core nodes in one graph.
const MAX_CORE_NODES: usize = 16_000_000;

impl<'g, 'b> Scope<'g, 'b> {
    /// Lowers the subgraph `graph` in place, applied to `arguments`, and returns its outputs.
    pub fn call(&self, graph: &GraphProto, arguments: &[Val<'b>]) -> Result<Vec<Val<'b>>> {
        let mut scope = Scope { parent: Some(self), ..self.nested()? };
        let expected = graph.input.len();
        let found = arguments.len();
        // PopART lists what a branch reads from outside as its inputs.
        let lists_captures =
            found == 0 && graph.input.iter().all(|input| self.find(text(&input.name)).is_ok());
        ensure!(
            expected == found || lists_captures,
            Model,
            "its subgraph takes {expected} inputs, but gets {found}"
        );

        for tensor in &graph.initializer {
            let value = tensor.decode().map_err(|error| tensor.locate(error))?;
            scope.define(text(&tensor.name), self.b.constant(value));
        }
        scope.define_sparse(graph)?;
        for (input, &argument) in graph.input.iter().zip(arguments) {
            scope.define(text(&input.name), argument);
        }

        let outputs = graph.output_names();
        scope.lower(&graph.node, &outputs)?;
        outputs.iter().map(|name| scope.look_up(name)).collect()
    }

    /// Lowers those of `nodes` that the tensors called `wanted` need.
    pub fn lower(&mut self, nodes: &'g [NodeProto], wanted: &[&str]) -> Result<()> {
        let builder = self.b;
        let outer_origin = builder.origin();
        for proto in needed_nodes(nodes, wanted)? {
            self.count_node()?;
            let origin = self.origin_of(proto);
            builder.set_origin(origin.clone());

            let lowered =
                builder.attempt(|| self.lower_node(proto).map_err(|error| origin.blame(error)));
            let Err(error) = lowered else { continue };
            match self.context.skipped {
                Some(skipped) if self.is_main() && error.kind() == ErrorKind::Unsupported => {
                    skipped.borrow_mut().push(error);
                    self.skip(proto);
                }
                _ => return Err(error),
            }
        }
        builder.set_origin(outer_origin);
        Ok(())
    }

    fn count_node(&self) -> Result<()> {
        let count = self.context.nodes_lowered.get();
        self.context.nodes_lowered.set(count + 1);
        let fits = count < MAX_NODES && self.b.graph().nodes().len() < MAX_CORE_NODES;
        ensure!(fits, Model, "the model expands to more than {MAX_NODES} nodes");
        Ok(())
    }

    /// What errors and plans will say of the core nodes that `proto` becomes.
    fn origin_of(&self, proto: &NodeProto) -> Origin {
        let source = Source {
            name: format!("{}{}", self.frame.path, proto.label()),
            op_type: Some(text(&proto.op_type).into()),
            hints: annotations::hints(proto),
        };
        Origin { source: Some(Arc::new(source)), phase: Phase::Forward }
    }

    fn skip(&mut self, proto: &'g NodeProto) {
        for name in &proto.output {
            self.names.insert(name, Named::Skipped);
        }
    }

    fn lower_node(&mut self, proto: &'g NodeProto) -> Result<()> {
        if self.context.skipped.is_some() && proto.reads().any(|name| self.is_skipped(name)) {
            self.skip(proto);
            return Ok(());
        }

        let mut inputs = Vec::new();
        for name in &proto.input {
            inputs.push(if name.is_empty() { None } else { self.find(name)?.value() });
        }
        let outputs = ops::lower(Node::new(self, proto, inputs))?;

        for (position, name) in proto.output.iter().enumerate() {
            if name.is_empty() {
                continue;
            }
            let Some(&value) = outputs.get(position) else {
                bail!(Unsupported, "output {position}, '{name}', is not supported");
            };
            ensure!(value.rank() <= MAX_RANK, Model, "'{name}' has more than {MAX_RANK} axes");
            let value = self.facts.borrow_mut().folded(value);
            self.define(name, self.with_short_lengths(value)?);
        }
        Ok(())
    }

    /// Replaces each length whose formula has grown too long with a symbol that is measured at run
    /// time. Otherwise formulas could double in size from one node to the next.
    fn with_short_lengths(&self, value: Val<'b>) -> Result<Val<'b>> {
        let mut shape = value.shape();
        for dim in &mut shape {
            if dim.is_unwieldy() {
                *dim = self.measure_lengths(self.b.dim_value(*dim))?[0];
            }
        }
        Ok(value.reshape(&shape))
    }
}
