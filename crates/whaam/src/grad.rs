//! Models that compute gradients.

use whaam_ir::{Activation, Composite, DType, Op, Program, TensorType, ensure};
use whaam_onnx::{Attribute, Editor};
use whaam_train::LossKind;

use crate::{ErrorKind, Loss, Model, Result};

/// Which gradients [`grad`] adds.
#[derive(Clone, Debug)]
#[must_use]
pub struct Grad {
    of: whaam_train::Loss,
    wrt: Vec<String>,
    cotangent: Option<String>,
}

impl Grad {
    /// The gradients of a loss, or of a named tensor's sum, with respect to the float tensors `wrt`,
    /// which may be inputs, parameters or intermediate results.
    pub fn new(of: impl Into<Loss>, wrt: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { of: of.into().0, wrt: wrt.into_iter().map(Into::into).collect(), cotangent: None }
    }

    /// Adds an input of this name, which weights the sum.
    pub fn cotangent(self, name: impl Into<String>) -> Self {
        Self { cotangent: Some(name.into()), ..self }
    }
}

/// `model` with one more output for each gradient: `grad/x` for `x`, or `grad/grad/x` if that is
/// taken. A loss adds its labels as an input.
///
/// The result is saved in standard ops. Where those cannot compute it, as through a sequence, a random
/// op or a custom op, the file has the Gradient op of `ai.onnx.preview.training` instead.
pub fn grad(model: &Model, gradients: &Grad) -> Result<Model> {
    let Grad { of, wrt, cotangent } = gradients;
    let is_distinct = (0..wrt.len()).all(|at| !wrt[..at].contains(&wrt[at]));
    ensure!(
        !wrt.is_empty() && is_distinct,
        Options,
        "wrt must name at least one tensor, and each once"
    );
    let names = [std::slice::from_ref(&of.output), wrt].concat();
    let (program, types): (_, Vec<_>) = match model.import(&names) {
        Ok(program) => {
            let types = program.entries[0]
                .outputs
                .iter()
                .map(|&value| program.graph.ty(value).clone())
                .collect();
            (Some(program), types)
        }
        // A session may still run it, with custom ops or once it has seen the inputs.
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            let declared = names.iter().map(|name| model.document.declared(name)?.ty());
            (None, declared.collect::<Option<_>>().ok_or(error)?)
        }
        Err(error) => return Err(error),
    };
    let typed: Vec<_> = names.iter().map(String::as_str).zip(&types).collect();
    for (name, ty) in &typed {
        ensure!(ty.dtype.is_float(), Options, "only floats have gradients, and '{name}' is {ty}");
    }
    let mut editor = Editor::new(model.document.clone());
    let (mut y, ty) = add_loss(&mut editor, of, &types[0], program.as_ref())?;
    if let Some(name) = cotangent {
        editor.input(name, &ty)?;
        y = editor.op("Mul", &[&y, name], Vec::new());
    }
    editor.gradients(y, &typed[1..]);
    let mut result = model.clone();
    (result.document, result.has_new_gradients) = (editor.document, true);
    Ok(result)
}

/// Writes `loss` in standard ops, and returns the name and type of its value.
fn add_loss(
    editor: &mut Editor,
    loss: &whaam_train::Loss,
    ty: &TensorType,
    program: Option<&Program>,
) -> Result<(String, TensorType)> {
    let labels = loss.labels.as_str();
    let logits = |editor: &Editor, op_type: &str, op: Op| {
        let input = editor.document.input_of(&loss.output, op_type);
        match program
            .map_or(input.is_ok(), |own| own.graph.comes_from(own.entries[0].outputs[0], &op))
        {
            true => input,
            false => Ok(loss.output.clone()),
        }
    };
    let mean = |editor: &mut Editor, terms: &str| {
        editor.op("ReduceMean", &[terms], vec![("keepdims", Attribute::Int(0))])
    };
    let value = match &loss.kind {
        LossKind::Sum => return Ok((loss.output.clone(), ty.clone())),
        LossKind::Mse => {
            editor.input(labels, ty)?;
            let error = editor.op("Sub", &[&loss.output, labels], Vec::new());
            let squares = editor.op("Mul", &[&error, &error], Vec::new());
            mean(editor, &squares)
        }
        LossKind::BinaryCrossEntropy => {
            editor.input(labels, ty)?;
            let logits = logits(editor, "Sigmoid", Activation::Sigmoid.into())?;
            let (softplus, product) = (
                editor.op("Softplus", &[&logits], Vec::new()),
                editor.op("Mul", &[&logits, labels], Vec::new()),
            );
            let terms = editor.op("Sub", &[&softplus, &product], Vec::new());
            mean(editor, &terms)
        }
        LossKind::CrossEntropy { axis, weight, label_smoothing } => {
            let can_write = editor.document.opset() >= Some(15)
                || (editor.document.opset() >= Some(12) && weight.is_none());
            ensure!(
                can_write && *label_smoothing == 0.0,
                Unsupported,
                "ONNX's cross-entropy needs opset 12, or with weights 15, and has no label smoothing"
            );
            let rank = ty.rank() as i64;
            let axis = if *axis < 0 { axis + rank } else { *axis };
            ensure!(
                rank >= 2 && (0..rank).contains(&axis),
                Options,
                "{ty} has no batch beside such an axis of classes"
            );
            let mut order: Vec<_> = (0..rank).filter(|&other| other != axis).collect();
            editor.input(
                labels,
                &TensorType::new(
                    DType::I64,
                    order.iter().map(|&other| ty.shape[other as usize]).collect::<Vec<_>>(),
                ),
            )?;
            order.insert(1, axis);
            let logits = logits(editor, "Softmax", Composite::Softmax.into())?;
            let scores = editor.op("Transpose", &[&logits], vec![("perm", Attribute::Ints(order))]);
            let weights = weight.as_ref().map(|weight| {
                let values =
                    Attribute::Floats(weight.iter().map(|&weight| weight as f32).collect());
                let constant = editor.op("Constant", &[], vec![("value_floats", values)]);
                editor.op("CastLike", &[&constant, &scores], Vec::new())
            });
            let inputs: Vec<_> = [&scores, labels].into_iter().chain(weights.as_deref()).collect();
            editor.op(
                "SoftmaxCrossEntropyLoss",
                &inputs,
                vec![("ignore_index", Attribute::Int(whaam_ir::IGNORED_LABEL))],
            )
        }
    };
    Ok((value, ty.with_shape([])))
}
