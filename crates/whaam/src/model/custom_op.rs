//! Ops that users define.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use whaam_ir::{Dim, error};
use whaam_onnx::{Definition, OpenType};

use crate::{DType, Dimension, Result, Tensor};

/// Why a function of a [`CustomOp`] failed.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// An element type and a shape.
pub type TensorType = (DType, Vec<Dimension>);

/// A node's attributes by name.
pub type Attributes = BTreeMap<String, Attribute>;

/// The value of an attribute.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the variants are ONNX's types of attributes")]
pub enum Attribute {
    Int(i64),
    Ints(Vec<i64>),
    Float(f32),
    Floats(Vec<f32>),
    String(String),
    Strings(Vec<String>),
    Tensor(Tensor),
}

type Function<In, Out> = Arc<dyn Fn(&[In], &Attributes) -> Result<Vec<Out>, Failure> + Send + Sync>;
type Gradient = dyn Fn(&[Tensor], &[Tensor], &[Tensor], &Attributes) -> Result<Vec<Option<Tensor>>, Failure>
    + Send
    + Sync;

/// An op that your own functions compute. They run on the calling thread, and must give equal results
/// for equal arguments.
///
/// ```
/// use whaam::{CustomOp, Options, Tensor};
///
/// let cube = CustomOp::new("my.ops", "Cube", |inputs, _| {
///     let cubes: Vec<f32> = inputs[0].as_slice::<f32>()?.iter().map(|x| x * x * x).collect();
///     Ok(vec![Tensor::new(&cubes, inputs[0].shape())?])
/// })
/// .gradient(|inputs, _, gradients, _| {
///     let pairs = inputs[0].as_slice::<f32>()?.iter().zip(gradients[0].as_slice::<f32>()?);
///     let slopes: Vec<f32> = pairs.map(|(x, dy)| 3.0 * x * x * dy).collect();
///     Ok(vec![Some(Tensor::new(&slopes, inputs[0].shape())?)])
/// });
/// let options = Options::new().op(cube);
/// ```
#[derive(Clone)]
#[must_use]
pub struct CustomOp {
    domain: String,
    name: String,
    compute: Function<Tensor, Tensor>,
    shape: Function<TensorType, TensorType>,
    gradient: Option<Arc<Gradient>>,
}

impl CustomOp {
    /// The op that nodes call by `domain` and `name`, in place of any that whaam has.
    pub fn new(
        domain: impl Into<String>,
        name: impl Into<String>,
        compute: impl Fn(&[Tensor], &Attributes) -> Result<Vec<Tensor>, Failure> + Send + Sync + 'static,
    ) -> Self {
        let shape: Function<TensorType, TensorType> =
            Arc::new(|inputs, _| Ok(inputs.iter().take(1).cloned().collect()));
        Self {
            domain: domain.into(),
            name: name.into(),
            compute: Arc::new(compute),
            shape,
            gradient: None,
        }
    }

    /// The types of the outputs, from those of the inputs. Each axis is a number, a named axis of an
    /// input, or else unnamed. Without this rule there is one output, of the first input's type.
    pub fn shape(
        self,
        rule: impl Fn(&[TensorType], &Attributes) -> Result<Vec<TensorType>, Failure>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        Self { shape: Arc::new(rule), ..self }
    }

    /// Takes the inputs, the outputs and the outputs' gradients, and gives the gradient of each input,
    /// or `None` for zero. Without this rule, a gradient through the op is an error.
    pub fn gradient(
        self,
        rule: impl Fn(
            &[Tensor],
            &[Tensor],
            &[Tensor],
            &Attributes,
        ) -> Result<Vec<Option<Tensor>>, Failure>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        Self { gradient: Some(Arc::new(rule)), ..self }
    }

    pub(crate) fn inner(&self) -> whaam_onnx::CustomOp {
        whaam_onnx::CustomOp {
            domain: self.domain.clone(),
            name: self.name.clone(),
            definition: Arc::new(self.clone()),
        }
    }

    fn blame<T>(&self, function: &str, result: Result<T, Failure>) -> Result<T> {
        result.map_err(|why| error!(CustomOp, "the {function} of {} failed: {why}", self.name))
    }
}

impl fmt::Debug for CustomOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CustomOp")
            .field("domain", &self.domain)
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}

fn public_attributes(attributes: &whaam_onnx::Attributes) -> Attributes {
    use whaam_onnx::Attribute as Inner;
    let public = |value| match value {
        Inner::Int(value) => Attribute::Int(value),
        Inner::Ints(values) => Attribute::Ints(values),
        Inner::Float(value) => Attribute::Float(value),
        Inner::Floats(values) => Attribute::Floats(values),
        Inner::Text(text) => Attribute::String(text),
        Inner::Texts(texts) => Attribute::Strings(texts),
        Inner::Tensor(tensor) => Attribute::Tensor(Tensor(tensor)),
    };
    attributes.iter().map(|(name, value)| (name.clone(), public(value.clone()))).collect()
}

fn public_tensors(tensors: &[whaam_ir::Tensor]) -> Vec<Tensor> {
    tensors.iter().cloned().map(Tensor).collect()
}

#[doc(hidden)]
impl Definition for CustomOp {
    fn infer(
        &self,
        inputs: &[whaam_ir::TensorType],
        attributes: &whaam_onnx::Attributes,
    ) -> Result<Vec<OpenType>> {
        let public = |dim: &Dim| {
            dim.size().map_or_else(|| Dimension::Named(dim.to_string()), Dimension::Fixed)
        };
        let inner = |axis: Dimension| match &axis {
            Dimension::Fixed(len) => Ok(Some(Dim::from(*len))),
            Dimension::Unnamed => Ok(None),
            Dimension::Named(name) => {
                let found = inputs.iter().flat_map(|ty| &ty.shape).find(|dim| public(dim) == axis);
                found.map(|&dim| Some(dim)).ok_or_else(|| {
                    error!(
                        CustomOp,
                        "the shape rule of {} gave an axis '{name}', which no input has", self.name
                    )
                })
            }
        };
        let types: Vec<_> =
            inputs.iter().map(|ty| (ty.dtype, ty.shape.iter().map(public).collect())).collect();
        let outputs =
            self.blame("shape rule", (self.shape)(&types, &public_attributes(attributes)))?;
        outputs
            .into_iter()
            .map(|(dtype, shape)| Ok((dtype, shape.into_iter().map(inner).collect::<Result<_>>()?)))
            .collect()
    }

    fn compute(
        &self,
        inputs: &[whaam_ir::Tensor],
        attributes: &whaam_onnx::Attributes,
    ) -> Result<Vec<whaam_ir::Tensor>> {
        let outputs = (self.compute)(&public_tensors(inputs), &public_attributes(attributes));
        Ok(self.blame("function", outputs)?.into_iter().map(|output| output.0).collect())
    }

    fn has_gradient(&self) -> bool {
        self.gradient.is_some()
    }

    fn gradient(
        &self,
        values: [&[whaam_ir::Tensor]; 3],
        attributes: &whaam_onnx::Attributes,
    ) -> Result<Vec<Option<whaam_ir::Tensor>>> {
        let rule = self
            .gradient
            .as_ref()
            .ok_or_else(|| error!(Internal, "{} has no gradient", self.name))?;
        let [inputs, outputs, seeds] = values.map(public_tensors);
        let gradients = self
            .blame("gradient", rule(&inputs, &outputs, &seeds, &public_attributes(attributes)))?;
        Ok(gradients.into_iter().map(|gradient| Some(gradient?.0)).collect())
    }
}
