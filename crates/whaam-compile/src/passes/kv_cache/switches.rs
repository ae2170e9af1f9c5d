//! Finds the lengths at which a decoder starts to compute all its positions in another way.
//!
//! Phi-3 takes other rotary tables once a text is longer than 4,096 tokens. The keys that were cached
//! before that are then wrong, and have to be computed again.

use whaam_ir::{Bindings, Graph, Node, Op, Program, Result};

use crate::analysis::dependents;

/// More tokens than any context has.
const LONGEST: usize = 1 << 26;

/// For each branch that only lengths decide, the least length that takes it unlike one token does.
pub(super) fn length_switches(program: &Program) -> Result<Vec<usize>> {
    let graph = &program.graph;
    let reads_inputs = dependents(graph, &graph.inputs);
    let mut switches = Vec::new();
    for node in graph.nodes() {
        if node.op != Op::If || reads_inputs[node.inputs[0]] {
            continue;
        }
        let mut condition = graph.clone();
        condition.inputs.clear();
        let condition = condition.sliced(&node.inputs[..1]);
        // A condition that is computed from whole tensors would be too large to try.
        let is_small = |node: &Node| condition.ty(node.outputs[0]).sizes().is_ok();
        if !condition.nodes().iter().all(is_small) {
            continue;
        }
        let when_short = holds(&condition, 1)?;
        if holds(&condition, LONGEST)? == when_short {
            continue;
        }

        let mut short = 1;
        let mut long = LONGEST;
        while long - short > 1 {
            let middle = short.midpoint(long);
            if holds(&condition, middle)? == when_short {
                short = middle;
            } else {
                long = middle;
            }
        }
        switches.push(long);
    }
    Ok(switches)
}

fn holds(condition: &Graph, len: usize) -> Result<bool> {
    let bound = condition.bound(&mut Bindings::assuming(len as i64))?;
    Ok(whaam_reference::run(&bound, &[])?[0].floats()[0] != 0.0)
}
