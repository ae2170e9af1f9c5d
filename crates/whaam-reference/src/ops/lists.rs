//! Sequences, optionals and maps.

use std::sync::Arc;

use whaam_ir::{
    Binary, DType, ListOp, Object, Op, Result, Span, Tensor, TensorType, bail, ensure, error,
};

fn apply(op: impl Into<Op>, inputs: &[Tensor]) -> Result<Tensor> {
    Ok(crate::evaluate(&op.into(), &[], inputs)?.swap_remove(0))
}

fn numbers(x: &Tensor) -> Result<Vec<usize>> {
    let convert = |value: i128| {
        usize::try_from(value)
            .map_err(|_| error!(Input, "expected a length or a position, found {value}"))
    };
    x.integers().into_iter().map(convert).collect()
}

fn vector(lens: &[usize], shape: &[usize]) -> Result<Tensor> {
    Tensor::from_integers(DType::I64, shape, lens.iter().map(|&len| len as i128))
}

/// The item at `position`, which must be a `ty`, or zeros.
fn item(list: &Tensor, position: usize, ty: &TensorType) -> Result<Tensor> {
    let Some(Some(item)) = list.items().get(position) else {
        return Tensor::zeros(ty.dtype, &ty.sizes()?);
    };
    ensure!(item.ty() == *ty, Input, "expected {ty} at position {position}, found {}", item.ty());
    Ok(Tensor::clone(item))
}

fn without_axis(shape: &[usize], axis: usize, keeps: bool) -> Vec<usize> {
    shape.iter().enumerate().filter(|own| keeps || own.0 != axis).map(|own| *own.1).collect()
}

fn cut(x: &Tensor, lens: &[usize], axis: usize, keeps: bool) -> Result<Tensor> {
    let (total, mut start) = (lens.iter().fold(0, |sum: usize, &len| sum.saturating_add(len)), 0);
    ensure!(
        total == x.shape()[axis],
        Input,
        "cannot split {} into parts of {lens:?}",
        x.shape()[axis]
    );
    let part = |&len: &usize| {
        start += len;
        let part = apply(Op::Slice(Span::new(axis, start - len, len)), std::slice::from_ref(x))?;
        part.reshaped(&without_axis(part.shape(), axis, keeps))
    };
    Ok(Tensor::container(DType::Sequence, lens.iter().map(part).collect::<Result<Vec<_>>>()?))
}

fn join(
    list: &Tensor,
    lens: &[usize],
    (axis, keeps): (usize, bool),
    ty: &TensorType,
) -> Result<Tensor> {
    let part = |(position, &len): (usize, &usize)| {
        let mut shape = ty.sizes()?;
        shape[axis] = len;
        item(list, position, &TensorType::known(ty.dtype, &without_axis(&shape, axis, keeps)))?
            .reshaped(&shape)
    };
    match &lens.iter().enumerate().map(part).collect::<Result<Vec<_>>>()?[..] {
        [] => Tensor::zeros(ty.dtype, &ty.sizes()?),
        parts => apply(Op::Concat(axis), parts),
    }
}

pub(crate) fn evaluate(op: &ListOp, inputs: &[Tensor], ty: &TensorType) -> Result<Tensor> {
    let position = || Ok::<_, whaam_ir::Error>(numbers(&inputs[1])?[0]);
    match (op, inputs) {
        (ListOp::Of(dtype), items) => Ok(Tensor::container(*dtype, items.to_vec())),
        (ListOp::Len, [list]) => vector(&[list.items().len()], &[]),
        (ListOp::Insert, [list, _, new @ ..]) => {
            let (mut items, position) = (list.items().to_vec(), position()?);
            items.resize(items.len().max(position), None);
            items.insert(position, new.first().cloned().map(Arc::new));
            Ok(Tensor::with_gaps(ty.dtype, items.into()))
        }
        (ListOp::Erase, [list, _]) => {
            let position = position()?;
            let kept = list.items().iter().enumerate().filter(|item| item.0 != position);
            Ok(Tensor::with_gaps(ty.dtype, kept.map(|item| item.1.clone()).collect()))
        }
        (ListOp::At(_), [list, _]) => item(list, position()?, ty),
        (&ListOp::ShapeAt(rank), [list, _]) => match list.items().get(position()?) {
            Some(Some(item)) => {
                ensure!(
                    item.shape().len() == rank,
                    Input,
                    "expected an item of rank {rank}, found {}",
                    item.ty()
                );
                vector(item.shape(), &[rank])
            }
            _ => Tensor::zeros(DType::I64, &[rank]),
        },
        (&ListOp::Lens { axis, .. }, [list]) => {
            let len = |item: &Option<Arc<Tensor>>| {
                item.as_ref().and_then(|item| item.shape().get(axis).copied())
            };
            vector(
                &list.items().iter().map(|item| len(item).unwrap_or(0)).collect::<Vec<_>>(),
                &ty.sizes()?,
            )
        }
        (&ListOp::Cut { axis, keeps }, [x, lens]) => cut(x, &numbers(lens)?, axis, keeps),
        (&ListOp::Join { axis, keeps, .. }, [list, lens]) => {
            join(list, &numbers(lens)?, (axis, keeps), ty)
        }
        _ => bail!(Internal, "{op:?} cannot take {} inputs", inputs.len()),
    }
}

/// The sum of two gradients of one list.
pub(crate) fn add(a: &Object, b: &Object) -> Result<Object> {
    let (Object::Items(a), Object::Items(b)) = (a, b) else {
        bail!(Internal, "expected two lists")
    };
    let sum = |position: usize| match [a, b].map(|items| items.get(position).cloned().flatten()) {
        [Some(a), Some(b)] => {
            apply(Binary::Add, &[Tensor::clone(&a), Tensor::clone(&b)]).map(|sum| Some(sum.into()))
        }
        [a, b] => Ok(a.or(b)),
    };
    (0..a.len().max(b.len())).map(sum).collect::<Result<_>>().map(Object::Items)
}
