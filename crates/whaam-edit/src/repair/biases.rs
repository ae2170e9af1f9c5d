//! Puts back biases that an exporter deleted because they were zero.
//!
//! PyTorch's default exporter drops such a bias, but the node's metadata still shows the call that
//! took it. Without this repair, a freshly initialised model would train with no biases at all.

use std::collections::HashMap;

use whaam_ir::{Result, Tensor};
use whaam_onnx::proto::{NodeProto, text};

use crate::Editor;
use crate::parameters::sources::{Sources, source_call};

/// Where Conv, ConvTranspose and Gemm take their bias.
const BIAS_INPUT: usize = 2;

pub(super) fn restore(editor: &mut Editor, repairs: &mut Vec<String>) -> Result<()> {
    let original = editor.document.clone();
    let sources = Sources::of(original.graph());
    let stored: HashMap<_, _> = original.stored().collect();

    // The initializer for each bias of the source. Several calls of one layer share it.
    let mut restored = HashMap::new();
    let mut nodes = Vec::new();
    for mut node in std::mem::take(&mut editor.document.graph_mut().node) {
        let Some(&weight) = stored.get(node.operand(1)) else {
            nodes.push(node);
            continue;
        };
        let Some(DeletedBias { origin, len }) = deleted_bias(&node, weight, &sources) else {
            nodes.push(node);
            continue;
        };
        let zeros = Tensor::zeros(weight.dtype(), &[len])?;
        let bias = restored.entry((origin, len)).or_insert_with(|| {
            repairs.push(format!("restored the deleted bias '{origin}'"));
            editor.store_new(origin, zeros)
        });

        if node.is("MatMul") {
            // A MatMul takes no bias, so an Add follows it and takes over its output.
            let unbiased = editor.unique(node.result());
            let mut sum = NodeProto::new("Add", &[&unbiased, bias], &[]);
            sum.output = std::mem::replace(&mut node.output, vec![unbiased]);
            nodes.extend([node, sum]);
        } else {
            node.input.truncate(BIAS_INPUT);
            node.input.push(bias.clone());
            nodes.push(node);
        }
    }
    editor.document.graph_mut().node = nodes;
    Ok(())
}

struct DeletedBias<'g> {
    /// Its name in the source model.
    origin: &'g str,
    len: usize,
}

/// The bias that the source passed to the layer `node`, if the graph no longer has it.
fn deleted_bias<'g>(
    node: &NodeProto,
    weight: &Tensor,
    sources: &Sources<'g>,
) -> Option<DeletedBias<'g>> {
    let origin = *sources.arguments(node).get(1)?;
    if !origin.contains("bias") || !node.operand(BIAS_INPUT).is_empty() || node.output.is_empty() {
        return None;
    }
    let len = match (text(&node.op_type), weight.shape()) {
        ("Conv", &[channels, ..]) => channels,
        ("ConvTranspose", &[_, channels_per_group, ..]) => {
            channels_per_group.checked_mul(node.int("group").unwrap_or(1) as usize)?
        }
        ("Gemm", &[rows, _]) if node.int("transB").unwrap_or(0) != 0 => rows,
        ("Gemm", &[_, columns]) => columns,
        ("MatMul", &[_, columns]) if !is_continued(node, sources) => columns,
        _ => return None,
    };
    Some(DeletedBias { origin, len })
}

/// Whether another node from the same call of the source reads the result, as the Add of a bias does.
fn is_continued(matmul: &NodeProto, sources: &Sources<'_>) -> bool {
    let readers = sources.reads_of(matmul.result());
    readers.iter().any(|reader| source_call(reader.node) == source_call(matmul))
}
