//! The pass `fuse-loss`, which makes one [`ProjectedLoss`] of a projection to many classes, its
//! cross-entropy and their gradients:
//!
//! ```text
//! logits  = MatMul(x, w)                           dx = MatMul(dlogits, wᵀ)
//! loss    = CrossEntropy(logits, labels)           dw = MatMul(xᵀ, dlogits)
//! dlogits = CrossEntropyGrad(logits, labels, dloss)
//! ```
//!
//! The gradient `dloss` of a mean follows from the labels alone, so it is known before the loss.

use std::collections::HashMap;

use whaam_ir::{
    Builder, Composite, Graph, Node, Op, Origin, Phase, ProjectedLoss, Result, Val, ValueId,
};

use crate::KernelSet;
use crate::analysis::ValueTable;

/// With fewer classes, the logits are no larger than other activations.
const MIN_CLASSES: usize = 4096;

/// The nodes that become one.
struct Head<'g> {
    projection: &'g Node,
    loss: &'g Node,
    loss_grad: &'g Node,
    input_grad: &'g Node,
    weight_grad: Option<&'g Node>,
    form: ProjectedLoss,
}

pub(super) fn fuse_loss(graph: Graph, kernels: &dyn KernelSet) -> Result<Graph> {
    // Moving `dloss` ahead could put a size before the node that measures it.
    if graph.measures() {
        return Ok(graph);
    }
    let Some(head) = find_head(&graph) else { return Ok(graph) };

    // What the fused node reads comes first, and then the node itself.
    let operands = [&head.projection.inputs[..], &head.loss_grad.inputs[1..]].concat();
    let is_early = graph.needed(&operands);
    let (early, late): (Vec<&Node>, Vec<&Node>) = graph
        .nodes()
        .iter()
        .partition(|node| node.outputs.iter().any(|output| is_early[output.index()]));
    if is_early[head.projection.outputs[0].index()] {
        return Ok(graph);
    }

    let builder = Builder::default();
    let mut new_values: HashMap<_, _> =
        graph.inputs.iter().copied().zip(builder.inputs_like(&graph)).collect();
    copy_nodes(&builder, &early, &mut new_values)?;

    builder.set_origin(head.projection.origin.clone());
    let mut inputs: Vec<_> = operands.iter().map(|operand| new_values[operand]).collect();
    for position in [0, 2, 3] {
        inputs[position] = inputs[position].flatten(inputs[position].last_axis());
    }
    builder.set_origin(Origin { phase: Phase::Backward, ..head.projection.origin.clone() });
    let results = builder.node(Composite::ProjectedLoss(head.form).into(), &inputs, Vec::new());
    builder.check()?;
    let has_kernel = {
        let new_graph = builder.graph();
        new_graph.producer(results[0].id).is_some_and(|node| kernels.has_kernel(&new_graph, node))
    };
    if !has_kernel {
        return Ok(graph);
    }
    let replaced = [head.loss, head.input_grad].into_iter().chain(head.weight_grad);
    for (node, result) in replaced.zip(results) {
        new_values.insert(node.outputs[0], result.reshape(&graph.ty(node.outputs[0]).shape));
    }

    copy_nodes(&builder, &late, &mut new_values)?;
    let outputs: Vec<_> = graph.outputs.iter().map(|output| new_values[output]).collect();
    builder.finish(&outputs)
}

/// Copies those of `nodes` whose results have no new values yet.
fn copy_nodes<'b>(
    builder: &'b Builder,
    nodes: &[&Node],
    new_values: &mut HashMap<ValueId, Val<'b>>,
) -> Result<()> {
    for node in nodes {
        if !new_values.contains_key(&node.outputs[0]) {
            builder.set_origin(node.origin.clone());
            let inputs: Vec<_> = node.inputs.iter().map(|input| new_values[input]).collect();
            new_values.extend(node.outputs.iter().copied().zip(builder.copy(node, &inputs)));
            builder.check()?;
        }
    }
    Ok(())
}

