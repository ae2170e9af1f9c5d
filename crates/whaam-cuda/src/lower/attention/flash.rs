//! Launches the kernels of `attention/flash.cu`, which multiply in bf16 on tensor cores: one for the
//! forward pass, and two for the backward pass.

use whaam_compile::bind::{View, row_major};
use whaam_ir::mask::{Mask, QUERY_AXIS};
use whaam_ir::{Attention, DType};

use super::{
    DY, FORWARD_MATMULS, K, KEY_GRAD_MATMULS, Q, QUERY_GRAD_MATMULS, STATISTICS, TILE, TOKEN_MAJOR,
    V, Y, count_blocks, dropout_initializer, head_width, masks_initializer, push,
};
use crate::Arithmetic;
use crate::codegen::matrices::{DEPTH, Moves, TENSOR_THREADS};
use crate::codegen::{Code, cuda};
use crate::lower::{Binder, narrow};
use crate::plan::Block;

const LIBRARY: &str = concat!(
    include_str!("../../../kernels/matrix.cu"),
    include_str!("../../../kernels/tensor_cores.cu"),
    include_str!("../../../kernels/attention/operands.cu"),
    include_str!("../../../kernels/attention/tile_kinds.cu"),
    include_str!("../../../kernels/attention/flash.cu"),
);
// These are the same as in the library.
const MAX_TILES: usize = 2048;
const SHORT_STEP: usize = 32;
/// The number of floats in the library's `QueryTerms`.
const QUERY_TERMS: usize = 4;

const MAX_HEAD_WIDTH: usize = 128;
/// Up to this width, a block has the shared memory for steps of a whole tile, and a thread has the
/// registers for the gradients of both keys and values.
const NARROW_HEAD: usize = 64;

/// How a kernel divides its work. The choices leave NVRTC no need to spill registers, which
/// `bench/checks/test_machine_code.py` checks.
struct Tuning {
    /// How many rows of the other sequence a block takes at a time.
    step: usize,
    /// How many blocks share a multiprocessor. Two leave a thread 255 registers, and three 168.
    resident: usize,
}

impl Tuning {
    fn forward(width: usize, mask: &Mask<View>) -> Self {
        // A mask that differs between queries takes registers for each score of a step.
        let is_per_key =
            mask.boundaries.is_none() && mask.keep.is_none() && mask.bias.repeats_along(QUERY_AXIS);
        let step = if width <= NARROW_HEAD && is_per_key { TILE } else { SHORT_STEP };
        Self { step, resident: if width <= NARROW_HEAD { 3 } else { 2 } }
    }

    fn query_grad(width: usize) -> Self {
        Self { step: SHORT_STEP, resident: if width <= NARROW_HEAD { 3 } else { 2 } }
    }

    fn key_grad(width: usize) -> Self {
        Self { step: SHORT_STEP, resident: if width <= NARROW_HEAD / 2 { 3 } else { 2 } }
    }
}

/// Whether these kernels take the current node. The answer is the same for its gradient.
pub(super) fn applies(binder: &Binder<'_>) -> bool {
    let longest_sequence = binder.input(Q).shape[2].max(binder.input(K).shape[2]);
    binder.device.arithmetic == Arithmetic::Bf16
        && binder.options.tensor_core_attention
        && head_width(binder) <= MAX_HEAD_WIDTH
        && longest_sequence <= MAX_TILES * TILE
}

/// Returns the result, and the statistics that the backward pass needs.
pub(super) fn forward(binder: &mut Binder<'_>, attention: Attention) -> Vec<View> {
    let y = narrow::output_in(binder, 0, &TOKEN_MAJOR);
    let statistics = binder.output(1);

    let tuning = Tuning::forward(head_width(binder), &attention.mask(&binder.inputs()));
    let Call { mut code, mut arguments } = Call::new(binder, attention, tuning);
    code.set_grid(count_blocks(&y), 1);
    arguments.push(code.heads_mut(&y, Moves::Chunks));
    arguments.push(code.heads_mut(&statistics, Moves::Elements));
    cuda!(code, "flash_attention({});", arguments.join(", "));
    push(binder, "FlashAttention", FORWARD_MATMULS, code);
    vec![y, statistics]
}

/// What the first backward kernel leaves for the second, as in the library.
struct Handover {
    terms: View,
    tile_kinds: View,
}

/// Returns the gradients of q, k and v.
pub(super) fn backward(binder: &mut Binder<'_>, attention: Attention) -> Vec<View> {
    let [dq, dk, dv] = gradients_side_by_side(binder).unwrap_or_else(|| {
        [Q, K, V].map(|position| narrow::output_in(binder, position, &TOKEN_MAJOR))
    });
    let [examples, heads, queries] = [0, 1, 2].map(|axis| dq.shape[axis]);
    let tiles = [examples, heads, queries.div_ceil(TILE), dk.shape[2].div_ceil(TILE)];
    let handover = Handover {
        terms: binder.allocate(DType::F32, &[examples, heads, queries, QUERY_TERMS], &row_major(4)),
        tile_kinds: binder.allocate(DType::U8, &tiles, &row_major(4)),
    };
    query_grad(binder, attention, &handover, &dq);
    key_grad(binder, attention, &handover, &dk, &dv);
    vec![dq, dk, dv]
}

