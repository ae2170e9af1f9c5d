//! Tensors that go in and come out.

use std::collections::BTreeMap;

use crate::{DType, Element, Model, Result};

/// An owned, row-major tensor, or else a sequence, an optional or a map. Cloning one is cheap.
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

    /// Copies native-endian `bytes`. A number of fewer than 8 bits takes the low bits of a byte.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        whaam_ir::ensure!(!dtype.is_object(), Input, "a {dtype} tensor cannot be made from bytes");
        whaam_ir::Tensor::from_bytes(dtype, shape, bytes).map(Self)
    }

    /// Copies `strings`, whose number must fit `shape`.
    pub fn from_strings(
        strings: impl IntoIterator<Item = impl AsRef<str>>,
        shape: &[usize],
    ) -> Result<Self> {
        whaam_ir::Tensor::from_texts(shape, strings).map(Self)
    }

    /// A sequence of `items`.
    pub fn sequence(items: impl IntoIterator<Item = Self>) -> Self {
        Self(whaam_ir::Tensor::container(DType::Sequence, items.into_iter().map(|item| item.0)))
    }

    /// A map, from two vectors of one length.
    pub fn map(keys: Self, values: Self) -> Result<Self> {
        let fits = keys.shape().len() == 1 && keys.shape() == values.shape();
        whaam_ir::ensure!(
            fits,
            Input,
            "a map needs as many keys as values, found {} and {}",
            keys.0.ty(),
            values.0.ty()
        );
        Ok(Self(whaam_ir::Tensor::container(DType::Map, [keys.0, values.0])))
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

    /// The bytes of a tensor of numbers, as [`from_bytes`](Self::from_bytes) takes them.
    pub fn as_bytes(&self) -> &[u8] {
        if self.dtype().is_object() { &[] } else { self.0.bytes() }
    }

    /// The elements, if they are strings.
    pub fn strings(&self) -> Result<Vec<&str>> {
        whaam_ir::ensure!(
            self.dtype() == DType::String,
            Input,
            "the tensor holds {}, not strings",
            self.dtype()
        );
        Ok(self.0.texts().collect())
    }

    /// The items of a sequence, the value of an optional if it has one, or a map's keys and values.
    pub fn items(&self) -> Result<Vec<Self>> {
        whaam_ir::ensure!(
            self.dtype().is_container(),
            Input,
            "a tensor of {} has no items",
            self.dtype()
        );
        Ok(self
            .0
            .items()
            .iter()
            .flatten()
            .map(|item| Self(whaam_ir::Tensor::clone(item)))
            .collect())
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

pub(crate) type InnerFeed<'a> = [(&'a str, whaam_ir::TensorView<'a>)];

/// The names of a model's optional inputs.
pub(crate) struct Optionals(Vec<String>);

impl Optionals {
    pub fn of(model: &Model) -> Self {
        Self(
            model
                .inputs()
                .into_iter()
                .filter(|input| input.dtype == Some(DType::Optional))
                .map(|input| input.name)
                .collect(),
        )
    }

    /// Each of them that `feed` leaves out or gives as a bare value, as an optional.
    pub fn wrap(&self, feed: &Feed<'_>) -> Result<Vec<(&str, whaam_ir::Tensor)>> {
        let mut wrapped = Vec::new();
        for name in &self.0 {
            let given = feed.iter().find(|input| input.0 == name).map(|input| &input.1.0);
            if given.is_none_or(|given| given.dtype() != DType::Optional) {
                let value = given.map(whaam_ir::TensorView::to_tensor).transpose()?;
                wrapped.push((name.as_str(), whaam_ir::Tensor::container(DType::Optional, value)));
            }
        }
        Ok(wrapped)
    }

    /// `feed` with the `wrapped` inputs in place of its own.
    pub fn merge<'a>(
        feed: &Feed<'a>,
        wrapped: &'a [(&str, whaam_ir::Tensor)],
    ) -> Vec<(&'a str, whaam_ir::TensorView<'a>)> {
        let kept = feed.iter().filter(|input| wrapped.iter().all(|own| own.0 != input.0));
        kept.map(|(name, tensor)| (*name, tensor.0.clone()))
            .chain(wrapped.iter().map(|(name, tensor)| (*name, tensor.view())))
            .collect()
    }
}

pub(crate) fn named<'n>(
    names: impl IntoIterator<Item = &'n String>,
    tensors: Vec<whaam_ir::Tensor>,
) -> Tensors {
    names.into_iter().cloned().zip(tensors.into_iter().map(Tensor)).collect()
}
