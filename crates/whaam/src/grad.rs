//! Models that compute gradients.

use whaam_ir::ensure;

use crate::{Model, Result};

/// Which gradients [`grad`] adds.
#[derive(Clone, Debug)]
#[must_use]
pub struct Grad {
    of: String,
    wrt: Vec<String>,
    cotangent: Option<String>,
}

impl Grad {
    /// The gradients of the sum of the tensor `of`, with respect to the float tensors `wrt`, which may
    /// be inputs, parameters or intermediate results.
    pub fn new(of: impl Into<String>, wrt: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { of: of.into(), wrt: wrt.into_iter().map(Into::into).collect(), cotangent: None }
    }

    /// Adds an input of this name, which weights the sum.
    pub fn cotangent(self, name: impl Into<String>) -> Self {
        Self { cotangent: Some(name.into()), ..self }
    }
}

/// `model` with one more output for each gradient: `grad/x` for `x`, or `grad/grad/x` if that is taken.
pub fn grad(model: &Model, gradients: &Grad) -> Result<Model> {
    let Grad { of, wrt, cotangent } = gradients;
    let is_distinct = (0..wrt.len()).all(|at| !wrt[..at].contains(&wrt[at]));
    ensure!(
        !wrt.is_empty() && is_distinct,
        Options,
        "wrt must name at least one tensor, and each once"
    );
    let names = [std::slice::from_ref(of), wrt].concat();
    let program = model.import(&names)?;
    let typed: Vec<_> = names
        .iter()
        .zip(&program.entries[0].outputs)
        .map(|(name, &value)| (name.as_str(), program.graph.ty(value)))
        .collect();
    for (name, ty) in &typed {
        ensure!(ty.dtype.is_float(), Options, "only floats have gradients, and '{name}' is {ty}");
    }
    let mut result = model.clone();
    result.document.add_gradients(typed[0], &typed[1..], cotangent.as_deref())?;
    Ok(result)
}
