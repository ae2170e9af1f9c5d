//! Tensors that go in and come out.

use std::collections::BTreeMap;

use crate::{DType, Element, Result};

/// An owned, row-major tensor. Cloning one is cheap.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor(#[doc(hidden)] pub whaam_ir::Tensor);

/// A row-major tensor that borrows the caller's memory.
#[derive(Clone, Debug)]
pub struct TensorView<'a>(#[doc(hidden)] pub whaam_ir::TensorView<'a>);

/// Inputs by name.
pub type Feed<'a> = [(&'a str, TensorView<'a>)];

/// Results by name.
pub type Tensors = BTreeMap<String, Tensor>;

impl Tensor {
    /// Copies `elements`, whose number must fit `shape`.
    pub fn new<T: Element>(elements: &[T], shape: &[usize]) -> Result<Self> {
        whaam_ir::Tensor::new(elements, shape).map(Self)
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// The elements, if they are of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.0.as_slice()
    }

    /// Borrows the tensor, to use it as an input.
    pub fn view(&self) -> TensorView<'_> {
        TensorView(self.0.view())
    }
}

impl<'a> TensorView<'a> {
    /// Borrows `elements`, whose number must fit `shape`.
    pub fn new<T: Element>(elements: &'a [T], shape: &[usize]) -> Result<Self> {
        whaam_ir::TensorView::new(elements, shape).map(Self)
    }
}

pub(crate) fn inner_feed<'a>(feed: &Feed<'a>) -> Vec<(&'a str, whaam_ir::TensorView<'a>)> {
    feed.iter().map(|(name, tensor)| (*name, tensor.0.clone())).collect()
}

pub(crate) fn named<'n>(
    names: impl IntoIterator<Item = &'n String>,
    tensors: Vec<whaam_ir::Tensor>,
) -> Tensors {
    names.into_iter().cloned().zip(tensors.into_iter().map(Tensor)).collect()
}
