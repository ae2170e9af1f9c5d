//! Elementwise nodes and fused groups of them. Each becomes part of the matmul before it if it can, and
//! else runs in the tiled interpreter.

use whaam_compile::bind::{View, group_name, group_of, leading_order};
use whaam_ir::{Binary, Combine, Graph, Result, Span};

use super::emit::Emit;
use super::{Binder, epilogue};
use crate::tiled::{TiledGroup, visiting_order};

/// Lowers an elementwise node that was not fused, as a group of one.
pub(super) fn lower_single(binder: &mut Binder<'_>) -> Result<View> {
    // The group has the values' types, which may be wider than those of their memory.
    let mut inputs = binder.inputs();
    for (view, &value) in inputs.iter_mut().zip(&binder.node.inputs) {
        view.dtype = binder.graph.ty(value).dtype;
    }
    let group = group_of(&binder.node.op, &inputs)?;
    lower_group(binder, &group)
}

/// Lowers the current node, which computes `group`.
pub(super) fn lower_group(binder: &mut Binder<'_>, group: &Graph) -> Result<View> {
    if let Some(output) = epilogue::try_append_group(binder, group) {
        return Ok(output);
    }
    let inputs = binder.inputs();
    let output = binder.group_output(group, |leader| visiting_order(group, leader));
    emit_tiled(binder, group, &inputs, &output)?;
    Ok(output)
}

/// Writes or adds the second input to a span of the first, in place where that is allowed.
pub(super) fn update_slice(binder: &mut Binder<'_>, span: &Span, combine: Combine) -> Result<View> {
    let update = binder.input(1);
    let output = binder.output_holding(0, 0, &leading_order(&binder.inputs()));
    let part = output.span(span)?;
    match combine {
        Combine::Replace => binder.copy(&update, &part),
        Combine::Add => {
            let terms = [part.clone(), update];
            let sum = group_of(&Binary::Add.into(), &terms)?;
            emit_tiled(binder, &sum, &terms, &part)?;
        }
    }
    Ok(output)
}

pub(super) fn emit_tiled(
    binder: &mut Binder<'_>,
    group: &Graph,
    inputs: &[View],
    output: &View,
) -> Result<()> {
    let tiled = TiledGroup::new(group, inputs, output)?;
    binder.emit(&group_name(group), move |frame, workers| tiled.run(frame, workers));
    Ok(())
}
