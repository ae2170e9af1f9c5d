//! Matmuls of floats and of quantised weights, and the handling of an addend, which convolutions share.

use std::sync::Arc;

use whaam_compile::bind::{View, row_major};
use whaam_ir::{Composite, DType, Op, Phase, Quantized};
use whaam_kernels::gemm::epilogue::Epilogue;
use whaam_kernels::gemm::{
    Addend, BlockStrides, Choices, Coding, Layout, MatMul, Output, QuantizedMatMul, Sizes, Skip,
};

use super::emit::Emit;
use super::epilogue::{MatMulKernel, allow_dropping_result, emit_matmul};
use super::narrow::FloatSlot;
use super::{Binder, blockwise, prepacked};
use crate::frame::{Frame, Slot};
use crate::view::{InMemory, has_negative_stride};

/// Looking for a row of zeros costs a cache miss, so a row must stand for this many multiply-adds.
const MIN_WORK_TO_SKIP: usize = 16 * 1024;

/// The layout of a quantised weight's codes, scales and zero points, in which columns are neighbours.
pub(super) const COLUMNS_LAST: [usize; 2] = [1, 0];

/// An [`Addend`] with slots in place of slices.
#[derive(Clone, Copy)]
pub(super) enum AddendSlot {
    Zero,
    /// One number for each position along the innermost axis.
    Bias(Slot),
    Tensor(Slot),
    /// The output's memory already holds it.
    Output,
}

/// An [`Output`] with slots in place of slices, and without its epilogue.
#[derive(Clone, Copy)]
pub(super) struct OutputSlots {
    addend: AddendSlot,
    temporary: Slot,
    result: Slot,
}

impl OutputSlots {
    /// Finds the current node's addend, memory for its output in the layout `order`, and a temporary
    /// of `temporary_len`. Returns the output's view too.
    pub fn new(binder: &mut Binder<'_>, order: &[usize], temporary_len: usize) -> (Self, View) {
        // The third input of these composites is no addend.
        let has_addend = binder.node.inputs.len() >= 3
            && !matches!(
                binder.node.op,
                Op::Composite(
                    Composite::LiveMatMul
                        | Composite::QuantizedMatMul(_)
                        | Composite::RoundedMatMul(_)
                )
            );
        // Adding in place is how a gradient accumulates in one buffer.
        let in_place = if has_addend { binder.overwritable(2, 0, order) } else { None };
        let addend = match in_place {
            Some(_) => AddendSlot::Output,
            None if has_addend => separate_addend(binder, order),
            None => AddendSlot::Zero,
        };
        let output = in_place.unwrap_or_else(|| binder.output_in(0, order));
        let temporary = binder.temporary(temporary_len);
        (Self { addend, temporary, result: output.slot() }, output)
    }

    /// For a kernel that needs no temporary, and writes its result plus any `bias` to `result`.
    pub fn overwriting(binder: &mut Binder<'_>, result: &View, bias: Option<Slot>) -> Self {
        let addend = bias.map_or(AddendSlot::Zero, AddendSlot::Bias);
        Self { addend, temporary: binder.temporary(0), result: result.slot() }
    }

    pub fn borrow_from<'f>(self, frame: &'f Frame<'_>, epilogue: Epilogue<'f>) -> Output<'f> {
        let addend = match self.addend {
            AddendSlot::Zero => Addend::Zero,
            AddendSlot::Bias(slot) => Addend::Bias(frame.read(slot)),
            AddendSlot::Tensor(slot) => Addend::Tensor(frame.read(slot)),
            AddendSlot::Output => Addend::Output,
        };
        let temporary = frame.write(self.temporary);
        Output { addend, epilogue, temporary, out: frame.write(self.result) }
    }
}

/// The third input, as an addend that is read from its memory, for an output in the layout `order`.
fn separate_addend(binder: &mut Binder<'_>, order: &[usize]) -> AddendSlot {
    let addend = binder.input(2);
    let (outer_axes, innermost_axis) = order.split_at(order.len() - 1);
    if outer_axes.iter().all(|&axis| addend.repeats_along(axis)) {
        AddendSlot::Bias(binder.dense(&addend.permuted(innermost_axis), &[0]).slot())
    } else {
        AddendSlot::Tensor(binder.dense(&addend, order).slot())
    }
}

/// The work that a matmul leaves out. It is a [`Skip`] with slots in place of slices.
#[derive(Clone, Copy)]
pub(super) enum Sparsity {
    /// The rows whose flag here is false, on which nothing depends.
    DeadRows(Slot),
    /// The left operand's rows of zeros.
    ZeroRows,
    /// The steps of the sum whose terms are all zero.
    ZeroSteps,
}

#[derive(Clone, Copy)]
struct Skipping {
    sparsity: Sparsity,
    /// Memory in which the kernel lists the rows or steps that it keeps.
    list: Slot,
}

