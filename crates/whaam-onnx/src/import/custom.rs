//! Ops that users define.

use std::collections::BTreeMap;
use std::sync::Arc;

use whaam_ir::{DType, Dim, HostOp, Op, Result, Tensor, TensorType, Val, ensure, error};

use crate::Attribute;
use crate::import::captures::boxed_type;
use crate::import::node::Node;
use crate::import::partial_type::PartialType;

/// A node's attributes by name.
pub type Attributes = BTreeMap<String, Attribute>;

/// An element type, and for each axis its length, unless that depends on data.
pub type OpenType = (DType, Vec<Option<Dim>>);

/// What a user's op computes.
pub trait Definition: Send + Sync {
    /// The types of the outputs.
    fn infer(&self, inputs: &[TensorType], attributes: &Attributes) -> Result<Vec<OpenType>>;

    /// The outputs.
    fn compute(&self, inputs: &[Tensor], attributes: &Attributes) -> Result<Vec<Tensor>>;

    /// Whether [`gradient`](Self::gradient) may be called.
    fn has_gradient(&self) -> bool;

    /// Takes the inputs, the outputs and their gradients. Gives each input's gradient, unless it is zero.
    fn gradient(
        &self,
        values: [&[Tensor]; 3],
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

/// One node's use of an op.
struct Call {
    op: CustomOp,
    attributes: Attributes,
    /// An output with an open length travels in a list.
    forms: Vec<PartialType>,
}

impl Call {
    fn forward(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let outputs = self.op.definition.compute(inputs, &self.attributes)?;
        let (expected, found) = (self.forms.len(), outputs.len());
        ensure!(
            expected == found,
            Input,
            "{} should give {expected} outputs, but gave {found}",
            self.op.name
        );
        let boxed = |(output, form): (Tensor, &PartialType)| {
            if form.ty().is_some() { output } else { Tensor::container(DType::Sequence, [output]) }
        };
        Ok(outputs.into_iter().zip(&self.forms).map(boxed).collect())
    }

    fn backward(&self, values: &[Tensor]) -> Result<Vec<Tensor>> {
        let (inputs, rest) = values.split_at(values.len() - 2 * self.forms.len());
        let unboxed = |(value, form): (&Tensor, &PartialType)| match form.ty() {
            Some(_) => Some(value.clone()),
            None => value.items().first()?.as_deref().cloned(),
        };
        let outputs: Vec<_> = rest.iter().zip(&self.forms).filter_map(unboxed).collect();
        let or_zeros = |(gradient, like): (Option<Tensor>, &Tensor)| {
            gradient.map_or_else(|| Tensor::zeros(like.dtype(), like.shape()), Ok)
        };
        let seeds = rest[self.forms.len()..]
            .iter()
            .zip(&self.forms)
            .map(unboxed)
            .zip(&outputs)
            .map(or_zeros);
        let gradients = self
            .op
            .definition
            .gradient([inputs, &outputs, &seeds.collect::<Result<Vec<_>>>()?], &self.attributes)?;
        let (expected, found) = (inputs.len(), gradients.len());
        ensure!(
            expected == found,
            Input,
            "the gradient of {} should give one value for each of {expected} inputs, but gave {found}",
            self.op.name
        );
        gradients.into_iter().zip(inputs).map(or_zeros).collect()
    }

    fn gradients<'b>(self: Arc<Self>, values: [&[Val<'b>]; 3]) -> Vec<Option<Val<'b>>> {
        let (name, outputs) = (
            format!("the gradient of {}", self.op.name).into(),
            values[0].iter().map(|x| x.ty()).collect(),
        );
        let op = HostOp {
            direct: None,
            collective: None,
            name,
            outputs,
            run: Arc::new(move |values| self.backward(values)),
            gradient: None,
        };
        values[1][0]
            .builder
            .node(Op::Host(op), &values.concat(), Vec::new())
            .into_iter()
            .map(Some)
            .collect()
    }
}

pub(crate) fn lower<'b>(n: &Node<'_, 'b>, op: &CustomOp) -> Result<Vec<Val<'b>>> {
    let given = n.inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
    let inputs = n.inputs[..given].iter().copied().collect::<Option<Vec<_>>>();
    let inputs = inputs
        .ok_or_else(|| error!(Unsupported, "a custom op may leave out only its last inputs"))?;
    let attributes = n
        .attributes()
        .map(|(name, value)| Ok((name.into(), Attribute::of(value)?)))
        .collect::<Result<_>>()?;
    let types =
        op.definition.infer(&inputs.iter().map(|x| x.ty()).collect::<Vec<_>>(), &attributes)?;
    let (expected, found) = (n.proto.output.len(), types.len());
    ensure!(
        found >= expected.max(1),
        Options,
        "the node has {expected} outputs, but the op's shape rule gave {found}"
    );
    let forms = types.into_iter().map(|(dtype, axes)| PartialType::tensor(dtype, axes)).collect();
    let call = Arc::new(Call { op: op.clone(), attributes, forms });
    let (forward, backward) = (Arc::clone(&call), Arc::clone(&call));
    let mut host = HostOp {
        direct: None,
        collective: None,
        name: op.name.as_str().into(),
        outputs: call.forms.iter().map(boxed_type).collect(),
        run: Arc::new(move |inputs| forward.forward(inputs)),
        gradient: None,
    };
    if op.definition.has_gradient() {
        host.gradient = Some(Arc::new(move |values| Arc::clone(&backward).gradients(values)));
    }
    let outputs = n.b.node(Op::Host(host), &inputs, Vec::new());
    outputs
        .into_iter()
        .zip(&call.forms)
        .map(|(output, form)| n.scope.unboxed(output, form))
        .collect()
}
