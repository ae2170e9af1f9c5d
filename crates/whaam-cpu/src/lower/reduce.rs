//! The vectorised reductions of floats: sums, maxima, minima and ArgMax.

use whaam_compile::bind::View;
use whaam_ir::{DType, Reduction};
use whaam_kernels::AxisSplit;
use whaam_kernels::reduce::{self, Kind, Reduce};

use super::Binder;
use super::emit::Emit;
use super::epilogue::try_append_channel_sums;
use super::narrow::{self, FloatSlot};
use crate::view::InMemory;

/// The current node's output shape with the rank of its input, since SumTo may also drop leading axes.
pub(super) fn reduced_shape(binder: &Binder<'_>) -> Vec<usize> {
    let output_shape = binder.output_shape(0);
    let mut shape = vec![1; binder.input(0).rank() - output_shape.len()];
    shape.extend(output_shape);
    shape
}

/// The layout in which `axis` is innermost, and the others keep their order.
pub(super) fn axis_last(rank: usize, axis: usize) -> Vec<usize> {
    (0..rank).filter(|&other| other != axis).chain([axis]).collect()
}

/// Reduces the input to the output's shape, in whatever layout it has.
///
/// The kernel reduces the middle of three axes. So each run of reduced axes that are neighbours in
/// memory takes one kernel. A sum of channels-last images over all but their channels is a single run.
pub(super) fn reduce(binder: &mut Binder<'_>, reduction: Reduction) -> View {
    let kind = match reduction {
        Reduction::Max => Kind::Max,
        Reduction::Min => Kind::Min,
        Reduction::Sum => Kind::Sum,
        Reduction::Product => unreachable!("a product has only a sequential kernel"),
    };
    let name = format!("{reduction:?}");
    let target_shape = reduced_shape(binder);
    let mut value = binder.input(0);
    if reduction == Reduction::Sum
        && let Some(sums) = try_append_channel_sums(binder, &target_shape)
    {
        value = sums;
    }
    let order = value.order();

    while let Some(start) = order.iter().position(|&axis| value.shape[axis] != target_shape[axis]) {
        let (outer_axes, rest) = order.split_at(start);
        let run_len = rest.iter().take_while(|&&axis| target_shape[axis] == 1).count();
        let (reduced_axes, inner_axes) = rest.split_at(run_len);
        let count = |axes: &[usize]| axes.iter().map(|&axis| value.shape[axis]).product();
        let split = AxisSplit {
            outer: count(outer_axes),
            len: count(reduced_axes),
            inner: count(inner_axes),
        };
        let plan = Reduce::new(kind, split);

        let source = FloatSlot::of(&binder.dense(&value, &order));
        let mut shape = value.shape.clone();
        for &axis in reduced_axes {
            shape[axis] = 1;
        }
        value = binder.allocate(DType::F32, &shape, &order);
        let temporary = binder.temporary(plan.temporary_len());
        let result = value.slot();
        binder.emit(&name, move |frame, workers| {
            plan.run(workers, source.read(frame), frame.write(temporary), frame.write(result));
        });
    }
    // With nothing to reduce, this is still the input.
    let value = narrow::widened(binder, &value);
    binder.reshaped(&value, &binder.output_shape(0))
}

/// Finds the first maximum along `axis`.
pub(super) fn arg_max(binder: &mut Binder<'_>, axis: usize) -> View {
    let input = binder.input(0);
    let order = axis_last(input.rank(), axis);
    let output = binder.output_in(0, &order);

    let width = input.shape[axis];
    let rows = binder.dense(&input, &order).slot();
    let indices = output.slot();
    binder.emit("ArgMax", move |frame, workers| {
        reduce::arg_max(workers, frame.read(rows), width, frame.write(indices))
    });
    output
}
