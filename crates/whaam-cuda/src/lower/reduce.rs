//! Reductions over any axes. Shapes alone decide the order in which terms are combined.

use whaam_compile::bind::{View, row_major};
use whaam_ir::{DType, Reduction};

use super::{Binder, emit, group};
use crate::code::{Code, THREADS, origin, put, scalar};

/// About as many blocks as keep a large GPU busy.
const WANTED_BLOCKS: usize = 1024;
/// A thread combines at least this many terms before more blocks are worth a second kernel.
const SHORTEST_RUN: usize = 16;

/// The positions that are reduced, to targets that have length 1 along the reduced axes.
pub(super) struct Domain<'a> {
    pub shape: &'a [usize],
    /// The order of the axes in the terms' memory.
    pub order: &'a [usize],
    /// What the terms read, if nothing but their strides depends on positions.
    pub operands: &'a [View],
}

pub(super) fn emit_reduction(
    b: &mut Binder<'_>,
    (name, reduction): (&str, Reduction),
    Domain { shape, order, operands }: Domain<'_>,
    targets: &[View],
    terms: &dyn Fn(&mut Code, &[String]) -> Vec<String>,
) {
    let is_kept = |axis: &usize| targets[0].shape[*axis] == shape[*axis];
    let (kept, reduced): (Vec<_>, Vec<_>) = order.iter().copied().partition(is_kept);
    let [results, depth] =
        [&kept, &reduced].map(|axes| axes.iter().map(|&axis| shape[axis]).product::<usize>());
    // Neighbouring threads read neighbouring elements, whether those are combined or not.
    let runs_along =
        order.iter().rfind(|&&axis| shape[axis] > 1).is_some_and(|axis| !is_kept(axis));
    let most_lanes =
        if runs_along { THREADS } else { THREADS / results.next_power_of_two().min(32) };
    let lanes = depth.div_ceil(4).next_power_of_two().min(most_lanes);
    let blocks = results.div_ceil(THREADS / lanes);
    let parts = (depth / (lanes * SHORTEST_RUN)).min(WANTED_BLOCKS / blocks).max(1);
    let stacked = |order: Vec<usize>| {
        Vec::from_iter([0].into_iter().chain(order.iter().map(|axis| axis + 1)))
    };
    let finals = Vec::from_iter(
        targets.iter().map(|target| target.broadcast(&[&[1], &target.shape[..]].concat())),
    );
    let partial = |target: &View| {
        b.allocate(target.dtype, &[&[parts], &target.shape[..]].concat(), &stacked(target.order()))
    };
    let stored = if parts == 1 { finals.clone() } else { targets.iter().map(partial).collect() };

    let (mut code, mut at, ty) =
        (Code::default(), origin(shape.len()), scalar::type_name(targets[0].dtype));
    code.grid([blocks, parts]);
    let step = if runs_along { 1 } else { THREADS / lanes };
    put!(
        code,
        "const unsigned lanes = {}, step = {}, lane = threadIdx.x / step % lanes;",
        code.int(lanes),
        code.int(step)
    );
    code.line("unsigned own = blockIdx.x * (THREADS / lanes) + (step == 1 ? threadIdx.x / lanes : threadIdx.x % step);");
    put!(code, "const bool is_needed = own < {};\nown = is_needed ? own : 0;", code.int(results));
    let joinable = if operands.is_empty() { Vec::new() } else { [operands, targets].concat() };
    code.locate("own", (shape, &kept), &joinable, &mut at);
    let place = [&["blockIdx.y".into()], &at[..]].concat();
    let totals = Vec::from_iter(
        targets.iter().map(|target| code.local(ty, scalar::neutral(reduction, target.dtype))),
    );
    put!(
        code,
        "#pragma unroll 4\nfor (unsigned term = blockIdx.y * lanes + lane; term < {}; term += lanes * gridDim.y) {{",
        code.int(depth)
    );
    code.locate("term", (shape, &reduced), operands, &mut at);
    for (total, term) in totals.iter().zip(terms(&mut code, &at)) {
        put!(code, "{total} = {};", scalar::combine(reduction, total, &term));
    }
    code.line("}");
    for (total, target) in totals.iter().zip(&stored) {
        let all = code.name();
        put!(code, "__shared__ {ty} {all}[THREADS];\n{all}[threadIdx.x] = {total};");
        code.line("for (unsigned half = lanes / 2; half; half /= 2) {\n__syncthreads();");
        let pair = scalar::combine(reduction, total, &format!("{all}[threadIdx.x + half * step]"));
        put!(code, "if (lane < half) {all}[threadIdx.x] = {total} = {pair};\n}}");
        put!(code, "if (is_needed && lane == 0) {} = {total};", code.place(target, &place));
    }
    emit(b, name, code);
    if parts > 1 {
        reduce_views(b, (name, reduction), &stored, &finals);
    }
}

fn reduce_views(b: &mut Binder<'_>, form: (&str, Reduction), operands: &[View], targets: &[View]) {
    let domain = Domain { shape: &operands[0].shape, order: &operands[0].order(), operands };
    emit_reduction(b, form, domain, targets, &|code, at| {
        operands.iter().map(|x| code.element(x, at)).collect()
    });
}

/// Reduces the input to the output's shape.
pub(super) fn reduce(b: &mut Binder<'_>, reduction: Reduction) -> View {
    let (x, shape) = (b.input(0), b.output_shape(0));
    let target = [vec![1; x.rank() - shape.len()], shape.clone()].concat();
    let target = b.allocate(x.dtype, &target, &x.order());
    reduce_views(b, (&format!("{reduction:?}"), reduction), &[x], std::slice::from_ref(&target));
    b.reshaped(&target, &shape)
}

/// The largest of keys that order floats as integers do, NaN last, and then earlier positions last.
pub(super) fn arg_max(b: &mut Binder<'_>, axis: usize) -> View {
    let (x, output) = (b.input(0), b.output(0));
    let best = [b.allocate(DType::I64, &output.shape, &row_major(x.rank()))];
    let domain = Domain { shape: &x.shape, order: &x.order(), operands: &[] };
    emit_reduction(b, ("ArgMax", Reduction::Max), domain, &best, &|code, at| {
        put!(code, "float x = {};", code.element(&x, at));
        code.line("i64 size = __float_as_int(x) & 0x7fffffff, rank = x != x ? 0x7fffffff : x < 0 ? -size : size;");
        vec![code.local("i64", format!("rank * (1ll << 32) + ~(unsigned){}", at[axis]))]
    });
    let position =
        |code: &mut Code, at: &[String]| vec![format!("~(unsigned){}", code.element(&best[0], at))];
    emit(b, "ArgMax", group::map(std::slice::from_ref(&output), &best, position));
    output
}

pub(super) fn cumulative_sum(b: &mut Binder<'_>, axis: usize) -> View {
    let (x, mut code) = (b.input(0), Code::default());
    let output = b.output_in(0, &x.order());
    let mut at = code
        .thread_at(&x.shape, &Vec::from_iter(x.order().into_iter().filter(|&other| other != axis)));
    at[axis] = "step".into();
    put!(
        code,
        "{} total = 0;\nfor (int step = 0; step < {}; step++)",
        scalar::type_name(x.dtype),
        code.int(x.shape[axis])
    );
    put!(code, "{} = total = sum(total, {});", code.place(&output, &at), code.element(&x, &at));
    emit(b, "CumSum", code);
    output
}
