//! The [`Builder`] in which a user describes a custom loss.
//!
//! A builder only records steps, such as "call this model" or "subtract these two values". It does
//! not know the model that will train, so it can check nothing. `replay.rs` later turns the steps
//! into nodes of that model.

use std::collections::BTreeMap;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use whaam_edit::Link;
use whaam_ir::{Dim, TensorType};
use whaam_train::{LossKind, Matching};

use super::arithmetic::Arithmetic;
use crate::trainer::setup::TrainingImport;
use crate::{Attribute, DType, Dimension, Loss, Model, Options, Result, Tensor, TensorInfo};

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
    Call { model: Box<Model>, call: Call },
    Input { name: String, ty: TensorType },
    Constant(Tensor),
    Parameter(String),
    Op(OpStep),
    Arithmetic { kind: Arithmetic, operands: Vec<ValueId> },
    Gradient { of: ValueId, wrt: ValueId },
    Logits { value: ValueId, link: Link },
    Loss(Term),
}

/// How [`Builder::call_with`] calls a model.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Call {
    pub(super) prefix: String,
    pub(super) inputs: BTreeMap<String, ValueId>,
    pub(super) outputs: Option<Vec<String>>,
}

impl Call {
    /// A call on the model's own inputs, which gives its outputs.
    pub fn new() -> Self {
        Self::default()
    }

    /// Puts this before the names of the inputs that no value feeds, so that they are new ones.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// Feeds the model's input called `name` from `value`.
    pub fn input(mut self, name: impl Into<String>, value: &Value) -> Self {
        self.inputs.insert(name.into(), value.0);
        self
    }

