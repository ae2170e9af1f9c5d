//! Ops whose positions come from data: checks, gathers, scatters and dynamic windows.

use whaam_compile::bind::{View, leading_order, row_major, rows_first};
use whaam_ir::{Combine, DType, IGNORED_LABEL, IndexKind, Reduction};

use super::{Binder, emit};
use crate::code::{Code, as_bits, put, scalar};

const SORT: &str = include_str!("../../kernels/sort.cu");
/// How many keys the first kernel of a sort puts in order.
const FIRST_RUN: usize = 128;
/// No thread adds up more of a scatter's updates, so that a frequent index does not hold up the rest.
const PIECE: usize = 64;

/// The number under which the current node reports a failure.
fn new_check(b: &mut Binder<'_>, code: &mut Code) -> String {
    b.device.checks.push(b.node.clone());
    code.int(b.device.checks.len() - 1)
}

pub(super) fn assert(b: &mut Binder<'_>) -> View {
    let (holds, mut code) = (b.input(1), Code::default());
    let at = code.thread_at(&holds.shape, &holds.order());
    put!(code, "if (!{}) fail(status, {}, 0);", code.element(&holds, &at), new_check(b, &mut code));
    emit(b, "Assert", code);
    b.input(0)
}

pub(super) fn check_index(b: &mut Binder<'_>, len: i64, kind: IndexKind) -> View {
    let (indices, output, mut code) = (b.input(0), b.output(0), Code::default());
    let at = code.thread_at(&output.shape, &output.order());
    put!(
        code,
        "i64 len = {}, given = {}, index = given;",
        code.long(len),
        code.element(&indices, &at)
    );
    if kind == IndexKind::Position {
        code.line("if (index < 0) index += len;");
    }
    let excuse = if kind == IndexKind::Label {
        format!(" && index != {IGNORED_LABEL}")
    } else {
        String::new()
    };
    put!(
        code,
        "if ((index < 0 || index >= len){excuse}) fail(status, {}, given);",
        new_check(b, &mut code)
    );
    put!(code, "{} = index;", code.place(&output, &at));
    emit(b, "CheckIndex", code);
    output
}

pub(super) fn gather(b: &mut Binder<'_>, axis: usize) -> View {
    let (x, indices, output, mut code) =
        (as_bits(&b.input(0)), b.input(1), b.output(0), Code::default());
    let (at, end) = (code.thread_at(&output.shape, &output.order()), axis + indices.rank());
    put!(code, "u64 index = {};", code.element(&indices, &at[axis..end]));
    let found = code.element(&x, &[&at[..axis], &["index".into()], &at[end..]].concat());
    put!(
        code,
        "{} = index < {} ? {found} : 0;",
        code.place(&as_bits(&output), &at),
        code.int(x.shape[axis])
    );
    emit(b, "Gather", code);
    output
}

/// The keys of `indices` into an axis of `len`, in order.
fn sorted(b: &mut Binder<'_>, indices: &View, len: usize) -> View {
    let (count, mut code) = (indices.count(), Code::using(SORT));
    let [mut keys, mut spare] = [(); 2].map(|()| b.allocate(DType::U64, &[count], &[0]));
    let operands = [
        code.pointer(indices),
        code.target(&keys),
        code.thread(count),
        code.int(count),
        code.int(FIRST_RUN),
        code.int(len),
    ];
    put!(code, "sort_runs({});", operands.join(", "));
    emit(b, "Sort", code);
    for run in (0..).map(|doublings| FIRST_RUN << doublings).take_while(|&run| run < count) {
        let mut code = Code::using(SORT);
        let operands = [
            code.pointer(&keys),
            code.target(&spare),
            code.thread(count),
            code.int(count),
            code.int(run),
        ];
        put!(code, "merge_runs({});", operands.join(", "));
        emit(b, "Sort", code);
        std::mem::swap(&mut keys, &mut spare);
    }
    keys
}

/// Adds code that combines, into `total`, the updates from the key `first` on that have its `index`
/// and are in its piece. It leaves `next` after the last of them.
fn combine_piece(
    code: &mut Code,
    reduction: Reduction,
    [keys, updates]: [&View; 2],
    at: &[String],
) {
    put!(
        code,
        "const u64* keys = {};\nconst unsigned count = {}, index = keys[first] >> 32;",
        code.pointer(keys),
        code.int(keys.count())
    );
    let update = code.element(updates, &[&["(unsigned)keys[next]".into()], &at[1..]].concat());
    put!(
        code,
        "{} total = {};",
        scalar::type_name(updates.dtype),
        scalar::neutral(reduction, updates.dtype)
    );
    put!(
        code,
        "unsigned next = first;\nif (first % {PIECE} != 0 && keys[first - 1] >> 32 == index) return;"
    );
    put!(code, "do total = {};", scalar::combine(reduction, "total", &update));
    put!(code, "while (++next < count && next % {PIECE} != 0 && keys[next] >> 32 == index);");
}

