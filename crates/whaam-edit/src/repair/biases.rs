//! Puts back biases that an exporter deleted because they were zero.

use std::collections::HashMap;

use whaam_ir::{Result, Tensor};

use crate::Editor;
use crate::parameters::sources::{Sources, call};
use whaam_onnx::proto::{NodeProto, text};

pub(super) fn restore(editor: &mut Editor, repairs: &mut Vec<String>) -> Result<()> {
    let before = editor.document.clone();
    let (sources, stored) =
        (Sources::of(before.graph()), before.stored().collect::<HashMap<_, _>>());
    let (mut restored, mut nodes) = (HashMap::new(), Vec::new());
    for mut node in std::mem::take(&mut editor.document.graph_mut().node) {
        let (arguments, weight) = (sources.arguments(&node), stored.get(node.operand(1)));
        let is_added =
            || sources.reads_of(node.result()).iter().any(|read| call(read.0) == call(&node));
        let len = match (text(&node.op_type), weight.map_or(&[][..], |weight| weight.shape())) {
            _ if !node.operand(2).is_empty() || node.output.is_empty() => None,
            ("Conv", &[outputs, ..]) => Some(outputs),
            ("ConvTranspose", &[_, each, ..]) => {
                each.checked_mul(node.int("group").unwrap_or(1) as usize)
            }
            ("Gemm", &[rows, columns]) => {
                Some(if node.int("transB") == Some(1) { rows } else { columns })
            }
            ("MatMul", &[_, columns]) if !is_added() => Some(columns),
            _ => None,
        };
        let (Some(len), Some(weight), Some(&origin)) =
            (len, weight, arguments.get(1).filter(|own| own.contains("bias")))
        else {
            nodes.push(node);
            continue;
        };
        let zeros = Tensor::zeros(weight.dtype(), &[len])?;
        let bias = restored.entry((origin, len)).or_insert_with(|| {
            repairs.push(format!("restored the deleted bias '{origin}'"));
            editor.store_new(origin, zeros)
        });
        if node.is("MatMul") {
            let product = editor.unique(node.result());
            let sum = NodeProto::of(("", "Add"), &[&product, bias], &node.output, Vec::new());
            node.output = vec![product];
            nodes.extend([node, sum]);
        } else {
            node.input.splice(2.., [bias.clone()]);
            nodes.push(node);
        }
    }
    editor.document.graph_mut().node = nodes;
    Ok(())
}
