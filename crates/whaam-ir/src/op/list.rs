//! The ops on sequences, optionals and maps, all of which are lists of tensors.
//!
//! A list also carries a tensor whose shape varies out of a branch or around a loop.

use serde::{Deserialize, Serialize};

use crate::op::infer::expect;
use crate::{DType, Dim, Op, Result, TensorType, Val, bail, ensure};

/// An op on a list. Positions are int64 scalars that are not negative.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant's comment covers its fields")]
pub enum ListOp {
    /// A container of this type with the inputs in it.
    Of(DType),
    /// `list -> the number of items`.
    Len,
    /// `(list, position, item?)`. Without an item it leaves a gap, as it does before a far position.
    Insert,
    /// `(list, position)`: the list without that item, if it has one.
    Erase,
    /// `(list, position)`: the item, which must have this type. A gap or a far position gives zeros.
    At(TensorType),
    /// `(list, position)`: the shape of the item, which must have this rank.
    ShapeAt(usize),
    /// `list`: for each of its `count` items, the length of `axis`.
    Lens { axis: usize, count: Dim },
    /// `(x, lens)`: a sequence of the parts along `axis`. Unless it `keeps` that, each is one layer.
    Cut { axis: usize, keeps: bool },
    /// `(list, lens)`: the inverse of [`Self::Cut`], which gives a `ty`.
    Join { axis: usize, keeps: bool, ty: TensorType },
}

impl ListOp {
    pub(crate) fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        let (position, vector) =
            (TensorType::new(DType::I64, []), |len| TensorType::new(DType::I64, [len]));
        match (self, inputs) {
            (Self::Of(dtype), _) if dtype.is_container() => return Ok(TensorType::new(*dtype, [])),
            (Self::Cut { axis, .. }, [x, lens]) if *axis < x.rank() && lens.rank() == 1 => {
                return Ok(TensorType::new(DType::Sequence, []));
            }
            (_, [list, ..]) => ensure!(
                list.dtype.is_container() && list.rank() == 0,
                Model,
                "expected a sequence or an optional, found {list}"
            ),
            _ => {}
        }
        match (self, inputs) {
            (Self::Len, [_]) => Ok(position),
            (Self::Insert, [list, at] | [list, at, _]) | (Self::Erase, [list, at]) => {
                expect(at, &position).map(|()| (*list).clone())
            }
            (Self::At(ty), [_, at]) => expect(at, &position).map(|()| ty.clone()),
            (&Self::ShapeAt(rank), [_, at]) => expect(at, &position).map(|()| vector(rank.into())),
            (Self::Lens { count, .. }, [_]) => Ok(vector(*count)),
            (Self::Join { axis, ty, .. }, [_, lens]) if *axis < ty.rank() && lens.rank() == 1 => {
                Ok(ty.clone())
            }
            _ => bail!(Model, "the inputs do not fit the list op {self:?}"),
        }
    }
}

impl From<ListOp> for Op {
    fn from(op: ListOp) -> Self {
        Self::List(op)
    }
}

impl Val<'_> {
    /// See [`ListOp::At`].
    pub fn item(self, position: Self, ty: TensorType) -> Self {
        self.builder.op(ListOp::At(ty), &[self, position])
    }

    /// See [`ListOp::Insert`].
    pub fn inserted(self, position: Self, item: Self) -> Self {
        self.builder.op(ListOp::Insert, &[self, position, item])
    }
}
