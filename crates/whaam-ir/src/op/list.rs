//! The ops on ONNX's sequences, optionals and maps, all of which are lists of tensors here.
//!
//! A list's type says nothing about its items, so an op that takes one out must state its type.
//! That also makes a list the way to carry a tensor whose shape varies out of a branch or around a
//! loop.

use serde::{Deserialize, Serialize};

use super::infer::expect_type;
use crate::{DType, Dim, Op, Result, TensorType, Val, bail, ensure};

/// An op on a list. Positions are int64 scalars that are not negative.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant's comment covers its fields")]
pub enum ListOp {
    /// A container of this type with the inputs in it.
    Of(DType),
    /// `list -> the number of items`.
    Len,
    /// `(list, position, item?)`. Without an item it inserts a gap. Gaps also fill the list up to a
    /// position past its end.
    Insert,
    /// `(list, position)`: the list without that item, if it has one.
    Erase,
    /// `(list, position)`: the item, which must have this type. A gap or a position past the end
    /// gives zeros.
    At(TensorType),
    /// `(list, position)`: the shape of the item, which must have this rank.
    ShapeAt(usize),
    /// `list`: for each of its `count` items, the length of `axis`.
    Lens { axis: usize, count: Dim },
    /// `(x, lens)`: a sequence of the parts of these lengths along `axis`. Unless it `keeps` that
    /// axis, each length is 1 and the parts lose the axis.
    Cut { axis: usize, keeps: bool },
    /// `(list, lens)`: the inverse of [`Self::Cut`], which gives a `ty`.
    Join { axis: usize, keeps: bool, ty: TensorType },
}

impl ListOp {
    /// The type of the result.
    pub(super) fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        // These two make a list. All others take one as their first input.
        match (self, inputs) {
            (Self::Of(dtype), _) if dtype.is_container() => return Ok(TensorType::new(*dtype, [])),
            (Self::Cut { axis, .. }, [x, lens]) if *axis < x.rank() && lens.rank() == 1 => {
                return Ok(TensorType::new(DType::Sequence, []));
            }
            _ => {}
        }
        if let Some(list) = inputs.first() {
            let is_list = list.dtype.is_container() && list.rank() == 0;
            ensure!(is_list, Model, "expected a sequence or an optional, found {list}");
        }

        let integer = TensorType::new(DType::I64, []);
        match (self, inputs) {
            (Self::Len, [_]) => Ok(integer),
            (Self::Insert, &[list, position] | &[list, position, _])
            | (Self::Erase, &[list, position]) => {
                expect_type(position, &integer)?;
                Ok(list.clone())
            }
            (Self::At(ty), [_, position]) => {
                expect_type(position, &integer)?;
                Ok(ty.clone())
            }
            (&Self::ShapeAt(rank), [_, position]) => {
                expect_type(position, &integer)?;
                Ok(TensorType::known(DType::I64, &[rank]))
            }
            (&Self::Lens { count, .. }, [_]) => Ok(TensorType::new(DType::I64, [count])),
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
