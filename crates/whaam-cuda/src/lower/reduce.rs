//! Reductions over any axes, and the ops that are built on them.
//!
//! Several threads of a block, the *lanes*, share each result. Each combines every n-th term, and they
//! then combine their totals in a tree. If there are too few results to keep the GPU busy, the terms
//! are also split into *parts*: each gets separate blocks, and a second kernel reduces their partial
//! results. Shapes alone decide all this, so terms meet in the same order in every run.

use whaam_compile::bind::{View, row_major};
use whaam_ir::{DType, Reduction};

use super::elementwise::{self, ValuesAt};
use super::fusion::computed_type;
use super::{Binder, emit};
use crate::codegen::{Code, THREADS, WARP_SIZE, cuda, origin, scalar};

/// About as many blocks as keep a large GPU busy.
const WANTED_BLOCKS: usize = 1024;
/// A result gets no more lanes than leave each about this many terms.
const MIN_TERMS_PER_LANE: usize = 4;
/// Each lane of a part must have at least this many terms, or a second kernel would not pay.
const MIN_TERMS_PER_LANE_OF_A_PART: usize = 16;
/// Up to this many terms in all, a second kernel would take longer than it saves.
const MOST_TERMS_FOR_ONE_KERNEL: usize = 1 << 15;

/// What a reduction combines. It need not be in memory.
pub(super) struct Terms<'a> {
    /// There is a term at each position of this shape.
    pub shape: &'a [usize],
    /// The order of the axes in the memory that the terms read.
    pub order: &'a [usize],
    /// The views that `values` reads, if it uses the position for nothing else, so that axes may be
    /// merged. Otherwise empty.
    pub mergeable: &'a [View],
    /// The term of each target at a position.
    pub values: ValuesAt<'a>,
}

/// How a reduction is spread over threads.
struct Split {
    /// Both lists are in the order of memory.
    kept_axes: Vec<usize>,
    reduced_axes: Vec<usize>,
    result_count: usize,
    terms_per_result: usize,
    /// The number of threads that share a result. It is a power of two.
    lanes: usize,
    /// How far apart in the block the lanes of one result are.
    lane_stride: usize,
    blocks_per_part: usize,
    parts: usize,
}

impl Split {
    fn new(terms: &Terms<'_>, target_shape: &[usize]) -> Self {
        let shape = terms.shape;
        let is_kept = |axis: &usize| target_shape[*axis] == shape[*axis];
        let (kept_axes, reduced_axes): (Vec<_>, Vec<_>) =
            terms.order.iter().copied().partition(is_kept);
        let result_count: usize = kept_axes.iter().map(|&axis| shape[axis]).product();
        let terms_per_result: usize = reduced_axes.iter().map(|&axis| shape[axis]).product();

        // Neighbouring threads must read neighbouring elements. If those are terms of one result, the
        // lanes are neighbours. If not, up to a warp of neighbours take one result each.
        let innermost_axis = terms.order.iter().rfind(|&&axis| shape[axis] > 1);
        let reduces_innermost = innermost_axis.is_some_and(|axis| !is_kept(axis));
        let max_lanes = if reduces_innermost {
            THREADS
        } else {
            THREADS / result_count.next_power_of_two().min(WARP_SIZE)
        };
        let lanes =
            terms_per_result.div_ceil(MIN_TERMS_PER_LANE).next_power_of_two().min(max_lanes);
        let results_per_block = THREADS / lanes;
        let lane_stride = if reduces_innermost { 1 } else { results_per_block };

        let blocks_per_part = result_count.div_ceil(results_per_block);
        let mut max_parts = terms_per_result / (lanes * MIN_TERMS_PER_LANE_OF_A_PART);
        if result_count * terms_per_result <= MOST_TERMS_FOR_ONE_KERNEL {
            max_parts = 1;
        }
        let parts = max_parts.min(WANTED_BLOCKS / blocks_per_part).max(1);
        Self {
            kept_axes,
            reduced_axes,
            result_count,
            terms_per_result,
            lanes,
            lane_stride,
            blocks_per_part,
            parts,
        }
    }
}

