//! Elements that are not numbers: strings, and containers of other tensors.
//!
//! ONNX's sequences, optionals and maps are all tensors of rank 0 here, whose one element holds a
//! list of tensors. So a graph has only one kind of value, and a loop can carry or stack them.

use std::sync::Arc;

use crate::{DType, Result, Tensor, TensorView};

/// One element of a tensor whose type [is an object](DType::is_object).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Object {
    /// A string.
    Text(Arc<str>),
    /// The tensors in a container. Only the gradient of a container has gaps. A gap stands for
    /// zeros, and so does every position past the end.
    Items(Arc<[Option<Arc<Tensor>>]>),
}

impl Object {
    /// What stands for zero among objects of type `dtype`.
    pub(crate) fn empty(dtype: DType) -> Self {
        if dtype == DType::String {
            Self::Text(Arc::default())
        } else {
            Self::Items(Arc::default())
        }
    }

    /// The string, which is empty for a container.
    pub fn text(&self) -> &str {
        if let Self::Text(text) = self { text } else { "" }
    }
}

impl Tensor {
    /// A tensor of strings.
    pub fn from_texts(
        shape: &[usize],
        texts: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self> {
        let objects = texts.into_iter().map(|text| Object::Text(text.as_ref().into()));
        Self::from_objects(DType::String, shape, objects.collect())
    }

    /// The elements of a tensor of strings.
    pub fn texts(&self) -> impl ExactSizeIterator<Item = &str> {
        self.objects().iter().map(Object::text)
    }

    /// A sequence, an optional or a map of `items`.
    pub fn container(dtype: DType, items: impl IntoIterator<Item = Self>) -> Self {
        Self::with_gaps(dtype, items.into_iter().map(|item| Some(item.into())).collect())
    }

    /// A container that may lack some items.
    pub fn with_gaps(dtype: DType, items: Arc<[Option<Arc<Self>>]>) -> Self {
        Self::from_objects(dtype, &[], [Object::Items(items)].into())
            .expect("a scalar has one element")
    }

    /// See [`TensorView::items`].
    pub fn items(&self) -> &[Option<Arc<Self>>] {
        self.view().items()
    }
}

impl<'a> TensorView<'a> {
    /// What this holds, if it is a container.
    pub fn items(&self) -> &'a [Option<Arc<Tensor>>] {
        if let [Object::Items(items)] = self.objects() { items } else { &[] }
    }
}
