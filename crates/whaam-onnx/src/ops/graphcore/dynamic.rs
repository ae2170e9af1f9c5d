//! Graphcore's ops on a window whose start is known only at run time, and CopyVarUpdate.
//!
//! The attributes `axes` and `sizes` give the window's extent, and the second input has its start on
//! each of those axes. With CopyVarUpdate, which stores a tensor in a variable, a model can so keep a
//! KV cache from one run to the next.

use whaam_ir::{
    Combine, DType, Dim, Op, Result, Shape, Span, TensorType, Val, element_count, ensure,
};

use super::may_have_shape;
use crate::import::node::{Node, axes, checked_labels};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "DynamicSlice" 1 Exact => dynamic_slice(n)?;
    "DynamicUpdate" 1 Exact => dynamic_update(n)?;
    "DynamicAdd" 1 Exact => dynamic_add(n)?;
    "DynamicZero" 1 Exact => dynamic_zero(n)?;
    "CopyVarUpdate" 1 Exact => copy_var_update(n)?;
}

fn dynamic_slice<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let DynamicWindow { tensor, starts, axes, sizes, ty, .. } = DynamicWindow::of(n)?;
    // PopART writes the result into a third input if there is one. Only its shape matters here.
    let shape = n.optional(2).map_or(ty.shape, Val::shape);
    Ok(n.b.op(Op::DynamicSlice { axes, sizes }, &[tensor, starts]).reshape(&shape))
}

fn dynamic_update<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let window = DynamicWindow::of(n)?;
    let update = window.fit(n.input(2)?)?;
    Ok(window.write(update, Combine::Replace))
}

fn dynamic_add<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let window = DynamicWindow { may_overlap: true, ..DynamicWindow::of(n)? };
    let update = window.fit(n.input(2)?)?;
    Ok(window.write(update, Combine::Add))
}

fn dynamic_zero<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let window = DynamicWindow { may_overlap: true, ..DynamicWindow::of(n)? };
    let zeros = n.b.full(&window.ty, 0.0);
    Ok(window.write(zeros, Combine::Replace))
}

/// A window into the node's first input.
struct DynamicWindow<'b> {
    tensor: Val<'b>,
    axes: Vec<usize>,
    /// For each of `axes`, the window's first position.
    starts: Val<'b>,
    /// For each of `axes`, the window's length.
    sizes: Shape,
    /// The type of what lies inside the window.
    ty: TensorType,
    /// False if the model promises that nothing depends on what a DynamicUpdate replaces, so that the
    /// gradient of the tensor passes through unchanged. The other ops ignore that promise.
    may_overlap: bool,
}

impl<'b> DynamicWindow<'b> {
    fn of(n: &Node<'_, 'b>) -> Result<Self> {
        let tensor = n.input(0)?;
        let given_starts = n.input(1)?;
        let may_overlap = !n.flag("noOverlap", false)?;
        let axes = axes(&n.required_ints("axes")?, tensor.rank())?;
        let sizes: Shape = n.required_ints("sizes")?.into_iter().map(Dim::from).collect();
        let axis_count = Dim::from(axes.len());
        let fits = !axes.is_empty()
            && sizes.len() == axes.len()
            && !element_count(&given_starts.shape()).contradicts(axis_count);
        ensure!(
            fits,
            Model,
            "expected one size and one start for each of the axes {axes:?}, found {sizes:?} and {}",
            given_starts.ty()
        );

        let given_starts = given_starts.reshape(&[axis_count]).cast(DType::I64);
        let mut starts = Vec::new();
        let mut ty = tensor.ty();
        for (index, &axis) in axes.iter().enumerate() {
            let start = given_starts.slice(Span::new(0, index, 1));
            starts.push(checked_labels(start, tensor.dim(axis)));
            ty.shape[axis] = sizes[index];
        }
        Ok(Self { tensor, axes, starts: n.b.concat(&starts, 0), sizes, ty, may_overlap })
    }

    /// `update` in the window's shape. If that starts with an axis of length 1, it may lack that axis.
    fn fit(&self, mut update: Val<'b>) -> Result<Val<'b>> {
        if update.rank() + 1 == self.ty.rank() {
            update = update.unsqueeze(0);
        }
        let fits = may_have_shape(update, &self.ty.shape);
        ensure!(fits, Model, "expected an update of {}, found {}", self.ty, update.ty());
        Ok(update.reshape(&self.ty.shape))
    }

    /// The whole tensor, with `update` combined into the window.
    fn write(self, update: Val<'b>, combine: Combine) -> Val<'b> {
        let op = Op::DynamicUpdate { axes: self.axes, combine, overlaps: self.may_overlap };
        self.tensor.builder.op(op, &[self.tensor, self.starts, update])
    }
}

/// Gives the variable's next value. The importer makes that an update of the program's state.
fn copy_var_update<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    ensure!(n.scope.is_main(), Unsupported, "a variable cannot be updated inside a subgraph");
    let variable = n.input(0)?;
    let updater = n.input(1)?;
    let fits = variable.dtype() == updater.dtype() && may_have_shape(updater, &variable.shape());
    ensure!(fits, Model, "expected an updater of {}, found {}", variable.ty(), updater.ty());
    Ok(updater.reshape(&variable.shape()))
}
