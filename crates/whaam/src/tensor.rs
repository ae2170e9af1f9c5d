//! The tensors that go into a model and come out of it.
//!
//! They wrap the compiler's tensors, so that those can change without breaking users' programs.

use std::collections::BTreeMap;

use whaam_ir::{self as ir, ensure};

use crate::{DType, Element, Result};

/// An owned, row-major tensor, or else a sequence, an optional or a map. Cloning one is cheap.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor(pub(crate) ir::Tensor);

/// A row-major tensor that borrows the caller's memory.
#[derive(Clone, Debug)]
pub struct TensorView<'a>(pub(crate) ir::TensorView<'a>);

/// Inputs by name.
pub type Feed<'a> = [(&'a str, TensorView<'a>)];

/// Results by name.
pub type Tensors = BTreeMap<String, Tensor>;

impl Tensor {
    /// Copies `elements`, whose number must fit `shape`.
    pub fn new<T: Element>(elements: &[T], shape: &[usize]) -> Result<Self> {
        ir::Tensor::new(elements, shape).map(Self)
    }

    /// Copies native-endian `bytes`. A number of fewer than 8 bits takes the low bits of a byte.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        check_holds_numbers(dtype)?;
        ir::Tensor::from_bytes(dtype, shape, bytes).map(Self)
    }

    /// Copies `strings`, whose number must fit `shape`.
    pub fn from_strings(
        strings: impl IntoIterator<Item = impl AsRef<str>>,
        shape: &[usize],
    ) -> Result<Self> {
        ir::Tensor::from_texts(shape, strings).map(Self)
    }

    /// A sequence of `items`.
    pub fn sequence(items: impl IntoIterator<Item = Self>) -> Self {
        Self(ir::Tensor::container(DType::Sequence, items.into_iter().map(|item| item.0)))
    }

    /// An optional that holds `value`, or is empty.
    pub fn optional(value: Option<Self>) -> Self {
        Self(ir::Tensor::container(DType::Optional, value.map(|value| value.0)))
    }

    /// A map, from two vectors of one length.
    pub fn map(keys: Self, values: Self) -> Result<Self> {
        ensure!(
            keys.shape().len() == 1 && keys.shape() == values.shape(),
            Input,
            "a map needs as many keys as values, found {} and {}",
            keys.0.ty(),
            values.0.ty()
        );
        Ok(Self(ir::Tensor::container(DType::Map, [keys.0, values.0])))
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

    /// The bytes of a tensor of numbers, to write to. They are copied first if a clone shares them.
    #[doc(hidden)]
    pub fn as_bytes_mut(&mut self) -> Result<&mut [u8]> {
        if self.dtype().is_object() { Ok(&mut []) } else { self.0.bytes_mut() }
    }

    /// The elements, if they are strings.
    pub fn strings(&self) -> Result<Vec<&str>> {
        let dtype = self.dtype();
        ensure!(dtype == DType::String, Input, "the tensor holds {dtype}, not strings");
        Ok(self.0.texts().collect())
    }

    /// The items of a sequence, the value of an optional if it has one, or a map's keys and values.
    pub fn items(&self) -> Result<Vec<Self>> {
        let dtype = self.dtype();
        ensure!(dtype.is_container(), Input, "a tensor of {dtype} has no items");
        let items = self.0.items().iter().flatten();
        Ok(items.map(|item| Self(ir::Tensor::clone(item))).collect())
    }

    /// Borrows the tensor, to use it as an input.
    pub fn view(&self) -> TensorView<'_> {
        TensorView(self.0.view())
    }
}

impl<'a> TensorView<'a> {
    /// Borrows `elements`, whose number must fit `shape`.
    pub fn new<T: Element>(elements: &'a [T], shape: &[usize]) -> Result<Self> {
        ir::TensorView::new(elements, shape).map(Self)
    }

    /// Borrows `bytes`, which are laid out as for [`Tensor::from_bytes`] and aligned for `dtype`.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &'a [u8]) -> Result<Self> {
        check_holds_numbers(dtype)?;
        ir::TensorView::from_bytes(dtype, shape, bytes).map(Self)
    }
}

/// For the fronts.
#[doc(hidden)]
impl TensorView<'_> {
    pub fn to_tensor(&self) -> Result<Tensor> {
        self.0.to_tensor().map(Tensor)
    }
}

fn check_holds_numbers(dtype: DType) -> Result<()> {
    ensure!(!dtype.is_object(), Input, "a {dtype} tensor cannot be made from bytes");
    Ok(())
}

/// Inputs by name, as an engine takes them.
pub(crate) type EngineFeed<'a> = [(&'a str, ir::TensorView<'a>)];

/// A tensor with the name of the input that it feeds, or of the output that it came from.
#[derive(Clone, Debug)]
pub(crate) struct NamedTensor {
    pub name: String,
    pub tensor: ir::Tensor,
}

impl NamedTensor {
    pub fn new(name: impl Into<String>, tensor: ir::Tensor) -> Self {
        Self { name: name.into(), tensor }
    }
}

/// The value that `feed` gives the input called `name`.
pub(crate) fn find_input<'f, 'a>(
    feed: &'f EngineFeed<'a>,
    name: &str,
) -> Option<&'f ir::TensorView<'a>> {
    feed.iter().find(|(given, _)| *given == name).map(|(_, value)| value)
}

/// Borrows `inputs` for a session or a trainer.
pub(crate) fn as_feed(inputs: &[NamedTensor]) -> Vec<(&str, TensorView<'_>)> {
    inputs.iter().map(|input| (input.name.as_str(), TensorView(input.tensor.view()))).collect()
}

/// Borrows `inputs` for an engine.
pub(crate) fn as_engine_feed(inputs: &[NamedTensor]) -> Vec<(&str, ir::TensorView<'_>)> {
    inputs.iter().map(|input| (input.name.as_str(), input.tensor.view())).collect()
}

/// Pairs an engine's results with their `names`.
pub(crate) fn by_name<'n>(
    names: impl IntoIterator<Item = &'n String>,
    results: Vec<ir::Tensor>,
) -> Tensors {
    names.into_iter().cloned().zip(results.into_iter().map(Tensor)).collect()
}
