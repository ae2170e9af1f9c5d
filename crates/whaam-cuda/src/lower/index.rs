//! Ops that move elements to or from positions that are given as data: Gather, DynamicSlice and
//! DynamicUpdate. Scatters, in which several updates may meet, have a separate file.
//!
//! These kernels also run after a failed check, so they must stay within bounds on any index.

use whaam_compile::bind::{View, leading_order};
use whaam_ir::Combine;

use super::{Binder, emit};
use crate::codegen::{Code, Position, as_bits, cuda};

/// Looks up each index along `axis` of a table. An index outside the table gives zeros.
pub(super) fn gather(binder: &mut Binder<'_>, axis: usize) -> View {
    let table = as_bits(&binder.input(0));
    let indices = binder.input(1);
    let output = binder.output(0);

    let mut code = Code::default();
    let position = code.thread_per_position(&output.shape, &output.order());
    // The output has the axes of the indices where the table has `axis`.
    let index_axes = axis..axis + indices.rank();
    let index = code.element(&indices, &position[index_axes.clone()]);
    let mut table_position = position.clone();
    table_position.splice(index_axes, ["index".to_owned()]);

    let found = code.element(&table, &table_position);
    let result = code.element_mut(&as_bits(&output), &position);
    let len = code.pass_int(table.shape[axis]);
    // Being unsigned, a negative index is too large.
    cuda!(
        code,
        "u64 index = {index};
         {result} = index < {len} ? {found} : 0;"
    );
    emit(binder, "Gather", code);
    output
}

/// Reads a part of the first input, whose start along each of `axes` the second input gives.
pub(super) fn dynamic_slice(binder: &mut Binder<'_>, axes: &[usize]) -> View {
    let whole = binder.input(0);
    let starts = binder.dense_input(1);
    let output = binder.output_in(0, &whole.order());

    let mut code = Code::default();
    let in_part = code.thread_per_position(&output.shape, &output.order());
    let in_whole = shifted(&mut code, &in_part, &starts, axes, &whole.shape);
    let source = code.element(&as_bits(&whole), &in_whole);
    let target = code.element_mut(&as_bits(&output), &in_part);
    cuda!(code, "{target} = {source};");
    emit(binder, "DynamicSlice", code);
    output
}

/// Writes or adds the third input to such a part, in place where that is allowed.
pub(super) fn dynamic_update(binder: &mut Binder<'_>, axes: &[usize], combine: Combine) -> View {
    let starts = binder.dense_input(1);
    let update = binder.input(2);
    let order = leading_order(&[binder.input(0), update.clone()]);
    let output = binder.output_holding(0, 0, &order);

    let mut code = Code::default();
    let in_part = code.thread_per_position(&update.shape, &update.order());
    let in_whole = shifted(&mut code, &in_part, &starts, axes, &output.shape);
    match combine {
        Combine::Replace => {
            let source = code.element(&as_bits(&update), &in_part);
            let target = code.element_mut(&as_bits(&output), &in_whole);
            cuda!(code, "{target} = {source};");
        }
        Combine::Add => {
            let source = code.element(&update, &in_part);
            let target = code.element_mut(&output, &in_whole);
            cuda!(code, "{target} = sum({target}, {source});");
        }
    }
    emit(binder, "DynamicUpdate", code);
    output
}

/// `position` moved by `starts` along `axes`. It wraps around the ends of `whole_shape`.
fn shifted(
    code: &mut Code,
    position: &[String],
    starts: &View,
    axes: &[usize],
    whole_shape: &[usize],
) -> Position {
    let starts = code.pointer(starts);
    let mut shifted = position.to_vec();
    for (number, &axis) in axes.iter().enumerate() {
        let len = code.pass_int(whole_shape[axis]);
        let index = &position[axis];
        // C's remainder of a negative start is negative, so one length is added.
        let wrapped = format!("({starts}[{number}] % {len} + {len} + {index}) % {len}");
        shifted[axis] = code.declare("int", &wrapped);
    }
    shifted
}
