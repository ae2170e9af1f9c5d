//! Ops that move elements to or from positions that are given as data: Gather, DynamicSlice and
//! DynamicUpdate. Scatters, in which several updates may meet, have a separate file.
//!
//! These kernels also run after a failed check, so they must stay within bounds on any index.

use whaam_compile::bind::{View, leading_order};
use whaam_ir::Combine;

use super::{Binder, emit};
use crate::codegen::{Code, Position, Vectors, as_bits, cuda};
use crate::plan::Access;

/// Looks up each index along `axis` of a table. An index outside the table gives zeros.
pub(super) fn gather(binder: &mut Binder<'_>, axis: usize) -> View {
    let table = as_bits(&binder.input(0));
    let indices = binder.input(1);
    let output = binder.output(0);

    // Rows of the table move in vectors.
    let last_axis = output.rank().saturating_sub(1);
    let mut vectors = Vectors { axis: last_axis, len: 1 };
    if axis + 1 < table.rank() {
        let views = std::slice::from_ref(&output);
        vectors = Vectors::along(last_axis, output.width(), views, binder.device.wide_loads);
    }
    let mut vector_counts = output.shape.clone();
    if let Some(count) = vector_counts.last_mut() {
        *count /= vectors.len;
    }

    let mut code = Code::default();
    code.allow_shared_launch();
    let mut position = code.thread_per_position(&vector_counts, &output.order());
    if vectors.len > 1 {
        position[last_axis] =
            code.declare("int", &format!("{} * {}", position[last_axis], vectors.len));
    }
    // The output has the axes of the indices where the table has `axis`.
    let index_axes = axis..axis + indices.rank();
    let index = code.element(&indices, &position[index_axes.clone()]);
    let mut table_position = position.clone();
    table_position.splice(index_axes, ["index".to_owned()]);

    let len = code.pass_int(table.shape[axis]);
    let bits = as_bits(&output);
    let result = code.declare_vector(vectors, bits.dtype);
    // Being unsigned, a negative index is too large.
    cuda!(
        code,
        "{result} = {{}};
         u64 index = {index};
         if (index < {len}) {{"
    );
    code.for_each_element(Vectors { axis: table.rank() - 1, ..vectors }, |code| {
        let found = code.element(&table, &table_position);
        cuda!(code, "{result}.at[in_vector] = {found};");
    });
    code.append("}");
    code.store_vector(vectors, &bits, &position, &result);
    code.limit_accesses(&table, output.bytes());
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
    code.limit_accesses(&whole, output.bytes());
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
            code.note_access(Access::read(&output));
        }
    }
    code.limit_accesses(&output, update.bytes());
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
