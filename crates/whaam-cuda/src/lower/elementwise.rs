//! The frame of every elementwise kernel: it visits each position of some tensors once, and leaves
//! what is computed there to its caller.

use whaam_compile::bind::View;

use crate::codegen::{Code, THREADS, as_bits, cuda, innermost_vectors, origin, scalar};

/// From this many elements on, each thread takes several, so that more loads are under way at once.
const SMALLEST_UNROLLED_COUNT: usize = 1 << 16;
const UNROLLED_ELEMENTS_PER_THREAD: usize = 4;
/// A smaller kernel is no faster in vectors, and takes longer to compile.
const SMALLEST_COUNT_IN_VECTORS: usize = 1 << 11;

/// Writes the code that computes some values at a position, and returns an expression for each.
pub(super) type ValuesAt<'a> = &'a dyn Fn(&mut Code, &[String]) -> Vec<String>;

/// A kernel that writes each of `values` to its target, at all positions of the targets' common shape.
///
/// `operands` must list every view that `values` reads. A thread computes all its values before it
/// stores any, so a target may also be an operand.
pub(super) fn map(operands: &[View], targets: &[View], values: ValuesAt<'_>) -> Code {
    let first_target = &targets[0];
    let count = first_target.count();
    let per_thread =
        if count >= SMALLEST_UNROLLED_COUNT { UNROLLED_ELEMENTS_PER_THREAD } else { 1 };

    let mut code = Code::default();
    code.allow_shared_launch();
    code.set_grid(count.div_ceil(per_thread * THREADS), 1);
    let count = code.pass_int(count);
    cuda!(
        code,
        "const unsigned count = {count};
         const unsigned first = blockIdx.x * {per_thread} * THREADS + threadIdx.x;"
    );
    for (number, target) in targets.iter().enumerate() {
        let ty = scalar::type_name(target.dtype);
        cuda!(
            code,
            "{ty} values{number}[{per_thread}];
             int offsets{number}[{per_thread}];"
        );
    }

    // A thread's elements are a block's width apart, so that a warp's loads are neighbours. Past the
    // end it computes the last element again, which keeps the loop free of branches.
    cuda!(
        code,
        "UNROLL for (int turn = 0; turn < {per_thread}; turn++) {{
             unsigned element = smaller(first + turn * THREADS, count - 1);"
    );
    let mut position = origin(first_target.rank());
    let all_views = [targets, operands].concat();
    code.unravel("element", &first_target.shape, &first_target.order(), &all_views, &mut position);
    for (number, value) in values(&mut code, &position).iter().enumerate() {
        let offset = code.offset(&targets[number], &position);
        cuda!(
            code,
            "values{number}[turn] = {value};
             offsets{number}[turn] = {offset};"
        );
    }
    code.append("}");

    cuda!(
        code,
        "UNROLL for (int turn = 0; turn < {per_thread}; turn++) {{
             if (first + turn * THREADS >= count) continue;"
    );
    for (number, target) in targets.iter().enumerate() {
        let pointer = code.pointer_mut(target);
        cuda!(code, "{pointer}[offsets{number}[turn]] = values{number}[turn];");
    }
    code.append("}");
    code
}

/// A kernel that fills `target` from `source`. `function` turns the expression for an element of the
/// one into that for the other.
pub(super) fn map_one(source: &View, target: &View, function: &dyn Fn(&str) -> String) -> Code {
    map(std::slice::from_ref(source), std::slice::from_ref(target), &|code, position| {
        vec![function(&code.element(source, position))]
    })
}

/// Like [`map`], but with `wide_loads` each thread takes a vector of neighbours if the shape allows.
/// `values` may use the position only to find elements of `operands`.
pub(super) fn map_vectors(
    wide_loads: bool,
    operands: &[View],
    targets: &[View],
    values: ValuesAt<'_>,
) -> Code {
    let shape = &targets[0].shape;
    let order = targets[0].order();
    let all_views = [targets, operands].concat();
    let is_large = targets[0].count() >= SMALLEST_COUNT_IN_VECTORS;
    let vectors = (wide_loads && is_large).then(|| innermost_vectors(shape, &order, &all_views));
    let Some(vectors) = vectors.flatten() else { return map(operands, targets, values) };

    let mut code = Code::default();
    code.allow_shared_launch();
    let thread = code.threads(targets[0].count() / vectors.len);
    let first = code.declare("unsigned", &format!("{thread} * {}", vectors.len));
    let mut position = origin(shape.len());
    code.unravel(&first, shape, &order, &all_views, &mut position);

    let results: Vec<_> =
        targets.iter().map(|target| code.declare_vector(vectors, target.dtype)).collect();
    code.for_each_element(vectors, |code| {
        for (result, value) in results.iter().zip(values(code, &position)) {
            cuda!(code, "{result}.at[in_vector] = {value};");
        }
    });
    for (target, result) in targets.iter().zip(&results) {
        code.store_vector(vectors, target, &position, result);
    }
    code
}

/// A kernel that copies `source` to `target`. If both hold floats, their types may differ.
pub(super) fn copy(wide_loads: bool, source: &View, target: &View) -> Code {
    let mut views = [source.clone(), target.clone()];
    if source.dtype == target.dtype {
        views = views.each_ref().map(as_bits);
    }
    let [source, target] = &views;
    map_vectors(wide_loads, &views[..1], &views[1..], &|code, position| {
        vec![scalar::convert(&code.element(source, position), source.dtype, target.dtype)]
    })
}
