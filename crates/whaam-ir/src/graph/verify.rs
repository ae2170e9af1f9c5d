//! The verifier, which debug builds run after each pass. It checks the invariants of the IR:
//!
//! 1. **Single definition.** Every value is defined once, as an input or by one node.
//! 2. **Topological order.** A node reads only inputs and the outputs of earlier nodes.
//! 3. **Defined outputs.** Every output of the graph is defined.
//! 4. **Types.** Every node's outputs have the types that its op's rule (`op/infer.rs`) gives for
//!    its inputs. So ranks are static, no known length is negative, and the operands of an
//!    elementwise op agree in type and shape: broadcasts and casts are nodes of their own.
//! 5. **Closed regions.** A region is a graph that keeps all these invariants, and captures nothing
//!    implicitly. Its inputs and outputs fit the operands and results of its node.
//!
//! Passes must also keep these, which the verifier cannot or does not check:
//!
//! 6. **Purity.** No node changes a value. State changes only through an entry's
//!    [updates](crate::Entry::updates), and in-place kernels are chosen later, by the binder.
//! 7. **Measurements come first.** A node that mentions a [measured](crate::Dim::measured) symbol
//!    comes after the node that measures it.
//! 8. **Symbolic shapes agree.** Two symbolic lengths are taken to be equal where an op needs that.
//!    [`Graph::bound`] checks it, once they are numbers.

use crate::{ErrorKind, Graph, Node, Result, ValueId, ensure};

impl Graph {
    /// Fails if an invariant is broken, which is a bug in whatever made the graph.
    pub fn verify(&self) -> Result<()> {
        let mut is_defined = vec![false; self.value_count()];
        define(&mut is_defined, &self.inputs)?;
        for (index, node) in self.nodes().iter().enumerate() {
            if let Err(error) = self.verify_node(node, &mut is_defined) {
                let place = format!("node {index} ({})", node.op.name());
                // The type rules blame the model, but it had passed them before it was rewritten.
                return Err(error.with_kind(ErrorKind::Internal).within(place));
            }
        }
        expect_defined(&is_defined, &self.outputs)
    }

    fn verify_node(&self, node: &Node, is_defined: &mut [bool]) -> Result<()> {
        expect_defined(is_defined, &node.inputs)?;
        for region in &node.regions {
            region.verify()?;
        }

        let input_types: Vec<_> = node.inputs.iter().map(|&input| self.ty(input)).collect();
        let expected = node.op.infer(&input_types, &node.regions)?;
        let found = node.outputs.iter().map(|&output| self.ty(output));
        ensure!(found.eq(&expected), Internal, "the outputs should be {expected:?}");

        define(is_defined, &node.outputs)
    }
}

fn define(is_defined: &mut [bool], values: &[ValueId]) -> Result<()> {
    for value in values {
        let index = value.index();
        ensure!(!is_defined[index], Internal, "%{index} is defined twice");
        is_defined[index] = true;
    }
    Ok(())
}

fn expect_defined(is_defined: &[bool], values: &[ValueId]) -> Result<()> {
    for value in values {
        let index = value.index();
        // A broken graph may mention an id beyond its table of values.
        let is_known = is_defined.get(index) == Some(&true);
        ensure!(is_known, Internal, "%{index} is read before it is defined");
    }
    Ok(())
}
