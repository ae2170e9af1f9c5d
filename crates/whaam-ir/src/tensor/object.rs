//! Elements that are no numbers: strings, and the containers of other tensors.

use std::sync::Arc;

use crate::{DType, Result, Tensor, TensorView, error};

/// One element of a tensor whose type [is an object](DType::is_object).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Object {
    /// A string.
    Text(Arc<str>),
    /// The tensors in a container. Only a gradient has gaps, which like its missing end mean zeros.
    Items(Arc<[Option<Arc<Tensor>>]>),
}

impl Object {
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

/// Writes numbers as their shortest plain decimals, or reads them.
pub(crate) fn cast_text(x: &TensorView<'_>, dtype: DType) -> Result<Tensor> {
    let write = |value: f64| match value {
        f64::INFINITY => "INF".into(),
        f64::NEG_INFINITY => "-INF".into(),
        _ if x.dtype() == DType::F64 => value.to_string(),
        _ => (value as f32).to_string(),
    };
    let texts = || x.objects().iter().map(|object| object.text().trim());
    let float =
        |text: &str| text.parse::<f64>().map_err(|_| error!(Input, "'{text}' is no number"));
    let integer = |text: &str| text.parse().or_else(|_| float(text).map(|value| value as i128));
    match dtype {
        DType::String if x.dtype().is_float() => {
            Tensor::from_texts(x.shape(), x.floats().into_iter().map(write))
        }
        DType::String => Tensor::from_texts(x.shape(), x.integers().iter().map(i128::to_string)),
        _ if dtype.is_integer() => Tensor::from_integers(
            dtype,
            x.shape(),
            texts().map(integer).collect::<Result<Vec<_>>>()?,
        ),
        _ => Tensor::from_floats(dtype, x.shape(), texts().map(float).collect::<Result<Vec<_>>>()?),
    }
}
