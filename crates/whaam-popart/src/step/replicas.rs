//! Runs several replicas of a graph within one graph.
//!
//! On an IPU each replica has a chip. Here the graph is copied once for each, and the collectives
//! between the copies become plain ops: an AllGather is a concatenation, and a ReduceScatter a sum.

use whaam_ir::{Builder, Graph, Node, Op, Result, Val, ValueId, ensure, error};

/// Applies `graph` to each replica's inputs, and gives each replica's outputs.
pub(super) fn replicate<'b>(
    b: &'b Builder,
    graph: &Graph,
    inputs: &[Vec<Val<'b>>],
) -> Result<Vec<Vec<Val<'b>>>> {
    let mut replicas = Vec::new();
    for replica_inputs in inputs {
        let mut values = ValueMap(vec![None; graph.value_count()]);
        values.define(&graph.inputs, replica_inputs);
        replicas.push(values);
    }

    // A collective needs all replicas to have got there. Between two collectives each replica runs
    // to the end before the next starts, so that they can use the same memory.
    for stretch in graph.nodes().chunk_by(|a, b| !is_collective(a) && !is_collective(b)) {
        for replica in 0..replicas.len() {
            for node in stretch {
                let outputs = copy_node(b, node, &replicas, replica)?;
                replicas[replica].define(&node.outputs, &outputs);
            }
        }
    }
    Ok(replicas.iter().map(|values| values.read(&graph.outputs)).collect())
}

/// For each value of the original graph, its copy in one replica.
struct ValueMap<'b>(Vec<Option<Val<'b>>>);

impl<'b> ValueMap<'b> {
    fn define(&mut self, originals: &[ValueId], copies: &[Val<'b>]) {
        for (original, &copy) in originals.iter().zip(copies) {
            self.0[original.index()] = Some(copy);
        }
    }

    fn read(&self, originals: &[ValueId]) -> Vec<Val<'b>> {
        originals.iter().filter_map(|original| self.0[original.index()]).collect()
    }
}

/// The outputs that `node` has in `replica`.
fn copy_node<'b>(
    b: &'b Builder,
    node: &Node,
    replicas: &[ValueMap<'b>],
    replica: usize,
) -> Result<Vec<Val<'b>>> {
    // The copies would share the symbols of measured sizes, and cannot wait for each other in a region.
    let can_be_copied = node.op.measures().is_empty() && !has_collective_in_region(node);
    if replicas.len() > 1 && !can_be_copied {
        return Err(node.origin.blame(error!(
            Unsupported,
            "replicas can neither have sizes that depend on data, nor meet inside a loop or a branch"
        )));
    }

    b.set_origin(node.origin.clone());
    let inputs_of = |member: usize| replicas[member].read(&node.inputs);
    let outputs = match node.op {
        Op::AllGather(group) => {
            let operands = group.members(replica).flat_map(inputs_of);
            let layers: Vec<_> = operands.map(|operand| operand.unsqueeze(0)).collect();
            vec![b.concat(&layers, 0)]
        }
        Op::ReduceScatter(group) => {
            let operands = group.members(replica).flat_map(inputs_of);
            let shares = operands.map(|operand| operand.layer(0, group.position(replica)));
            shares.reduce(|sum, share| sum + share).into_iter().collect()
        }
        _ => b.copy(node, &inputs_of(replica)),
    };
    b.check()?;
    ensure!(outputs.len() == node.outputs.len(), Internal, "a replica lost a value");
    Ok(outputs)
}

fn is_collective(node: &Node) -> bool {
    matches!(node.op, Op::AllGather(_) | Op::ReduceScatter(_))
}

fn has_collective_in_region(node: &Node) -> bool {
    let mut inner_nodes = node.regions.iter().flat_map(|region| region.nodes());
    inner_nodes.any(|inner| is_collective(inner) || has_collective_in_region(inner))
}
