//! Launches the attention kernels of `attention.cu`, which never store the scores.
//!
//! All tensors are `[examples, heads, rows, columns]`. The kernels read them through their strides, so
//! the transposes around attention cost nothing.

use whaam_compile::KernelInfo;
use whaam_compile::bind::{View, row_major};
use whaam_ir::{Attention, DType, Graph, Node, Result};

use super::{Binder, count_flops, fusion};
use crate::codegen::{Code, cuda};
use crate::plan::Work;

const LIBRARY: &str = include_str!("../../kernels/attention.cu");
// These three are the same as in the library.
const TILE: usize = 64;
const SIDE: usize = 16;
const MAX_HEAD_WIDTH: usize = 256;

/// The layout of results. It keeps a token's heads together, as the matmuls around attention need.
const TOKEN_MAJOR: [usize; 4] = [0, 2, 1, 3];

// The positions of the operands: `q, k, v, mask`, and for the gradient then `y, statistics, dy`.
const Q: usize = 0;
const V: usize = 2;
const Y: usize = 4;
const DY: usize = 6;
/// All functions take the operands up to the statistics as one struct.
const COMMON_OPERANDS: usize = 6;

/// A function of the library.
struct Kernel {
    function: &'static str,
    /// How many matmuls of the size of `q k'` it does.
    matmuls: u64,
}

const FORWARD: Kernel = Kernel { function: "attention", matmuls: 2 };
const QUERY_GRAD: Kernel = Kernel { function: "attention_query_grad", matmuls: 3 };
const KEY_GRAD: Kernel = Kernel { function: "attention_key_grad", matmuls: 4 };

/// Whether the heads of `node` are known to fit in the kernels' registers and shared memory.
pub(super) fn heads_fit(graph: &Graph, node: &Node) -> bool {
    let fits = |operand: usize| {
        let width = graph.ty(node.inputs[operand]).shape[3].size();
        width.is_some_and(|width| width <= MAX_HEAD_WIDTH)
    };
    fits(Q) && fits(V)
}

/// Returns the result, and the statistics that the backward pass needs.
pub(super) fn forward(binder: &mut Binder<'_>, attention: Attention) -> Vec<View> {
    let outputs = vec![binder.output_in(0, &TOKEN_MAJOR), binder.output(1)];
    launch(binder, &FORWARD, attention, &binder.inputs(), &outputs);
    outputs
}

/// Returns the gradients of q, k and v.
pub(super) fn backward(binder: &mut Binder<'_>, attention: Attention) -> Result<Vec<View>> {
    let mut operands = binder.inputs();

    // Both kernels need each query's sum of y * dy.
    let deltas_shape = [&operands[Q].shape[..3], &[1]].concat();
    let deltas = binder.allocate(DType::F32, &deltas_shape, &row_major(4));
    let factors = [operands[Y].clone(), operands[DY].clone()];
    let targets = std::slice::from_ref(&deltas);
    fusion::emit_formula(binder, "AttentionGrad", &factors, targets, &|_, factors| {
        Ok(vec![(factors[0] * factors[1]).sum(&[3])])
    })?;
    operands.push(deltas);

    let dq = binder.output_in(0, &TOKEN_MAJOR);
    let dk = binder.output_in(1, &TOKEN_MAJOR);
    let dv = binder.output_in(2, &TOKEN_MAJOR);
    launch(binder, &QUERY_GRAD, attention, &operands, std::slice::from_ref(&dq));
    launch(binder, &KEY_GRAD, attention, &operands, &[dk.clone(), dv.clone()]);
    Ok(vec![dq, dk, dv])
}

/// Adds a call of `kernel` on `inputs` and then `outputs`, with a block for each tile of rows of the
/// first output.
fn launch(
    binder: &mut Binder<'_>,
    kernel: &Kernel,
    attention: Attention,
    inputs: &[View],
    outputs: &[View],
) {
    let mut code = Code::with_library(LIBRARY);
    let tiled = &outputs[0].shape;
    code.set_grid(tiled[0] * tiled[1] * tiled[2].div_ceil(TILE), 1);

    let mut tensors = Vec::new();
    for input in inputs {
        let data = code.pointer(input);
        tensors.push(heads_initializer(&mut code, &data, input));
    }
    for output in outputs {
        let data = code.pointer_mut(output);
        tensors.push(heads_initializer(&mut code, &data, output));
    }
    let (common, others) = tensors.split_at(COMMON_OPERANDS);
    let scale = code.pass_float(attention.scale.0);
    let mut arguments = vec![format!("{{{}, {scale}, {}}}", common.join(", "), attention.guarded)];
    arguments.extend_from_slice(others);

    let q_shape = &inputs[Q].shape;
    let v_shape = &inputs[V].shape;
    let columns_per_thread = q_shape[3].max(v_shape[3]).div_ceil(SIDE);
    cuda!(code, "{}<{columns_per_thread}>({});", kernel.function, arguments.join(", "));

    // A matmul does two operations for each score and column, and the two widths are averaged.
    let score_count = [q_shape[0], q_shape[1], q_shape[2], v_shape[2]];
    let flops = count_flops(kernel.matmuls * (q_shape[3] + v_shape[3]) as u64, &score_count);
    let info = KernelInfo { flops, ..KernelInfo::new(binder.node.op.name(), binder.node) };
    binder.push(info, Work::Launch(code.finish()));
}

/// The braces that initialise the library's `Heads` with `view`, whose pointer is `data`.
fn heads_initializer(code: &mut Code, data: &str, view: &View) -> String {
    let head_count = code.pass_int(view.shape[1]);
    let rows = code.pass_int(view.shape[2]);
    let columns = code.pass_int(view.shape[3]);
    let example_stride = code.pass_int(view.strides[0]);
    let head_stride = code.pass_int(view.strides[1]);
    let row_stride = code.pass_int(view.strides[2]);
    // A literal saves a multiplication in the innermost loops.
    let column_stride =
        if view.strides[3] == 1 { "1".into() } else { code.pass_int(view.strides[3]) };

    let first_matrix = format!("{{{data}, {rows}, {columns}, {row_stride}, {column_stride}}}");
    format!("{{{first_matrix}, {head_count}, {example_stride}, {head_stride}}}")
}
