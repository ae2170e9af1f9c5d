//! Reductions, in whatever layout their input has.

use whaam_ir::Reduction;
use whaam_kernels::AxisSplit;
use whaam_kernels::reduce::{self, Kind, Reduce};

use crate::binder::{Binder, Emit};
use crate::view::{InMemory, View};

/// Reduces the input to the output's shape, with one kernel for each run of axes that are
/// neighbours in memory.
pub(super) fn reduce(b: &mut Binder<'_>, reduction: Reduction) -> View {
    let (mut x, shape) = (b.input(0), b.output_shape(0));
    let target = [vec![1; x.rank() - shape.len()], shape.clone()].concat();
    let (kind, name) = match reduction {
        Reduction::Max => (Kind::Max, "Max"),
        Reduction::Min => (Kind::Min, "Min"),
        _ => (Kind::Sum, "Sum"),
    };
    let order = x.order();
    while let Some(first) = order.iter().position(|&axis| x.shape[axis] != target[axis]) {
        let end = first + order[first..].iter().take_while(|&&axis| target[axis] == 1).count();
        let count = |axes: &[usize]| axes.iter().map(|&axis| x.shape[axis]).product();
        let [outer, len, inner] = [&order[..first], &order[first..end], &order[end..]].map(count);
        let plan = Reduce::new(kind, AxisSplit { outer, len, inner });
        let source = b.dense(&x, &order).slot();
        let mut reduced = x.shape.clone();
        order[first..end].iter().for_each(|&axis| reduced[axis] = 1);
        x = b.allocate(x.dtype, &reduced, &order);
        let (temporary, out) = (b.temporary(plan.temporary_len()), x.slot());
        b.emit(name, 0, move |frame, workers| {
            plan.run(workers, frame.read(source), frame.write(temporary), frame.write(out));
        });
    }
    b.reshaped(&x, &shape)
}

pub(super) fn arg_max(b: &mut Binder<'_>, axis: usize) -> View {
    let x = b.input(0);
    let order: Vec<_> = (0..x.rank()).filter(|&other| other != axis).chain([axis]).collect();
    let output = b.output_in(0, &order);
    let (width, x, out) = (x.shape[axis], b.dense(&x, &order).slot(), output.slot());
    b.emit("ArgMax", 0, move |frame, workers| {
        reduce::arg_max(workers, frame.read(x), width, frame.write(out))
    });
    output
}
