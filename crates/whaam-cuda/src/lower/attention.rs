//! Launches the attention kernels of `attention.cu`, which never store the scores.
//!
//! All tensors are `[examples, heads, rows, columns]`. The kernels read them through their strides, so
//! the transposes around attention cost nothing.

use whaam_compile::KernelInfo;
use whaam_compile::bind::{View, row_major};
use whaam_ir::mask::{KEY_AXIS, QUERY_AXIS};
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

// The positions of the operands, before those of the mask. The last three are the gradient's alone.
const Q: usize = 0;
const K: usize = 1;
const V: usize = 2;
const Y: usize = 3;
const STATISTICS: usize = 4;
const DY: usize = 5;

/// A function of the library.
struct Kernel {
    function: &'static str,
    /// How many matmuls of the size of `q k'` it does.
    matmuls: u64,
}

const FORWARD: Kernel = Kernel { function: "attention", matmuls: 2 };
const QUERY_GRAD: Kernel = Kernel { function: "attention_query_grad", matmuls: 3 };
const KEY_GRAD: Kernel = Kernel { function: "attention_key_grad", matmuls: 4 };

/// With no more keys than this, skipping tiles saves less than the launch that finds them costs.
const FEW_KEYS: usize = 2 * TILE;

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
    let live_tiles = find_live_tiles(binder, attention);
    launch(binder, &FORWARD, attention, live_tiles.as_ref(), &[], &outputs);
    outputs
}

/// Returns the gradients of q, k and v.
pub(super) fn backward(binder: &mut Binder<'_>, attention: Attention) -> Result<Vec<View>> {
    let [q, y, statistics, dy] = [Q, Y, STATISTICS, DY].map(|position| binder.input(position));

    // Both kernels need each query's sum of y * dy.
    let deltas_shape = [&q.shape[..3], &[1]].concat();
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
    let live_tiles = find_live_tiles(binder, attention);
    launch(binder, &QUERY_GRAD, attention, live_tiles.as_ref(), &saved, std::slice::from_ref(&dq));
    launch(binder, &KEY_GRAD, attention, live_tiles.as_ref(), &saved, &[dk.clone(), dv.clone()]);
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
    let data = code.pointer_mut(&live_tiles);
    let result = heads_initializer(&mut code, &data, &live_tiles);
    cuda!(code, "attention_live_tiles({masks}, {result});");
    binder.push(KernelInfo::new("AttentionLiveTiles", binder.node), Work::Launch(code.finish()));
    Some(live_tiles.broadcast(&shape))
}

/// Adds a call of `kernel`, with a block for each tile of rows of the first output. It takes q, k, v
/// and the mask, then `saved` and then `outputs`. The first two of those are y and the statistics.
fn launch(
    binder: &mut Binder<'_>,
    kernel: &Kernel,
    attention: Attention,
    live_tiles: Option<&View>,
    saved: &[View],
    outputs: &[View],
) {
    let mut code = Code::with_library(LIBRARY);
    let tiled = &outputs[0].shape;
    code.set_grid(tiled[0] * tiled[1] * tiled[2].div_ceil(TILE), 1);

    let inputs = binder.inputs();
    let mut shared_fields = Vec::new();
    for position in [Q, K, V] {
        shared_fields.push(input_initializer(&mut code, &inputs[position]));
    }
    shared_fields.push(masks_initializer(&mut code, attention, &inputs));
    shared_fields.push(match attention.mask(&inputs).dropout {
        Some(dropout) => {
            let operands = [dropout.key, dropout.first_counter, dropout.ratio];
            format!("{{{}}}", operands.map(|view| input_initializer(&mut code, &view)).join(", "))
        }
        None => "{}".into(),
    });
    shared_fields.push(optional_initializer(&mut code, live_tiles));

    let mut arguments = Vec::new();
    for view in saved {
        arguments.push(input_initializer(&mut code, view));
    }
    for output in outputs {
        let data = code.pointer_mut(output);
        arguments.push(heads_initializer(&mut code, &data, output));
    }
    // All functions take these as one struct, the library's `Operands`.
    shared_fields.extend(arguments.drain(..2));
    shared_fields.push(code.pass_float(attention.scale.0));
    shared_fields.push(attention.guarded.to_string());
    arguments.insert(0, format!("{{{}}}", shared_fields.join(", ")));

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

/// The braces that initialise the library's `Masks` from a node's `inputs`.
fn masks_initializer(code: &mut Code, attention: Attention, inputs: &[View]) -> String {
    let mask = attention.mask(inputs);
    let operands = [Some(mask.bias), mask.keep, mask.boundaries, mask.coordinates];
    let fields = operands.map(|view| optional_initializer(code, view.as_ref())).join(", ");
    format!("{{{fields}, {}}}", code.pass_int(inputs[Q].shape[QUERY_AXIS]))
}

/// Like [`input_initializer`]. An operand that is missing gets no columns.
fn optional_initializer(code: &mut Code, view: Option<&View>) -> String {
    view.map_or_else(|| "{}".into(), |view| input_initializer(code, view))
}

/// Like [`heads_initializer`], for a tensor that the kernel only reads.
fn input_initializer(code: &mut Code, view: &View) -> String {
    let data = code.pointer(view);
    heads_initializer(code, &data, view)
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
