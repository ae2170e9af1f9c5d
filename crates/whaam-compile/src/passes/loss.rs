//! The pass `fuse-loss`, which makes one [`ProjectedLoss`] of a projection to many classes, its
//! cross-entropy and their gradients:
//!
//! ```text
//! logits  = MatMul(x, w) + bias                    dx = MatMul(dlogits, wᵀ)
//! loss    = CrossEntropy(logits, labels)           dw = MatMul(xᵀ, dlogits)
//! dlogits = CrossEntropyGrad(logits, labels, dloss)
//! ```
//!
//! The weight may be quantised, and an evaluation has an ArgMax in place of the gradients.
//!
//! The gradient `dloss` of a mean follows from the labels alone, so it is known before the loss. Where
//! it is not, as in DPO, each row of `dx` is computed for a `dloss` of 1 and scaled afterwards.

use whaam_ir::{
    Binary, Builder, Composite, Graph, HeadGradients, HeadOperands, Node, Op, Origin, Phase,
    ProjectedLoss, Quantized, Result, Val, ValueId, element_count,
};

use super::new_values::NewValues;
use crate::KernelSet;
use crate::analysis::ValueTable;

/// With fewer classes, the logits are no larger than other activations.
const MIN_CLASSES: usize = 4096;

/// The nodes that become one.
struct Head<'g> {
    projection: Projection<'g>,
    loss: &'g Node,
    dloss: Option<ValueId>,
    /// The nodes that give the fused op's other results, in its order.
    others: Vec<&'g Node>,
    gradients: HeadGradients,
}

/// What gives the logits.
#[derive(Clone, Copy)]
struct Projection<'g> {
    matmul: &'g Node,
    format: Option<Quantized>,
    /// It has an element for each class.
    bias: Option<ValueId>,
}

pub(super) fn fuse_loss(graph: Graph, kernels: &dyn KernelSet) -> Result<Graph> {
    // Moving `dloss` ahead could put a size before the node that measures it.
    if graph.measures() {
        return Ok(graph);
    }
    let Some(head) = find_head(&graph) else { return Ok(graph) };
    // With Adam as its epilogue, the weight's gradient takes no memory, which saves more.
    if !kernels.multiplies_in_library()
        && let [_, weight_grad] = head.others[..]
        && matrix_readers(&graph)[weight_grad.outputs[0]]
            .iter()
            .any(|node| node.op == Op::Composite(Composite::Adam))
    {
        return Ok(graph);
    }
    let Projection { matmul, format, bias } = head.projection;
    let logits = matmul.outputs[0].index();
    let late_dloss = head.dloss.filter(|&dloss| graph.needed(&[dloss])[logits]);
    if late_dloss.is_some() && head.gradients != HeadGradients::Input {
        return Ok(graph);
    }

    // What the fused node reads comes first, and then the node itself.
    let weight = if format.is_some() { &matmul.inputs[1..] } else { &matmul.inputs[1..2] };
    let mut operands = [&matmul.inputs[..1], weight, &head.loss.inputs[1..]].concat();
    operands.extend(bias);
    if late_dloss.is_none() {
        operands.extend(head.dloss);
    }
    let is_early = graph.needed(&operands);
    if is_early[logits] {
        return Ok(graph);
    }
    let (early, late): (Vec<&Node>, Vec<&Node>) = graph
        .nodes()
        .iter()
        .partition(|node| node.outputs.iter().any(|output| is_early[output.index()]));

    let builder = Builder::default();
    let mut new_values = NewValues::with_inputs(&builder, &graph);
    new_values.copy_nodes(&builder, &early)?;

    builder.set_origin(matmul.origin.clone());
    let x = as_matrix(new_values[matmul.inputs[0]]);
    let labels = as_matrix(new_values[head.loss.inputs[1]]);
    let dloss = match late_dloss {
        Some(_) => Some(builder.filled(x.dtype(), &labels.shape(), 1.0)),
        None => head.dloss.map(|dloss| as_matrix(new_values[dloss])),
    };
    let inputs = HeadOperands {
        x,
        weight: new_values[weight[0]],
        labels,
        dloss,
        scales: weight.get(1).map(|&scales| new_values[scales]),
        zero_points: weight.get(2).map(|&zero_points| new_values[zero_points]),
        bias: bias.map(|bias| new_values[bias].ravel()),
    };
    let form = ProjectedLoss {
        gradients: head.gradients,
        format,
        has_bias: bias.is_some(),
        predicts: dloss.is_none() && !head.others.is_empty(),
    };
    if dloss.is_some() {
        builder.set_origin(Origin { phase: Phase::Backward, ..matmul.origin.clone() });
    }
    let results =
        builder.node(Composite::ProjectedLoss(form).into(), &inputs.into_list(), Vec::new());
    builder.check()?;
    let has_kernel = {
        let new_graph = builder.graph();
        new_graph.producer(results[0].id).is_some_and(|node| kernels.has_kernel(&new_graph, node))
    };
    if !has_kernel {
        return Ok(graph);
    }
    for (node, result) in std::iter::once(&head.loss).chain(&head.others).zip(&results) {
        new_values.set(node.outputs[0], result.reshape(&graph.ty(node.outputs[0]).shape));
    }

    if let Some(dloss) = late_dloss {
        let input_grad = head.others[0];
        let dx = input_grad.outputs[0];
        let before = late.iter().take_while(|node| node.outputs[0] != dx).count();
        new_values.copy_nodes(&builder, &late[..before])?;
        builder.set_origin(input_grad.origin.clone());
        let scaled = results[1] * as_matrix(new_values[dloss]);
        new_values.set(dx, scaled.reshape(&graph.ty(dx).shape));
    }
    new_values.copy_nodes(&builder, &late)?;
    builder.finish(&new_values.all(&graph.outputs))
}

