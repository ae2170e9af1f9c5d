//! The [`Builder`] in which a user describes a custom loss.
//!
//! A builder only records steps, such as "call this model" or "subtract these two values". It does
//! not know the model that will train, so it can check nothing. `replay.rs` later turns the steps
//! into nodes of that model.

use std::collections::BTreeMap;
use std::sync::Arc;

use whaam_ir::{Dim, TensorType};
use whaam_train::LossKind;

use crate::{Attribute, DType, Dimension, Loss, Model, Tensor};

/// A tensor in a [`Builder`]. It converts to the name that a loss takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Value(ValueId);

/// One output of one of a builder's steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ValueId {
    pub step: usize,
    pub output: usize,
}

/// Starts the name of a [`Value`]. No tensor of a model has such a name.
const VALUE_PREFIX: char = '\0';

impl From<&Value> for String {
    fn from(value: &Value) -> Self {
        let ValueId { step, output } = value.0;
        format!("{VALUE_PREFIX}{step}.{output}")
    }
}

impl ValueId {
    /// The value that converts to `name`, if there is one.
    fn from_name(name: &str) -> Option<Self> {
        let (step, output) = name.strip_prefix(VALUE_PREFIX)?.split_once('.')?;
        Some(Self { step: step.parse().ok()?, output: output.parse().ok()? })
    }
}

/// What a built-in loss is taken on, or compares that with.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Operand {
    Value(ValueId),
    /// A tensor of the model, or an input that the loss adds to it.
    Tensor(String),
}

impl Operand {
    /// Constructors such as `MSE::new` take a name, which may be that of a [`Value`].
    pub fn from_name(name: &str) -> Self {
        match ValueId::from_name(name) {
            Some(value) => Self::Value(value),
            None => Self::Tensor(name.into()),
        }
    }
}

/// A built-in loss with its operands.
#[derive(Clone, Debug)]
pub(super) struct Term {
    pub kind: LossKind,
    pub output: Operand,
    pub labels: Operand,
}

impl Term {
    pub fn of(loss: &whaam_train::Loss) -> Self {
        Self {
            kind: loss.kind.clone(),
            output: Operand::from_name(&loss.output),
            labels: Operand::from_name(&loss.labels),
        }
    }
}

/// One call of a method of a [`Builder`].
#[derive(Clone, Debug)]
pub(super) enum Step {
    Call { model: Model, prefix: String },
    Input { name: String, ty: TensorType },
    Constant(Tensor),
    Op(OpStep),
    Loss(Term),
}

/// An ONNX op on a builder's values.
#[derive(Clone, Debug)]
pub(super) struct OpStep {
    pub op_type: String,
    pub inputs: Vec<ValueId>,
    pub attributes: Vec<(String, Attribute)>,
    pub output_count: usize,
}

/// Records a loss of your own. Mistakes are reported when a trainer is made.
///
/// ```
/// use whaam::{AdamW, Builder, KLDivergence, Model, Trainer};
///
/// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))?;
/// # let load = || Model::load("examples/digits/model.onnx");
/// let student = load()?;
/// let teacher = load()?;
/// let mut b = Builder::new();
/// let answers = b.call(&student, "");
/// let targets = b.call(&teacher, "");
/// let divergence = KLDivergence::new(&answers["logits"]).labels(&targets["logits"]);
/// let gap = b.loss(divergence.temperature(2.0));
/// let trainer = Trainer::new(&student, b.finish(&gap), AdamW::new())?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Builder {
    pub(super) steps: Vec<Step>,
}

impl Builder {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the inputs of `model` under `prefix`, and returns its outputs by name. The trained model
    /// and its clones share their weights. Any other is frozen.
    pub fn call(&mut self, model: &Model, prefix: &str) -> BTreeMap<String, Value> {
        let names = model.output_names();
        let step = Step::Call { model: model.clone(), prefix: prefix.into() };
        let outputs = self.record(step, names.len());
        names.into_iter().zip(outputs).collect()
    }

    /// Adds an input, or stands for the model's input of that name.
    pub fn input(&mut self, name: &str, dtype: DType, shape: &[Dimension]) -> Value {
        let mut dims = Vec::new();
        for (axis, dimension) in shape.iter().enumerate() {
            dims.push(match dimension {
                Dimension::Fixed(len) => Dim::from(*len),
                Dimension::Named(symbol) => Dim::symbol(symbol),
                Dimension::Unnamed => whaam_onnx::unnamed_axis(name, axis),
            });
        }
        let ty = TensorType::new(dtype, dims);
        self.record(Step::Input { name: name.into(), ty }, 1).remove(0)
    }

    /// Adds a constant.
    pub fn constant(&mut self, value: Tensor) -> Value {
        self.record(Step::Constant(value), 1).remove(0)
    }

    /// Adds an ONNX op of the newest opset, and returns its first output. `axes` and `split` may be
    /// attributes, as in older ones. An op of another domain is written `domain.Op`.
    pub fn op(
        &mut self,
        op_type: &str,
        inputs: &[&Value],
        attributes: &[(&str, Attribute)],
    ) -> Value {
        self.op_with_outputs(op_type, inputs, attributes, 1).remove(0)
    }

    /// Like [`op`](Self::op), with this many outputs.
    pub fn op_with_outputs(
        &mut self,
        op_type: &str,
        inputs: &[&Value],
        attributes: &[(&str, Attribute)],
        outputs: usize,
    ) -> Vec<Value> {
        let attributes = attributes.iter().map(|(name, value)| (name.to_string(), value.clone()));
        let op = OpStep {
            op_type: op_type.into(),
            inputs: inputs.iter().map(|input| input.0).collect(),
            attributes: attributes.collect(),
            output_count: outputs,
        };
        self.record(Step::Op(op), outputs)
    }

    /// Applies a loss to a value. Its labels are another value, or else an input.
    pub fn loss(&mut self, loss: impl Into<Loss>) -> Value {
        let Loss(built_in, _) = loss.into();
        self.record(Step::Loss(Term::of(&built_in)), 1).remove(0)
    }

    /// The loss that is the sum of `value`.
    pub fn finish(self, value: &Value) -> Loss {
        Loss(super::built_in(value, LossKind::Sum), Some(Arc::new(self)))
    }

    /// Adds `step`, and returns its outputs.
    fn record(&mut self, step: Step, output_count: usize) -> Vec<Value> {
        let position = self.steps.len();
        self.steps.push(step);
        (0..output_count).map(|output| Value(ValueId { step: position, output })).collect()
    }
}
