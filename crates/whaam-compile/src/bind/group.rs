//! Where the result of an elementwise group goes.

use whaam_ir::{Builder, Graph, Op, Result, TensorType};

use super::{Binder, Lowering, View, row_major};
use crate::AxisOrder;

/// The group that consists of just `op`.
pub fn group_of(op: &Op, inputs: &[View]) -> Result<Graph> {
    let builder = Builder::default();
    let inputs: Vec<_> = inputs
        .iter()
        .map(|view| builder.input(TensorType::known(view.dtype, &view.shape)))
        .collect();
    builder.finish(&[builder.op(op.clone(), &inputs)])
}

pub fn group_name(group: &Graph) -> String {
    group.nodes().iter().map(|node| node.op.name()).collect::<Vec<_>>().join("+")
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

impl<L: Lowering> Binder<'_, L> {
    /// The result is laid out like the state that it updates, or else like the first operand that is not
    /// a broadcast. It goes straight into that state where it may, or else over an operand.
    pub fn group_output(&mut self, group: &Graph, layout: impl FnOnce(&View) -> AxisOrder) -> View {
        let inputs = self.inputs();
        let mut ranked = by_precedence(group);
        ranked.retain(|&at| !inputs[at].is_broadcast());
        ranked.sort_by_key(|&at| {
            !self.destination(0).is_some_and(|state| state.coincides(&inputs[at]))
        });
        let leader = self.destination(0).or(ranked.first().map(|&at| &inputs[at]));
        let order = leader.map_or_else(|| row_major(inputs[0].rank()), layout);
        let reused = self
            .free_destination(0, &order)
            .or_else(|| ranked.iter().find_map(|&at| self.overwritable(at, 0, &order)));
        reused.unwrap_or_else(|| self.output_in(0, &order))
    }
}