fn as_matrix(value: Val<'_>) -> Val<'_> {
    value.flatten(value.last_axis())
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

/// The vector that `value` repeats in each row, if it does.
fn repeated_row(graph: &Graph, value: ValueId) -> Option<ValueId> {
    let node = graph.producer(MatrixOf::new(graph, value).source)?;
    let Op::Broadcast(shape) = &node.op else { return None };
    let row = &graph.ty(node.inputs[0]).shape;
    let width = graph.ty(value).shape.last();
    let is_row = shape.last() == width && row.last() == width && Some(&element_count(row)) == width;
    is_row.then_some(node.inputs[0])
}

/// Whether `value` has no other readers than `count` nodes.
fn has_readers(
    graph: &Graph,
    readers: &ValueTable<Vec<&Node>>,
    value: ValueId,
    count: usize,
) -> bool {
    let is_output =
        graph.outputs.iter().any(|&output| MatrixOf::new(graph, output).source == value);
    !is_output && readers[value].len() == count
}

fn find_projection<'g>(
    graph: &'g Graph,
    readers: &ValueTable<Vec<&Node>>,
    logits: ValueId,
) -> Option<Projection<'g>> {
    let mut matmul = graph.producer(logits)?;
    let mut bias = None;
    if matmul.op == Op::Binary(Binary::Add)
        && let [left, right] = matmul.inputs[..]
    {
        let is_bias_left = repeated_row(graph, left).is_some();
        let [term, row] = if is_bias_left { [right, left] } else { [left, right] };
        let product = MatrixOf::new(graph, term);
        if product.is_transposed || !has_readers(graph, readers, product.source, 1) {
            return None;
        }
        matmul = graph.producer(product.source)?;
        bias = Some(repeated_row(graph, row)?);
    }

    let weight = graph.ty(*matmul.inputs.get(1)?);
    let mut format = None;
    match (&matmul.op, matmul.inputs.get(2)) {
        (Op::MatMul(None), None) if weight.rank() == 2 => {}
        (Op::MatMul(None), Some(&addend)) if weight.rank() == 2 && bias.is_none() => {
            bias = Some(repeated_row(graph, addend)?);
        }
        (&Op::Composite(Composite::QuantizedMatMul(found)), _)
            if found.is_blockwise(weight.dtype) =>
        {
            format = Some(found);
        }
        _ => return None,
    }
    Some(Projection { matmul, format, bias })
}

fn find_head(graph: &Graph) -> Option<Head<'_>> {
    let mut losses = graph.nodes().iter().filter(|node| {
        node.op == Op::Composite(Composite::CrossEntropy)
            && graph.ty(node.inputs[0]).shape.last().and_then(|dim| dim.size()) >= Some(MIN_CLASSES)
    });
    let loss = losses.next()?;
    let logits = MatrixOf::new(graph, loss.inputs[0]);
    let readers = matrix_readers(graph);
    let mut others = readers[logits.source].clone();
    others.retain(|reader| reader.outputs != loss.outputs);

    // Were anything else to read the logits or their gradient, they would be computed twice.
    if logits.is_transposed || !has_readers(graph, &readers, logits.source, others.len() + 1) {
        return None;
    }
    let projection = find_projection(graph, &readers, logits.source)?;
    let head = Head { projection, loss, dloss: None, others, gradients: HeadGradients::None };
    let last_axis = graph.ty(loss.inputs[0]).rank() - 1;
    match head.others[..] {
        [] => Some(head),
        [other] if other.op == Op::ArgMax(last_axis) && other.inputs[0] == loss.inputs[0] => {
            Some(head)
        }
        [other]
            if other.op == Op::Composite(Composite::CrossEntropyGrad)
                && other.inputs[..2] == loss.inputs[..] =>
        {
            with_gradients(graph, &readers, head, other)
        }
        _ => None,
    }
}

/// `head` with the matmuls that read the result of `loss_grad`, if nothing else does.
fn with_gradients<'g>(
    graph: &'g Graph,
    readers: &ValueTable<Vec<&'g Node>>,
    head: Head<'g>,
    loss_grad: &Node,
) -> Option<Head<'g>> {
    let Projection { matmul, format, .. } = head.projection;
    let x = MatrixOf::new(graph, matmul.inputs[0]);
    let w = MatrixOf::new(graph, matmul.inputs[1]);
    let dlogits = MatrixOf::new(graph, loss_grad.outputs[0]);
    let is_input_grad = |node: &Node| match format {
        None => factors(graph, node) == Some([dlogits, w.transposed()]),
        Some(format) => {
            node.op == Op::Composite(Composite::QuantizedMatMulGrad(format))
                && MatrixOf::new(graph, node.inputs[0]) == dlogits
                && node.inputs[1..] == matmul.inputs[1..]
                && graph.ty(node.outputs[0]).shape.last() == graph.ty(matmul.inputs[0]).shape.last()
        }
    };

    let all = &readers[dlogits.source];
    let mut others = vec![*all.iter().find(|node| is_input_grad(node))?];
    let mut gradients = HeadGradients::Input;
    if let Some(&weight_grad) = all.iter().find(|node| !is_input_grad(node)) {
        let operands = factors(graph, weight_grad)?;
        gradients = if operands == [x.transposed(), dlogits] {
            HeadGradients::Weight
        } else if operands == [dlogits.transposed(), x] {
            HeadGradients::TransposedWeight
        } else {
            return None;
        };
        if format.is_some() {
            return None;
        }
        others.push(weight_grad);
    }
    let is_whole = has_readers(graph, readers, dlogits.source, others.len());
    is_whole.then_some(Head { dloss: Some(loss_grad.inputs[2]), others, gradients, ..head })
}
