//! Lets users give an input of ONNX's type `optional` as its bare value, or leave it out.

use whaam_ir::{DType, Tensor, TensorView};

use crate::tensor::{NamedTensor, as_engine_feed};
use crate::{Feed, Model, Result};

/// The names of a model's optional inputs.
pub(crate) struct OptionalInputs(Vec<String>);

impl OptionalInputs {
    pub fn of(model: &Model) -> Self {
        let optionals =
            model.inputs().into_iter().filter(|input| input.dtype == Some(DType::Optional));
        Self(optionals.map(|input| input.name).collect())
    }

    /// An optional for each of these inputs that `feed` leaves out or gives as a bare value.
    pub fn wrap(&self, feed: &Feed<'_>) -> Result<Vec<NamedTensor>> {
        let mut wrapped = Vec::new();
        for name in &self.0 {
            let given = feed.iter().find(|(given, _)| given == name).map(|(_, value)| &value.0);
            let value = match given {
                Some(value) if value.dtype() == DType::Optional => continue,
                Some(value) => Some(value.to_tensor()?),
                None => None,
            };
            wrapped.push(NamedTensor::new(name, Tensor::container(DType::Optional, value)));
        }
        Ok(wrapped)
    }
}

/// `feed` as an engine takes it, with the `wrapped` inputs in place of their bare values.
pub(crate) fn replace<'a>(
    feed: &Feed<'a>,
    wrapped: &'a [NamedTensor],
) -> Vec<(&'a str, TensorView<'a>)> {
    let mut replaced = Vec::with_capacity(feed.len() + wrapped.len());
    for (name, value) in feed {
        if wrapped.iter().all(|optional| optional.name != *name) {
            replaced.push((*name, value.0.clone()));
        }
    }
    replaced.extend(as_engine_feed(wrapped));
    replaced
}
