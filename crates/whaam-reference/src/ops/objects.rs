//! Ops whose results are strings or containers.
//!
//! Those elements are not bytes, so the ops in `movement.rs` cannot copy them. Instead each object
//! gets a serial number, the op moves the numbers, and the objects are looked up again.

use whaam_ir::{Binary, DType, Op, Result, Tensor, TensorType};

use super::{apply, lists};

/// Whether `op`, with a result of type `ty`, belongs here.
pub(super) fn handles(op: &Op, ty: &TensorType) -> bool {
    // These work on whole tensors, whatever is in them.
    let is_oblivious = matches!(
        op,
        Op::Const(_) | Op::Cast(_) | Op::Reshape(_) | Op::StopGradient | Op::Assert { .. }
    );
    ty.dtype.is_object() && !is_oblivious
}

pub(super) fn evaluate(op: &Op, inputs: &[Tensor], ty: &TensorType) -> Result<Tensor> {
    match (op, inputs) {
        // Only the gradients of lists are ever added.
        (Op::Binary(Binary::Add), [left, right]) => add(left, right),
        (&Op::ScatterAdd(axis), [x, indices, updates]) => scatter_add(x, axis, indices, updates),
        _ => move_by_serial_numbers(op, inputs, ty.dtype),
    }
}

/// Numbers from `first` on, in the shape of `objects`.
fn serial_numbers(objects: &Tensor, first: usize) -> Result<Tensor> {
    let end = first + objects.count();
    Tensor::from_integers(DType::I64, objects.shape(), first as i128..end as i128)
}

fn move_by_serial_numbers(op: &Op, inputs: &[Tensor], dtype: DType) -> Result<Tensor> {
    // Number 0 is the empty object, because ops fill with zeros what they do not write.
    let mut table = Tensor::zeros(dtype, &[])?.objects().to_vec();
    let mut operands = Vec::new();
    for input in inputs {
        if input.dtype().is_object() {
            operands.push(serial_numbers(input, table.len())?);
            table.extend_from_slice(input.objects());
        } else {
            operands.push(input.clone());
        }
    }

    let moved = apply(op, &operands)?;
    let objects = moved.as_slice::<i64>()?.iter().map(|&number| table[number as usize].clone());
    Tensor::from_objects(dtype, moved.shape(), objects.collect())
}

fn add(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    let mut sums = Vec::new();
    for (left, right) in left.objects().iter().zip(right.objects()) {
        sums.push(lists::add(left, right)?);
    }
    Tensor::from_objects(left.dtype(), left.shape(), sums.into())
}

fn scatter_add(x: &Tensor, axis: usize, indices: &Tensor, updates: &Tensor) -> Result<Tensor> {
    // Gathering the numbers of `x` shows where each update goes, or 0 if its index is out of range.
    let targets = apply(&Op::Gather(axis), &[serial_numbers(x, 1)?, indices.clone()])?;
    let mut sums = x.objects().to_vec();
    for (&target, update) in targets.as_slice::<i64>()?.iter().zip(updates.objects()) {
        if target > 0 {
            let sum = &mut sums[target as usize - 1];
            *sum = lists::add(sum, update)?;
        }
    }
    Tensor::from_objects(x.dtype(), x.shape(), sums.into())
}
