//! [`CustomOp`], an op that a user's own functions compute.
//!
//! Those functions take this crate's public types. [`UserDefinition`] converts to and from the
//! importer's, and says in each error which of the functions failed.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use whaam_ir::{Dim, bail, error};
use whaam_onnx::{Definition, GradientArguments, OutputType};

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

impl Attribute {
    fn from_inner(inner: &whaam_onnx::Attribute) -> Self {
        match inner.clone() {
            whaam_onnx::Attribute::Int(value) => Self::Int(value),
            whaam_onnx::Attribute::Ints(values) => Self::Ints(values),
            whaam_onnx::Attribute::Float(value) => Self::Float(value),
            whaam_onnx::Attribute::Floats(values) => Self::Floats(values),
            whaam_onnx::Attribute::Text(text) => Self::String(text),
            whaam_onnx::Attribute::Texts(texts) => Self::Strings(texts),
            whaam_onnx::Attribute::Tensor(tensor) => Self::Tensor(Tensor(tensor)),
        }
    }

    pub(crate) fn inner(&self) -> whaam_onnx::Attribute {
        match self.clone() {
            Self::Int(value) => whaam_onnx::Attribute::Int(value),
            Self::Ints(values) => whaam_onnx::Attribute::Ints(values),
            Self::Float(value) => whaam_onnx::Attribute::Float(value),
            Self::Floats(values) => whaam_onnx::Attribute::Floats(values),
            Self::String(text) => whaam_onnx::Attribute::Text(text),
            Self::Strings(texts) => whaam_onnx::Attribute::Texts(texts),
            Self::Tensor(tensor) => whaam_onnx::Attribute::Tensor(tensor.0),
        }
    }
}

type Compute = dyn Fn(&[Tensor], &Attributes) -> Result<Vec<Tensor>, Failure> + Send + Sync;
type ShapeRule =
    dyn Fn(&[TensorType], &Attributes) -> Result<Vec<TensorType>, Failure> + Send + Sync;
type GradientRule = dyn Fn(&[Tensor], &[Tensor], &[Tensor], &Attributes) -> Result<Vec<Option<Tensor>>, Failure>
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
    compute: Arc<Compute>,
    shape: Arc<ShapeRule>,
    gradient: Option<Arc<GradientRule>>,
}

impl CustomOp {
    /// The op that nodes call by `domain` and `name`, in place of any that whaam has.
    pub fn new(
        domain: impl Into<String>,
        name: impl Into<String>,
        compute: impl Fn(&[Tensor], &Attributes) -> Result<Vec<Tensor>, Failure> + Send + Sync + 'static,
    ) -> Self {
        let shape: Arc<ShapeRule> =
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

    /// This op as the importer takes it.
    pub(crate) fn inner(&self) -> whaam_onnx::CustomOp {
        whaam_onnx::CustomOp {
            domain: self.domain.clone(),
            name: self.name.clone(),
            definition: Arc::new(UserDefinition { op: self.clone() }),
        }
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

/// A user's functions, behind the importer's trait.
struct UserDefinition {
    op: CustomOp,
}

impl UserDefinition {
    /// The error for the failure of the user's `function`.
    fn failed(&self, function: &str, why: &Failure) -> crate::Error {
        error!(CustomOp, "the {function} of {} failed: {why}", self.op.name)
    }

    /// The length of an `axis` that the shape rule gave for these `inputs`, unless it is open.
    fn output_dim(&self, axis: &Dimension, inputs: &[whaam_ir::TensorType]) -> Result<Option<Dim>> {
        match axis {
            Dimension::Fixed(len) => Ok(Some(Dim::from(*len))),
            Dimension::Unnamed => Ok(None),
            Dimension::Named(name) => {
                let mut input_dims = inputs.iter().flat_map(|ty| &ty.shape);
                let Some(&dim) = input_dims.find(|dim| public_dimension(dim) == *axis) else {
                    bail!(
                        CustomOp,
                        "the shape rule of {} gave an axis '{name}', which no input has",
                        self.op.name
                    );
                };
                Ok(Some(dim))
            }
        }
    }
}

impl Definition for UserDefinition {
    fn infer(
        &self,
        inputs: &[whaam_ir::TensorType],
        attributes: &whaam_onnx::Attributes,
    ) -> Result<Vec<OutputType>> {
        let input_types: Vec<_> = inputs.iter().map(public_type).collect();
        let inferred = (self.op.shape)(&input_types, &public_attributes(attributes));
        let inferred = inferred.map_err(|why| self.failed("shape rule", &why))?;

        let mut outputs = Vec::new();
        for (dtype, shape) in inferred {
            let axes = shape.iter().map(|axis| self.output_dim(axis, inputs));
            outputs.push(OutputType { dtype, axes: axes.collect::<Result<_>>()? });
        }
        Ok(outputs)
    }

    fn compute(
        &self,
        inputs: &[whaam_ir::Tensor],
        attributes: &whaam_onnx::Attributes,
    ) -> Result<Vec<whaam_ir::Tensor>> {
        let outputs = (self.op.compute)(&public_tensors(inputs), &public_attributes(attributes));
        let outputs = outputs.map_err(|why| self.failed("function", &why))?;
        Ok(outputs.into_iter().map(|output| output.0).collect())
    }

    fn has_gradient(&self) -> bool {
        self.op.gradient.is_some()
    }

    fn gradient(
        &self,
        arguments: &GradientArguments<'_>,
        attributes: &whaam_onnx::Attributes,
    ) -> Result<Vec<Option<whaam_ir::Tensor>>> {
        let Some(rule) = &self.op.gradient else {
            bail!(Internal, "{} has no gradient", self.op.name);
        };
        let gradients = rule(
            &public_tensors(arguments.inputs),
            &public_tensors(arguments.outputs),
            &public_tensors(arguments.output_gradients),
            &public_attributes(attributes),
        );
        let gradients = gradients.map_err(|why| self.failed("gradient", &why))?;
        Ok(gradients.into_iter().map(|gradient| gradient.map(|tensor| tensor.0)).collect())
    }
}

/// A length that is not a number is named by its formula, such as `2*batch`.
fn public_dimension(dim: &Dim) -> Dimension {
    match dim.size() {
        Some(len) => Dimension::Fixed(len),
        None => Dimension::Named(dim.to_string()),
    }
}

fn public_type(ty: &whaam_ir::TensorType) -> TensorType {
    (ty.dtype, ty.shape.iter().map(public_dimension).collect())
}

fn public_attributes(attributes: &whaam_onnx::Attributes) -> Attributes {
    attributes.iter().map(|(name, value)| (name.clone(), Attribute::from_inner(value))).collect()
}

fn public_tensors(tensors: &[whaam_ir::Tensor]) -> Vec<Tensor> {
    tensors.iter().cloned().map(Tensor).collect()
}
