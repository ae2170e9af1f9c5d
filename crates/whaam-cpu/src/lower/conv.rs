//! Convolutions and max pools, with their gradients.
//!
//! The kernels take images with their channels last, so that one pixel's channels fill vectors. Their
//! results have that layout too, and elementwise ops pass it on, so a network converts its input at most
//! once. A first layer with few channels reads it as it comes.

use std::sync::Arc;

use whaam_compile::AxisOrder;
use whaam_compile::bind::{View, channels_last, row_major};
use whaam_ir::{Result, Window};
use whaam_kernels::conv::{Axis, Choices, Convolution, Direction, Geometry, MaxPool, MaxPoolGrad};

use super::epilogue::{MatMulKernel, Summing, allow_summing, emit_matmul};
use super::matmul::OutputSlots;
use super::narrow::{FloatSlot, widened};
use super::{Binder, prepacked};
use crate::frame::Slot;
use crate::view::InMemory;

/// The layout `[taps..., inputs, outputs]`, in which a weight is the right operand of a matmul.
pub(super) fn weight_order(rank: usize) -> AxisOrder {
    (2..rank).chain([1, 0]).collect()
}

/// The sizes that the kernels need, for `window` between an input and an output of these shapes.
fn geometry(
    window: &Window,
    groups: usize,
    input_shape: &[usize],
    output_shape: &[usize],
) -> Result<Geometry> {
    // The kernels always have two spatial axes, so a signal is an image of one row.
    let mut axes = [Axis::ABSENT; 2];
    let absent_axes = axes.len() - window.len();
    for (spatial, window_axis) in window.iter().enumerate() {
        axes[absent_axes + spatial] = Axis {
            input: input_shape[2 + spatial],
            output: output_shape[2 + spatial],
            size: window_axis.size,
            stride: window_axis.stride,
            dilation: window_axis.dilation,
            pad: window_axis.pads.before.bound()? as isize,
        };
    }
    Ok(Geometry {
        batch: input_shape[0],
        axes,
        in_channels: input_shape[1],
        out_channels: output_shape[1],
        groups,
    })
}

/// `view` in the layout `order`, and widened if `plan` cannot do that itself.
fn operand(binder: &mut Binder<'_>, plan: &Convolution, view: &View, order: &[usize]) -> FloatSlot {
    let dense = binder.dense(view, order);
    if plan.reads_narrow_images() {
        FloatSlot::of(&dense)
    } else {
        FloatSlot::of(&widened(binder, &dense))
    }
}

/// Lowers Conv, ConvInputGrad or ConvWeightGrad. They take `(x, w)`, `(dy, w)` and `(x, dy)`.
pub(super) fn conv(
    binder: &mut Binder<'_>,
    window: &Window,
    groups: usize,
    direction: Direction,
) -> Result<View> {
    let first = binder.input(0);
    let second = binder.input(1);
    let result_shape = binder.output_shape(0);
    let [x_shape, y_shape] = match direction {
        Direction::Forward => [&first.shape, &result_shape],
        Direction::InputGrad => [&result_shape, &first.shape],
        Direction::WeightGrad => [&first.shape, &second.shape],
    };
    let geometry = geometry(window, groups, x_shape, y_shape)?;
    let is_prepacked = prepacked::packed_input(binder, 1).is_some();
    let choices = Choices {
        allows_winograd: binder.options.winograd,
        is_prepacked,
        has_planar_images: first.is_row_major(),
    };
    let plan =
        Convolution::new(geometry, direction, choices, binder.device.isa, binder.device.threads);
    let name = format!("{} {} {x_shape:?} to {y_shape:?}", binder.node.op.name(), plan.algorithm());

    let image_order = channels_last(result_shape.len());
    let weight_order = weight_order(result_shape.len());
    let [second_order, result_order] = match direction {
        Direction::Forward | Direction::InputGrad => [&weight_order, &image_order],
        Direction::WeightGrad => [&image_order, &weight_order],
    };
    let second = if is_prepacked {
        FloatSlot::whole_buffer(&second)
    } else {
        operand(binder, &plan, &second, second_order)
    };
    let first_order =
        if plan.reads_planes() { row_major(first.rank()) } else { image_order.clone() };
    let first = operand(binder, &plan, &first, &first_order);
    let (slots, output) = OutputSlots::new(binder, result_order, plan.temporary_len());

    let sum_rows = plan.channel_sum_rows();
    let plan = Arc::new(plan);
    let kernel = move |sums: Option<Slot>| -> Arc<MatMulKernel> {
        let plan = Arc::clone(&plan);
        Arc::new(move |frame, workers, epilogue| {
            let operands = [first.read(frame), second.read(frame)];
            let output = slots.borrow_from(frame, epilogue);
            match sums {
                Some(sums) => plan.run_and_sum(workers, operands, output, frame.write(sums)),
                None => plan.run(workers, operands, output),
            }
        })
    };
    emit_matmul(binder, &name, geometry.flops(), &[first.slot, second.slot], &output, kernel(None));
    if let Some(rows) = sum_rows {
        let kernel = Box::new(move |sums| kernel(Some(sums)));
        allow_summing(binder, Summing { rows, result: output.clone(), kernel });
    }
    Ok(output)
}

/// Returns the maximum of each window, and the number of the first tap that has it.
pub(super) fn max_pool(binder: &mut Binder<'_>, window: &Window) -> Result<Vec<View>> {
    let order = channels_last(window.len() + 2);
    let input = binder.dense(&binder.input(0), &order);
    let outputs = vec![binder.output_in(0, &order), binder.output_in(1, &order)];
    let plan = MaxPool::new(geometry(window, 1, &input.shape, &outputs[0].shape)?);

    let x = input.slot();
    let y = outputs[0].slot();
    let taps = outputs[1].slot();
    // Only the gradient reads the taps, so inference leaves them out.
    let needs_taps = binder.is_read(1);
    let kernel: Arc<MatMulKernel> = Arc::new(move |frame, workers, epilogue| {
        let taps = if needs_taps { Some(frame.write(taps)) } else { None };
        plan.run(workers, frame.read(x), frame.write(y), taps, epilogue);
    });
    // The activation that `pool-first` has moved behind the pool becomes its epilogue.
    emit_matmul(binder, "MaxPool", 0, &[x, taps], &outputs[0], kernel);
    Ok(outputs)
}

/// Gives each input element the gradients of all windows in which it was the maximum.
pub(super) fn max_pool_grad(binder: &mut Binder<'_>, window: &Window) -> Result<View> {
    let order = channels_last(window.len() + 2);
    let taps = binder.dense(&binder.input(0), &order).slot();
    let dy = binder.dense(&binder.input(1), &order);
    let output = binder.output_in(0, &order);
    let plan = MaxPoolGrad::new(geometry(window, 1, &output.shape, &dy.shape)?);

    let dy = dy.slot();
    let dx = output.slot();
    let rows = plan.channel_sum_rows();
    let plan = Arc::new(plan);
    let kernel = move |sums: Option<Slot>| -> Arc<MatMulKernel> {
        let plan = Arc::clone(&plan);
        Arc::new(move |frame, workers, epilogue| {
            let sums = sums.map(|sums| frame.write(sums));
            plan.run(workers, frame.read(taps), frame.read(dy), frame.write(dx), epilogue, sums);
        })
    };
    emit_matmul(binder, "MaxPoolGrad", 0, &[taps, dy], &output, kernel(None));
    let kernel = Box::new(move |sums| kernel(Some(sums)));
    allow_summing(binder, Summing { rows, result: output.clone(), kernel });
    Ok(output)
}
