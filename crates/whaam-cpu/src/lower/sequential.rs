//! Scans, sorts, and the reductions and scatters that have no vector kernel.

use bytemuck::Pod;
use whaam_ir::{DType, Op, Reduction};
use whaam_kernels::AxisSplit;
use whaam_kernels::reduce::sequential;

use crate::binder::{Binder, Emit};
use crate::view::{InMemory, View, row_major};

/// The two types that these kernels compute in.
trait Number: Pod + PartialOrd + Send + Sync {
    fn combiner(reduction: Reduction) -> fn(Self, Self) -> Self;
}

impl Number for f32 {
    fn combiner(reduction: Reduction) -> fn(Self, Self) -> Self {
        match reduction {
            Reduction::Sum => |a, b| a + b,
            Reduction::Product => |a, b| a * b,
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

pub(super) fn lower(b: &mut Binder<'_>) -> View {
    if b.input(0).dtype == DType::F32 { lower_as::<f32>(b) } else { lower_as::<i64>(b) }
}

fn lower_as<T: Number>(b: &mut Binder<'_>) -> View {
    match b.node.op {
        Op::CumSum(axis) => {
            let output = b.output_holding(0, 0, &row_major(b.input(0).rank()));
            let (sizes, values) = (around(&output, axis), output.slot());
            b.emit("CumSum", 0, move |frame, workers| {
                sequential::scan(workers, sizes, T::combiner(Reduction::Sum), frame.write(values))
            });
            output
        }
        Op::ScatterAdd(axis) => scatter::<T>(b, axis, Reduction::Sum),
        Op::Scatter(reduction) => scatter::<T>(b, 0, reduction),
        Op::TopK { axis, largest, .. } => top_k::<T>(b, axis, largest),
        Op::ArgMax(axis) => top_k::<T>(b, axis, true),
        Op::Reduce(reduction, _) => reduce::<T>(b, reduction),
        _ => reduce::<T>(b, Reduction::Sum),
    }
}

/// The shape of `x` before, along and after `axis`.
fn around(x: &View, axis: usize) -> AxisSplit {
    AxisSplit {
        outer: x.shape[..axis].iter().product(),
        len: x.shape[axis],
        inner: x.shape[axis + 1..].iter().product(),
    }
}

fn reduce<T: Number>(b: &mut Binder<'_>, reduction: Reduction) -> View {
    let (mut x, shape, name) = (b.dense_input(0), b.output_shape(0), b.node.op.name());
    let target = [vec![1; x.rank() - shape.len()], shape.clone()].concat();
    while let Some(axis) = (0..x.rank()).find(|&axis| x.shape[axis] != target[axis]) {
        let (sizes, source, mut reduced) = (around(&x, axis), x.slot(), x.shape.clone());
        reduced[axis] = 1;
        x = b.allocate(x.dtype, &reduced, &row_major(x.rank()));
        let out = x.slot();
        b.emit(&name, 0, move |frame, workers| {
            sequential::fold(
                workers,
                sizes,
                T::combiner(reduction),
                frame.read(source),
                frame.write(out),
            )
        });
    }
    b.reshaped(&x, &shape)
}

fn scatter<T: Number>(b: &mut Binder<'_>, axis: usize, reduction: Reduction) -> View {
    let [indices, updates] = [1, 2].map(|position| b.dense_input(position).slot());
    let output = b.output_holding(0, 0, &row_major(b.input(0).rank()));
    let (sizes, out) = (around(&output, axis), output.slot());
    b.emit("Scatter", 0, move |frame, workers| {
        sequential::scatter(
            workers,
            sizes,
            T::combiner(reduction),
            frame.read(indices),
            frame.read(updates),
            frame.write(out),
        );
    });
    output
}

/// The result is the front of each row of a full ordering.
fn top_k<T: Number>(b: &mut Binder<'_>, axis: usize, largest: bool) -> View {
    let (x, count) = (b.input(0), b.output_shape(0)[axis]);
    let order: Vec<_> = (0..x.rank()).filter(|&other| other != axis).chain([axis]).collect();
    let positions = b.allocate(DType::I64, &x.shape, &order);
    let (len, x, out) = (x.shape[axis], b.dense(&x, &order).slot(), positions.slot());
    b.emit("TopK", 0, move |frame, workers| {
        sequential::top_k::<T>(workers, len, count, largest, frame.read(x), frame.write(out))
    });
    positions.sliced(axis, 0, count, 1)
}
