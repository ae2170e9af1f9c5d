//! Elementwise nodes and fused groups.

use whaam_ir::{Builder, Graph, Op, Result, TensorType};

use crate::binder::Binder;
use crate::tiled::{Tiled, visiting_order};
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

/// The positions of the group's inputs, in the order in which its result depends on them: for a
/// Select that is x, then y, then the condition.
fn by_precedence(group: &Graph) -> Vec<usize> {
    let (mut pending, mut seen, mut positions) =
        (group.outputs.clone(), vec![false; group.value_count()], Vec::new());
    while let Some(value) = pending.pop() {
        match (std::mem::replace(&mut seen[value.index()], true), group.producer(value)) {
            (true, _) => {}
            (_, Some(node)) if node.op == Op::Select => {
                pending.extend([0, 2, 1].map(|at| node.inputs[at]))
            }
            (_, Some(node)) => pending.extend(node.inputs.iter().rev()),
            (_, None) => positions.extend(group.inputs.iter().position(|&input| input == value)),
        }
    }
    positions
}

/// The result is laid out like the state that it updates, or else like the first operand that is not
/// a broadcast. It goes straight into that state where it may, or else over an operand.
pub(super) fn fused(b: &mut Binder<'_>, group: &Graph) -> Result<View> {
    if let Some(output) = super::epilogue::elementwise(b, group) {
        return Ok(output);
    }
    let inputs = b.inputs();
    let mut ranked = by_precedence(group);
    ranked.retain(|&at| !inputs[at].is_broadcast());
    ranked.sort_by_key(|&at| !b.destination(0).is_some_and(|state| state.coincides(&inputs[at])));
    let leader = b.destination(0).or(ranked.first().map(|&at| &inputs[at]));
    let order =
        leader.map_or_else(|| row_major(inputs[0].rank()), |leader| visiting_order(group, leader));
    let reused = b
        .free_destination(0, &order)
        .or_else(|| ranked.iter().find_map(|&at| b.overwritable(at, 0, &order)));
    let output = reused.unwrap_or_else(|| b.output_in(0, &order));
    emit(b, group, &inputs, &output)?;
    Ok(output)
}

pub(super) fn name(group: &Graph) -> String {
    group.nodes().iter().map(|node| node.op.name()).collect::<Vec<_>>().join("+")
}

pub(super) fn emit(
    b: &mut Binder<'_>,
    group: &Graph,
    inputs: &[View],
    output: &View,
) -> Result<()> {
    let tiled = Tiled::new(group, inputs, output)?;
    b.emit(&name(group), 0, move |frame, team| tiled.run(frame, team));
    Ok(())
}
