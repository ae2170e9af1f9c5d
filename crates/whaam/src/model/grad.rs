//! Models that compute gradients.

use std::collections::HashSet;

use whaam_edit::Editor;
use whaam_ir::ensure;
use whaam_train::LossKind;

use crate::trainer::loss::custom::lowering;
use crate::{ErrorKind, Loss, Model, Repair, Result};

/// Which gradients [`grad`] adds.
#[derive(Clone, Debug)]
#[must_use]
pub struct Grad {
    of: Loss,
    wrt: Vec<String>,
    cotangent: Option<String>,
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
    let Grad { of, wrt, cotangent } = gradients;
    let mut model = repaired_for(model, wrt)?;
    let of = &of.added_to(&mut model, &crate::Options::new())?.0;
    let is_distinct = (0..wrt.len()).all(|at| !wrt[..at].contains(&wrt[at]));
    ensure!(
        !wrt.is_empty() && is_distinct,
        Options,
        "wrt must name at least one tensor, and each once"
    );
    let names = [std::slice::from_ref(&of.output), wrt].concat();
    let types: Vec<_> = match model.import(&names) {
        Ok(program) => program.entries[0]
            .outputs
            .iter()
            .map(|&value| program.graph.ty(value).clone())
            .collect(),
        // A session may still run it, with custom ops or once it has seen the inputs.
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            let declared = names.iter().map(|name| model.document.declared(name)?.ty());
            declared.collect::<Option<_>>().ok_or(error)?
        }
        Err(error) => return Err(error),
    };
    let typed: Vec<_> = names.iter().map(String::as_str).zip(&types).collect();
    for (name, ty) in &typed {
        ensure!(ty.dtype.is_float(), Options, "only floats have gradients, and '{name}' is {ty}");
    }
    let mut editor = Editor::new(model.document.clone());
    let (mut y, mut ty) = (of.output.clone(), types[0].clone());
    if of.kind != LossKind::Sum {
        let inputs = of.inputs(&ty)?;
        inputs.iter().try_for_each(|input| editor.input(input.name, &input.ty))?;
        let operands: Vec<_> =
            [y.as_str()].into_iter().chain(inputs.iter().map(|input| input.name)).collect();
        (y, ty) = (editor.loss(&operands, lowering(&of.kind)), ty.with_shape([]));
    }
    if let Some(name) = cotangent {
        editor.input(name, &ty)?;
        y = editor.op("Mul", &[&y, name], Vec::new());
    }
    editor.gradients(y, wrt, &types[1..]);
    (model.document, model.has_new_gradients) = (editor.document, true);
    model.identity = Default::default();
    Ok(model)
}

/// `model` with the parameters that it lists, if a gradient is taken for one. Weights in attributes
/// stay constants, since a file has no tensor for them.
fn repaired_for(model: &Model, wrt: &[String]) -> Result<Model> {
    let mut repaired = model.repaired(Repair::Proven)?.model;
    let stored: HashSet<_> = repaired.document.stored().map(|own| own.0).collect();
    if !wrt.iter().any(|name| stored.contains(name.as_str())) {
        return Ok(model.clone());
    }
    repaired.table.parameters.retain(|own| stored.contains(own.name.as_str()));
    repaired.identity = model.identity.clone();
    Ok(repaired)
}
