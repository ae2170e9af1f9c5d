//! Ops that move strings or containers. They run on the elements' serial numbers.

use whaam_ir::{Binary, DType, Op, Result, Tensor, TensorType};

pub(crate) fn evaluate(op: &Op, inputs: &[Tensor], ty: &TensorType) -> Result<Tensor> {
    if let (Op::Binary(Binary::Add), [a, b]) = (op, inputs) {
        return crate::lists::add(a, b);
    }
    let (mut table, mut numbered) = (Tensor::zeros(ty.dtype, &[])?.objects().to_vec(), Vec::new());
    for input in inputs {
        numbered.push(match input.dtype().is_object() {
            true => Tensor::from_integers(
                DType::I64,
                input.shape(),
                (table.len() as i128..).take(input.count()),
            )?,
            false => input.clone(),
        });
        table.extend_from_slice(input.objects());
    }
    let moved = &crate::evaluate(op, &[], &numbered)?[0];
    let objects = moved.as_slice::<i64>()?.iter().map(|&number| table[number as usize].clone());
    Tensor::from_objects(ty.dtype, moved.shape(), objects.collect())
}
