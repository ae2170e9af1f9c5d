//! Elementwise nodes and fused groups.

use whaam_ir::{Builder, Graph, Op, Result, TensorType};

use crate::binder::Binder;
use crate::tiled::Tiled;
use crate::view::{View, row_major};

/// The group that consists of just `op`.
pub(super) fn group_of(op: &Op, inputs: &[View]) -> Result<Graph> {
    let builder = Builder::default();
    let inputs: Vec<_> = inputs
        .iter()
        .map(|view| builder.input(TensorType::known(view.dtype, &view.shape)))
        .collect();
    builder.finish(&[builder.op(op.clone(), &inputs)])
}

pub(super) fn single(b: &mut Binder<'_>) -> Result<View> {
    fused(b, &group_of(&b.node.op, &b.inputs())?)
}

/// The result is laid out like the state that it updates, or else like the first operand that is not
/// a broadcast, with conditions last. It overwrites such an operand where it may.
pub(super) fn fused(b: &mut Binder<'_>, group: &Graph) -> Result<View> {
    let inputs = b.inputs();
    let mut ranked: Vec<usize> =
        (0..inputs.len()).filter(|&at| !inputs[at].is_broadcast()).collect();
    let is_state = |view: &View| b.destination(0).is_some_and(|state| state.coincides(view));
    ranked.sort_by_key(|&at| (!is_state(&inputs[at]), inputs[at].dtype == whaam_ir::DType::Bool));
    let order =
        ranked.first().map_or_else(|| row_major(inputs[0].rank()), |&at| inputs[at].order());
    let reused = ranked.iter().find_map(|&at| b.overwritable(at, 0, &order));
    let output = reused.unwrap_or_else(|| b.output_in(0, &order));
    emit(b, group, &inputs, &output)?;
    Ok(output)
}

pub(super) fn emit(
    b: &mut Binder<'_>,
    group: &Graph,
    inputs: &[View],
    output: &View,
) -> Result<()> {
    let name = group.nodes().iter().map(|node| node.op.name()).collect::<Vec<_>>().join("+");
    let tiled = Tiled::new(group, inputs, output)?;
    b.emit(&name, 0, move |frame, team| tiled.run(frame, team));
    Ok(())
}
