//! Dynamic windows, in whatever layout their tensor has.

use whaam_ir::Combine;
use whaam_kernels::movement::window::{Axis, Window};

use crate::binder::{Binder, Emit};
use crate::view::{InMemory, View, leading_order};

fn plan(tensor: &View, window: &View, order: &[usize], axes: &[usize], element: usize) -> Window {
    let axis = |&axis: &usize| Axis {
        len: tensor.shape[axis],
        size: window.shape[axis],
        start: axes.iter().position(|&listed| listed == axis),
    };
    Window::new(order.iter().map(axis).collect(), element)
}

pub(super) fn slice(b: &mut Binder<'_>, axes: &[usize]) -> View {
    let order = b.input(0).order();
    let (x, starts, output) =
        (b.dense(&b.input(0), &order), b.dense_input(1).slot(), b.output_in(0, &order));
    let (window, x, out) =
        (plan(&x, &output, &order, axes, x.dtype.size()), x.slot(), output.slot());
    b.emit("DynamicSlice", 0, move |frame, _| {
        let (x, out) = (frame.read::<u8>(x), frame.write(out));
        window.for_runs(frame.read(starts), &mut |run| {
            out[run.window_offset..][..run.len].copy_from_slice(&x[run.tensor_offset..][..run.len]);
        });
    });
    output
}

pub(super) fn update(b: &mut Binder<'_>, axes: &[usize], combine: Combine) -> View {
    let order = leading_order(&[b.input(0), b.input(2)]);
    let (starts, update) = (b.dense_input(1).slot(), b.dense(&b.input(2), &order));
    let output = b.output_holding(0, 0, &order);
    let (window, update, out) =
        (plan(&output, &update, &order, axes, output.dtype.size()), update.slot(), output.slot());
    b.emit("DynamicUpdate", 0, move |frame, _| {
        let (update, out) = (frame.read::<u8>(update), frame.write(out));
        window.for_runs(frame.read(starts), &mut |run| {
            let out = &mut out[run.tensor_offset..][..run.len];
            let update = &update[run.window_offset..][..run.len];
            match combine {
                Combine::Replace => out.copy_from_slice(update),
                Combine::Add => {
                    let pairs =
                        bytemuck::cast_slice_mut(out).iter_mut().zip(bytemuck::cast_slice(update));
                    pairs.for_each(|(sum, term): (&mut f32, &f32)| *sum += term);
                }
            }
        });
    });
    output
}