impl Skipping {
    /// What a matmul of the current node can leave out, if anything. `known` is what the node says.
    fn choose(
        binder: &mut Binder<'_>,
        kernel: &MatMul,
        sizes: Sizes,
        known: Option<Sparsity>,
    ) -> Option<Self> {
        let Sizes { rows, columns, depth, .. } = sizes;
        if let Some(sparsity) = known
            && kernel.can_skip_rows()
        {
            return Some(Self { sparsity, list: binder.temporary(rows) });
        }

        // Padded tokens and ignored labels leave rows of zeros, but only in gradients. For a weight's
        // gradient, those rows are steps of the sum.
        if !binder.options.skip_zero_rows || binder.node.origin.phase != Phase::Backward {
            None
        } else if kernel.can_skip_rows() && depth * columns >= MIN_WORK_TO_SKIP {
            Some(Self { sparsity: Sparsity::ZeroRows, list: binder.temporary(rows) })
        } else if kernel.can_skip_steps() && rows * columns >= MIN_WORK_TO_SKIP {
            Some(Self { sparsity: Sparsity::ZeroSteps, list: binder.temporary(depth) })
        } else {
            None
        }
    }
}

impl Sparsity {
    fn borrow_from<'f>(self, frame: &'f Frame<'_>) -> Skip<'f> {
        match self {
            Self::DeadRows(flags) => Skip::DeadRows(frame.read(flags)),
            Self::ZeroRows => Skip::ZeroRows,
            Self::ZeroSteps => Skip::ZeroSteps,
        }
    }
}

/// `view`, or a copy in the layout `order` if it runs backwards. The kernels read any other strides.
pub(super) fn forwards(binder: &mut Binder<'_>, view: View, order: &[usize]) -> View {
    if has_negative_stride(&view) { binder.copied(&view, order) } else { view }
}

/// Where the matrices of `view` lie within its buffer.
fn matrix_layout(view: &View) -> Layout {
    let row_axis = view.rank() - 2;
    let column_axis = view.rank() - 1;
    // Any stride suits an axis of length 1, and the kernel is fastest with a stride of 1.
    let stride = |axis: usize| if view.shape[axis] == 1 { 1 } else { view.strides[axis] as usize };
    Layout {
        batches: view.permuted(&row_major(row_axis)).walk(),
        row_stride: stride(row_axis),
        column_stride: stride(column_axis),
    }
}

/// A matmul that lacks only its output.
struct PlannedMatMul {
    plan: MatMul,
    sizes: Sizes,
    operands: [FloatSlot; 2],
    skipping: Option<Skipping>,
}

impl PlannedMatMul {
    /// Plans `left * right`, where `right` is the current node's second input if that is prepacked.
    fn new(binder: &mut Binder<'_>, [mut left, right]: [View; 2], known: Option<Sparsity>) -> Self {
        let depth = left.width();
        if right.rank() == 2 {
            // All of the left operand meets one matrix, so a single tall matmul does it.
            let rows = left.shape[..left.rank() - 1].iter().product();
            left = binder.reshaped(&left, &[rows, depth]);
        }
        let (batch_shape, matrix_shape) = left.shape.split_at(left.rank() - 2);
        let batches = batch_shape.iter().product();
        let sizes = Sizes { batches, rows: matrix_shape[0], columns: right.width(), depth };

        let operands = [left, right].map(|view| readable(binder, view));
        let choices = Choices {
            is_prepacked: prepacked::packed_input(binder, 1).is_some(),
            has_narrow_operand: operands.iter().any(|view| view.dtype.is_half()),
        };
        let layouts = operands.each_ref().map(matrix_layout);
        let plan = MatMul::new(sizes, layouts, choices, binder.device.isa, binder.device.threads);
        let skipping = Skipping::choose(binder, &plan, sizes, known);
        Self { plan, sizes, operands: operands.each_ref().map(FloatSlot::whole_buffer), skipping }
    }

    fn name(&self) -> String {
        let Sizes { batches, rows, columns, depth } = self.sizes;
        format!("MatMul {batches}x{rows}x{depth}x{columns}")
    }

    fn into_kernel(self, slots: OutputSlots) -> Arc<MatMulKernel> {
        let Self { plan, operands, skipping, .. } = self;
        Arc::new(move |frame, workers, epilogue| {
            let [left, right] = operands.map(|operand| operand.read(frame));
            let output = slots.borrow_from(frame, epilogue);
            match skipping {
                None => plan.run(workers, left, right, output),
                Some(Skipping { sparsity, list }) => {
                    let skip = sparsity.borrow_from(frame);
                    plan.run_sparse(workers, left, right, skip, frame.write(list), output);
                }
            }
        })
    }
}

