//! Matmuls by a 4-bit weight in tiles, whose input is rounded to 8 bits.

use std::sync::Arc;

use whaam_compile::bind::{View, row_major};
use whaam_ir::Rounded;
use whaam_kernels::gemm::{RoundedMatMul, Sizes, TiledWeight};

use super::Binder;
use super::epilogue::{MatMulKernel, emit_matmul};
use super::matmul::OutputSlots;
use crate::view::InMemory;

/// The layout of a weight's codes, scales or zero points, which have this `rank`. The columns of a
/// tile are neighbours, but for the bytes of a word.
pub(super) fn tile_order(rank: usize) -> Vec<usize> {
    let mut order = row_major(rank);
    order.swap(1, 2);
    order
}

/// Lowers RoundedMatMul.
pub(super) fn matmul(binder: &mut Binder<'_>, form: Rounded) -> View {
    let left = binder.dense_input(0);
    let codes = binder.dense(&binder.input(1), &tile_order(4));
    let scales = binder.dense(&binder.input(2), &tile_order(3));
    let mut zero_points = binder.input(3);
    if (0..zero_points.rank()).all(|axis| zero_points.repeats_along(axis)) {
        zero_points.shape.fill(1);
    }
    let zero_points = binder.dense(&zero_points, &tile_order(3));

    let depth = left.width();
    let rows = left.count() / depth;
    let columns = codes.shape[0] * codes.shape[1];
    let sizes = Sizes { batches: 1, rows, columns, depth };
    let device = &binder.device;
    assert_eq!(codes.shape[1], RoundedMatMul::tile_width(device.isa));
    let plan = RoundedMatMul::new(sizes, form.block, device.isa, device.threads);
    let (slots, output) = OutputSlots::new(binder, &row_major(left.rank()), plan.temporary_len());

    let name = format!("RoundedMatMul {rows}x{depth}x{columns}");
    let operands = [left, codes, scales, zero_points].map(|view| view.slot());
    let kernel: Arc<MatMulKernel> = Arc::new(move |frame, workers, epilogue| {
        let [left, codes, scales, zero_points] = operands;
        let weight = TiledWeight {
            codes: frame.read(codes),
            scales: frame.read(scales),
            zeros: frame.read(zero_points),
        };
        plan.run(workers, frame.read(left), weight, slots.borrow_from(frame, epilogue));
    });
    emit_matmul(binder, &name, sizes.flops(), &operands, &output, kernel);
    output
}
