//! The gradient of an If.
//!
//! It is another If on the same condition, each of whose branches computes the forward branch again
//! and differentiates it. Differentiating both branches and selecting between the results would be
//! simpler, but the branch that was not taken may fail, or make NaNs that leak into the gradient.

use whaam_ir::{Op, Region, Result};

use super::{Call, Gradient, in_places_of, where_wanted};

/// The gradients of an If's inputs, which are its condition and then the values that `branches` capture.
pub(super) fn gradients<'b>(call: &Call<'_, 'b>, branches: &[Region]) -> Result<Vec<Gradient<'b>>> {
    // The backward If captures the same values, and also the gradients of the outputs.
    let mut operands = call.inputs.to_vec();
    operands.extend(call.output_gradients.iter().flatten());
    let capture_count = call.inputs.len() - 1;

    let mut backward_branches = Vec::new();
    for branch in branches {
        let types = operands[1..].iter().map(|operand| operand.ty());
        let backward = call.b.region(types, |b, arguments| {
            let (captures, gradients) = arguments.split_at(capture_count);
            let output_gradients = &in_places_of(call.output_gradients, gradients);
            Call { b, inputs: captures, output_gradients, is_wanted: &call.is_wanted[1..] }
                .differentiate_region(branch)
        })?;
        backward_branches.push(backward.sliced(&backward.outputs).into());
    }

    let gradients = call.b.node(Op::If, &operands, backward_branches);
    Ok(where_wanted(call.is_wanted, gradients.into_iter().map(Some)))
}