/// `operand`, or a copy if the kernel cannot follow its strides.
fn readable(binder: &mut Binder<'_>, operand: View) -> View {
    let order = row_major(operand.rank());
    let Layout { row_stride, column_stride, .. } = matrix_layout(&operand);
    // Only whole rows or columns can be widened.
    if operand.dtype.is_half() && row_stride != 1 && column_stride != 1 {
        return binder.copied(&operand, &order);
    }
    forwards(binder, operand, &order)
}

/// Lowers MatMul and LiveMatMul.
pub(super) fn matmul(binder: &mut Binder<'_>) -> View {
    let operands = [0, 1].map(|position| binder.input(position));
    let order = row_major(operands[0].rank());
    let mut dead_rows = None;
    if binder.node.op == Op::Composite(Composite::LiveMatMul) {
        dead_rows = Some(Sparsity::DeadRows(binder.row_major_input(2)));
    }
    let matmul = PlannedMatMul::new(binder, operands, dead_rows);

    let (mut slots, output) = OutputSlots::new(binder, &order, matmul.plan.temporary_len());
    // The epilogue may take the result's memory away, which leaves its buffer empty.
    slots.result = output.whole_buffer();
    let can_drop_result =
        matmul.plan.can_drop_result() && !matches!(slots.addend, AddendSlot::Output);

    let name = matmul.name();
    let flops = matmul.sizes.flops();
    let operands = matmul.operands.map(|operand| operand.slot);
    emit_matmul(binder, &name, flops, &operands, &output, matmul.into_kernel(slots));
    if can_drop_result {
        allow_dropping_result(binder);
    }
    output
}

/// A matmul of two matrices that is one of several kernels of a node.
pub(super) struct MatMulViews<'a> {
    pub left: &'a View,
    pub right: &'a View,
    /// It must be row-major.
    pub result: &'a View,
    pub addend: AddendSlot,
}

/// Adds a matmul that takes no epilogue.
pub(super) fn emit_plain_matmul(
    binder: &mut Binder<'_>,
    MatMulViews { left, right, result, addend }: MatMulViews<'_>,
    known: Option<Sparsity>,
) {
    let matmul = PlannedMatMul::new(binder, [left.clone(), right.clone()], known);
    let slots = OutputSlots {
        addend,
        temporary: binder.temporary(matmul.plan.temporary_len()),
        result: result.slot(),
    };
    let name = matmul.name();
    let flops = matmul.sizes.flops();
    let kernel = matmul.into_kernel(slots);
    binder.emit_with_flops(&name, flops, move |frame, workers| {
        kernel(frame, workers, Epilogue::default())
    });
}

/// Lowers QuantizedMatMul, whose inputs are floats, and the codes, scales and zero points of a weight.
/// Each of the last three has a row for each column of the result.
pub(super) fn quantized(binder: &mut Binder<'_>, format: Quantized) -> View {
    if format.is_blockwise(binder.input(1).dtype) && binder.input(1).is_row_major() {
        return blockwise::matmul(binder, format);
    }
    let left = binder.dense_input(0);
    let codes = binder.dense(&binder.input(1), &COLUMNS_LAST);
    // These two are read through their strides, since they are often broadcasts.
    let scales = forwards(binder, binder.input(2), &COLUMNS_LAST);
    let zero_points = forwards(binder, binder.input(3), &COLUMNS_LAST);

    let depth = left.width();
    let rows = left.count() / depth;
    let columns = codes.shape[0];
    let sizes = Sizes { batches: 1, rows, columns, depth };
    let coding = Coding {
        bits: format.bits as usize,
        is_signed: codes.dtype == DType::I8,
        block: format.block.unwrap_or(depth),
        scale_strides: block_strides(&scales),
        zero_strides: block_strides(&zero_points),
        is_integral: format.is_integral,
    };
    let plan = QuantizedMatMul::new(sizes, coding, binder.device.isa, binder.device.threads);
    let (slots, output) = OutputSlots::new(binder, &row_major(left.rank()), plan.temporary_len());

    let name = format!("QuantizedMatMul {rows}x{depth}x{columns}");
    let left = left.slot();
    let codes = codes.slot();
    let operands = [left, codes, scales.whole_buffer(), zero_points.whole_buffer()];
    let kernel: Arc<MatMulKernel> = Arc::new(move |frame, workers, epilogue| {
        let scales = &frame.read(scales.whole_buffer())[scales.offset..];
        let zero_points = &frame.read(zero_points.whole_buffer())[zero_points.offset..];
        let output = slots.borrow_from(frame, epilogue);
        plan.run(workers, frame.read(left), frame.read(codes), scales, zero_points, output);
    });
    emit_matmul(binder, &name, sizes.flops(), &operands, &output, kernel);
    output
}

/// The strides of a view of `[columns, blocks]`.
pub(super) fn block_strides(view: &View) -> BlockStrides {
    BlockStrides { column: view.strides[0] as usize, block: view.strides[1] as usize }
}