/// One buffer for the three gradients, if q, k and v come from one. A single matmul has then made
/// them, and its gradient needs theirs joined.
fn gradients_side_by_side(binder: &mut Binder<'_>) -> Option<[View; 3]> {
    let [q, k, v] = [Q, K, V].map(|position| binder.input(position));
    let dtype = narrow::output_type(binder, Q);
    let is_like_q = |position: usize| {
        let input = binder.input(position);
        input.buffer == q.buffer
            && input.shape[2..] == q.shape[2..]
            && narrow::output_type(binder, position) == dtype
    };
    if !is_like_q(K) || !is_like_q(V) {
        return None;
    }
    let mut shape = q.shape.clone();
    shape[1] += k.shape[1] + v.shape[1];
    let all = binder.allocate(dtype, &shape, &TOKEN_MAJOR);
    let mut first_head = 0;
    Some([q, k, v].map(|input| {
        let heads = all.sliced(1, first_head, input.shape[1], 1);
        first_head += input.shape[1];
        heads
    }))
}

fn query_grad(binder: &mut Binder<'_>, attention: Attention, handover: &Handover, dq: &View) {
    let tuning = Tuning::query_grad(head_width(binder));
    let Call { mut code, mut arguments } = Call::new(binder, attention, tuning);
    code.set_grid(count_blocks(dq), 1);
    arguments.push(code.heads(&binder.input(Y), Moves::Chunks));
    arguments.push(code.heads(&binder.input(STATISTICS), Moves::Elements));
    arguments.push(code.heads(&binder.input(DY), Moves::Chunks));
    let terms = code.heads_mut(&handover.terms, Moves::Elements);
    let tile_kinds = code.heads_mut(&handover.tile_kinds, Moves::Elements);
    arguments.push(format!("{{{terms}, {tile_kinds}}}"));
    arguments.push(code.heads_mut(dq, Moves::Chunks));
    cuda!(code, "flash_query_grad({});", arguments.join(", "));
    push(binder, "FlashAttentionQueryGrad", QUERY_GRAD_MATMULS, code);
}

fn key_grad(
    binder: &mut Binder<'_>,
    attention: Attention,
    handover: &Handover,
    dk: &View,
    dv: &View,
) {
    let tuning = Tuning::key_grad(head_width(binder));
    let Call { mut code, mut arguments } = Call::new(binder, attention, tuning);
    arguments.push(code.heads(&binder.input(DY), Moves::Chunks));
    let terms = code.heads(&handover.terms, Moves::Elements);
    let tile_kinds = code.heads(&handover.tile_kinds, Moves::Elements);
    arguments.push(format!("{{{terms}, {tile_kinds}}}"));
    arguments.push(code.heads_mut(dk, Moves::Chunks));
    arguments.push(code.heads_mut(dv, Moves::Chunks));
    let arguments = arguments.join(", ");

    let mut matmuls = KEY_GRAD_MATMULS;
    if head_width(binder) <= NARROW_HEAD {
        code.set_grid(count_blocks(dk), 1);
        cuda!(code, "flash_key_grad<Gives::Both>({arguments});");
    } else {
        code.set_grid(count_blocks(dk), 2);
        cuda!(
            code,
            "if (blockIdx.y == 0) flash_key_grad<Gives::Keys>({arguments});
             else flash_key_grad<Gives::Values>({arguments});"
        );
        // Both blocks compute the scores.
        matmuls += 1;
    }
    push(binder, "FlashAttentionKeyGrad", matmuls, code);
}

/// A kernel, and the arguments so far of the library's function that it will call.
struct Call {
    code: Code,
    arguments: Vec<String>,
}

impl Call {
    /// Starts with what all three functions take: their shared memory, the scoring, q, k and v.
    fn new(binder: &Binder<'_>, attention: Attention, Tuning { step, resident }: Tuning) -> Self {
        let mut code = Code::with_library(LIBRARY);
        code.set_block(Block { threads: TENSOR_THREADS, resident: Some(resident) });
        let width = head_width(binder).next_multiple_of(DEPTH);
        cuda!(code, "__shared__ Stages<{width}, {step}> stages;");

        let inputs = binder.inputs();
        let masks = masks_initializer(&mut code, attention, &inputs);
        let dropout = dropout_initializer(&mut code, attention, &inputs);
        let scale = code.pass_float(attention.scale.0);
        let scoring = format!("{{{masks}, {dropout}, {scale}, {}}}", attention.guarded);
        let mut arguments = vec!["stages".into(), scoring];
        for position in [Q, K, V] {
            arguments.push(code.heads(&inputs[position], Moves::Chunks));
        }
        Self { code, arguments }
    }
}