    /// The tensors to give in place of the outputs, which may be any in the model.
    pub fn outputs(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { outputs: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// The names of the tensors that this call of `model` gives.
    pub(super) fn results(&self, model: &Model) -> Vec<String> {
        self.outputs.clone().unwrap_or_else(|| model.output_names())
    }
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
    /// The model's divergences from a teacher, which training mixes into the loss.
    pub(super) divergences: Option<ValueId>,
}

impl Builder {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the inputs of `model` under `prefix`, and returns its outputs by name. The trained model
    /// and its clones share their weights. Any other is frozen.
    pub fn call(&mut self, model: &Model, prefix: &str) -> BTreeMap<String, Value> {
        self.call_with(model, Call::new().prefix(prefix))
    }

    /// Like [`call`](Self::call), where values may feed the model, and inner tensors may be read.
    ///
    /// ```
    /// use whaam::{AdamW, Builder, Call, DType, Dimension, Model, Trainer};
    ///
    /// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))?;
    /// let model = Model::load("examples/digits/model.onnx")?;
    /// let mut b = Builder::new();
    /// let x = b.input("x", DType::F32, &[Dimension::Named("n".into()), Dimension::Fixed(64)]);
    /// let outputs = b.call_with(&model, Call::new().input("pixels", &x));
    /// let first_class = b.index(&outputs["logits"], 1, 0);
    /// let slopes = b.grad(&first_class, &x);
    /// let squares = b.op("Mul", &[&slopes, &slopes], &[]);
    /// let penalty = b.mean(&squares, &[]);
    /// let trainer = Trainer::new(&model, b.finish(&penalty), AdamW::new())?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn call_with(&mut self, model: &Model, call: Call) -> BTreeMap<String, Value> {
        let names = call.results(model);
        let outputs = self.record(Step::Call { model: model.clone().into(), call }, names.len());
        names.into_iter().zip(outputs).collect()
    }

    /// The trained model's parameter with this name or origin, in the shape that the file stores.
    pub fn parameter(&mut self, name: &str) -> Value {
        self.record(Step::Parameter(name.into()), 1).remove(0)
    }

    /// The gradient of the sum of `of` with respect to `wrt`, from which `of` must be computed.
    /// Training differentiates it in turn.
    pub fn grad(&mut self, of: &Value, wrt: &Value) -> Value {
        self.record(Step::Gradient { of: of.0, wrt: wrt.0 }, 1).remove(0)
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

    /// One position of `axis`, without that axis. Negative numbers count from the end.
    pub fn index(&mut self, value: &Value, axis: i64, position: i64) -> Value {
        let position = self.op("Constant", &[], &[("value_int", Attribute::Int(position))]);
        self.op("Gather", &[value, &position], &[("axis", Attribute::Int(axis))])
    }

    /// The `positions` of `axis`, such as `1..` or `..-1`. Negative numbers count from the end.
    pub fn slice(&mut self, value: &Value, axis: i64, positions: impl RangeBounds<i64>) -> Value {
        // What follows the last position, -1, is not 0.
        let after =
            |position: i64| if position == -1 { i64::MAX } else { position.saturating_add(1) };
        let start = match positions.start_bound() {
            Bound::Included(&first) => first,
            Bound::Excluded(&before) => after(before),
            Bound::Unbounded => 0,
        };
        let end = match positions.end_bound() {
            Bound::Included(&last) => after(last),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => i64::MAX,
        };
        let attributes = [
            ("axes", Attribute::Ints(vec![axis])),
            ("starts", Attribute::Ints(vec![start])),
            ("ends", Attribute::Ints(vec![end])),
        ];
        self.op("Slice", &[value], &attributes)
    }

    /// The same elements in another `shape`, in which one length may be -1 for all that is left.
    pub fn reshape(&mut self, value: &Value, shape: &[i64]) -> Value {
        let shape = self.op("Constant", &[], &[("value_ints", Attribute::Ints(shape.to_vec()))]);
        self.op("Reshape", &[value, &shape], &[("allowzero", Attribute::Int(1))])
    }

    /// The sum over `axes`, or over all if that is empty. The result of a comparison, such as
    /// `op("Less", ..)`, counts as 0 or 1.
    pub fn sum(&mut self, value: &Value, axes: &[i64]) -> Value {
        let numbers = self.arithmetic(Arithmetic::AsNumber, &[value]);
        self.reduce("ReduceSum", &numbers, axes)
    }

    /// Like [`sum`](Self::sum), for the mean, which is a float.
    pub fn mean(&mut self, value: &Value, axes: &[i64]) -> Value {
        let floats = self.arithmetic(Arithmetic::AsFloat, &[value]);
        self.reduce("ReduceMean", &floats, axes)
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

    /// Whether it calls models, but never `trained`.
    pub(crate) fn calls_only_others(&self, trained: &Model) -> bool {
        let mut called = Vec::new();
        for step in &self.steps {
            if let Step::Call { model, .. } = step {
                called.push(model);
            }
        }
        !called.is_empty()
            && called.iter().all(|model| !Arc::ptr_eq(&model.identity, &trained.identity))
    }

    /// Whether it feeds any input of `trained` from a value.
    pub(crate) fn feeds(&self, trained: &Model) -> bool {
        self.steps.iter().any(|step| match step {
            Step::Call { model, call } => {
                Arc::ptr_eq(&model.identity, &trained.identity) && !call.inputs.is_empty()
            }
            _ => false,
        })
    }

    /// What a loss with this `link` reads in place of a model's output `value`.
    pub(crate) fn logits(&mut self, value: &Value, link: Link) -> Value {
        self.record(Step::Logits { value: value.0, link }, 1).remove(0)
    }

    /// See [`Matching::divergences`].
    pub(crate) fn divergences(&mut self, student: &Value, teacher: &Value, by: Matching) -> Value {
        self.arithmetic(Arithmetic::Divergences(by), &[student, teacher])
    }

    pub(crate) fn has_teacher(&self) -> bool {
        self.divergences.is_some()
    }

    /// Makes training mix `divergences` into the loss that follows this builder.
    pub(crate) fn mix_in(&mut self, divergences: &Value) {
        self.divergences = Some(divergences.0);
    }

    fn reduce(&mut self, op_type: &str, value: &Value, axes: &[i64]) -> Value {
        let mut attributes = vec![("keepdims", Attribute::Int(0))];
        if !axes.is_empty() {
            attributes.push(("axes", Attribute::Ints(axes.to_vec())));
        }
        self.op(op_type, &[value], &attributes)
    }

    fn arithmetic(&mut self, kind: Arithmetic, operands: &[&Value]) -> Value {
        let operands = operands.iter().map(|operand| operand.0).collect();
        self.record(Step::Arithmetic { kind, operands }, 1).remove(0)
    }

    /// Adds `step`, and returns its outputs.
    fn record(&mut self, step: Step, output_count: usize) -> Vec<Value> {
        let position = self.steps.len();
        self.steps.push(step);
        (0..output_count).map(|output| Value(ValueId { step: position, output })).collect()
    }
}

/// For the Python package, whose values have operators and shapes.
#[doc(hidden)]
impl Builder {
    pub fn as_number(&mut self, value: &Value) -> Value {
        self.arithmetic(Arithmetic::AsNumber, &[value])
    }

    pub fn as_float(&mut self, value: &Value) -> Value {
        self.arithmetic(Arithmetic::AsFloat, &[value])
    }

    pub fn promoted(&mut self, value: &Value, other: &Value) -> Value {
        self.arithmetic(Arithmetic::Promote, &[value, other])
    }

    pub fn floor_divide(&mut self, dividend: &Value, divisor: &Value) -> Value {
        self.arithmetic(Arithmetic::FloorDivide, &[dividend, divisor])
    }

    /// The type that `value` has in a trainer of `model` with these `options`.
    pub fn type_of(&self, value: &Value, model: &Model, options: &Options) -> Result<TensorInfo> {
        // A later call may lift the model's fixed batch, so an axis that is declared open stays open.
        let is_open = |step: &Step| matches!(step, Step::Input { ty, .. } if ty.shape.first().is_some_and(|len| len.size().is_none()));
        let mut options = options.clone();
        options.lifts_batch =
            self.steps.iter().any(is_open) && model.with_open_batch(&options).is_ok();
        let import = TrainingImport::new(model, &self.clone().finish(value), &options)?;
        let ty = import.loss_operand_type()?;
        let lengths =
            ty.shape.iter().map(|len| len.size().map_or(Dimension::Unnamed, Dimension::Fixed));
        let shape = Some(lengths.collect());
        Ok(TensorInfo { name: String::new(), dtype: Some(ty.dtype), shape, holds: Vec::new() })
    }
}