/// Adds the kernels that reduce `terms` to `targets`. Those have the terms' shape, but for a length of
/// 1 along each reduced axis.
pub(super) fn emit_reduction(
    binder: &mut Binder<'_>,
    name: &str,
    reduction: Reduction,
    terms: &Terms<'_>,
    targets: &[View],
) {
    let split = Split::new(terms, &targets[0].shape);
    // The kernel writes to tensors that have a first axis for the part.
    let finals: Vec<_> = targets.iter().map(with_part_axis).collect();
    if split.parts == 1 {
        emit(binder, name, kernel(reduction, terms, &split, targets, &finals));
        return;
    }

    let mut partials = Vec::new();
    for target in targets {
        let shape = [&[split.parts], &target.shape[..]].concat();
        let mut order = vec![0];
        order.extend(target.order().iter().map(|axis| axis + 1));
        partials.push(binder.allocate(target.dtype, &shape, &order));
    }
    emit(binder, name, kernel(reduction, terms, &split, targets, &partials));
    for (partial, total) in partials.iter().zip(&finals) {
        reduce_partials(binder, name, reduction, partial, total);
    }
}

fn with_part_axis(target: &View) -> View {
    target.broadcast(&[&[1], &target.shape[..]].concat())
}

/// Adds one kernel that reduces `partials` along their first axis, where `total` has the length 1.
pub(super) fn reduce_partials(
    binder: &mut Binder<'_>,
    name: &str,
    reduction: Reduction,
    partials: &View,
    total: &View,
) {
    let terms = Terms {
        shape: &partials.shape,
        order: &partials.order(),
        mergeable: std::slice::from_ref(partials),
        values: &|code, position| vec![code.element(partials, position)],
    };
    let split = Split { parts: 1, ..Split::new(&terms, &total.shape) };
    let targets = std::slice::from_ref(total);
    emit(binder, name, kernel(reduction, &terms, &split, targets, &[with_part_axis(total)]));
}

