//! Depthwise convolutions, in which each channel has one filter. As matmuls they would have a single
//! column each, so these kernels sum over the taps directly. They read the weight as it is stored.

use std::ops::RangeInclusive;

use whaam_compile::bind::{View, channels_last, row_major};
use whaam_ir::{DType, Dim, Reduction, Result, Window};

use super::{Direction, Sum, Taps, channel_vectors, float_at};
use crate::codegen::{Code, THREADS, Vectors, WARP_SIZE, cuda, origin};
use crate::lower::reduce::reduce_partials;
use crate::lower::{Binder, emit, matmul};

/// A thread of the weight's gradient keeps a vector of sums for each of its taps in registers.
const MOST_TAPS_PER_THREAD: usize = 9;
/// About as many of that kernel's blocks as keep a large GPU busy.
const WANTED_BLOCKS: usize = 512;
/// With fewer positions, a thread would spend most of its time on handing in its sums.
const FEWEST_POSITIONS_PER_THREAD: usize = 16;

/// Whether a convolution with a weight of `[outputs, inputs of a group, taps...]` is depthwise.
pub(super) fn is_depthwise(weight_shape: &[Dim], groups: usize) -> bool {
    weight_shape[0].size() == Some(groups) && weight_shape[1] == Dim::ONE
}

/// The weight's layout. Channels come last, because neighbouring threads have neighbouring channels.
pub(super) fn weight_order(rank: usize) -> Vec<usize> {
    (2..rank).chain([1, 0]).collect()
}

/// The convolution, or in the other direction the gradient of its input.
pub(crate) struct Depthwise {
    window: Window,
    direction: Direction,
    source: View,
    /// As `[1, channels, taps...]`, so that its channels are on the same axis as the images'.
    weight: View,
    addend: Option<View>,
    vectors: Vectors,
    pub(super) target: View,
    /// What the result is clamped to.
    pub(super) bounds: Option<RangeInclusive<f64>>,
}

impl Depthwise {
    pub(super) fn kernel(&self) -> Result<Code> {
        let taps = Taps::new(&self.window, self.direction, &self.source.shape)?;
        let sum = Sum {
            target: &self.target,
            vectors: self.vectors,
            addend: self.addend.as_ref(),
            bounds: self.bounds.clone(),
        };
        Ok(taps.sum_kernel(&sum, &|code, tap, total| {
            let in_weight = [&["0".into(), tap.in_source[1].clone()], &tap.in_window[..]].concat();
            let value = float_at(code, &self.source, &tap.in_source);
            format!("fmaf({value}, {}, {total})", float_at(code, &self.weight, &in_weight))
        }))
    }
}

/// Lowers Conv, or in the other `direction` ConvInputGrad.
pub(super) fn convolve(
    binder: &mut Binder<'_>,
    window: &Window,
    direction: Direction,
) -> Result<View> {
    let source = binder.input(0);
    let mut channels_second = row_major(source.rank());
    channels_second.swap(0, 1);
    let weight = binder.input(1).permuted(&channels_second);
    let target = matmul::output_over_addend(binder, &channels_last(source.rank()));
    let layer = Depthwise {
        window: window.clone(),
        direction,
        addend: matmul::addend(binder, &target),
        vectors: channel_vectors(binder, window, &target, &source),
        source,
        weight,
        target: target.clone(),
        bounds: None,
    };
    emit(binder, &format!("{} depthwise", binder.node.op.name()), layer.kernel()?);
    binder.device.last_depthwise = Some(layer);
    Ok(target)
}

/// How the weight's gradient is spread over threads. A block takes some *columns*, which are vectors
/// of channels, some taps, and one *part* of all examples' positions. Its threads of one column are
/// that column's *lanes*, and take those positions in turn.
struct Split {
    vectors: Vectors,
    columns: usize,
    column_blocks: usize,
    tap_count: usize,
    tap_blocks: usize,
    position_count: usize,
    parts: usize,
}

impl Split {
    fn new(window: &Window, dy: &View, vectors: Vectors) -> Self {
        let all_columns = dy.shape[1] / vectors.len;
        let column_blocks = all_columns.div_ceil(WARP_SIZE);
        let columns = all_columns.div_ceil(column_blocks);
        let tap_count: usize = window.iter().map(|axis| axis.size).product();
        let tap_blocks = tap_count.div_ceil(MOST_TAPS_PER_THREAD);
        let position_count = dy.count() / dy.shape[1];
        let most_parts = position_count / (THREADS / columns * FEWEST_POSITIONS_PER_THREAD);
        let parts = most_parts.min(WANTED_BLOCKS / (column_blocks * tap_blocks)).max(1);
        Self { vectors, columns, column_blocks, tap_count, tap_blocks, position_count, parts }
    }
}

