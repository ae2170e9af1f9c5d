//! Matmuls, as calls of cuBLASLt. Convolutions and recurrent layers add theirs through this file too.
//!
//! The library reads a matrix where it is if its rows or its columns are contiguous. Any other
//! operand, and any that has the wrong type and no copy in the right one, is first copied by a kernel
//! named Pack.

use whaam_compile::bind::{Storage, View, row_major};
use whaam_compile::{KernelInfo, SMALLEST_ROUNDED_SIZE};
use whaam_ir::{DType, Result, Tensor};

use super::{Binder, count_flops, elementwise, emit, narrow, rounded};
use crate::Arithmetic;
use crate::plan::{Addend, Address, MatMul, Matrices, Work};

/// The library's fast kernels need rows, and a bias, at multiples of this many bytes.
pub(super) const ROW_ALIGNMENT: usize = 16;

// The axes of a batch of matrices.
const BATCHES: usize = 0;
const ROWS: usize = 1;
const COLUMNS: usize = 2;

/// `result = left * right + addend`. All views are `[batches, rows, columns]`.
#[derive(Clone, Copy)]
pub(super) struct MatMulViews<'a> {
    pub left: &'a View,
    pub right: &'a View,
    /// It may be the same memory as the result.
    pub addend: Option<&'a View>,
    /// Its rows must be contiguous.
    pub result: &'a View,
}

/// Lowers MatMul.
pub(super) fn lower(binder: &mut Binder<'_>) -> Result<View> {
    let left = binder.input(0);
    let right = binder.input(1);
    let depth = left.width();
    let columns = right.width();
    if depth == 0 {
        // Each element is a sum of no terms.
        let shape = binder.output_shape(0);
        if has_addend(binder) {
            return Ok(binder.input(2).broadcast(&shape));
        }
        return zeros(binder, &shape);
    }

    let output = output_over_addend(binder, &row_major(left.rank()));
    // If all of the left operand meets one right matrix, its leading axes count as rows.
    let batches = right.count() / (depth * columns);
    let rows = left.count() / (batches * depth);
    let left = binder.reshaped(&left, &[batches, rows, depth]);
    let right = binder.reshaped(&right, &[batches, depth, columns]);
    let addend =
        addend(binder, &output).map(|addend| binder.reshaped(&addend, &[batches, rows, columns]));
    let result = binder.reshaped(&output, &[batches, rows, columns]);

    let dtype = operand_type(binder, [rows, depth, columns]);
    let views =
        MatMulViews { left: &left, right: &right, addend: addend.as_ref(), result: &result };
    emit_matmul(binder, dtype, views);
    Ok(output)
}

/// Whether the current matmul or convolution adds its third input to its result.
fn has_addend(binder: &Binder<'_>) -> bool {
    binder.node.inputs.len() >= 3
}

/// The current node's addend, if it has one, in the shape of its `output`.
pub(super) fn addend(binder: &Binder<'_>, output: &View) -> Option<View> {
    if has_addend(binder) { Some(binder.input(2).broadcast(&output.shape)) } else { None }
}

/// Memory in the layout `order` for the current node's output: its addend's, if that may be
/// overwritten. That is how a gradient accumulates in one buffer.
pub(super) fn output_over_addend(binder: &mut Binder<'_>, order: &[usize]) -> View {
    if !narrow::writes_narrow(binder.graph, binder.node) {
        let in_place = if has_addend(binder) { binder.overwritable(2, 0, order) } else { None };
        return in_place.unwrap_or_else(|| binder.output_in(0, order));
    }
    if has_addend(binder) {
        narrow::output_over(binder, 2, 0, order)
    } else {
        narrow::output_in(binder, 0, order)
    }
}

/// Zeros of any shape, which take the memory of one.
pub(super) fn zeros(binder: &mut Binder<'_>, shape: &[usize]) -> Result<View> {
    Ok(binder.constant(Tensor::zeros(DType::F32, &[])?).broadcast(shape))
}

/// The type in which a matmul with these rows, depth and columns takes its operands.
pub(super) fn operand_type(binder: &Binder<'_>, sizes: [usize; 3]) -> DType {
    let has_rounded_factor = binder.inputs().iter().take(2).any(|view| view.dtype == DType::BF16);
    let has_rounded_result = narrow::output_type(binder, 0) == DType::BF16;
    let rounds = binder.device.arithmetic == Arithmetic::Bf16
        && (is_large(sizes) || has_rounded_factor || has_rounded_result);
    if rounds { DType::BF16 } else { DType::F32 }
}

/// Whether a matmul of these sizes is worth a copy of an operand.
fn is_large(sizes: [usize; 3]) -> bool {
    sizes.iter().all(|&size| size >= SMALLEST_ROUNDED_SIZE)
}

/// A batch of matrices, each transposed.
pub(super) fn transposed(view: &View) -> View {
    view.permuted(&[BATCHES, COLUMNS, ROWS])
}

/// New row-major matrices, whose rows are padded to the alignment that the library likes.
pub(super) fn allocate_aligned(
    binder: &mut Binder<'_>,
    dtype: DType,
    [batches, rows, columns]: [usize; 3],
) -> View {
    let row_stride = columns.next_multiple_of(ROW_ALIGNMENT / dtype.size());
    let padded = binder.allocate(dtype, &[batches, rows, row_stride], &row_major(3));
    padded.sliced(COLUMNS, 0, columns, 1)
}

