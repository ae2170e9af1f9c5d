//! Gradients of a loss that is an integer, which PopART allows.
//!
//! Autodiff passes only through floats. So each integer that the loss is computed from gets a *twin*
//! in f64, which has the same value and is computed from the twins of its operands. The twins are
//! differentiated in place of the integers. For `y = x * x` with `x = 3`, the gradient of `x` is 6.

use std::collections::HashMap;

use whaam_ir::{Binary, DType, Node, Op, Result, Unary, Val, ValueId, error};

/// The twin of each integer. A float is its own.
#[derive(Default)]
pub(super) struct Twins<'b>(HashMap<ValueId, Val<'b>>);

impl<'b> Twins<'b> {
    /// Adds the twins of all integers that `loss` is computed from.
    pub fn for_loss(loss: Val<'b>) -> Result<Self> {
        let b = loss.builder;
        let is_needed = b.graph().needed(&[loss.id]);
        // A copy, because the graph grows during the walk.
        let nodes = b.graph().nodes().to_vec();
        let mut twins = Self::default();
        for node in &nodes {
            let mut needed = node.outputs.iter().filter(|output| is_needed[output.index()]);
            let Some(&output) = needed.find(|&&output| b.val(output).dtype().is_integer()) else {
                continue;
            };
            if !node.regions.is_empty() {
                return Err(node.origin.blame(error!(
                    Unsupported,
                    "an integer loss has no gradient through a loop or a branch; cast it to floats"
                )));
            }
            b.set_origin(node.origin.clone());
            let integer = b.val(output);
            if let Some(computed) = twins.in_floats(node, integer) {
                // The value is the integer's, which a division or a cast has rounded.
                let twin = integer.cast(DType::F64) + (computed - computed.detach());
                twins.0.insert(output, twin);
            }
        }
        Ok(twins)
    }

    /// The twin of `value`. That of an input, or of the result of an op without a gradient, is a cast.
    pub fn of(&mut self, value: Val<'b>) -> Val<'b> {
        if !value.dtype().is_integer() {
            return value;
        }
        *self.0.entry(value.id).or_insert_with(|| value.cast(DType::F64))
    }

    /// The `output` of `node`, computed from the twins of its operands, if the op has a gradient.
    fn in_floats(&mut self, node: &Node, output: Val<'b>) -> Option<Val<'b>> {
        if !has_gradient(&node.op) {
            return None;
        }
        let b = output.builder;
        let mut inputs = Vec::new();
        for (position, &input) in node.inputs.iter().enumerate() {
            let input = b.val(input);
            inputs.push(if is_index(&node.op, position) { input } else { self.of(input) });
        }
        Some(match node.op {
            Op::Cast(_) => inputs[0].cast(DType::F64),
            _ => b.op(node.op.clone(), &inputs),
        })
    }
}

/// Whether an op that gives integers would have a gradient if it worked on floats.
fn has_gradient(op: &Op) -> bool {
    use Binary::{Add, Div, Max, Min, Mul, Pow, Rem, Sub};

    matches!(
        op,
        Op::Unary(Unary::Neg | Unary::Abs)
            | Op::Binary(Add | Sub | Mul | Div | Rem | Pow | Min | Max)
            | Op::Cast(_)
            | Op::Select
            | Op::Assert { .. }
            | Op::Reshape(_)
            | Op::Permute(_)
            | Op::Broadcast(_)
            | Op::Slice(_)
            | Op::Concat(_)
            | Op::UpdateSlice(..)
            | Op::DynamicSlice { .. }
            | Op::DynamicUpdate { .. }
            | Op::Gather(_)
            | Op::ScatterAdd(_)
            | Op::Scatter(_)
            | Op::Unfold { .. }
            | Op::Fold { .. }
            | Op::Reduce(..)
            | Op::SumTo(_)
            | Op::CumSum(_)
            | Op::MatMul(_)
            | Op::AllGather(_)
            | Op::ReduceScatter(_)
    )
}

/// Whether the input at `position` says where elements are, and so must stay an integer.
fn is_index(op: &Op, position: usize) -> bool {
    let takes_indices = matches!(
        op,
        Op::DynamicSlice { .. }
            | Op::DynamicUpdate { .. }
            | Op::Gather(_)
            | Op::ScatterAdd(_)
            | Op::Scatter(_)
    );
    takes_indices && position == 1
}
