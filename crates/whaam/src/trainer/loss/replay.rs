//! Adds to a model the nodes that a loss needs.
//!
//! The training step can only minimise a built-in loss on one tensor. So the steps of a custom loss
//! are replayed as ONNX nodes on a working copy of the model, and what is left to minimise is the
//! sum of their result. A built-in loss has no steps, and only needs its tensor found.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use whaam_edit::{Arguments, Editor, Ending, Link, Tail};
use whaam_ir::{DType, TensorType, bail, ensure, error};
use whaam_onnx::LowerLoss;
use whaam_onnx::proto::ValueInfoProto;
use whaam_train::{LabelKind, LossInput, LossKind};

use super::arithmetic::feeding;
use super::custom::{Call, OpStep, Operand, Step, Term, ValueId};
use crate::trainer::selection::parameter_named;
use crate::{Loss, Model, Options, Result};

/// A loss whose nodes are in the model.
pub(crate) struct AddedLoss {
    /// The built-in loss that is left to minimise.
    pub loss: whaam_train::Loss,
    /// The first term of a custom loss that has added an input for its labels.
    pub labelled: Option<LabelledLoss>,
    /// The model's inputs that the loss feeds from other values, and does not read itself.
    pub replaced_inputs: Vec<String>,
    /// The tensor that holds the model's divergences from a teacher.
    pub divergences: Option<String>,
}

/// A built-in loss whose labels are an input. It decides how the labels of a data set are read.
pub(crate) struct LabelledLoss {
    pub loss: whaam_train::Loss,
    /// The number of classes, if the loss has classes and the model fixes how many.
    pub class_count: Option<usize>,
}

impl Loss {
    /// Adds to `model` the nodes that this loss needs.
    pub(crate) fn add_to(&self, model: &mut Model, options: &Options) -> Result<AddedLoss> {
        let Self(built_in, builder) = self;
        let mut steps = match builder {
            Some(builder) => builder.steps.as_slice(),
            None => &[],
        };
        let mut objective = &Term::of(built_in);
        if let Some(last) = only_term(steps, objective) {
            objective = last;
            steps = &steps[..steps.len() - 1];
        }

        let editor = Editor::new(model.document.clone());
        let mut replay = Replay {
            model,
            options,
            editor,
            names: Vec::new(),
            labelled: None,
            frozen_logits: Vec::new(),
            fed_inputs: Vec::new(),
        };
        for step in steps {
            let outputs = replay.add_step(step)?;
            replay.names.push(outputs);
        }
        let loss = replay.resolve(objective)?;
        let divergences = builder.as_ref().and_then(|builder| builder.divergences);
        let divergences = divergences.map(|value| replay.value_name(value)).transpose()?;
        let Replay { editor, labelled, fed_inputs: mut replaced_inputs, .. } = replay;
        for tensor in loss.tensors().into_iter().chain(divergences.as_deref()) {
            if !replaced_inputs.is_empty() {
                let sources = editor.sources_of(tensor)?;
                replaced_inputs.retain(|input| !sources.contains(input.as_str()));
            }
        }
        model.document = editor.document;
        Ok(AddedLoss { loss, labelled, replaced_inputs, divergences })
    }
}

/// The last of `steps`, if it is the whole `objective`, and is a built-in loss on the only labels.
///
/// Such a term is minimised as the built-in loss that it is, and not as a sum. So it still reports
/// its accuracy, and batches are still weighted by their numbers of labels.
fn only_term<'s>(steps: &'s [Step], objective: &Term) -> Option<&'s Term> {
    let [earlier @ .., Step::Loss(last)] = steps else { return None };
    let is_result = objective.kind == LossKind::Sum
        && objective.output == Operand::Value(ValueId { step: earlier.len(), output: 0 });
    let has_input_labels = matches!(last.labels, Operand::Tensor(_));
    let has_other_labels =
        earlier.iter().any(|step| matches!(step, Step::Loss(_) | Step::Input { .. }));
    (is_result && has_input_labels && !has_other_labels).then_some(last)
}

