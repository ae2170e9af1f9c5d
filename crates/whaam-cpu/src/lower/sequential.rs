//! Scans, sorts, and the reductions and scatters that have no vectorised kernel, such as those of
//! integers. These kernels take one element at a time. They are rarely hot, but far faster than the
//! reference interpreter.

use bytemuck::Pod;
use whaam_compile::bind::{View, row_major};
use whaam_ir::{DType, Op, Reduction};
use whaam_kernels::AxisSplit;
use whaam_kernels::reduce::sequential;

use super::Binder;
use super::emit::Emit;
use super::reduce::{axis_last, reduced_shape};
use crate::view::InMemory;

/// The two types that these kernels compute in.
trait Number: Pod + PartialOrd + Send + Sync {
    /// One step of `reduction`.
    fn combiner(reduction: Reduction) -> fn(Self, Self) -> Self;
}

impl Number for f32 {
    fn combiner(reduction: Reduction) -> fn(Self, Self) -> Self {
        match reduction {
            Reduction::Sum => |a, b| a + b,
            Reduction::Product => |a, b| a * b,
            // Unlike `f32::max` and `f32::min`, these give NaN if either operand is NaN.
            Reduction::Max => |a, b| if a >= b || a.is_nan() { a } else { b },
            Reduction::Min => |a, b| if a <= b || a.is_nan() { a } else { b },
        }
    }
}

impl Number for i64 {
    fn combiner(reduction: Reduction) -> fn(Self, Self) -> Self {
        match reduction {
            Reduction::Sum => Self::wrapping_add,
            Reduction::Product => Self::wrapping_mul,
            Reduction::Max => Ord::max,
            Reduction::Min => Ord::min,
        }
    }
}

/// Whether this file has a kernel for `op` on f32 and i64.
pub(super) fn handles(op: &Op) -> bool {
    matches!(
        op,
        Op::SumTo(_)
            | Op::Reduce(..)
            | Op::CumSum(_)
            | Op::ScatterAdd(_)
            | Op::Scatter(_)
            | Op::ArgMax(_)
            | Op::TopK { .. }
    )
}

/// Lowers the current node, whose op this file [`handles`].
pub(super) fn lower(binder: &mut Binder<'_>) -> View {
    if binder.input(0).dtype == DType::F32 {
        lower_as::<f32>(binder)
    } else {
        lower_as::<i64>(binder)
    }
}

fn lower_as<T: Number>(binder: &mut Binder<'_>) -> View {
    match binder.node.op {
        Op::SumTo(_) => reduce::<T>(binder, Reduction::Sum),
        Op::Reduce(reduction, _) => reduce::<T>(binder, reduction),
        Op::CumSum(axis) => cumulative_sum::<T>(binder, axis),
        Op::ScatterAdd(axis) => scatter::<T>(binder, axis, Reduction::Sum),
        Op::Scatter(reduction) => scatter::<T>(binder, 0, reduction),
        Op::ArgMax(axis) | Op::TopK { axis, .. } => top_k::<T>(binder, axis),
        _ => unreachable!("{} has no sequential kernel", binder.node.op.name()),
    }
}

/// The numbers of elements of a row-major `view` before, along and after `axis`.
fn split_at(view: &View, axis: usize) -> AxisSplit {
    AxisSplit {
        outer: view.shape[..axis].iter().product(),
        len: view.shape[axis],
        inner: view.shape[axis + 1..].iter().product(),
    }
}

/// Row-major memory for the output, which starts out holding the first input.
fn output_holding_input(binder: &mut Binder<'_>) -> View {
    binder.output_holding(0, 0, &row_major(binder.input(0).rank()))
}

/// Reduces the input to the output's shape, with a kernel for each reduced axis.
fn reduce<T: Number>(binder: &mut Binder<'_>, reduction: Reduction) -> View {
    let name = binder.node.op.name();
    let combine = T::combiner(reduction);
    let mut value = binder.dense_input(0);
    for (axis, target_len) in reduced_shape(binder).into_iter().enumerate() {
        if value.shape[axis] == target_len {
            continue;
        }
        let split = split_at(&value, axis);
        let source = value.slot();
        let mut shape = value.shape.clone();
        shape[axis] = 1;
        value = binder.allocate(value.dtype, &shape, &row_major(shape.len()));
        let result = value.slot();
        binder.emit(&name, move |frame, workers| {
            sequential::fold(workers, split, combine, frame.read(source), frame.write(result))
        });
    }
    binder.reshaped(&value, &binder.output_shape(0))
}

fn cumulative_sum<T: Number>(binder: &mut Binder<'_>, axis: usize) -> View {
    let output = output_holding_input(binder);
    let split = split_at(&output, axis);
    let values = output.slot();
    binder.emit("CumSum", move |frame, workers| {
        sequential::scan(workers, split, T::combiner(Reduction::Sum), frame.write(values))
    });
    output
}

/// Combines each update with the part of the first input that its index along `axis` names.
fn scatter<T: Number>(binder: &mut Binder<'_>, axis: usize, reduction: Reduction) -> View {
    let indices = binder.row_major_input(1);
    let updates = binder.row_major_input(2);
    let output = output_holding_input(binder);

    let split = split_at(&output, axis);
    let combine = T::combiner(reduction);
    let table = output.slot();
    binder.emit("Scatter", move |frame, workers| {
        let indices = frame.read(indices);
        let updates = frame.read(updates);
        sequential::scatter(workers, split, combine, indices, updates, frame.write(table));
    });
    output
}

/// The indices of the best elements along `axis`. ArgMax is the case of one largest element.
fn top_k<T: Number>(binder: &mut Binder<'_>, axis: usize) -> View {
    let wants_largest = !matches!(binder.node.op, Op::TopK { largest: false, .. });
    let input = binder.input(0);
    let width = input.shape[axis];
    let k = binder.output_shape(0)[axis];
    let order = axis_last(input.rank(), axis);

    // The kernel sorts a full row of indices, so it needs room for all. The output is their front.
    let all_indices = binder.allocate(DType::I64, &input.shape, &order);
    let rows = binder.dense(&input, &order).slot();
    let indices = all_indices.slot();
    binder.emit("TopK", move |frame, workers| {
        let rows = frame.read(rows);
        sequential::top_k::<T>(workers, width, k, wants_largest, rows, frame.write(indices))
    });
    all_indices.sliced(axis, 0, k, 1)
}
