//! Checks the invariants of a graph:
//!
//! 1. Every value is defined once, as an input or by one node, before any node reads it.
//! 2. Every node's outputs have the types that its op's rule gives.
//! 3. Every output of the graph is defined.
//! 4. Regions are graphs of their own, so they capture nothing implicitly, and obey these rules.

use crate::{ErrorKind, Graph, Node, Result, ValueId, ensure};

impl Graph {
    /// Fails if an invariant is broken, which is a bug in whatever made the graph.
    pub fn verify(&self) -> Result<()> {
        let mut defined = vec![false; self.value_count()];
        define(&mut defined, &self.inputs)?;
        for (index, node) in self.nodes().iter().enumerate() {
            self.verify_node(node, &mut defined).map_err(|error| {
                let place = format_args!("node {index} ({})", node.op.name());
                error.with_kind(ErrorKind::Internal).within(place)
            })?;
        }
        expect_defined(&defined, &self.outputs)
    }

    fn verify_node(&self, node: &Node, defined: &mut [bool]) -> Result<()> {
        expect_defined(defined, &node.inputs)?;
        node.regions.iter().try_for_each(|region| region.verify())?;
        let inputs: Vec<_> = node.inputs.iter().map(|&input| self.ty(input)).collect();
        let expected = node.op.infer(&inputs, &node.regions)?;
        let found = node.outputs.iter().map(|&output| self.ty(output));
        ensure!(found.eq(&expected), Internal, "the outputs should be {expected:?}");
        define(defined, &node.outputs)
    }
}

fn define(defined: &mut [bool], values: &[ValueId]) -> Result<()> {
    for value in values {
        let again = std::mem::replace(&mut defined[value.index()], true);
        ensure!(!again, Internal, "%{} is defined twice", value.index());
    }
    Ok(())
}

fn expect_defined(defined: &[bool], values: &[ValueId]) -> Result<()> {
    for value in values {
        let known = defined.get(value.index()) == Some(&true);
        ensure!(known, Internal, "%{} is read before it is defined", value.index());
    }
    Ok(())
}
