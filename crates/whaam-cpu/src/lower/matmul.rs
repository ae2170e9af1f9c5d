//! Matrix products, and the addends that they share with convolutions.

use whaam_kernels::Walk;
use whaam_kernels::gemm::{Addend, Layout, MatMul, Sizes};

use super::movement::reshaped;
use crate::binder::Binder;
use crate::frame::{Frame, Slot};
use crate::view::{View, row_major};

/// Where a product's [`Addend`] is.
#[derive(Clone, Copy)]
pub(super) enum AddendSlot {
    Zero,
    Bias(Slot),
    Tensor(Slot),
    Output,
}

impl AddendSlot {
    /// Chooses the memory of the output, in the layout `order`, and finds the addend.
    pub fn with_output(b: &mut Binder<'_>, order: &[usize]) -> (Self, View) {
        if b.node.inputs.len() < 3 {
            return (Self::Zero, b.output_in(0, order));
        }
        if let Some(addend) = b.overwritable(2, 0, order) {
            return (Self::Output, addend);
        }
        let (addend, (outer, innermost)) = (b.input(2), order.split_at(order.len() - 1));
        let slot = match outer.iter().all(|&axis| addend.repeats_along(axis)) {
            true => Self::Bias(b.dense(&addend.permuted(innermost), &[0]).slot()),
            false => Self::Tensor(b.dense(&addend, order).slot()),
        };
        (slot, b.output_in(0, order))
    }

    pub fn read<'f>(self, frame: &'f Frame<'_>) -> Addend<'f> {
        match self {
            Self::Zero => Addend::Zero,
            Self::Bias(slot) => Addend::Bias(frame.read(slot)),
            Self::Tensor(slot) => Addend::Tensor(frame.read(slot)),
            Self::Output => Addend::Output,
        }
    }
}

/// The kernel reads any strides but negative ones.
fn operand(b: &mut Binder<'_>, view: View) -> (Slot, Layout) {
    let (rank, is_reversed) = (view.rank(), view.strides.iter().any(|&stride| stride < 0));
    let view = if is_reversed { b.copied(&view, &row_major(rank)) } else { view };
    // Any stride suits an axis of length 1, and the kernel is fastest with a stride of 1.
    let stride = |axis: usize| if view.shape[axis] == 1 { 1 } else { view.strides[axis] as usize };
    let batches = Walk::new(view.offset, view.axes().take(rank - 2));
    (
        view.whole_buffer(),
        Layout { batches, row_stride: stride(rank - 2), column_stride: stride(rank - 1) },
    )
}

pub(super) fn matmul(b: &mut Binder<'_>) -> View {
    let (mut left, right) = (b.input(0), b.input(1));
    let (rank, depth) = (left.rank(), left.width());
    if right.rank() == 2 {
        left = reshaped(b, &left, &[left.shape[..rank - 1].iter().product(), depth]);
    }
    let (batch, matrix) = left.shape.split_at(left.rank() - 2);
    let sizes =
        Sizes { batches: batch.iter().product(), rows: matrix[0], columns: right.width(), depth };
    let ((left, left_layout), (right, right_layout)) = (operand(b, left), operand(b, right));
    let plan = MatMul::new(sizes, [left_layout, right_layout], b.isa, b.threads);
    let (addend, output) = AddendSlot::with_output(b, &row_major(rank));
    let (temporary, out) = (b.temporary(plan.temporary_len()), output.slot());
    let name = format!("MatMul {}x{}x{}x{}", sizes.batches, sizes.rows, sizes.depth, sizes.columns);
    b.emit(&name, sizes.flops(), move |frame, team| {
        let operands = [frame.read(left), frame.read(right)];
        plan.run(team, operands, addend.read(frame), frame.write(temporary), frame.write(out));
    });
    output
}
