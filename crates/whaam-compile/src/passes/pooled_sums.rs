//! The pass `pooled-sums`, for the gradient of a bias that is added before a max pool.
//!
//! The pool's gradient only moves each element to one place in its channel. So a channel has the
//! same sum before that, where it has a fraction of the elements:
//!
//! ```text
//! SumTo[channels](MaxPoolGrad(taps, dy))  ->  SumTo[channels](dy)
//! ```
//!
//! The two differ only for a window whose maximum is its padding, so that the pool gave minus infinity.

use whaam_ir::{Builder, Composite, Dim, Graph, Op, Result, Val};

/// A pool keeps the batch and the channels, and works on all further axes.
const FIRST_POOLED_AXIS: usize = 2;

pub(super) fn sum_before_pools(graph: &Graph) -> Result<Graph> {
    let builder = Builder::default();
    let outputs = builder.replay(graph, &builder.inputs_like(graph), |node, inputs| {
        if let Op::SumTo(target) = &node.op
            && let Some(dy) = pooled_terms(inputs[0], target)
        {
            return Ok(vec![dy.sum_to(target)]);
        }
        Ok(builder.copy(node, inputs))
    })?;
    builder.finish(&outputs)
}

/// If `terms` is a pool's gradient, and `target` keeps none of its pooled axes, that gradient's input.
fn pooled_terms<'b>(terms: Val<'b>, target: &[Dim]) -> Option<Val<'b>> {
    let (Op::Composite(Composite::MaxPoolGrad { .. }), operands) = terms.definition()? else {
        return None;
    };
    let mut pooled_axes = target.iter().rev().take(terms.rank() - FIRST_POOLED_AXIS);
    pooled_axes.all(|&len| len == Dim::ONE).then_some(operands[1])
}
