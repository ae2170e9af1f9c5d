//! Custom losses.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use whaam_edit::Editor;
use whaam_ir::{Dim, bail, ensure};
use whaam_train::{LabelKind, LossInput, LossKind};

use crate::{Attribute, DType, Dimension, Loss, Model, Options, Result, Tensor};

/// A tensor in a [`Builder`]. It converts to the name that a loss takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Value(String);

impl From<&Value> for String {
    fn from(value: &Value) -> Self {
        value.0.clone()
    }
}

#[derive(Clone, Debug)]
enum Step {
    Call(Model, String),
    Input(String, whaam_ir::TensorType),
    Constant(Tensor),
    Op(String, Vec<Value>, Vec<(String, Attribute)>),
    Loss(whaam_train::Loss),
}

/// Records a loss of your own. Mistakes are reported when a trainer is made.
///
/// ```
/// use whaam::{AdamW, Builder, KLDivergence, Model, Trainer};
///
/// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))?;
/// # let load = || Model::load("examples/digits/model.onnx");
/// let (student, teacher) = (load()?, load()?);
/// let mut b = Builder::new();
/// let (own, target) = (b.call(&student, ""), b.call(&teacher, ""));
/// let gap = b.loss(KLDivergence::new(&own["logits"]).labels(&target["logits"]).temperature(2.0));
/// let trainer = Trainer::new(&student, b.finish(&gap), AdamW::new())?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Builder {
    /// Each with its results.
    steps: Vec<(Step, Vec<Value>)>,
}

impl Builder {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    fn add(&mut self, step: Step, count: usize) -> Vec<Value> {
        // No ONNX name has a NUL in it.
        let results: Vec<_> =
            (0..count).map(|at| Value(format!("\0{}.{at}", self.steps.len()))).collect();
        self.steps.push((step, results.clone()));
        results
    }

    /// Adds the inputs of `model` under `prefix`, and returns its outputs by name. The trained model
    /// and its clones share their weights. Any other is frozen.
    pub fn call(&mut self, model: &Model, prefix: &str) -> BTreeMap<String, Value> {
        let names = model.output_names();
        let results = self.add(Step::Call(model.clone(), prefix.into()), names.len());
        names.into_iter().zip(results).collect()
    }

    /// Adds an input, or stands for the model's input of that name.
    pub fn input(&mut self, name: &str, dtype: DType, shape: &[Dimension]) -> Value {
        let dim = |(axis, dimension): (usize, &Dimension)| match dimension {
            Dimension::Fixed(len) => Dim::from(*len),
            Dimension::Named(name) => Dim::symbol(name),
            Dimension::Unnamed => Dim::symbol(&format!("{name}.shape[{axis}]")),
        };
        let ty =
            whaam_ir::TensorType::new(dtype, shape.iter().enumerate().map(dim).collect::<Vec<_>>());
        self.add(Step::Input(name.into(), ty), 1).remove(0)
    }

    /// Adds a constant.
    pub fn constant(&mut self, value: Tensor) -> Value {
        self.add(Step::Constant(value), 1).remove(0)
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
        let attributes =
            attributes.iter().map(|(name, value)| (name.to_string(), value.clone())).collect();
        self.add(
            Step::Op(op_type.into(), inputs.iter().copied().cloned().collect(), attributes),
            outputs,
        )
    }

    /// Applies a loss to a value. Its labels are another value, or else an input.
    pub fn loss(&mut self, loss: impl Into<Loss>) -> Value {
        self.add(Step::Loss(loss.into().0), 1).remove(0)
    }

    /// The loss that is the sum of `value`.
    pub fn finish(self, value: &Value) -> Loss {
        Loss(Loss::new(value, LossKind::Sum).0, Some(Arc::new(self)))
    }
}

impl Value {
    #[doc(hidden)]
    pub fn named(name: String) -> Self {
        Self(name)
    }
}

/// The function by which the importer builds a loss of this `kind`, as the mean over a batch.
pub(crate) fn lowering(kind: &LossKind) -> whaam_onnx::LowerLoss {
    let kind = kind.clone();
    Arc::new(move |operands| kind.mean_of(operands))
}

/// A loss whose labels are an input, and its number of classes.
pub(crate) type Labelled = (whaam_train::Loss, Option<usize>);

/// Adds the steps of a builder to a model.
struct Tracer<'t> {
    model: &'t Model,
    options: &'t Options,
    editor: Editor,
    names: HashMap<&'t str, String>,
    /// The first such loss.
    labelled: Option<Labelled>,
}