/// A value as a matrix with its last axis for columns, which may be transposed.
#[derive(Clone, Copy, PartialEq)]
struct MatrixOf {
    source: ValueId,
    is_transposed: bool,
}

impl MatrixOf {
    /// Looks through transposes, and through reshapes that only regroup the rows.
    fn new(graph: &Graph, value: ValueId) -> Self {
        let Some(node) = graph.producer(value).filter(|node| keeps_matrix(graph, node)) else {
            return Self { source: value, is_transposed: false };
        };
        let matrix = Self::new(graph, node.inputs[0]);
        if matches!(node.op, Op::Permute(_)) { matrix.transposed() } else { matrix }
    }

    fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }
}

fn keeps_matrix(graph: &Graph, node: &Node) -> bool {
    match &node.op {
        Op::Permute(axes) => axes[..] == [1, 0],
        Op::Reshape(shape) => shape.last() == graph.ty(node.inputs[0]).shape.last(),
        _ => false,
    }
}

/// For each value, the nodes that compute something from it as a matrix.
fn matrix_readers(graph: &Graph) -> ValueTable<Vec<&Node>> {
    let mut readers = ValueTable::new(graph, Vec::new());
    for node in graph.nodes().iter().filter(|node| !keeps_matrix(graph, node)) {
        for &input in &node.inputs {
            readers[MatrixOf::new(graph, input).source].push(node);
        }
    }
    readers
}

/// The operands of `node`, if it multiplies by one matrix and has no addend.
fn factors(graph: &Graph, node: &Node) -> Option<[MatrixOf; 2]> {
    let [left, right] = node.inputs[..] else { return None };
    if node.op != Op::MatMul(None) || graph.ty(right).rank() != 2 {
        return None;
    }
    Some([left, right].map(|operand| MatrixOf::new(graph, operand)))
}

fn find_head(graph: &Graph) -> Option<Head<'_>> {
    let has_many_classes = |node: &&Node| {
        let classes = graph.ty(node.outputs[0]).shape.last().and_then(|classes| classes.size());
        node.op == Op::Composite(Composite::CrossEntropyGrad) && classes >= Some(MIN_CLASSES)
    };
    let loss_grad = graph.nodes().iter().find(has_many_classes)?;
    let logits = MatrixOf::new(graph, loss_grad.inputs[0]);
    let dlogits = MatrixOf::new(graph, loss_grad.outputs[0]);
    let projection = graph.producer(logits.source)?;
    let [x, w] = factors(graph, projection)?;

    // Were anything else to read the logits or their gradient, they would be computed twice.
    let is_output =
        |value| graph.outputs.iter().any(|&output| MatrixOf::new(graph, output).source == value);
    if logits.is_transposed || is_output(logits.source) || is_output(dlogits.source) {
        return None;
    }
    let readers = matrix_readers(graph);
    let [loss, _] = readers[logits.source][..] else { return None };
    if loss.op != Op::Composite(Composite::CrossEntropy) || loss.inputs != loss_grad.inputs[..2] {
        return None;
    }

    let mut input_grad = None;
    let mut weight_grad = None;
    let mut form = ProjectedLoss::Frozen;
    for &reader in &readers[dlogits.source] {
        let operands = factors(graph, reader)?;
        if operands == [dlogits, w.transposed()] && input_grad.is_none() {
            input_grad = Some(reader);
        } else if operands == [x.transposed(), dlogits] && weight_grad.is_none() {
            weight_grad = Some(reader);
            form = ProjectedLoss::Trained;
        } else if operands == [dlogits.transposed(), x] && weight_grad.is_none() {
            weight_grad = Some(reader);
            form = ProjectedLoss::TrainedTransposed;
        } else {
            return None;
        }
    }

    // With Adam as its epilogue, the weight's gradient takes no memory, which saves more.
    let is_adam = |node: &&Node| node.op == Op::Composite(Composite::Adam);
    if weight_grad.is_some_and(|node| readers[node.outputs[0]].iter().any(is_adam)) {
        return None;
    }
    Some(Head { projection, loss, loss_grad, input_grad: input_grad?, weight_grad, form })
}
