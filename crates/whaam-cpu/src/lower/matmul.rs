//! Matrix products, and the addends that they share with convolutions.

use whaam_ir::{Composite, DType, Op, Phase, Quantized};
use whaam_kernels::Walk;
use whaam_kernels::gemm::epilogue::Epilogue;
use whaam_kernels::gemm::{
    Addend, BlockStrides, Coding, Layout, MatMul, Output, QuantizedMatMul, Sizes, Skip,
};

use crate::binder::{Binder, Emit};
use crate::frame::{Frame, Slot};
use crate::view::{InMemory, View, row_major};

/// Looking for a row of zeros costs a miss in the cache, so it must stand for this many multiply-adds.
const SMALLEST_SKIPPED: usize = 16 * 1024;

/// What a product looks for, to leave it out.
#[derive(Clone, Copy)]
enum Sparsity {
    DeadRows(Slot),
    ZeroRows,
    ZeroSteps,
}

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
        if b.node.inputs.len() < 3 || b.node.op == Op::Composite(Composite::LiveMatMul) {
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

    pub fn output<'f>(
        self,
        frame: &'f Frame<'_>,
        epilogue: Epilogue<'f>,
        [temporary, out]: [Slot; 2],
    ) -> Output<'f> {
        let addend = match self {
            Self::Zero => Addend::Zero,
            Self::Bias(slot) => Addend::Bias(frame.read(slot)),
            Self::Tensor(slot) => Addend::Tensor(frame.read(slot)),
            Self::Output => Addend::Output,
        };
        Output { addend, epilogue, temporary: frame.write(temporary), out: frame.write(out) }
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

/// Padded tokens and ignored labels leave rows of zeros in a gradient. Returns the room for a list too.
fn sparsity(
    b: &mut Binder<'_>,
    plan: &MatMul,
    Sizes { rows, columns, depth, .. }: Sizes,
) -> Option<(Sparsity, Slot)> {
    let skips_rows = plan.can_skip_rows();
    let skips_steps = plan.can_skip_steps();
    let looks = b.options.skip_zero_rows && b.node.origin.phase == Phase::Backward;
    let (sparsity, len) = match b.node.op {
        Op::Composite(Composite::LiveMatMul) if skips_rows => {
            (Sparsity::DeadRows(b.dense_input(2).slot()), rows)
        }
        _ if looks && skips_rows && depth * columns >= SMALLEST_SKIPPED => {
            (Sparsity::ZeroRows, rows)
        }
        _ if looks && skips_steps && rows * columns >= SMALLEST_SKIPPED => {
            (Sparsity::ZeroSteps, depth)
        }
        _ => return None,
    };
    Some((sparsity, b.temporary(len)))
}

pub(super) fn matmul(b: &mut Binder<'_>) -> View {
    let (mut left, right) = (b.input(0), b.input(1));
    let (rank, depth) = (left.rank(), left.width());
    if right.rank() == 2 {
        left = b.reshaped(&left, &[left.shape[..rank - 1].iter().product(), depth]);
    }
    let (batch, matrix) = left.shape.split_at(left.rank() - 2);
    let sizes =
        Sizes { batches: batch.iter().product(), rows: matrix[0], columns: right.width(), depth };
    let ((left, left_layout), (right, right_layout)) = (operand(b, left), operand(b, right));
    let plan = MatMul::new(
        sizes,
        [left_layout, right_layout],
        b.packed(1).is_some(),
        b.device.isa,
        b.device.threads,
    );

    let sparsity = sparsity(b, &plan, sizes);
    let (addend, output) = AddendSlot::with_output(b, &row_major(rank));
    let (temporary, out) = (b.temporary(plan.temporary_len()), output.slot());
    let name = format!("MatMul {}x{}x{}x{}", sizes.batches, sizes.rows, sizes.depth, sizes.columns);
    b.emit_product(
        &name,
        sizes.flops(),
        ([left, right], &output),
        move |frame, workers, epilogue| {
            let (operands, output) = (
                [frame.read(left), frame.read(right)],
                addend.output(frame, epilogue, [temporary, out]),
            );
            let Some((sparsity, list)) = sparsity else {
                return plan.run(workers, operands, output);
            };
            let skip = match sparsity {
                Sparsity::DeadRows(flags) => Skip::DeadRows(frame.read(flags)),
                Sparsity::ZeroRows => Skip::ZeroRows,
                Sparsity::ZeroSteps => Skip::ZeroSteps,
            };
            plan.run_sparse(workers, operands, skip, frame.write(list), output);
        },
    );
    output
}

/// The layout of a quantised product's codes, scales and zeros, in which columns are neighbours.
pub(super) const COLUMNS_LAST: [usize; 2] = [1, 0];

pub(super) fn quantized(b: &mut Binder<'_>, form: Quantized) -> View {
    let (left, codes) = (b.dense_input(0), b.dense(&b.input(1), &COLUMNS_LAST));
    let sizes = Sizes {
        batches: 1,
        rows: left.count() / left.width(),
        columns: codes.shape[0],
        depth: left.width(),
    };
    let settings = [2, 3].map(|position| {
        let view = b.input(position);
        if view.strides.iter().any(|&stride| stride < 0) {
            b.copied(&view, &COLUMNS_LAST)
        } else {
            view
        }
    });
    let [scale_strides, zero_strides] = settings.each_ref().map(|view| BlockStrides {
        block: view.strides[1] as usize,
        column: view.strides[0] as usize,
    });
    let coding = Coding {
        bits: form.bits as usize,
        is_signed: codes.dtype == DType::I8,
        block: form.block.unwrap_or(sizes.depth),
        scale_strides,
        zero_strides,
        is_integral: form.is_integral,
    };
    let (plan, output) =
        (QuantizedMatMul::new(sizes, coding, b.device.isa, b.device.threads), b.output(0));
    let (left, codes, places) =
        (left.slot(), codes.slot(), [b.temporary(plan.temporary_len()), output.slot()]);
    let settings = settings.map(|view| (view.whole_buffer(), view.offset));
    let name = format!("QuantizedMatMul {}x{}x{}", sizes.rows, sizes.depth, sizes.columns);
    b.emit_product(
        &name,
        sizes.flops(),
        ([left, codes, settings[0].0, settings[1].0], &output),
        move |frame, workers, epilogue| {
            let [scales, zeros] = settings.map(|(slot, offset)| &frame.read(slot)[offset..]);
            plan.run(
                workers,
                frame.read(left),
                frame.read(codes),
                scales,
                zeros,
                AddendSlot::Zero.output(frame, epilogue, places),
            );
        },
    );
    output
}
