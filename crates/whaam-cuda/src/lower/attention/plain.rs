//! Launches the kernels of `attention/plain.cu`, which compute in f32.

use whaam_compile::KernelInfo;
use whaam_compile::bind::{View, row_major};
use whaam_ir::mask::{KEY_AXIS, QUERY_AXIS};
use whaam_ir::{Attention, DType, Result};

use super::{
    DY, FORWARD_MATMULS, K, KEY_GRAD_MATMULS, Q, QUERY_GRAD_MATMULS, STATISTICS, TILE, TOKEN_MAJOR,
    V, Y, count_blocks, dropout_initializer, head_width, masks_initializer, push,
};
use crate::codegen::matrices::Moves;
use crate::codegen::{Code, cuda};
use crate::lower::{Binder, fusion, narrow};
use crate::plan::Work;

const LIBRARY: &str = concat!(
    include_str!("../../../kernels/matrix.cu"),
    include_str!("../../../kernels/attention/operands.cu"),
    include_str!("../../../kernels/attention/plain.cu"),
);
// These two are the same as in the library.
const SIDE: usize = 16;
pub(super) const MAX_HEAD_WIDTH: usize = 256;

/// A function of the library.
struct Kernel {
    function: &'static str,
    matmuls: u64,
}

const FORWARD: Kernel = Kernel { function: "attention", matmuls: FORWARD_MATMULS };
const QUERY_GRAD: Kernel = Kernel { function: "attention_query_grad", matmuls: QUERY_GRAD_MATMULS };
const KEY_GRAD: Kernel = Kernel { function: "attention_key_grad", matmuls: KEY_GRAD_MATMULS };

/// With no more keys than this, skipping tiles saves less than the launch that finds them costs.
const FEW_KEYS: usize = 2 * TILE;

/// What all three large kernels take from the current node.
struct Operands {
    attention: Attention,
    /// The node's inputs, widened to f32.
    inputs: Vec<View>,
    live_tiles: Option<View>,
}

impl Operands {
    fn new(binder: &mut Binder<'_>, attention: Attention) -> Self {
        let mut inputs = binder.inputs();
        for input in inputs.iter_mut().filter(|input| input.dtype.is_half()) {
            *input = narrow::converted(binder, input, DType::F32);
        }
        Self { attention, inputs, live_tiles: find_live_tiles(binder, attention) }
    }
}

/// Returns the result, and the statistics that the backward pass needs.
pub(super) fn forward(binder: &mut Binder<'_>, attention: Attention) -> Vec<View> {
    let outputs = vec![binder.output_in(0, &TOKEN_MAJOR), binder.output(1)];
    let operands = Operands::new(binder, attention);
    launch(binder, &FORWARD, &operands, &[], &outputs);
    outputs
}

/// Returns the gradients of q, k and v.
pub(super) fn backward(binder: &mut Binder<'_>, attention: Attention) -> Result<Vec<View>> {
    let operands = Operands::new(binder, attention);
    let [y, statistics, dy] = [Y, STATISTICS, DY].map(|position| operands.inputs[position].clone());

    // Both kernels need each query's sum of y * dy.
    let deltas_shape = [&y.shape[..3], &[1]].concat();
    let deltas = binder.allocate(DType::F32, &deltas_shape, &row_major(4));
    let factors = [y.clone(), dy.clone()];
    let targets = std::slice::from_ref(&deltas);
    fusion::emit_formula(binder, "AttentionGrad", &factors, targets, &|_, factors| {
        Ok(vec![(factors[0] * factors[1]).sum(&[3])])
    })?;
    let saved = [y, statistics, dy, deltas];

    let dq = binder.output_in(0, &TOKEN_MAJOR);
    let dk = binder.output_in(1, &TOKEN_MAJOR);
    let dv = binder.output_in(2, &TOKEN_MAJOR);
    launch(binder, &QUERY_GRAD, &operands, &saved, std::slice::from_ref(&dq));
    launch(binder, &KEY_GRAD, &operands, &saved, &[dk.clone(), dv.clone()]);
    Ok(vec![dq, dk, dv])
}

/// Adds the kernel that finds, for each tile of queries, the first tile of keys that it needs and the
/// one after the last, unless there is little to skip.
fn find_live_tiles(binder: &mut Binder<'_>, attention: Attention) -> Option<View> {
    let inputs = binder.inputs();
    let mask = attention.mask(&inputs);
    let is_uniform = mask.bias.repeats_along(QUERY_AXIS) && mask.bias.repeats_along(KEY_AXIS);
    if mask.bias.shape[KEY_AXIS] <= FEW_KEYS || is_uniform {
        return None;
    }

    let q_shape = &inputs[Q].shape;
    let shape = [q_shape[0], q_shape[1], q_shape[2].div_ceil(TILE), 2];
    // Examples, heads or queries that have the same mask share their results.
    let operands = [Some(&mask.bias), mask.boundaries.as_ref(), mask.coordinates.as_ref()];
    let mut distinct = shape;
    for (axis, len) in distinct[..KEY_AXIS].iter_mut().enumerate() {
        if operands.iter().flatten().all(|operand| operand.repeats_along(axis)) {
            *len = 1;
        }
    }
    let live_tiles = binder.allocate(DType::F32, &distinct, &row_major(4));

    let mut code = Code::with_library(LIBRARY);
    code.set_grid(distinct[0] * distinct[1] * distinct[2], 1);
    let masks = masks_initializer(&mut code, attention, &inputs);
    let result = code.heads_mut(&live_tiles, Moves::Elements);
    cuda!(code, "attention_live_tiles({masks}, {result});");
    binder.push(KernelInfo::new("AttentionLiveTiles", binder.node), Work::Launch(code.finish()));
    Some(live_tiles.broadcast(&shape))
}

/// Adds a call of `kernel`, with a block for each tile of rows of the first output. It takes q, k, v
/// and the mask, then `saved` and then `outputs`. The first two of those are y and the statistics.
fn launch(
    binder: &mut Binder<'_>,
    kernel: &Kernel,
    operands: &Operands,
    saved: &[View],
    outputs: &[View],
) {
    let &Operands { attention, ref inputs, ref live_tiles } = operands;
    let mut code = Code::with_library(LIBRARY);
    code.set_grid(count_blocks(&outputs[0]), 1);

    let mut shared_fields = Vec::new();
    for position in [Q, K, V] {
        shared_fields.push(code.heads(&inputs[position], Moves::Elements));
    }
    shared_fields.push(masks_initializer(&mut code, attention, inputs));
    shared_fields.push(dropout_initializer(&mut code, attention, inputs));
    shared_fields.push(code.optional_heads(live_tiles.as_ref()));

    let mut arguments = Vec::new();
    for view in saved {
        arguments.push(code.heads(view, Moves::Elements));
    }
    for output in outputs {
        arguments.push(code.heads_mut(output, Moves::Elements));
    }
    // All functions take these as one struct, the library's `Operands`.
    shared_fields.extend(arguments.drain(..2));
    shared_fields.push(code.pass_float(attention.scale.0));
    shared_fields.push(attention.guarded.to_string());
    arguments.insert(0, format!("{{{}}}", shared_fields.join(", ")));

    let columns_per_thread = head_width(binder).div_ceil(SIDE);
    cuda!(code, "{}<{columns_per_thread}>({});", kernel.function, arguments.join(", "));
    push(binder, &binder.node.op.name(), kernel.matmuls, code);
}
