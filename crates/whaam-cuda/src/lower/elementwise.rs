//! The frame of every elementwise kernel: it visits each position of some tensors once, and leaves
//! what is computed there to its caller.

use whaam_compile::bind::View;

use crate::codegen::{Code, THREADS, as_bits, cuda, origin, scalar};

/// From this many elements on, each thread takes several, so that more loads are under way at once.
const SMALLEST_UNROLLED_COUNT: usize = 1 << 16;
const UNROLLED_ELEMENTS_PER_THREAD: usize = 4;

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

/// A kernel that copies `source` to `target`. If both hold floats, their types may differ.
pub(super) fn copy(source: &View, target: &View) -> Code {
    if source.dtype == target.dtype {
        map_one(&as_bits(source), &as_bits(target), &str::to_owned)
    } else {
        map_one(source, target, &|element| scalar::cast(element, source.dtype, target.dtype))
    }
}
