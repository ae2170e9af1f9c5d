//! The pass `decompose`, which rewrites what a device has no kernel for in terms of what it has.
//!
//! A float16 Add becomes a float32 Add between casts, and a composite such as Softmax becomes the
//! core ops that define it. A core op that is left without a kernel runs on the reference
//! interpreter.

use whaam_ir::{Builder, DType, Graph, Node, Op, Result, Val};

use crate::KernelSet;

pub(super) fn decompose(graph: &Graph, kernels: &dyn KernelSet) -> Result<Graph> {
    let builder = Builder::default();
    let outputs = builder.replay(graph, &builder.inputs_like(graph), |node, inputs| {
        // Autodiff is over, so this marker has done its work.
        if node.op == Op::StopGradient {
            return Ok(inputs.to_vec());
        }
        if kernels.has_kernel(graph, node) {
            return Ok(builder.copy(node, inputs));
        }

        if let Some(wide_outputs) = run_in_wider_types(&builder, node, inputs, kernels) {
            return Ok(cast_to_output_types(graph, node, &wide_outputs));
        }
        if let Op::Composite(composite) = &node.op {
            // A decomposition in half precision would round after each of its steps.
            let wide_inputs: Vec<_> = inputs.iter().map(|input| input.widened()).collect();
            let wide_outputs = composite.decompose(&builder, &wide_inputs)?;
            return Ok(cast_to_output_types(graph, node, &wide_outputs));
        }
        Ok(builder.copy(node, inputs))
    })?;
    builder.finish(&outputs)
}

/// The node's outputs when its inputs are cast to wider types, if there is a kernel for those.
fn run_in_wider_types<'b>(
    builder: &'b Builder,
    node: &Node,
    inputs: &[Val<'b>],
    kernels: &dyn KernelSet,
) -> Option<Vec<Val<'b>>> {
    // The exact types are part of what these ops mean. A split matmul rounds between its pieces, so
    // only the pieces are widened, once they exist.
    let needs_its_types = !node.regions.is_empty()
        || matches!(
            node.op,
            Op::MatMul(Some(_)) | Op::Cast(_) | Op::BitCast(_) | Op::List(_) | Op::Host(_)
        );
    let wide_type = |input: &Val<'_>| wider_type(&node.op, input.dtype());
    if needs_its_types || inputs.iter().all(|input| wide_type(input) == input.dtype()) {
        return None;
    }

    // The device can be asked only about a node that exists. If it declines, that node is dead code.
    let wide_inputs: Vec<_> = inputs.iter().map(|input| input.cast(wide_type(input))).collect();
    let outputs = builder.copy(node, &wide_inputs);
    let new_graph = builder.graph();
    let wide_node = new_graph.producer(outputs.first()?.id)?;
    kernels.has_kernel(&new_graph, wide_node).then_some(outputs)
}

/// The type that arithmetic on a narrow one is done in, with one rounding or wrapping afterwards.
fn wider_type(op: &Op, dtype: DType) -> DType {
    // A composite's integers are indices of a fixed type.
    let is_narrow_integer =
        dtype.is_integer() && dtype.size() < 8 && !matches!(op, Op::Composite(_));
    match dtype {
        DType::F16 | DType::BF16 => DType::F32,
        _ if is_narrow_integer => DType::I64,
        _ => dtype,
    }
}

fn cast_to_output_types<'b>(graph: &Graph, node: &Node, results: &[Val<'b>]) -> Vec<Val<'b>> {
    let pairs = results.iter().zip(&node.outputs);
    pairs.map(|(result, &output)| result.cast(graph.ty(output).dtype)).collect()
}
