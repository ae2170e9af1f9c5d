//! Matmuls whose weight stays quantised in memory, and their gradients.
//!
//! For a few rows, one kernel decodes the weight in registers as it multiplies. For more, a kernel
//! decodes it to a temporary of the type that cuBLASLt is to multiply in.

use whaam_compile::KernelInfo;
use whaam_compile::bind::{View, row_major};
use whaam_ir::{DType, Quantized};

use super::matmul::{MatMulViews, emit_matmul, operand_type, transposed};
use super::{Binder, count_flops, emit, narrow};
use crate::codegen::matrices::{Moves, is_aligned};
use crate::codegen::{Code, cuda, scalar};
use crate::plan::Work;

const LIBRARY: &str =
    concat!(include_str!("../../kernels/matrix.cu"), include_str!("../../kernels/quantized.cu"));
// These three are the same as in the library.
const RUN: usize = 8;
const LOADED_BYTES: usize = 16;
const BLOCK_COLUMNS: usize = 16;

/// With more rows than this, multiplying without tensor cores takes longer than decoding to memory.
const MOST_ROWS_IN_REGISTERS: usize = 8;

// The positions of the operands.
const X: usize = 0;
pub(super) const CODES: usize = 1;
const SCALES: usize = 2;
const ZERO_POINTS: usize = 3;

/// Whether the kernels can decode `format`.
pub(super) fn takes(format: Quantized) -> bool {
    format.block.is_none_or(|block| block > 0 && block.is_multiple_of(RUN))
}

/// `x * w'`, for a weight `w` with a row for each column of the result.
pub(super) fn matmul(binder: &mut Binder<'_>, format: Quantized) -> View {
    let Sides { output, left, result } = Sides::new(binder);
    if fits_in_registers(binder, format, &left) {
        multiply_in_registers(binder, format, &left, &result);
    } else {
        let dtype = operand_type(binder, [left.shape[1], left.width(), result.width()]);
        let right = &transposed(&decode(binder, format, left.width(), dtype));
        emit_matmul(
            binder,
            dtype,
            MatMulViews { left: &left, right, addend: None, result: &result },
        );
    }
    output
}

/// `dy * w`.
pub(super) fn input_gradient(binder: &mut Binder<'_>, format: Quantized) -> View {
    let Sides { output, left, result } = Sides::new(binder);
    let dtype = operand_type(binder, [left.shape[1], left.width(), result.width()]);
    let right = &decode(binder, format, result.width(), dtype);
    emit_matmul(binder, dtype, MatMulViews { left: &left, right, addend: None, result: &result });
    output
}

/// The current node's output, and both that and its first input as a batch of one matrix.
struct Sides {
    output: View,
    left: View,
    result: View,
}

impl Sides {
    fn new(binder: &mut Binder<'_>) -> Self {
        let input = binder.input(X);
        let rows = input.count() / input.width();
        let output = narrow::output_in(binder, 0, &row_major(input.rank()));
        let left = binder.reshaped(&input, &[1, rows, input.width()]);
        let result = binder.reshaped(&output, &[1, rows, output.width()]);
        Self { output, left, result }
    }
}

fn fits_in_registers(binder: &Binder<'_>, format: Quantized, x: &View) -> bool {
    let loaded_codes = LOADED_BYTES * 8 / format.bits as usize;
    binder.options.wide_loads
        && x.shape[1] <= MOST_ROWS_IN_REGISTERS
        && x.width().is_multiple_of(loaded_codes)
        && format.block.is_none_or(|block| block.is_multiple_of(loaded_codes))
        && is_aligned(&binder.input(CODES))
}

fn multiply_in_registers(binder: &mut Binder<'_>, format: Quantized, x: &View, y: &View) {
    let x = if is_aligned(x) { x.clone() } else { binder.copied(x, &row_major(3)) };
    let rows = x.shape[1];
    let mut code = Code::with_library(LIBRARY);
    code.set_grid(y.width().div_ceil(BLOCK_COLUMNS), 1);
    declare_weight(&mut code, binder, format);
    let input = code.matrix(&x, Moves::Chunks);
    let result = code.matrix_mut(y, Moves::Elements);
    // Few kernels then serve all numbers of rows.
    let most_rows = rows.next_power_of_two();
    cuda!(
        code,
        "weight.multiply_rows<{most_rows}>({input}, {result}, blockIdx.x * BLOCK_COLUMNS);"
    );

    let name = format!("{} {rows}x{}x{}", binder.node.op.name(), x.width(), y.width());
    let flops = count_flops(2, &[rows, x.width(), y.width()]);
    let info = KernelInfo { flops, ..KernelInfo::new(name, binder.node) };
    binder.push(info, Work::Launch(code.finish()));
}

/// The first `depth` columns of the current node's weight, as a batch of one matrix of `dtype`.
fn decode(binder: &mut Binder<'_>, format: Quantized, depth: usize, dtype: DType) -> View {
    let rows = binder.input(CODES).shape[0];
    let runs = depth.div_ceil(RUN);
    let decoded = binder.allocate(dtype, &[1, rows, runs * RUN], &row_major(3));

    let mut code = Code::with_library(LIBRARY);
    let position = code.thread_per_position(&[rows, runs], &[0, 1]);
    declare_weight(&mut code, binder, format);
    let target = code.matrix_mut(&decoded, Moves::Chunks);
    cuda!(code, "weight.decode({target}, {}, {});", position[0], position[1]);
    emit(binder, "Decode", code);
    decoded.sliced(2, 0, depth, 1)
}

/// Declares the library's `QuantizedWeight` for the current node, under the name `weight`.
fn declare_weight(code: &mut Code, binder: &Binder<'_>, format: Quantized) {
    let [codes, scales, zero_points] =
        [CODES, SCALES, ZERO_POINTS].map(|input| binder.input(input));
    let bits = format.bits;
    // Codes that share a byte never have a sign.
    let is_signed = bits == 8 && codes.dtype == DType::I8;
    let block = format.block.unwrap_or(0);
    let types = [&scales, &zero_points].map(|view| scalar::type_name(view.dtype)).join(", ");

    let codes = code.matrix(&View { dtype: DType::U8, ..codes }, Moves::Chunks);
    let scales = code.matrix(&scales, Moves::Elements);
    let zero_points = code.matrix(&zero_points, Moves::Elements);
    cuda!(
        code,
        "QuantizedWeight<{bits}, {is_signed}, {block}, {types}> weight = {{{codes}, {scales}, {zero_points}}};"
    );
}
