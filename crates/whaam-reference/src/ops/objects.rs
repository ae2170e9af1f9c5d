//! Ops that move strings or containers. They run on the elements' serial numbers.

use whaam_ir::{Binary, DType, Op, Result, Tensor, TensorType};

pub(crate) fn evaluate(op: &Op, inputs: &[Tensor], ty: &TensorType) -> Result<Tensor> {
    if let (Op::Binary(Binary::Add), [a, b]) = (op, inputs) {
        let sums = a.objects().iter().zip(b.objects()).map(|(a, b)| super::lists::add(a, b));
        return Tensor::from_objects(ty.dtype, a.shape(), sums.collect::<Result<_>>()?);
    }
    if let (&Op::ScatterAdd(axis), [x, indices, updates]) = (op, inputs) {
        return scatter_add(x, axis, indices, updates);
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

fn scatter_add(x: &Tensor, axis: usize, indices: &Tensor, updates: &Tensor) -> Result<Tensor> {
    let serials = Tensor::from_integers(DType::I64, x.shape(), (1..).take(x.count()))?;
    let targets = crate::evaluate(&Op::Gather(axis), &[], &[serials, indices.clone()])?;
    let mut sums = x.objects().to_vec();
    for (&target, update) in
        targets[0].as_slice::<i64>()?.iter().zip(updates.objects()).filter(|pair| *pair.0 > 0)
    {
        let sum = &mut sums[target as usize - 1];
        *sum = super::lists::add(sum, update)?;
    }
    Tensor::from_objects(x.dtype(), x.shape(), sums.into())
}
