//! The part of lowering a fused group of elementwise ops that all devices share: its name, and
//! where its result goes.
//!
//! An elementwise kernel works in any layout, so its result takes the layout of an operand. That is
//! how channels-last images pass from one convolution to the next without a conversion.

use whaam_ir::{Builder, Graph, Op, Result, TensorType};

use super::{Binder, Lowering, View, row_major};
use crate::AxisOrder;
use crate::analysis::ValueTable;

/// The group that consists of just `op`, so that a lone op can be lowered like a fused one.
pub fn group_of(op: &Op, inputs: &[View]) -> Result<Graph> {
    let builder = Builder::default();
    let mut operands = Vec::new();
    for view in inputs {
        operands.push(builder.input(TensorType::known(view.dtype, &view.shape)));
    }
    builder.finish(&[builder.op(op.clone(), &operands)])
}

/// The group's name in plans and profiles, such as `Mul+Add+Relu`.
pub fn group_name(group: &Graph) -> String {
    let names: Vec<_> = group.nodes().iter().map(|node| node.op.name()).collect();
    names.join("+")
}

/// The positions of the group's inputs, as a depth-first walk from its result meets them.
///
/// Operands count from the left, but those of `Select(condition, x, y)` count as x, y, condition:
/// the result resembles the values more than the mask.
fn inputs_by_precedence(group: &Graph) -> Vec<usize> {
    let mut positions = Vec::new();
    let mut seen = ValueTable::new(group, false);
    let mut stack = group.outputs.clone();
    while let Some(value) = stack.pop() {
        if seen[value] {
            continue;
        }
        seen[value] = true;

        // What is pushed last is visited first.
        match group.producer(value) {
            Some(node) if node.op == Op::Select => {
                stack.extend([node.inputs[0], node.inputs[2], node.inputs[1]]);
            }
            Some(node) => stack.extend(node.inputs.iter().rev()),
            None => positions.extend(group.inputs.iter().position(|&input| input == value)),
        }
    }
    positions
}

impl<L: Lowering> Binder<'_, L> {
    /// Memory for the result of `group`, which is the current node's work.
    ///
    /// The result is laid out like the state that it updates, or else like the first operand that
    /// is not a broadcast; `layout_like` gives the layout for that view. It goes straight into the
    /// state where it may, or else over an operand, or else into a new temporary.
    pub fn group_output(
        &mut self,
        group: &Graph,
        layout_like: impl FnOnce(&View) -> AxisOrder,
    ) -> View {
        let inputs = self.inputs();
        let state = self.destination(0);

        let mut candidates = inputs_by_precedence(group);
        // A norm's scale and statistics are smaller than its result.
        let shape = self.output_shape(0);
        candidates.retain(|&position| {
            !inputs[position].is_broadcast() && inputs[position].rank() == shape.len()
        });
        // The state's old value comes first. In `w - rate * gradient`, overwriting `w` completes the
        // update, while overwriting the gradient would leave a copy to be made.
        let is_old_state =
            |position: usize| state.is_some_and(|old| old.coincides(&inputs[position]));
        candidates.sort_by_key(|&position| !is_old_state(position));

        let first_operand = candidates.first().map(|&position| &inputs[position]);
        let order = match state.or(first_operand) {
            Some(view) => layout_like(view),
            None => row_major(shape.len()),
        };

        if let Some(state) = self.free_destination(0, &order) {
            return state;
        }
        for position in candidates {
            if let Some(operand) = self.overwritable(position, 0, &order) {
                return operand;
            }
        }
        self.output_in(0, &order)
    }

    /// Memory for all results of a group, of which the first goes to `first`.
    ///
    /// The kernel must compute all results at a position before it writes any.
    pub fn all_group_outputs(&mut self, first: View) -> Vec<View> {
        let mut outputs = vec![first];
        for output in 1..self.node.outputs.len() {
            if self.output_shape(output) != outputs[0].shape {
                outputs.push(self.output(output));
                continue;
            }
            let state = self.destination(output).cloned();
            let order = state.as_ref().unwrap_or(&outputs[0]).order();
            // An update of state overwrites only the state's old value, and any other result a temporary.
            let is_free = |view: &View| {
                outputs.iter().all(|taken| taken.buffer != view.buffer)
                    && state.as_ref().is_none_or(|state| state.coincides(view))
            };
            let mut operands = (0..self.node.inputs.len())
                .filter_map(|input| self.overwritable(input, output, &order));
            let in_place = operands.find(is_free);
            outputs.push(in_place.unwrap_or_else(|| self.output_in(output, &order)));
        }
        outputs
    }
}