/// The kernel that writes each part's results to `outputs`, which are laid out like `targets` but
/// have a first axis for the part.
fn kernel(
    reduction: Reduction,
    terms: &Terms<'_>,
    split: &Split,
    targets: &[View],
    outputs: &[View],
) -> Code {
    let mut code = Code::default();
    code.set_grid(split.blocks_per_part, split.parts);
    code.allow_shared_launch();

    // A thread past the last result cannot return, because all must reach the barriers. It computes
    // the first result again, and stores nothing.
    let lanes = code.pass_int(split.lanes);
    let lane_stride = code.pass_int(split.lane_stride);
    let result_count = code.pass_int(split.result_count);
    cuda!(
        code,
        "const unsigned lanes = {lanes};
         const unsigned lane_stride = {lane_stride};
         const unsigned lane = threadIdx.x / lane_stride % lanes;
         const unsigned in_block = lane_stride == 1 ? threadIdx.x / lanes : threadIdx.x % lane_stride;
         unsigned result = blockIdx.x * (THREADS / lanes) + in_block;
         const bool is_needed = result < {result_count};
         if (!is_needed) result = 0;"
    );
    let mergeable =
        if terms.mergeable.is_empty() { Vec::new() } else { [terms.mergeable, targets].concat() };
    let mut position = origin(terms.shape.len());
    code.unravel("result", terms.shape, &split.kept_axes, &mergeable, &mut position);
    let output_position = [&["blockIdx.y".to_owned()], &position[..]].concat();

    // Each lane combines its share of the terms.
    let ty = scalar::type_name(targets[0].dtype);
    let mut totals = Vec::new();
    for target in targets {
        totals.push(code.declare(ty, scalar::identity(reduction, target.dtype)));
    }
    let term_count = code.pass_int(split.terms_per_result);
    cuda!(
        code,
        "const unsigned first_term = blockIdx.y * lanes + lane;
         #pragma unroll 4
         for (unsigned term = first_term; term < {term_count}; term += lanes * gridDim.y) {{"
    );
    code.unravel("term", terms.shape, &split.reduced_axes, terms.mergeable, &mut position);
    for (total, term) in totals.iter().zip((terms.values)(&mut code, &position)) {
        cuda!(code, "{total} = {};", scalar::combine(reduction, total, &term));
    }
    code.append("}");

    // The lower half of the lanes takes in the upper half's totals, until one lane is left.
    for (total, output) in totals.iter().zip(outputs) {
        let shared = code.fresh_name();
        let partner = format!("{shared}[threadIdx.x + half * lane_stride]");
        let with_partner = scalar::combine(reduction, total, &partner);
        let element = code.element_mut(output, &output_position);
        cuda!(
            code,
            "__shared__ {ty} {shared}[THREADS];
             {shared}[threadIdx.x] = {total};
             for (unsigned half = lanes / 2; half != 0; half /= 2) {{
                 __syncthreads();
                 if (lane < half) {{
                     {total} = {with_partner};
                     {shared}[threadIdx.x] = {total};
                 }}
             }}
             if (is_needed && lane == 0) {element} = {total};"
        );
    }
    code
}

/// Whether the current node, a sum, keeps only the innermost axis of its input, as a bias's gradient does.
pub(super) fn sums_columns(binder: &Binder<'_>) -> bool {
    let input = binder.input(0);
    let target_shape = target_shape(binder);
    let innermost = input.order().into_iter().rfind(|&axis| input.shape[axis] > 1);
    let width = target_shape.iter().product::<usize>();
    computed_type(&input) == DType::F32
        && (2..input.count()).contains(&width)
        && innermost.is_some_and(|axis| target_shape[axis] == width)
}

/// The output's shape with the input's rank, since SumTo may also drop leading axes.
fn target_shape(binder: &Binder<'_>) -> Vec<usize> {
    let output_shape = binder.output_shape(0);
    let mut shape = vec![1; binder.input(0).rank() - output_shape.len()];
    shape.extend(&output_shape);
    shape
}

/// Lowers Reduce and SumTo, which reduce the input to the output's shape.
pub(super) fn reduce(binder: &mut Binder<'_>, reduction: Reduction) -> View {
    let input = binder.input(0);
    let dtype = computed_type(&input);
    let target = binder.allocate(dtype, &target_shape(binder), &input.order());
    let terms = Terms {
        shape: &input.shape,
        order: &input.order(),
        mergeable: std::slice::from_ref(&input),
        values: &|code, position| {
            vec![scalar::convert(&code.element(&input, position), input.dtype, dtype)]
        },
    };
    let name = format!("{reduction:?}");
    emit_reduction(binder, &name, reduction, &terms, std::slice::from_ref(&target));
    binder.reshaped(&target, &binder.output_shape(0))
}

/// Finds the first maximum along `axis`, as an ordinary maximum of integer keys.
///
/// A key's upper half orders the floats, with NaN highest and both zeros equal. Its lower half is the
/// index with all bits flipped, so that the earlier of two equal floats wins.
pub(super) fn arg_max(binder: &mut Binder<'_>, axis: usize) -> View {
    let input = binder.input(0);
    let output = binder.output(0);
    let best_keys = binder.allocate(DType::I64, &output.shape, &row_major(input.rank()));

    let key_at = |code: &mut Code, position: &[String]| {
        let element = code.element(&input, position);
        let index = &position[axis];
        cuda!(
            code,
            "float value = {element};
             i64 magnitude = __float_as_int(value) & 0x7fffffff;
             i64 rank = value != value ? 0x7fffffff : value < 0 ? -magnitude : magnitude;
             i64 key = rank * (1ll << 32) + ~(unsigned){index};"
        );
        vec!["key".to_owned()]
    };
    let keys =
        Terms { shape: &input.shape, order: &input.order(), mergeable: &[], values: &key_at };
    emit_reduction(binder, "ArgMax", Reduction::Max, &keys, std::slice::from_ref(&best_keys));

    let extract_index =
        elementwise::map_one(&best_keys, &output, &|key| format!("~(unsigned){key}"));
    emit(binder, "ArgMax", extract_index);
    output
}

/// Running sums along `axis`. One thread walks each line, since these are short, such as the
/// positions in a sentence.
pub(super) fn cumulative_sum(binder: &mut Binder<'_>, axis: usize) -> View {
    let input = binder.input(0);
    let output = binder.output_in(0, &input.order());
    let mut other_axes = input.order();
    other_axes.retain(|&other| other != axis);

    let mut code = Code::default();
    let mut position = code.thread_per_position(&input.shape, &other_axes);
    position[axis] = "index".into();
    let ty = scalar::type_name(input.dtype);
    let len = code.pass_int(input.shape[axis]);
    let term = code.element(&input, &position);
    let result = code.element_mut(&output, &position);
    cuda!(
        code,
        "{ty} total = 0;
         for (int index = 0; index < {len}; index++) {{
             total = sum(total, {term});
             {result} = total;
         }}"
    );
    emit(binder, "CumSum", code);
    output
}