impl Tracer<'_> {
    fn name(&self, value: &str) -> Result<String> {
        match self.names.get(value) {
            Some(name) => Ok(name.clone()),
            None if value.starts_with('\0') => {
                bail!(Options, "a value of the loss is from another builder")
            }
            None => Ok(value.into()),
        }
    }

    fn has_input(&self, name: &str) -> bool {
        self.editor.document.inputs().iter().any(|input| input.name == name)
    }

    fn resolved(&self, loss: &whaam_train::Loss) -> Result<whaam_train::Loss> {
        Ok(whaam_train::Loss {
            output: self.name(&loss.output)?,
            labels: self.name(&loss.labels)?,
            kind: loss.kind.clone(),
        })
    }

    fn judge(&mut self, given: &whaam_train::Loss) -> Result<String> {
        let loss = self.resolved(given)?;
        let so_far = self.model.derived(self.editor.document.clone(), self.model.table.clone());
        let program =
            self.options.import_to_train(&so_far, std::slice::from_ref(&loss.output), 1)?;
        let ty = program.graph.ty(program.entries[0].outputs[0]);
        let mut operands = vec![loss.output.as_str()];
        for LossInput { name, ty: needed } in loss.inputs(ty)? {
            let is_value = name == loss.labels && name != given.labels;
            if !is_value && !self.has_input(name) {
                self.editor.input(name, &needed)?;
                let width = (loss.kind.labels() == LabelKind::Classes { axis: -1 })
                    .then(|| ty.shape.last()?.size());
                self.labelled.get_or_insert((loss.clone(), width.flatten()));
            }
            operands.push(name);
        }
        Ok(self.editor.loss(&operands, lowering(&loss.kind)))
    }

    fn take(&mut self, step: &Step, count: usize) -> Result<Vec<String>> {
        Ok(match step {
            Step::Call(other, prefix) if Arc::ptr_eq(&other.identity, &self.model.identity) => {
                self.editor.call_again(&self.model.document, prefix)?
            }
            Step::Call(other, prefix) => self.editor.call_frozen(&other.document, prefix)?,
            Step::Input(name, _) if self.has_input(name) => vec![name.clone()],
            Step::Input(name, ty) => self.editor.input(name, ty).map(|()| vec![name.clone()])?,
            Step::Constant(value) => vec![self.editor.store_new("loss/constant", value.0.clone())],
            Step::Op(op_type, inputs, attributes) => {
                ensure!(count > 0, Options, "{op_type} needs an output");
                let inputs =
                    inputs.iter().map(|input| self.name(&input.0)).collect::<Result<Vec<_>>>()?;
                let attributes =
                    attributes.iter().map(|(name, value)| (name.as_str(), value.inner())).collect();
                self.editor.newest_op(
                    op_type,
                    &Vec::from_iter(inputs.iter().map(String::as_str)),
                    count,
                    attributes,
                )
            }
            Step::Loss(loss) => vec![self.judge(loss)?],
        })
    }
}

impl Loss {
    /// Adds to `model` what this loss needs. Returns the loss on that, and for a custom one the first
    /// of its own losses that takes labels, with its number of classes.
    pub(crate) fn added_to(
        &self,
        model: &mut Model,
        options: &Options,
    ) -> Result<(whaam_train::Loss, Option<Labelled>)> {
        let editor = Editor::new(model.document.clone());
        let mut tracer = Tracer { model, options, editor, names: HashMap::new(), labelled: None };
        let (mut loss, mut steps) = (&self.0, self.1.as_ref().map_or(&[][..], |own| &own.steps));
        // A plain loss at the end keeps its count and its accuracy.
        if let [earlier @ .., (Step::Loss(last), results)] = steps
            && results[0].0 == loss.output
            && !last.labels.starts_with('\0')
            && !earlier.iter().any(|step| matches!(step.0, Step::Loss(_) | Step::Input(..)))
        {
            (loss, steps) = (last, earlier);
        }
        for (step, results) in steps {
            let names = tracer.take(step, results.len())?;
            tracer.names.extend(results.iter().map(|value| value.0.as_str()).zip(names));
        }
        let mut loss = tracer.resolved(loss)?;
        loss.output = match loss.kind.labels() {
            LabelKind::Classes { .. } => tracer.editor.logits(&loss.output)?,
            _ => whaam_edit::scores(&tracer.editor.document, &loss.output).name,
        };
        let Tracer { editor, labelled, .. } = tracer;
        model.document = editor.document;
        Ok((loss, labelled))
    }
}
