//! Keeps track of values for a pass that builds its new graph in another order than the old one.
//!
//! A pass that keeps the order uses [`Builder::replay`] instead.

use std::ops::Index;

use whaam_ir::{Builder, Graph, Node, Result, Val, ValueId};

use crate::analysis::ValueTable;

/// For each value of the old graph, its counterpart in the new one, if it has one yet.
pub(super) struct NewValues<'b>(ValueTable<Option<Val<'b>>>);

impl<'b> NewValues<'b> {
    pub fn empty(graph: &Graph) -> Self {
        Self(ValueTable::new(graph, None))
    }

    /// Gives `builder` the inputs of `graph`, and starts with those.
    pub fn with_inputs(builder: &'b Builder, graph: &Graph) -> Self {
        let mut values = Self::empty(graph);
        for (&old, new) in graph.inputs.iter().zip(builder.inputs_like(graph)) {
            values.set(old, new);
        }
        values
    }

    pub fn get(&self, old: ValueId) -> Option<Val<'b>> {
        self.0[old]
    }

    pub fn set(&mut self, old: ValueId, new: Val<'b>) {
        self.0[old] = Some(new);
    }

    /// The counterparts of `values`, which must all have one.
    pub fn all(&self, values: &[ValueId]) -> Vec<Val<'b>> {
        values.iter().map(|&value| self[value]).collect()
    }

    /// Adds those of `nodes` unchanged whose results have no counterparts yet.
    pub fn copy_nodes(&mut self, builder: &'b Builder, nodes: &[&Node]) -> Result<()> {
        for node in nodes {
            if node.outputs.iter().any(|&output| self.get(output).is_some()) {
                continue;
            }
            builder.set_origin(node.origin.clone());
            for (&old, new) in node.outputs.iter().zip(builder.copy(node, &self.all(&node.inputs)))
            {
                self.set(old, new);
            }
            builder.check()?;
        }
        Ok(())
    }
}

impl<'b> Index<ValueId> for NewValues<'b> {
    type Output = Val<'b>;

    fn index(&self, old: ValueId) -> &Val<'b> {
        self.0[old].as_ref().expect("what a node reads comes before it")
    }
}