/// The function by which the importer builds a loss of this `kind`, as the mean over a batch.
pub(crate) fn lowering(kind: &LossKind) -> LowerLoss {
    let kind = kind.clone();
    Arc::new(move |operands| kind.mean_of(operands))
}

/// A model to which the steps of a builder are being added.
struct Replay<'r> {
    /// The model that trains, as it was before the first step.
    model: &'r Model,
    options: &'r Options,
    editor: Editor,
    /// For each step so far, the names that its outputs have in the model.
    names: Vec<Vec<String>>,
    labelled: Option<LabelledLoss>,
    frozen_logits: Vec<FrozenLogits>,
    /// The trained model's inputs that some call feeds from a value.
    fed_inputs: Vec<String>,
}

/// The tensor that a loss with this `link` reads in place of a frozen model's `output`.
struct FrozenLogits {
    output: String,
    link: Link,
    logits: String,
}

impl Replay<'_> {
    /// Adds the nodes of `step`, and returns the names of its outputs.
    fn add_step(&mut self, step: &Step) -> Result<Vec<String>> {
        match step {
            Step::Call { model, call } => self.add_call(model, call),
            Step::Input { name, ty } => {
                if !self.editor.document.has_input(name) {
                    self.editor.input(name, ty)?;
                }
                Ok(vec![name.clone()])
            }
            Step::Constant(value) => {
                Ok(vec![self.editor.store_new("loss/constant", value.0.clone())])
            }
            Step::Parameter(name) => Ok(vec![self.parameter(name)?]),
            Step::Op(op) => self.add_op(op),
            Step::Arithmetic { kind, operands } => {
                let operands = self.value_names(operands)?;
                let operands: Vec<_> = operands.iter().map(String::as_str).collect();
                Ok(vec![self.editor.core_ops(kind.node_name(), &operands, kind.lowering())])
            }
            Step::Gradient { of, wrt } => Ok(vec![self.add_gradient(*of, *wrt)?]),
            Step::Logits { value, link } => {
                Ok(vec![self.logits(&self.value_name(*value)?, *link)?])
            }
            Step::Loss(term) => Ok(vec![self.add_term(term)?]),
        }
    }

    /// Adds a call of `model`, and returns the names of the tensors that it gives.
    fn add_call(&mut self, model: &Model, call: &Call) -> Result<Vec<String>> {
        let wanted = call.results(model);
        let is_trained = Arc::ptr_eq(&model.identity, &self.model.identity);
        // No Gradient op can be inside the function that a frozen model becomes.
        let mut callee = if is_trained { self.model.clone() } else { model.to_export()?.model };
        if !is_trained && !call.inputs.is_empty() {
            callee = callee.with_open_batch(self.options).unwrap_or(callee);
        }
        if call.outputs.is_some() {
            check_has_tensors(&callee, &wanted)?;
        }

        let mut arguments = Arguments { given: HashMap::new(), prefix: &call.prefix };
        for (input, &value) in &call.inputs {
            let source = self.feed(&callee, is_trained, input, value)?;
            arguments.given.insert(input.clone(), source);
        }
        if is_trained {
            self.fed_inputs.extend(call.inputs.keys().cloned());
            self.editor.call_again(&callee.document, &arguments, &wanted)
        } else {
            self.call_frozen(&callee, &arguments, &wanted)
        }
    }

    /// The name of `value` in the type of `input`, which must be one of those of `model`.
    fn feed(
        &mut self,
        model: &Model,
        is_trained: bool,
        input: &str,
        value: ValueId,
    ) -> Result<String> {
        let inputs = model.document.inputs();
        let Some(declared) = inputs.iter().find(|declared| declared.name == input) else {
            let names: Vec<_> = inputs.iter().map(|declared| &declared.name).collect();
            bail!(Options, "the model that the loss calls has no input '{input}', only {names:?}");
        };
        let source = self.value_name(value)?;
        let Some(mut ty) = declared.ty() else { return Ok(source) };
        if is_trained && source == input {
            return Ok(source);
        }
        // A model of half precision trains in f32, so nothing should be rounded on its way in.
        let mut parameters = self.model.table.parameters.iter();
        if ty.dtype.is_half() && parameters.any(|parameter| parameter.ty.dtype.is_half()) {
            ty.dtype = DType::F32;
        }
        Ok(self.editor.core_ops("loss/call", &[&source], feeding(input.into(), ty)))
    }

    /// Calls another `model`, and returns the names of its `outputs`. Its nodes end up in a function,
    /// where they cannot be read, so it is first made to give the logits of those too.
    fn call_frozen(
        &mut self,
        model: &Model,
        arguments: &Arguments<'_>,
        outputs: &[String],
    ) -> Result<Vec<String>> {
        let mut callee = Editor::new(model.document.clone());
        let named =
            |name: &String| ValueInfoProto { name: Some(name.clone()), ..Default::default() };
        if model.output_names() != outputs {
            callee.document.graph_mut().output = outputs.iter().map(named).collect();
        }
        let mut added = Vec::new();
        for (position, tail) in Tail::of_outputs(&callee.document).iter().enumerate() {
            let output = &outputs[position];
            if tail.ending == Ending::Logits && tail.scores == *output {
                continue;
            }
            for link in [Link::Softmax, Link::Sigmoid] {
                let logits = callee.logits(output, link)?;
                if logits != *output {
                    let copy = callee.op("Identity", &[&logits], Vec::new());
                    callee.document.graph_mut().output.push(named(&copy));
                    added.push((position, link));
                }
            }
        }

        let mut names = self.editor.call_frozen(&callee.document, arguments)?;
        let logits = names.split_off(outputs.len());
        for ((position, link), logits) in added.into_iter().zip(logits) {
            self.frozen_logits.push(FrozenLogits { output: names[position].clone(), link, logits });
        }
        Ok(names)
    }

    /// See [`Editor::logits`].
    fn logits(&mut self, output: &str, link: Link) -> Result<String> {
        match self.frozen_logits.iter().find(|known| known.output == output && known.link == link) {
            Some(known) => Ok(known.logits.clone()),
            None => self.editor.logits(output, link),
        }
    }

    /// The tensor that holds the trained model's parameter with this `name` or origin.
    fn parameter(&self, name: &str) -> Result<String> {
        let parameter = parameter_named(name, &self.model.table.parameters)?;
        let mut tensor = parameter.name.as_str();
        if parameter.quantization().is_some() {
            tensor = whaam_edit::dequantized(&self.model.document, tensor).unwrap_or(tensor);
        }
        Ok(tensor.into())
    }

    fn add_gradient(&mut self, of: ValueId, wrt: ValueId) -> Result<String> {
        let y = self.value_name(of)?;
        let x = self.value_name(wrt)?;
        // The gradient would be zero, and the loss would train as if the term were not there.
        ensure!(
            self.editor.sources_of(&y)?.contains(x.as_str()),
            Options,
            "the first value of grad is not computed from the second. Take the gradient for the very \
             value that feeds the model, and slice afterwards, as in grad(u, x)[:, 0]"
        );
        Ok(self.editor.gradient(&y, &x))
    }

    fn add_op(&mut self, op: &OpStep) -> Result<Vec<String>> {
        ensure!(op.output_count > 0, Options, "{} needs an output", op.op_type);
        let inputs = self.value_names(&op.inputs)?;
        let inputs: Vec<_> = inputs.iter().map(String::as_str).collect();
        let attributes = op.attributes.iter().map(|(name, value)| (name.as_str(), value.inner()));
        Ok(self.editor.newest_op(&op.op_type, &inputs, op.output_count, attributes.collect()))
    }

    /// Adds the node of a built-in loss, and those of its inputs that the model lacks.
    fn add_term(&mut self, term: &Term) -> Result<String> {
        let loss = self.resolve(term)?;
        let output_type = self.type_of(&loss.output)?;
        let labels_are_computed = matches!(term.labels, Operand::Value(_));

        let mut operands = vec![loss.output.as_str()];
        for LossInput { name, ty } in loss.inputs(&output_type)? {
            let is_computed = labels_are_computed && name == loss.labels;
            if !is_computed && !self.editor.document.has_input(name) {
                self.editor.input(name, &ty)?;
                let class_count = class_count(&loss.kind, &output_type);
                self.labelled.get_or_insert(LabelledLoss { loss: loss.clone(), class_count });
            }
            operands.push(name);
        }
        Ok(self.editor.loss(&operands, lowering(&loss.kind)))
    }

    /// The type of a tensor in the model so far. Only an import can infer it.
    fn type_of(&self, name: &str) -> Result<TensorType> {
        let so_far = self.model.derived(self.editor.document.clone(), self.model.table.clone());
        let program = self.options.import_to_train(&so_far, &[name.into()], 1)?;
        Ok(program.graph.ty(program.entries[0].outputs[0]).clone())
    }

    /// `term` with the names that its operands have in the model. A loss on logits gets those, even
    /// where the term names probabilities.
    fn resolve(&mut self, term: &Term) -> Result<whaam_train::Loss> {
        let output = self.operand_name(&term.output)?;
        let mut labels = self.operand_name(&term.labels)?;
        let mut kind = term.kind.clone();
        if let LossKind::Formula(applied) = &mut kind {
            let mut tensors = vec![output];
            for name in &applied.other_tensors {
                tensors.push(self.operand_name(&Operand::from_name(name))?);
            }
            for (position, name) in tensors.iter_mut().enumerate() {
                if let Some(built_in) = applied.formula.built_in(position) {
                    *name = self.tensor_read_by(built_in, name)?;
                }
            }
            let output = tensors.remove(0);
            applied.other_tensors = tensors;
            return Ok(whaam_train::Loss { output, labels, kind });
        }
        let output = self.tensor_read_by(&kind, &output)?;
        // In distillation the labels are logits too: those of a teacher.
        let are_computed = matches!(term.labels, Operand::Value(_));
        if are_computed && kind.applies_softmax() && kind.labels() == LabelKind::Values {
            labels = self.logits(&labels, Link::Softmax)?;
        }
        Ok(whaam_train::Loss { output, labels, kind })
    }

    /// The tensor that a loss of this `kind` reads in place of `output`.
    fn tensor_read_by(&mut self, kind: &LossKind, output: &str) -> Result<String> {
        if kind.applies_softmax() {
            self.logits(output, Link::Softmax)
        } else if kind.labels() == LabelKind::Probabilities {
            self.logits(output, Link::Sigmoid)
        } else {
            Ok(Tail::read(&self.editor.document, output).scores)
        }
    }

    fn operand_name(&self, operand: &Operand) -> Result<String> {
        match operand {
            Operand::Value(value) => self.value_name(*value),
            Operand::Tensor(name) => Ok(name.clone()),
        }
    }

    fn value_names(&self, values: &[ValueId]) -> Result<Vec<String>> {
        values.iter().map(|&value| self.value_name(value)).collect()
    }

    fn value_name(&self, value: ValueId) -> Result<String> {
        let name = self.names.get(value.step).and_then(|outputs| outputs.get(value.output));
        name.cloned().ok_or_else(|| error!(Options, "a value of the loss is from another builder"))
    }
}

/// Fails unless `model` has a tensor of each of these `names`.
fn check_has_tensors(model: &Model, names: &[String]) -> Result<()> {
    let graph = model.document.graph();
    let computed = graph.node.iter().flat_map(|node| &node.output);
    let mut known: HashSet<_> = computed.map(String::as_str).collect();
    known.extend(graph.stored_names());
    for name in names {
        ensure!(
            !name.is_empty() && (known.contains(name.as_str()) || model.document.has_input(name)),
            Options,
            "the model that the loss calls has no tensor '{name}'; its outputs are {:?}",
            model.output_names()
        );
    }
    Ok(())
}

/// The number of classes, for a loss that has them along a fixed axis of its `output`.
fn class_count(kind: &LossKind, output: &TensorType) -> Option<usize> {
    let LabelKind::Classes { axis } = kind.labels() else { return None };
    output.shape[whaam_onnx::resolve_axis(axis, output.rank()).ok()?].size()
}
