//! DynamicSlice and DynamicUpdate, which read and write a window of a tensor. The window's start is
//! data, so unlike a fixed slice it cannot be a view. Both keep the layout that the tensor has.

use bytemuck::{cast_slice, cast_slice_mut};
use whaam_compile::bind::{View, leading_order};
use whaam_ir::Combine;
use whaam_kernels::movement::window::{Axis, Window};

use super::Binder;
use super::emit::Emit;
use crate::view::InMemory;

/// Plans how to find the contiguous runs of bytes that `part` covers in `whole`. Both have the layout
/// `order`, and the starts are given for `moving_axes`.
fn plan_window(whole: &View, part: &View, order: &[usize], moving_axes: &[usize]) -> Window {
    let mut axes = Vec::new();
    for &axis in order {
        let start = moving_axes.iter().position(|&moving| moving == axis);
        axes.push(Axis { len: whole.shape[axis], size: part.shape[axis], start });
    }
    Window::new(axes, whole.dtype.size())
}

/// Reads a window of the first input, whose start along each of `axes` the second input gives.
pub(super) fn slice(binder: &mut Binder<'_>, axes: &[usize]) -> View {
    let order = binder.input(0).order();
    let input = binder.dense(&binder.input(0), &order);
    let starts = binder.row_major_input(1);
    let output = binder.output_in(0, &order);

    let window = plan_window(&input, &output, &order, axes);
    let whole = input.slot();
    let part = output.slot();
    binder.emit("DynamicSlice", move |frame, _| {
        let whole: &[u8] = frame.read(whole);
        let part: &mut [u8] = frame.write(part);
        window.for_runs(frame.read(starts), &mut |run| {
            let source = &whole[run.tensor_offset..][..run.len];
            part[run.window_offset..][..run.len].copy_from_slice(source);
        });
    });
    output
}

/// Writes or adds the third input to such a window, in place where that is allowed.
pub(super) fn update(binder: &mut Binder<'_>, axes: &[usize], combine: Combine) -> View {
    let order = leading_order(&[binder.input(0), binder.input(2)]);
    let starts = binder.row_major_input(1);
    let update = binder.dense(&binder.input(2), &order);
    let output = binder.output_holding(0, 0, &order);

    let window = plan_window(&output, &update, &order, axes);
    let part = update.slot();
    let whole = output.slot();
    binder.emit("DynamicUpdate", move |frame, _| {
        let part: &[u8] = frame.read(part);
        let whole: &mut [u8] = frame.write(whole);
        window.for_runs(frame.read(starts), &mut |run| {
            let source = &part[run.window_offset..][..run.len];
            let target = &mut whole[run.tensor_offset..][..run.len];
            match combine {
                Combine::Replace => target.copy_from_slice(source),
                // Only f32 has a kernel for this.
                Combine::Add => add(cast_slice_mut(target), cast_slice(source)),
            }
        });
    });
    output
}

fn add(sums: &mut [f32], terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += term;
    }
}