/// Adds a matmul that takes its two factors in `dtype`.
pub(super) fn emit_matmul(binder: &mut Binder<'_>, dtype: DType, views: MatMulViews<'_>) {
    // A library call cannot be told to do nothing after a failed check, but a copy can. Nor can it
    // round the product of f32 factors.
    let is_state = *binder.storage(views.result) == Storage::State;
    if is_state || views.result.dtype.size() < dtype.size() {
        let scratch = binder.allocate(DType::F32, &views.result.shape, &row_major(3));
        emit_matmul(binder, dtype, MatMulViews { result: &scratch, ..views });
        binder.copy(&scratch, views.result);
        return;
    }

    let batches = views.left.shape[BATCHES];
    let rows = views.left.shape[ROWS];
    let depth = views.left.shape[COLUMNS];
    let columns = views.right.shape[COLUMNS];
    // The library's kernels for misaligned bf16 are several times slower, which is worth a copy.
    let wants_alignment = dtype == DType::BF16 && is_large([rows, depth, columns]);
    let left = factor(binder, views.left, dtype, wants_alignment);
    let right = factor(binder, views.right, dtype, wants_alignment);
    let result = as_matrices(views.result).expect("a result's rows are contiguous");
    let addend = match views.addend {
        Some(addend) => prepare_addend(binder, addend, views.result),
        None => Addend::Zero,
    };
    let allows_tf32 = binder.device.arithmetic == Arithmetic::Tf32;
    let matmul = MatMul { batches, left, right, addend, result, epilogue: None, allows_tf32 };

    let name = format!("{} {batches}x{rows}x{depth}x{columns}", binder.node.op.name());
    let flops = count_flops(2, &[batches, rows, depth, columns]);
    let info = KernelInfo { flops, ..KernelInfo::new(name, binder.node) };
    binder.push(info, Work::MatMul(Box::new(matmul)));
}

/// `view` as the library reads it, after a copy if its layout or its type demands one.
fn factor(binder: &mut Binder<'_>, view: &View, dtype: DType, wants_alignment: bool) -> Matrices {
    if let Some(matrices) = as_matrices(&View { dtype, ..view.clone() })
        && (matrices.is_aligned_to(ROW_ALIGNMENT) || !wants_alignment)
    {
        if view.dtype == dtype {
            return matrices;
        }
        if let Some(copy) = rounded::view_of_copy(binder, view) {
            return Matrices { start: Address::of(&copy), ..matrices };
        }
    }
    // The copy keeps contiguous columns as they are, so that both its loads and its stores coalesce.
    let batches = view.shape[BATCHES];
    let rows = view.shape[ROWS];
    let columns = view.shape[COLUMNS];
    let copy = if view.strides[ROWS] == 1 && view.strides[COLUMNS] != 1 {
        transposed(&allocate_aligned(binder, dtype, [batches, columns, rows]))
    } else {
        allocate_aligned(binder, dtype, [batches, rows, columns])
    };
    emit(binder, "Pack", elementwise::copy(binder.device.wide_loads, view, &copy));
    as_matrices(&copy).expect("the copy was laid out for this")
}

/// Chooses the cheapest way in which the library can add `addend` to `result`.
fn prepare_addend(binder: &mut Binder<'_>, addend: &View, result: &View) -> Addend {
    let is_single = result.shape[BATCHES] == 1;
    // The library wants both a matrix and a bias in the result's type.
    let is_usable = |matrices: &Matrices| {
        matrices.dtype == result.dtype
            && !matrices.is_transposed
            && (is_single || matrices.batch_stride > 0)
    };
    match as_matrices(addend) {
        Some(matrices) if is_usable(&matrices) => Addend::Matrices(matrices),
        _ if is_single && addend.repeats_along(ROWS) => {
            let mut bias = narrow::converted(binder, &addend.permuted(&[COLUMNS]), result.dtype);
            let is_aligned = Address::of(&bias).byte_offset.is_multiple_of(ROW_ALIGNMENT);
            if !(bias.is_row_major() && is_aligned) {
                bias = binder.copied(&bias, &[0]);
            }
            Addend::Bias(Address::of(&bias))
        }
        // The result starts as a copy of the addend, and the library adds to it in place.
        _ => {
            binder.copy(addend, result);
            Addend::Matrices(as_matrices(result).expect("a result's rows are contiguous"))
        }
    }
}

/// `view` as the library's matrices, if it can read them where they are.
fn as_matrices(view: &View) -> Option<Matrices> {
    if let Some(matrices) = as_row_major_matrices(view) {
        return Some(matrices);
    }
    let stored = as_row_major_matrices(&transposed(view))?;
    Some(Matrices { is_transposed: true, ..stored })
}

fn as_row_major_matrices(view: &View) -> Option<Matrices> {
    // The stride of an axis of length 1 means nothing, and the library takes no negative ones.
    let stride_or = |axis: usize, unused: usize| {
        if view.shape[axis] == 1 { Some(unused) } else { view.strides[axis].try_into().ok() }
    };
    let columns = view.shape[COLUMNS];
    let batch_stride = stride_or(BATCHES, 0)?;
    let row_stride = stride_or(ROWS, columns)?;
    let column_stride = stride_or(COLUMNS, 1)?;
    if column_stride != 1 || row_stride < columns {
        return None;
    }
    Some(Matrices {
        start: Address::of(view),
        dtype: view.dtype,
        stored_rows: view.shape[ROWS],
        stored_columns: columns,
        is_transposed: false,
        row_stride,
        batch_stride,
    })
}