/// One thread owns each destination, and takes its updates in their own order.
pub(super) fn scatter(b: &mut Binder<'_>, axis: usize, reduction: Reduction) -> View {
    let (base, indices) = (b.input(0), b.dense_input(1));
    let (axes, count, name) = (rows_first(base.rank(), axis), indices.count(), b.node.op.name());
    let output =
        b.output_holding(0, 0, &if base.is_broadcast() { axes.clone() } else { base.order() });
    if count == 0 {
        return output;
    }
    let mut shape = base.shape.clone();
    shape[axis] = count;
    let (updates, table) =
        (b.reshaped(&b.input(2), &shape).permuted(&axes), output.permuted(&axes));
    let (keys, order) = (sorted(b, &indices, base.shape[axis]), row_major(base.rank()));
    let pieces =
        b.allocate(base.dtype, &[&[count.div_ceil(PIECE)], &updates.shape[1..]].concat(), &order);
    if count > PIECE {
        let mut code = Code::default();
        let at = code.thread_at(&pieces.shape, &order);
        put!(code, "const unsigned first = {} * {PIECE};", at[0]);
        combine_piece(&mut code, reduction, [&keys, &updates], &at);
        put!(code, "{} = total;", code.place(&pieces, &at));
        emit(b, &name, code);
    }
    let mut code = Code::default();
    let at = code.thread_at(&updates.shape, &order);
    put!(code, "const unsigned first = {};", at[0]);
    combine_piece(&mut code, reduction, [&keys, &updates], &at);
    put!(
        code,
        "if (index == {} || (first && keys[first - 1] >> 32 == index)) return;",
        code.int(base.shape[axis])
    );
    let piece = code.element(&pieces, &[&[format!("(next / {PIECE})")], &at[1..]].concat());
    put!(
        code,
        "for (; next < count && keys[next] >> 32 == index; next += {PIECE}) total = {};",
        scalar::combine(reduction, "total", &piece)
    );
    let place = code.place(&table, &[&["index".into()], &at[1..]].concat());
    put!(code, "{place} = {};", scalar::combine(reduction, &place, "total"));
    emit(b, &name, code);
    output
}

/// A thread for each element of `window`, with its position there and in `whole`.
fn in_window(
    code: &mut Code,
    [window, whole, starts]: [&View; 3],
    axes: &[usize],
) -> [Vec<String>; 2] {
    let at = code.thread_at(&window.shape, &window.order());
    let (mut moved, starts) = (at.clone(), code.pointer(starts));
    for (listed, &axis) in axes.iter().enumerate() {
        let len = code.int(whole.shape[axis]);
        moved[axis] = code
            .local("int", format!("({starts}[{listed}] % {len} + {len} + {}) % {len}", at[axis]));
    }
    [at, moved]
}

pub(super) fn dynamic_slice(b: &mut Binder<'_>, axes: &[usize]) -> View {
    let (x, starts, mut code) = (b.input(0), b.dense_input(1), Code::default());
    let output = b.output_in(0, &x.order());
    let [at, moved] = in_window(&mut code, [&output, &x, &starts], axes);
    put!(code, "{} = {};", code.place(&as_bits(&output), &at), code.element(&as_bits(&x), &moved));
    emit(b, "DynamicSlice", code);
    output
}

pub(super) fn dynamic_update(b: &mut Binder<'_>, axes: &[usize], combine: Combine) -> View {
    let (starts, update, mut code) = (b.dense_input(1), b.input(2), Code::default());
    let output = b.output_holding(0, 0, &leading_order(&[b.input(0), update.clone()]));
    let [at, moved] = in_window(&mut code, [&update, &output, &starts], axes);
    match combine {
        Combine::Replace => put!(
            code,
            "{} = {};",
            code.place(&as_bits(&output), &moved),
            code.element(&as_bits(&update), &at)
        ),
        Combine::Add => put!(
            code,
            "{0} = sum({0}, {1});",
            code.place(&output, &moved),
            code.element(&update, &at)
        ),
    }
    emit(b, "DynamicUpdate", code);
    output
}
