//! Matrix products, as calls of cuBLASLt.

use whaam_compile::KernelInfo;
use whaam_compile::bind::{Storage, View, row_major};
use whaam_ir::{Composite, DType, Op, Result, Tensor};

use super::{Binder, emit, group};
use crate::Arithmetic;
use crate::code::{Code, scalar};
use crate::work::{Addend, Address, Matrices, Product, Work};

/// Below this size along any axis, rounding an operand takes longer than it saves.
const SMALLEST_ROUNDED: usize = 32;
/// The fast kernels need rows, and a bias, at multiples of this many bytes.
const ROW_ALIGNMENT: usize = 16;

/// A view of `[batches, rows, columns]`, if cuBLASLt can read it where it is.
fn matrices(view: &View) -> Option<Matrices> {
    let batch_stride = if view.shape[0] == 1 { 0 } else { view.strides[0].try_into().ok()? };
    [[1, 2], [2, 1]].into_iter().find_map(|axes @ [outer, inner]| {
        let stored @ [rows, columns] = axes.map(|axis| view.shape[axis]);
        let row_stride = if rows == 1 { columns } else { view.strides[outer].try_into().ok()? };
        let (first, dtype, is_transposed) = (Address::of(view), view.dtype, outer == 2);
        ((columns == 1 || view.strides[inner] == 1) && row_stride >= columns).then_some(Matrices {
            first,
            dtype,
            stored,
            is_transposed,
            row_stride,
            batch_stride,
        })
    })
}

/// New row-major matrices with aligned rows.
pub(super) fn padded(
    b: &mut Binder<'_>,
    dtype: DType,
    [batches, rows, columns]: [usize; 3],
) -> View {
    let stride = columns.next_multiple_of(ROW_ALIGNMENT / dtype.size());
    b.allocate(dtype, &[batches, rows, stride], &row_major(3)).sliced(2, 0, columns, 1)
}

/// The type of the operands of a product of these sizes.
pub(super) fn operand_type(b: &Binder<'_>, sizes: [usize; 3]) -> DType {
    let rounds =
        b.device.arithmetic == Arithmetic::Bf16 && sizes.iter().all(|&len| len >= SMALLEST_ROUNDED);
    if rounds { DType::BF16 } else { DType::F32 }
}

fn operand(b: &mut Binder<'_>, view: &View, dtype: DType) -> Matrices {
    matrices(view).filter(|_| view.dtype == dtype).unwrap_or_else(|| {
        let axes = if view.strides[1] == 1 && view.strides[2] != 1 { [0, 2, 1] } else { [0, 1, 2] };
        let copy = [padded(b, dtype, axes.map(|axis| view.shape[axis])).permuted(&axes)];
        let cast = |code: &mut Code, at: &[String]| {
            vec![scalar::cast(&code.element(view, at), view.dtype, dtype)]
        };
        emit(b, "Pack", group::map(&copy, std::slice::from_ref(view), cast));
        matrices(&copy[0]).expect("it was laid out for this")
    })
}

/// Adds a product of views of rank 3 in `dtype`. The rows of `result` are contiguous, and it may be
/// the addend.
pub(super) fn multiply(
    b: &mut Binder<'_>,
    dtype: DType,
    [left, right]: [&View; 2],
    addend: Option<&View>,
    result: &View,
) {
    // A library call cannot be told to do nothing after a failed check.
    if *b.storage(result) == Storage::State {
        let apart = b.allocate(result.dtype, &result.shape, &row_major(3));
        multiply(b, dtype, [left, right], addend, &apart);
        return b.copy(&apart, result);
    }
    let (batches, rows, depth, columns) =
        (left.shape[0], left.shape[1], left.shape[2], right.shape[2]);
    let (left, right) = (operand(b, left, dtype), operand(b, right, dtype));
    let target = matrices(result).expect("a result's rows are contiguous");
    let addend = addend.map_or(Addend::Zero, |addend| {
        if let Some(own) = matrices(addend)
            .filter(|own| !own.is_transposed && (batches == 1 || own.batch_stride > 0))
        {
            Addend::Matrices(own)
        } else if batches == 1 && addend.repeats_along(1) {
            let bias = addend.permuted(&[2]);
            let is_usable =
                bias.is_row_major() && Address::of(&bias).bytes.is_multiple_of(ROW_ALIGNMENT);
            Addend::Bias(Address::of(&if is_usable { bias } else { b.copied(&bias, &[0]) }))
        } else {
            b.copy(addend, result);
            Addend::Matrices(target)
        }
    });
    let allows_tf32 = b.device.arithmetic == Arithmetic::Tf32;
    let flops = [batches, rows, depth, columns]
        .iter()
        .fold(2, |flops: u64, &len| flops.saturating_mul(len as u64));
    let name = format!("{} {batches}x{rows}x{depth}x{columns}", b.node.op.name());
    let product = Product { batches, left, right, addend, result: target, allows_tf32 };
    b.push(KernelInfo { flops, ..KernelInfo::new(name, b.node) }, Work::Product(product.into()));
}

/// The node's third input, if that is an addend, and memory for its output in the layout `order`.
pub(super) fn addend_and_output(b: &mut Binder<'_>, order: &[usize]) -> (Option<View>, View) {
    if b.node.inputs.len() < 3 || b.node.op == Op::Composite(Composite::LiveMatMul) {
        return (None, b.output_in(0, order));
    }
    let output = b.overwritable(2, 0, order).unwrap_or_else(|| b.output_in(0, order));
    (Some(b.input(2).broadcast(&output.shape)), output)
}

pub(super) fn zeros(b: &mut Binder<'_>, shape: &[usize]) -> Result<View> {
    Ok(b.constant(Tensor::zeros(DType::F32, &[])?).broadcast(shape))
}

pub(super) fn matmul(b: &mut Binder<'_>) -> Result<View> {
    let (left, right) = (b.input(0), b.input(1));
    let (depth, columns) = (left.width(), right.width());
    if depth == 0 {
        let shape = b.output_shape(0);
        return if matches!(b.node.op, Op::MatMul(_)) && b.node.inputs.len() == 3 {
            Ok(b.input(2).broadcast(&shape))
        } else {
            zeros(b, &shape)
        };
    }
    let (addend, output) = addend_and_output(b, &row_major(left.rank()));
    let batches = right.count() / (depth * columns);
    let rows = left.count() / (batches * depth);
    let operands = [
        b.reshaped(&left, &[batches, rows, depth]),
        b.reshaped(&right, &[batches, depth, columns]),
    ];
    let addend = addend.map(|addend| b.reshaped(&addend, &[batches, rows, columns]));
    let result = b.reshaped(&output, &[batches, rows, columns]);
    multiply(
        b,
        operand_type(b, [rows, depth, columns]),
        operands.each_ref(),
        addend.as_ref(),
        &result,
    );
    Ok(output)
}
