//! Matmuls by a block-quantised weight in the file's own layout, which is how training keeps one.

use std::sync::Arc;

use whaam_compile::bind::{View, row_major};
use whaam_ir::Quantized;
use whaam_kernels::gemm::epilogue::Epilogue;
use whaam_kernels::gemm::{
    BlockwiseCoding, BlockwiseMatMul, BlockwiseWeight, Sizes, SkippedRows, SumOver,
};

use super::Binder;
use super::emit::Emit;
use super::epilogue::{MatMulKernel, emit_matmul};
use super::matmul::{OutputSlots, Sparsity, block_strides, forwards};
use crate::view::InMemory;

/// The views of a weight, as the kernel reads them.
#[derive(Clone)]
pub(super) struct QuantizedWeight {
    codes: View,
    scales: View,
    zero_points: View,
    coding: BlockwiseCoding,
}

impl QuantizedWeight {
    /// From the current node's codes, scales and zero points, which are at these `positions`.
    pub fn new(binder: &mut Binder<'_>, format: Quantized, positions: [usize; 3]) -> Self {
        let [codes, scales, zero_points] = positions;
        let codes = binder.dense_input(codes);
        // These two are read through their strides, since they are often broadcasts.
        let scales = forwards(binder, binder.input(scales), &row_major(2));
        let zero_points = forwards(binder, binder.input(zero_points), &row_major(2));
        let coding = BlockwiseCoding {
            bits: format.bits as usize,
            block: format.block.expect("only a weight in blocks has this kernel"),
            row_len: codes.width(),
            scale_strides: block_strides(&scales),
            zero_strides: block_strides(&zero_points),
        };
        Self { codes, scales, zero_points, coding }
    }

    /// The number of the layer's outputs.
    pub fn outputs(&self) -> usize {
        self.codes.shape[0]
    }

    /// Adds the matmul of the row-major `left` and this weight, without an epilogue.
    pub fn emit_plain(&self, binder: &mut Binder<'_>, job: Multiplication<'_>) {
        let PlannedKernel { name, flops, kernel } = self.plan(binder, job);
        binder.emit_with_flops(&name, flops, move |frame, workers| {
            kernel(frame, workers, Epilogue::default())
        });
    }

    fn plan(&self, binder: &mut Binder<'_>, job: Multiplication<'_>) -> PlannedKernel {
        let Multiplication { left, sum_over, columns, slots, sparsity } = job;
        let depth = left.width();
        let rows = left.count() / depth;
        let sizes = Sizes { batches: 1, rows, columns, depth };
        let device = &binder.device;
        let plan = BlockwiseMatMul::new(sizes, self.coding, sum_over, device.isa, device.threads);
        let list = sparsity.map(|_| binder.temporary(rows));

        let left = left.slot();
        let Self { codes, scales, zero_points, .. } = self.clone();
        let codes = codes.slot();
        let kernel: Arc<MatMulKernel> = Arc::new(move |frame, workers, epilogue| {
            let weight = BlockwiseWeight {
                codes: frame.read(codes),
                scales: &frame.read(scales.whole_buffer())[scales.offset..],
                zeros: &frame.read(zero_points.whole_buffer())[zero_points.offset..],
            };
            let flags = match sparsity {
                Some(Sparsity::DeadRows(flags)) => Some(frame.read(flags)),
                _ => None,
            };
            let skipped = list.map(|list| SkippedRows { flags, list: frame.write(list) });
            plan.run(
                workers,
                frame.read(left),
                weight,
                skipped,
                slots.borrow_from(frame, epilogue),
            );
        });
        let name = format!("QuantizedMatMul {rows}x{depth}x{columns}");
        PlannedKernel { name, flops: sizes.flops(), kernel }
    }
}

/// What a [`QuantizedWeight`] is multiplied with, and where that goes.
pub(super) struct Multiplication<'a> {
    pub left: &'a View,
    pub sum_over: SumOver,
    /// The width of the result.
    pub columns: usize,
    pub slots: OutputSlots,
    pub sparsity: Option<Sparsity>,
}

struct PlannedKernel {
    name: String,
    flops: u64,
    kernel: Arc<MatMulKernel>,
}

/// Lowers a QuantizedMatMul whose codes are row-major.
pub(super) fn matmul(binder: &mut Binder<'_>, format: Quantized) -> View {
    let left = binder.dense_input(0);
    let weight = QuantizedWeight::new(binder, format, [1, 2, 3]);
    let (slots, output) = OutputSlots::new(binder, &row_major(left.rank()), 0);
    let columns = weight.outputs();
    let job =
        Multiplication { left: &left, sum_over: SumOver::Inputs, columns, slots, sparsity: None };
    let PlannedKernel { name, flops, kernel } = weight.plan(binder, job);

    let QuantizedWeight { codes, scales, zero_points, .. } = &weight;
    let operands = [left.slot(), codes.slot(), scales.whole_buffer(), zero_points.whole_buffer()];
    emit_matmul(binder, &name, flops, &operands, &output, kernel);
    output
}

/// Lowers QuantizedMatMulGrad.
pub(super) fn input_gradient(binder: &mut Binder<'_>, format: Quantized) -> View {
    let dy = binder.dense_input(0);
    let weight = QuantizedWeight::new(binder, format, [1, 2, 3]);
    let dx = binder.output_in(0, &row_major(dy.rank()));
    let job = Multiplication {
        left: &dy,
        sum_over: SumOver::Outputs,
        columns: dx.width(),
        slots: OutputSlots::overwriting(binder, &dx, None),
        sparsity: binder.options.skip_zero_rows.then_some(Sparsity::ZeroRows),
    };
    weight.emit_plain(binder, job);
    dx
}
