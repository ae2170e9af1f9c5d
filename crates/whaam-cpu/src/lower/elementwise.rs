//! Elementwise nodes and fused groups.

use whaam_compile::bind::{group_name, group_of};
use whaam_ir::{Graph, Result};

use crate::binder::{Binder, Emit};
use crate::tiled::{Tiled, visiting_order};
use crate::view::View;

pub(super) fn single(b: &mut Binder<'_>) -> Result<View> {
    fused(b, &group_of(&b.node.op, &b.inputs())?)
}

pub(super) fn fused(b: &mut Binder<'_>, group: &Graph) -> Result<View> {
    if let Some(output) = super::epilogue::elementwise(b, group) {
        return Ok(output);
    }
    let (inputs, output) =
        (b.inputs(), b.group_output(group, |leader| visiting_order(group, leader)));
    emit(b, group, &inputs, &output)?;
    Ok(output)
}

pub(super) fn emit(
    b: &mut Binder<'_>,
    group: &Graph,
    inputs: &[View],
    output: &View,
) -> Result<()> {
    let tiled = Tiled::new(group, inputs, output)?;
    b.emit(&group_name(group), 0, move |frame, workers| tiled.run(frame, workers));
    Ok(())
}
