//! Lowers the ops that users define.
//!
//! Such a node becomes a host op: the run stops, and calls the user's function on whole tensors. Its
//! gradient is a second host op. An output whose shape depends on data travels boxed, as
//! [`partial_type`](super::partial_type) describes.

use std::collections::BTreeMap;
use std::sync::Arc;

use whaam_ir::{DType, Dim, HostOp, Op, Result, Tensor, TensorType, Val, ensure, error};

use crate::Attribute;
use crate::import::captures::boxed_type;
use crate::import::node::Node;
use crate::import::partial_type::PartialType;

/// A node's attributes by name.
pub type Attributes = BTreeMap<String, Attribute>;

/// The type of an output of a user's op.
pub struct OutputType {
    /// The element type.
    pub dtype: DType,
    /// The length of each axis, or `None` where that depends on data.
    pub axes: Vec<Option<Dim>>,
}

/// The values that the gradient of a user's op is computed from.
pub struct GradientArguments<'a> {
    /// The op's inputs.
    pub inputs: &'a [Tensor],
    /// The outputs that it gave for them.
    pub outputs: &'a [Tensor],
    /// The gradient of each output.
    pub output_gradients: &'a [Tensor],
}

/// What a user's op computes.
pub trait Definition: Send + Sync {
    /// The types of the outputs.
    fn infer(&self, inputs: &[TensorType], attributes: &Attributes) -> Result<Vec<OutputType>>;

    /// The outputs.
    fn compute(&self, inputs: &[Tensor], attributes: &Attributes) -> Result<Vec<Tensor>>;

    /// Whether [`gradient`](Self::gradient) may be called.
    fn has_gradient(&self) -> bool;

    /// The gradient of each input, or `None` where it is zero.
    fn gradient(
        &self,
        arguments: &GradientArguments<'_>,
        attributes: &Attributes,
    ) -> Result<Vec<Option<Tensor>>>;
}

/// A user's op, under the domain and the name that nodes call it by.
#[derive(Clone)]
pub struct CustomOp {
    /// The domain.
    pub domain: String,
    /// The op type.
    pub name: String,
    /// What it computes.
    pub definition: Arc<dyn Definition>,
}

/// Lowers the node `n`, which calls `op`.
pub(crate) fn lower<'b>(n: &Node<'_, 'b>, op: &CustomOp) -> Result<Vec<Val<'b>>> {
    let inputs = given_inputs(n)?;
    let mut attributes = Attributes::new();
    for (name, proto) in n.attributes() {
        attributes.insert(name.into(), Attribute::of(proto)?);
    }

    let input_types: Vec<_> = inputs.iter().map(|input| input.ty()).collect();
    let inferred = op.definition.infer(&input_types, &attributes)?;
    let expected = n.proto.output.len();
    let found = inferred.len();
    ensure!(
        found >= expected.max(1),
        Options,
        "the node has {expected} outputs, but the op's shape rule gave {found}"
    );
    let output_types = inferred.into_iter().map(|ty| PartialType::tensor(ty.dtype, ty.axes));

    let call = Arc::new(Call { op: op.clone(), attributes, output_types: output_types.collect() });
    let outputs = n.b.node(Op::Host(call.host_op()), &inputs, Vec::new());
    let typed = outputs.into_iter().zip(&call.output_types);
    typed.map(|(output, ty)| n.scope.unboxed(output, ty)).collect()
}

/// The node's inputs, up to the last that it does not leave out.
fn given_inputs<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let count = n.inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
    let inputs: Option<Vec<_>> = n.inputs[..count].iter().copied().collect();
    inputs.ok_or_else(|| error!(Unsupported, "a custom op may leave out only its last inputs"))
}

/// One node's use of an op.
struct Call {
    op: CustomOp,
    attributes: Attributes,
    output_types: Vec<PartialType>,
}

