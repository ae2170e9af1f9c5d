//! Reads and checks the labels of each output.

use std::sync::Arc;

use whaam_data::{Array, BatchOptions, Column};
use whaam_ir::{Builder, DType, Dim, Port, Tensor, TensorType, error};
use whaam_train::LabelKind;

use super::plan::{Part, Plan};
use crate::data::examples::{Examples, Target};
use crate::data::labels::{CheckedLabels, LabelInput};
use crate::data::source::Source;
use crate::model::metadata::Key;
use crate::{Model, Result};

/// Examples that hold only the labels of `part`.
pub(super) fn read(part: &Part, source: &mut Source<'_>, model: &Model) -> Result<Examples> {
    // The reader asks the model for its classes, which must be those of this output.
    let mut model = model.clone();
    model.forget(Key::Labels);
    model.forget(Key::Classes);
    if !part.classes.is_empty() {
        model.record(Key::Classes, &part.classes);
    }
    source.labels(&part.labels, &model).map_err(|error| {
        if part.labels.iter().all(|name| source.has(name)) {
            return error;
        }
        error!(Data, "{error}. Name its labels with --label {}=COLUMN", part.output)
    })
}

/// The labels of each output, as its loss takes them.
pub(super) fn targets(plan: &Plan, source: &mut Source<'_>, model: &Model) -> Result<Vec<Target>> {
    let mut targets = Vec::new();
    for part in &plan.0 {
        let labels = EncodedLabels::new(label_input(part)?, part, source, model);
        let labels =
            labels.map_err(|error| error.within(format_args!("output '{}'", part.output)))?;
        targets.push(Target { name: part.input(), array: Arc::new(labels) });
    }
    Ok(targets)
}

/// The input that the loss of `part` has for its labels. A trainer's model cannot be imported again to
/// find that, since the engine has taken its weights.
fn label_input(part: &Part) -> Result<LabelInput> {
    let name = part.input();
    let kind = part.loss_kind()?;
    let mut shape = Vec::new();
    for (axis, len) in part.shape.iter().enumerate() {
        shape.push(len.map_or_else(|| whaam_onnx::unnamed_axis(&part.output, axis), Dim::from));
    }
    let class_count = match kind.labels() {
        LabelKind::Classes { axis } => part.shape[whaam_onnx::resolve_axis(axis, shape.len())?],
        LabelKind::Probabilities => Some(2),
        _ => None,
    };
    // Values get the output's own type with each batch.
    let ty = kind.inputs(&TensorType::new(DType::F64, shape), &name)?.remove(0).ty;
    let value = Builder::default().input(ty.clone()).id;
    Ok(LabelInput { port: Port { name, ty, value }, kind: kind.labels(), class_count })
}

/// One output's labels, whose names become numbers as each batch is taken.
struct EncodedLabels {
    input: LabelInput,
    array: Array,
    checked: CheckedLabels,
}

impl EncodedLabels {
    fn new(input: LabelInput, part: &Part, source: &mut Source<'_>, model: &Model) -> Result<Self> {
        let examples = read(part, source, model)?;
        let array =
            examples.labels.clone().ok_or_else(|| error!(Internal, "no labels were read"))?;
        let checked = CheckedLabels::new(&input, array.clone(), &examples, &part.classes)?;
        Ok(Self { input, array, checked })
    }
}

impl Column for EncodedLabels {
    fn dtype(&self) -> DType {
        self.input.port.ty.dtype
    }

    fn shape(&self) -> Vec<usize> {
        self.array.shape()
    }

    fn digest(&self) -> u64 {
        self.array.digest()
    }

    fn take(&self, rows: &[usize], options: BatchOptions) -> Result<Tensor> {
        self.input.conform(&self.checked.batch(rows, options)?.tensor.view())
    }
}
