//! The ops on sequences, optionals and maps, which are all lists of tensors.
//!
//! The gradient of a list may have gaps, and may end early. Both stand for zeros, so reading a
//! missing item is no error here. The importer adds the checks that ONNX asks for.

use std::sync::Arc;

use whaam_ir::{
    Binary, DType, ListOp, Object, Op, Result, Span, Tensor, TensorType, bail, ensure, error,
};

use super::apply;

/// `ty` is the type of the result.
pub(super) fn evaluate(op: &ListOp, inputs: &[Tensor], ty: &TensorType) -> Result<Tensor> {
    match (op, inputs) {
        (ListOp::Of(dtype), items) => Ok(Tensor::container(*dtype, items.to_vec())),
        (ListOp::Len, [list]) => int64_tensor(&[list.items().len()], &[]),
        (ListOp::Insert, [list, position, item @ ..]) => {
            Ok(insert(list, read_position(position)?, item.first()))
        }
        (ListOp::Erase, [list, position]) => Ok(erase(list, read_position(position)?)),
        (ListOp::At(_), [list, position]) => item_or_zeros(list, read_position(position)?, ty),
        (&ListOp::ShapeAt(rank), [list, position]) => {
            shape_of_item(list, read_position(position)?, rank)
        }
        (&ListOp::Lens { axis, .. }, [list]) => int64_tensor(&item_lens(list, axis), &ty.sizes()?),
        (&ListOp::Cut { axis, keeps }, [x, lens]) => {
            Partition { axis, keeps_axis: keeps, lens: read_sizes(lens)? }.cut(x)
        }
        (&ListOp::Join { axis, keeps, .. }, [list, lens]) => {
            Partition { axis, keeps_axis: keeps, lens: read_sizes(lens)? }.join(list, ty)
        }
        _ => bail!(Internal, "{op:?} cannot take {} inputs", inputs.len()),
    }
}

/// The sum of two gradients of one list, item by item.
pub(super) fn add(left: &Object, right: &Object) -> Result<Object> {
    let [Object::Items(left), Object::Items(right)] = [left, right] else {
        bail!(Internal, "expected two lists")
    };
    let mut sums = Vec::new();
    for position in 0..left.len().max(right.len()) {
        let terms = [left, right].map(|items| items.get(position).cloned().flatten());
        sums.push(match terms {
            [Some(left), Some(right)] => {
                let operands = [Tensor::clone(&left), Tensor::clone(&right)];
                Some(Arc::new(apply(&Op::Binary(Binary::Add), &operands)?))
            }
            [left, right] => left.or(right),
        });
    }
    Ok(Object::Items(sums.into()))
}

fn read_sizes(tensor: &Tensor) -> Result<Vec<usize>> {
    let mut sizes = Vec::new();
    for value in tensor.integers() {
        let size = usize::try_from(value)
            .map_err(|_| error!(Input, "expected a length or a position, found {value}"))?;
        sizes.push(size);
    }
    Ok(sizes)
}

fn read_position(scalar: &Tensor) -> Result<usize> {
    Ok(read_sizes(scalar)?[0])
}

fn int64_tensor(sizes: &[usize], shape: &[usize]) -> Result<Tensor> {
    Tensor::from_integers(DType::I64, shape, sizes.iter().map(|&size| size as i128))
}

/// The item at `position`, unless that is a gap or past the end.
fn item(list: &Tensor, position: usize) -> Option<&Tensor> {
    list.items().get(position)?.as_deref()
}

fn item_or_zeros(list: &Tensor, position: usize, ty: &TensorType) -> Result<Tensor> {
    let Some(item) = item(list, position) else { return Tensor::zeros(ty.dtype, &ty.sizes()?) };
    let found = item.ty();
    ensure!(found == *ty, Input, "expected {ty} at position {position}, found {found}");
    Ok(item.clone())
}

fn shape_of_item(list: &Tensor, position: usize, rank: usize) -> Result<Tensor> {
    let Some(item) = item(list, position) else { return Tensor::zeros(DType::I64, &[rank]) };
    let found = item.ty();
    ensure!(found.rank() == rank, Input, "expected an item of rank {rank}, found {found}");
    int64_tensor(item.shape(), &[rank])
}

/// Each item's length along `axis`, or 0 for a gap or an item without that axis.
fn item_lens(list: &Tensor, axis: usize) -> Vec<usize> {
    let mut lens = Vec::new();
    for item in list.items() {
        let len = item.as_ref().and_then(|item| item.shape().get(axis));
        lens.push(len.copied().unwrap_or(0));
    }
    lens
}

fn insert(list: &Tensor, position: usize, item: Option<&Tensor>) -> Tensor {
    let mut items = list.items().to_vec();
    if items.len() < position {
        items.resize(position, None);
    }
    items.insert(position, item.cloned().map(Arc::new));
    Tensor::with_gaps(list.dtype(), items.into())
}

fn erase(list: &Tensor, position: usize) -> Tensor {
    let mut items = list.items().to_vec();
    if position < items.len() {
        items.remove(position);
    }
    Tensor::with_gaps(list.dtype(), items.into())
}

/// How a tensor is divided into the items of a list.
struct Partition {
    axis: usize,
    /// Whether the items have `axis`. If not, each is one layer of it.
    keeps_axis: bool,
    /// The length of each part along `axis`.
    lens: Vec<usize>,
}

impl Partition {
    fn cut(&self, whole: &Tensor) -> Result<Tensor> {
        let lens = &self.lens;
        let available = whole.shape()[self.axis];
        let total = lens.iter().copied().fold(0, usize::saturating_add);
        ensure!(total == available, Input, "cannot split {available} into parts of {lens:?}");

        let mut items = Vec::new();
        let mut start = 0;
        for &len in lens {
            let slice = Op::Slice(Span::new(self.axis, start, len));
            let part = apply(&slice, std::slice::from_ref(whole))?;
            items.push(part.reshaped(&self.item_shape(part.shape()))?);
            start += len;
        }
        Ok(Tensor::container(DType::Sequence, items))
    }

    fn join(&self, list: &Tensor, whole: &TensorType) -> Result<Tensor> {
        let mut shape = whole.sizes()?;
        if self.lens.is_empty() {
            return Tensor::zeros(whole.dtype, &shape);
        }
        let mut parts = Vec::new();
        for (position, &len) in self.lens.iter().enumerate() {
            shape[self.axis] = len;
            let item_type = TensorType::known(whole.dtype, &self.item_shape(&shape));
            parts.push(item_or_zeros(list, position, &item_type)?.reshaped(&shape)?);
        }
        apply(&Op::Concat(self.axis), &parts)
    }

    fn item_shape(&self, part_shape: &[usize]) -> Vec<usize> {
        let mut shape = part_shape.to_vec();
        if !self.keeps_axis {
            shape.remove(self.axis);
        }
        shape
    }
}
