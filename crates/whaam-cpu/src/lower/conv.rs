//! Convolutions and pools, which keep their images channels-last.

use whaam_compile::AxisOrder;
use whaam_ir::{Result, Window};
use whaam_kernels::conv::{Axis, Choices, Convolution, Direction, Geometry, MaxPool, MaxPoolGrad};

use super::matmul::AddendSlot;
use crate::binder::{Binder, Emit};
use crate::view::{InMemory, View, channels_last};

pub(super) fn weight_order(rank: usize) -> AxisOrder {
    (2..rank).chain([1, 0]).collect()
}

/// The geometry of `window` between an input of shape `x` and an output of shape `y`.
fn geometry(window: &Window, groups: usize, x: &[usize], y: &[usize]) -> Result<Geometry> {
    let mut axes = [Axis::ABSENT; 2];
    for (at, (axis, slide)) in axes[2 - window.len()..].iter_mut().zip(window).enumerate() {
        let (size, stride, dilation) = (slide.size, slide.stride, slide.dilation);
        *axis = Axis {
            input: x[2 + at],
            output: y[2 + at],
            size,
            stride,
            dilation,
            pad: slide.pads.before.bound()? as isize,
        };
    }
    Ok(Geometry { batch: x[0], axes, in_channels: x[1], out_channels: y[1], groups })
}

pub(super) fn conv(
    b: &mut Binder<'_>,
    window: &Window,
    groups: usize,
    direction: Direction,
) -> Result<View> {
    let (first, second, result) = (b.input(0), b.input(1), b.output_shape(0));
    let (images, weights) = (channels_last(result.len()), weight_order(result.len()));
    let (x, y, second_order, result_order) = match direction {
        Direction::Forward => (&first.shape, &result, &weights, &images),
        Direction::InputGrad => (&result, &first.shape, &weights, &images),
        Direction::WeightGrad => (&first.shape, &second.shape, &images, &weights),
    };
    let geometry = geometry(window, groups, x, y)?;
    let choices =
        Choices { allows_winograd: b.options.winograd, is_prepacked: b.packed(1).is_some() };
    let plan = Convolution::new(geometry, direction, choices, b.device.isa, b.device.threads);
    let name = format!("{} {} {x:?} to {y:?}", b.node.op.name(), plan.algorithm());
    let second = if choices.is_prepacked {
        second.whole_buffer()
    } else {
        b.dense(&second, second_order).slot()
    };
    let operands = [b.dense(&first, &images).slot(), second];
    let (addend, output) = AddendSlot::with_output(b, result_order);
    let (temporary, out) = (b.temporary(plan.temporary_len()), output.slot());
    b.emit_product(
        &name,
        geometry.flops(),
        (operands, &output),
        move |frame, workers, epilogue| {
            plan.run(
                workers,
                operands.map(|slot| frame.read(slot)),
                addend.output(frame, epilogue, [temporary, out]),
            );
        },
    );
    Ok(output)
}

pub(super) fn max_pool(b: &mut Binder<'_>, window: &Window) -> Result<Vec<View>> {
    let order = channels_last(window.len() + 2);
    let x = b.dense(&b.input(0), &order);
    let outputs = vec![b.output_in(0, &order), b.output_in(1, &order)];
    let plan = MaxPool::new(geometry(window, 1, &x.shape, &outputs[0].shape)?);
    let (x, y, taps) = (x.slot(), outputs[0].slot(), outputs[1].slot());
    let needs_taps = b.is_read(1);
    b.emit("MaxPool", 0, move |frame, workers| match needs_taps {
        true => plan.forward(workers, frame.read(x), frame.write(y), frame.write(taps)),
        false => plan.maxima(workers, frame.read(x), frame.write(y)),
    });
    Ok(outputs)
}

pub(super) fn max_pool_grad(b: &mut Binder<'_>, window: &Window) -> Result<View> {
    let order = channels_last(window.len() + 2);
    let (taps, dy) = (b.dense(&b.input(0), &order), b.dense(&b.input(1), &order));
    let output = b.output_in(0, &order);
    let plan = MaxPoolGrad::new(geometry(window, 1, &output.shape, &dy.shape)?);
    let (taps, dy, dx) = (taps.slot(), dy.slot(), output.slot());
    b.emit("MaxPoolGrad", 0, move |frame, workers| {
        plan.run(workers, frame.read(taps), frame.read(dy), frame.write(dx))
    });
    Ok(output)
}