/// The weight's gradient: for each channel and tap, the sum of `x * dy` over examples and positions.
pub(super) fn weight_grad(binder: &mut Binder<'_>, window: &Window) -> Result<View> {
    const NAME: &str = "ConvWeightGrad depthwise";
    let x = binder.input(0);
    let dy = binder.input(1);
    let taps = Taps::new(window, Direction::ToInput, &x.shape)?;
    let split = Split::new(window, &dy, channel_vectors(binder, window, &dy, &x));

    let order = weight_order(x.rank());
    let dw = binder.output_in(0, &order);
    let total = binder.reshaped(&dw.permuted(&order), &[1, split.tap_count, dy.shape[1]]);
    if split.parts == 1 {
        emit(binder, NAME, weight_grad_kernel(&taps, &split, &x, &dy, &total));
        return Ok(dw);
    }
    let shape = [split.parts, split.tap_count, dy.shape[1]];
    let partials = binder.allocate(DType::F32, &shape, &row_major(3));
    emit(binder, NAME, weight_grad_kernel(&taps, &split, &x, &dy, &partials));
    reduce_partials(binder, "Sum", Reduction::Sum, &partials, &total);
    Ok(dw)
}

/// The kernel that writes each part's sums to `sums`, which are `[parts, taps, channels]`.
fn weight_grad_kernel(taps: &Taps<'_>, split: &Split, x: &View, dy: &View, sums: &View) -> Code {
    let Split { vectors, tap_count, tap_blocks, .. } = *split;
    let len = vectors.len;
    let slots = tap_count.div_ceil(tap_blocks);
    let mut code = Code::default();
    code.set_grid(split.column_blocks * tap_blocks, split.parts);

    // A spare thread cannot return, because all must reach the barriers. It gets no positions.
    let columns = code.pass_int(split.columns);
    let channel_count = code.pass_int(dy.shape[1]);
    let position_count = code.pass_int(split.position_count);
    let part_len = code.pass_int(split.position_count.div_ceil(split.parts));
    cuda!(
        code,
        "const unsigned columns = {columns};
         const unsigned lanes = THREADS / columns;
         const unsigned lane = threadIdx.x / columns;
         const int first_tap = blockIdx.x % {tap_blocks} * {slots};
         const int first_channel = blockIdx.x / {tap_blocks} * columns * {len};
         const int channel = first_channel + threadIdx.x % columns * {len};
         const bool is_spare = lane >= lanes || channel >= {channel_count};
         const unsigned start = blockIdx.y * {part_len};
         const unsigned end = is_spare ? 0 : smaller<unsigned>(start + {part_len}, {position_count});
         float totals[{slots}][{len}] = {{}};
         for (unsigned next = start + lane; next < end; next += lanes) {{
             float gradients[{len}];"
    );
    let mut position = origin(dy.rank());
    let mut other_axes = row_major(dy.rank());
    other_axes.remove(1);
    code.unravel("next", &dy.shape, &other_axes, &[], &mut position);
    position[1] = "channel".into();
    code.for_each_element(vectors, |code| {
        cuda!(code, "gradients[in_vector] = {};", float_at(code, dy, &position));
    });

    cuda!(code, "UNROLL for (int slot = 0; slot < {slots}; slot++) {{");
    let mut in_window = Vec::new();
    let mut inner_taps = tap_count;
    for axis in taps.window {
        inner_taps /= axis.size;
        let index = format!("(first_tap + slot) / {inner_taps} % {}", axis.size);
        in_window.push(code.declare("int", &index));
    }
    let mut tap = taps.follow(&mut code, in_window, &position);
    // A tap in the padding loads some other element. Without a branch, all loads can be under way at once.
    for index in &mut tap.in_source[2..] {
        *index = code.declare("int", &format!("{} ? {index} : 0", tap.is_inside));
    }
    code.for_each_element(vectors, |code| {
        let value = float_at(code, x, &tap.in_source);
        cuda!(
            code,
            "float& total = totals[slot][in_vector];
             if ({}) total = fmaf({value}, gradients[in_vector], total);",
            tap.is_inside
        );
    });
    code.append("}\n}");

    // For one tap at a time, a thread for each channel adds up the lanes' sums in a fixed order.
    let sum_position = ["blockIdx.y", "(first_tap + slot)", "summed_channel"].map(String::from);
    let target = code.element_mut(sums, &sum_position);
    cuda!(
        code,
        "__shared__ float staged[THREADS * {len}];
         const int summed_channel = first_channel + threadIdx.x;
         const bool adds_up = threadIdx.x < columns * {len} && summed_channel < {channel_count};
         UNROLL for (int slot = 0; slot < {slots}; slot++) {{
             UNROLL for (int i = 0; i < {len}; i++) staged[threadIdx.x * {len} + i] = totals[slot][i];
             __syncthreads();
             if (adds_up && first_tap + slot < {tap_count}) {{
                 float total = 0;
                 for (unsigned other = 0; other < lanes; other++) {{
                     total += staged[other * columns * {len} + threadIdx.x];
                 }}
                 {target} = total;
             }}
             __syncthreads();
         }}"
    );
    code
}
