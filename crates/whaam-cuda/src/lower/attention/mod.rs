//! Chooses between the two kinds of attention kernel, neither of which stores the scores, and
//! passes what both take.
//!
//! All tensors are `[examples, heads, rows, columns]`. The kernels read them through their strides, so
//! the transposes around attention cost nothing.

mod flash;
mod plain;

use whaam_compile::KernelInfo;
use whaam_compile::bind::View;
use whaam_ir::mask::{KEY_AXIS, QUERY_AXIS};
use whaam_ir::{Attention, Composite, Graph, Node, Op, Result};

use super::{Binder, count_flops};
use crate::codegen::Code;
use crate::codegen::matrices::Moves;
use crate::plan::Work;

/// A block gives this many rows of one head. `attention/operands.cu` has the same constant.
const TILE: usize = 64;

/// The layout of results. It keeps a token's heads together, as the matmuls around attention need.
const TOKEN_MAJOR: [usize; 4] = [0, 2, 1, 3];

// The positions of the operands, before those of the mask. The last three are the gradient's alone.
const Q: usize = 0;
const K: usize = 1;
const V: usize = 2;
const Y: usize = 3;
const STATISTICS: usize = 4;
const DY: usize = 5;

// How many matmuls of the size of `q k'` each kernel does.
const FORWARD_MATMULS: u64 = 2;
const QUERY_GRAD_MATMULS: u64 = 3;
const KEY_GRAD_MATMULS: u64 = 4;

/// Whether the heads of `node` are known to fit in the kernels' registers and shared memory.
pub(super) fn heads_fit(graph: &Graph, node: &Node) -> bool {
    let fits = |operand: usize| {
        let width = graph.ty(node.inputs[operand]).shape[3].size();
        width.is_some_and(|width| width <= plain::MAX_HEAD_WIDTH)
    };
    fits(Q) && fits(V)
}

/// Whether the kernels of `node` can take its input at `position` in 16 bits.
pub(super) fn reads_narrow(node: &Node, position: usize) -> bool {
    let is_gradient = matches!(node.op, Op::Composite(Composite::AttentionGrad(_)));
    position <= V || (is_gradient && matches!(position, Y | DY))
}

/// Returns the result, and the statistics that the backward pass needs.
pub(super) fn forward(binder: &mut Binder<'_>, attention: Attention) -> Vec<View> {
    if flash::applies(binder) {
        flash::forward(binder, attention)
    } else {
        plain::forward(binder, attention)
    }
}

/// Returns the gradients of q, k and v.
pub(super) fn backward(binder: &mut Binder<'_>, attention: Attention) -> Result<Vec<View>> {
    if flash::applies(binder) {
        Ok(flash::backward(binder, attention))
    } else {
        plain::backward(binder, attention)
    }
}

/// The wider of the current node's keys and values.
fn head_width(binder: &Binder<'_>) -> usize {
    binder.input(Q).width().max(binder.input(V).width())
}

/// How many blocks give all of `result`.
fn count_blocks(result: &View) -> usize {
    result.shape[0] * result.shape[1] * result.shape[2].div_ceil(TILE)
}

/// Adds `code`, which does this many `matmuls`, to the plan.
fn push(binder: &mut Binder<'_>, name: &str, matmuls: u64, code: Code) {
    let q_shape = binder.input(Q).shape;
    let v_shape = binder.input(V).shape;
    // A matmul does two operations for each score and column, and the two widths are averaged.
    let score_count = [q_shape[0], q_shape[1], q_shape[2], v_shape[2]];
    let flops = count_flops(matmuls * (q_shape[3] + v_shape[3]) as u64, &score_count);
    let info = KernelInfo { flops, ..KernelInfo::new(name, binder.node) };
    binder.push(info, Work::Launch(code.finish()));
}

/// The braces that initialise the library's `Masks` from a node's `inputs`.
fn masks_initializer(code: &mut Code, attention: Attention, inputs: &[View]) -> String {
    let mask = attention.mask(inputs);
    let boundary_count = mask.boundaries.as_ref().map_or(0, |view| view.shape[KEY_AXIS]);
    let operands = [Some(mask.bias), mask.keep, mask.boundaries, mask.coordinates];
    let fields = operands.map(|view| code.optional_heads(view.as_ref())).join(", ");
    format!("{{{fields}, {boundary_count}, {}}}", code.pass_int(inputs[Q].shape[QUERY_AXIS]))
}

/// The braces that initialise the library's `Dropout` from a node's `inputs`.
fn dropout_initializer(code: &mut Code, attention: Attention, inputs: &[View]) -> String {
    let Some(dropout) = attention.mask(inputs).dropout else { return "{}".into() };
    let operands = [dropout.key, dropout.first_counter, dropout.ratio];
    format!("{{{}}}", operands.map(|view| code.heads(&view, Moves::Elements)).join(", "))
}
