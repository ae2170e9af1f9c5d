//! [`grad`], which gives a model gradients as further outputs.
//!
//! It only adds a node of ONNX's Gradient op. The differentiating happens when the model is imported:
//! by a session that runs it, or by an export that spells the gradients out in standard ops.

use std::collections::HashSet;
use std::sync::Arc;

use whaam_edit::Editor;
use whaam_ir::{TensorType, ensure};
use whaam_onnx::Document;
use whaam_train::LossKind;

use crate::trainer::loss::replay::lowering;
use crate::{ErrorKind, Loss, Model, Options, Repair, Result};

/// Which gradients [`grad`] or [`jacobian`](crate::jacobian) adds.
#[derive(Clone, Debug)]
#[must_use]
pub struct Grad {
    of: Loss,
    pub(super) wrt: Vec<String>,
    pub(super) cotangent: Option<String>,
}

impl Grad {
    /// The gradients of a loss, or of a named tensor's sum, with respect to the float tensors `wrt`,
    /// which may be inputs, parameters or intermediate results.
    pub fn new(of: impl Into<Loss>, wrt: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { of: of.into(), wrt: wrt.into_iter().map(Into::into).collect(), cotangent: None }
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
/// op or a custom op, the file has the Gradient op of `ai.onnx.preview.training` instead, which
/// needs `of` to be a tensor.
pub fn grad(model: &Model, gradients: &Grad) -> Result<Model> {
    let Grad { wrt, cotangent, .. } = gradients;
    let Differentiable { model, loss } = Differentiable::new(model, gradients)?;
    let names = [std::slice::from_ref(&loss.output), wrt].concat();
    let mut wrt_types = float_types(&model, &names)?;
    let mut y_type = wrt_types.remove(0);

    // The Gradient op differentiates the sum of one tensor, `y`.
    let mut editor = Editor::new(model.document.clone());
    let mut y = loss.output.clone();
    if loss.kind != LossKind::Sum {
        y = add_loss(&mut editor, &loss, &y_type)?;
        y_type = y_type.with_shape([]);
    }
    if let Some(cotangent) = cotangent {
        editor.input(cotangent, &y_type)?;
        y = editor.op("Mul", &[&y, cotangent], Vec::new());
    }
    editor.gradients(y, wrt, &wrt_types);
    Ok(model.with_gradients(editor.document))
}

/// A model that has the nodes of the loss which is to be differentiated.
pub(super) struct Differentiable {
    pub model: Model,
    pub loss: whaam_train::Loss,
}

impl Differentiable {
    pub fn new(model: &Model, gradients: &Grad) -> Result<Self> {
        let Grad { of, wrt, .. } = gradients;
        let mut model = repaired_for(model, wrt)?;
        let loss = of.add_to(&mut model, &Options::new())?.loss;
        let distinct: HashSet<_> = wrt.iter().collect();
        let is_valid = !wrt.is_empty() && distinct.len() == wrt.len();
        ensure!(is_valid, Options, "wrt must name at least one tensor, and each once");
        Ok(Self { model, loss })
    }
}

impl Model {
    /// This model as `document`, which also computes gradients.
    pub(super) fn with_gradients(self, document: Document) -> Self {
        // To a custom loss, it is no longer the model that it was made from.
        Self { document, has_new_gradients: true, identity: Arc::default(), ..self }
    }
}

/// `model` after the repairs that [`Model::parameters`] assumes, if `wrt` names a stored tensor. The
/// gradient is then that of the parameter which the user has seen listed.
fn repaired_for(model: &Model, wrt: &[String]) -> Result<Model> {
    let mut repaired = model.repaired(Repair::Proven)?.model;
    let stored: HashSet<_> = repaired.document.stored().map(|(name, _)| name).collect();
    if !wrt.iter().any(|name| stored.contains(name.as_str())) {
        return Ok(model.clone());
    }
    // Weights in attributes and quantised ones stay constants, since a file has no floats for them.
    repaired.table.parameters.retain(|parameter| {
        stored.contains(parameter.name.as_str()) && parameter.quantization().is_none()
    });
    repaired.identity = model.identity.clone();
    Ok(repaired)
}

/// The types of the tensors with these `names`, which must all be floats.
fn float_types(model: &Model, names: &[String]) -> Result<Vec<TensorType>> {
    let types: Vec<_> = match model.import(names) {
        Ok(program) => {
            let outputs = program.entries[0].outputs.iter();
            outputs.map(|&output| program.graph.ty(output).clone()).collect()
        }
        // A session may still run it, with custom ops or once it has seen the inputs. So the types
        // that the file declares must do.
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            let declared = names.iter().map(|name| model.document.declared(name)?.ty());
            declared.collect::<Option<_>>().ok_or(error)?
        }
        Err(error) => return Err(error),
    };
    for (name, ty) in names.iter().zip(&types) {
        ensure!(ty.dtype.is_float(), Options, "only floats have gradients, and '{name}' is {ty}");
    }
    Ok(types)
}

/// Adds the node of `loss` with new inputs for its labels, and returns the name of its value.
pub(super) fn add_loss(
    editor: &mut Editor,
    loss: &whaam_train::Loss,
    output_type: &TensorType,
) -> Result<String> {
    let mut operands = vec![loss.output.as_str()];
    for input in loss.inputs(output_type)? {
        editor.input(input.name, &input.ty)?;
        operands.push(input.name);
    }
    Ok(editor.loss(&operands, lowering(&loss.kind)))
}