impl Call {
    fn host_op(self: &Arc<Self>) -> HostOp {
        let call = Arc::clone(self);
        let mut op = HostOp {
            name: self.op.name.as_str().into(),
            outputs: self.output_types.iter().map(boxed_type).collect(),
            run: Arc::new(move |inputs| call.run_forward(inputs)),
            direct: None,
            collective: None,
            gradient: None,
        };
        if self.op.definition.has_gradient() {
            let call = Arc::clone(self);
            op.gradient = Some(Arc::new(move |values| call.add_backward_node(values)));
        }
        op
    }

    /// Adds the node that computes the inputs' gradients, and returns those.
    fn add_backward_node<'b>(
        self: &Arc<Self>,
        [inputs, outputs, output_gradients]: [&[Val<'b>]; 3],
    ) -> Vec<Option<Val<'b>>> {
        let call = Arc::clone(self);
        let op = HostOp {
            name: format!("the gradient of {}", self.op.name).into(),
            outputs: inputs.iter().map(|input| input.ty()).collect(),
            run: Arc::new(move |operands| call.run_backward(operands)),
            direct: None,
            collective: None,
            gradient: None,
        };
        let operands = [inputs, outputs, output_gradients].concat();
        let gradients = outputs[0].builder.node(Op::Host(op), &operands, Vec::new());
        gradients.into_iter().map(Some).collect()
    }

    fn run_forward(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let outputs = self.op.definition.compute(inputs, &self.attributes)?;
        let name = &self.op.name;
        let expected = self.output_types.len();
        let found = outputs.len();
        ensure!(
            expected == found,
            Input,
            "{name} should give {expected} outputs, but gave {found}"
        );

        let typed = outputs.into_iter().zip(&self.output_types);
        Ok(typed.map(|(output, ty)| boxed_tensor(output, ty)).collect())
    }

    /// `operands` are the inputs, then the outputs, and then the outputs' gradients.
    fn run_backward(&self, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        let output_count = self.output_types.len();
        let (inputs, rest) = operands.split_at(operands.len() - 2 * output_count);
        let (boxed_outputs, boxed_gradients) = rest.split_at(output_count);

        let mut outputs = Vec::new();
        let mut output_gradients = Vec::new();
        for (position, ty) in self.output_types.iter().enumerate() {
            let Some(output) = unboxed_tensor(&boxed_outputs[position], ty) else { continue };
            // An empty box is a gradient of zero.
            let gradient = unboxed_tensor(&boxed_gradients[position], ty);
            output_gradients.push(or_zeros_like(gradient, &output)?);
            outputs.push(output);
        }

        let arguments =
            GradientArguments { inputs, outputs: &outputs, output_gradients: &output_gradients };
        let gradients = self.op.definition.gradient(&arguments, &self.attributes)?;
        let name = &self.op.name;
        let expected = inputs.len();
        let found = gradients.len();
        ensure!(
            expected == found,
            Input,
            "the gradient of {name} should give one value for each of {expected} inputs, but gave {found}"
        );
        let pairs = gradients.into_iter().zip(inputs);
        pairs.map(|(gradient, input)| or_zeros_like(gradient, input)).collect()
    }
}

/// What [`boxed`](super::partial_type::boxed) does to a value, done to a tensor at run time.
fn boxed_tensor(tensor: Tensor, ty: &PartialType) -> Tensor {
    if ty.ty().is_some() { tensor } else { Tensor::container(DType::Sequence, [tensor]) }
}

/// The inverse of [`boxed_tensor`], unless the box is empty.
fn unboxed_tensor(tensor: &Tensor, ty: &PartialType) -> Option<Tensor> {
    if ty.ty().is_some() {
        return Some(tensor.clone());
    }
    tensor.items().first()?.as_deref().cloned()
}

fn or_zeros_like(gradient: Option<Tensor>, like: &Tensor) -> Result<Tensor> {
    match gradient {
        Some(gradient) => Ok(gradient),
        None => Tensor::zeros(like.dtype(), like.shape()),
    }
}
