//! Runs several replicas of a graph in one.

use whaam_ir::{Builder, Graph, Node, Op, Result, Val, ValueId, ensure};

fn is_collective(node: &Node) -> bool {
    matches!(node.op, Op::AllGather(_) | Op::ReduceScatter(_))
}

fn has_collective(graph: &Graph) -> bool {
    graph
        .nodes()
        .iter()
        .any(|node| is_collective(node) || node.regions.iter().any(|own| has_collective(own)))
}

/// Applies `graph` to each replica's inputs, and gives each one's outputs. Between two collectives
/// the replicas run in turn, so that they can share their memory.
pub(super) fn replicated<'b>(
    b: &'b Builder,
    graph: &Graph,
    inputs: &[Vec<Val<'b>>],
) -> Result<Vec<Vec<Val<'b>>>> {
    let mut values = vec![vec![None; graph.value_count()]; inputs.len()];
    let define = |own: &mut [Option<Val<'b>>], ids: &[ValueId], new: &[Val<'b>]| {
        ids.iter().zip(new).for_each(|(id, &value)| own[id.index()] = Some(value))
    };
    let read = |own: &[Option<Val<'b>>], ids: &[ValueId]| -> Vec<_> {
        ids.iter().filter_map(|id| own[id.index()]).collect()
    };
    values.iter_mut().zip(inputs).for_each(|(own, inputs)| define(own, &graph.inputs, inputs));
    for nodes in graph.nodes().chunk_by(|a, b| !is_collective(a) && !is_collective(b)) {
        for replica in 0..inputs.len() {
            for node in nodes {
                b.set_origin(node.origin.clone());
                let is_static = node.op.measures().is_empty()
                    && !node.regions.iter().any(|own| has_collective(own));
                if !is_static && inputs.len() > 1 {
                    let why = "replicas can neither have sizes that depend on data, nor meet inside a loop or a branch";
                    return Err(node.origin.blame(whaam_ir::error!(Unsupported, "{why}")));
                }
                let of = |member: usize| read(&values[member], &node.inputs);
                let outputs = match node.op {
                    Op::AllGather(group) => {
                        let parts = group.members(replica).flat_map(of).map(|x| x.unsqueeze(0));
                        vec![b.concat(&parts.collect::<Vec<_>>(), 0)]
                    }
                    Op::ReduceScatter(group) => {
                        let parts = group
                            .members(replica)
                            .flat_map(of)
                            .map(|x| x.layer(0, group.position(replica)));
                        Vec::from_iter(parts.reduce(|sum, part| sum + part))
                    }
                    _ => b.copy(node, &of(replica)),
                };
                b.check()?;
                ensure!(outputs.len() == node.outputs.len(), Internal, "a replica lost a value");
                define(&mut values[replica], &node.outputs, &outputs);
            }
        }
    }
    Ok(values.iter().map(|own| read(own, &graph.outputs)).collect())
}
