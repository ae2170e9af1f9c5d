//! Automatic loss scaling, for training in half precision.
//!
//! Small gradients vanish in f16, so the loss is multiplied by a scale, and the gradients are divided by
//! it later. The best scale is the largest at which little overflows. To find it, each micro-batch adds
//! to a *histogram* of two counts: the gradients' elements that are near overflow, and all of them. Every
//! few updates the scale is halved if too many were near, and otherwise doubled.

use whaam_ir::{
    Builder, DType, Dim, Node, Phase, Result, Tensor, TensorType, Val, ValueId, element_count,
    ensure,
};

use super::state::{State, Updates};
use crate::request::{AutomaticScaling, names};

const LARGEST_F16: f64 = 65_504.0;
const SMALLEST_NORMAL_F16: f64 = 1.0 / (1 << 14) as f64;

/// The gradients that count when the user tracks none: the f16 values of the backward pass that
/// `results` need.
pub(super) fn f16_gradients<'b>(
    settings: &AutomaticScaling,
    b: &'b Builder,
    results: &[ValueId],
) -> Vec<Val<'b>> {
    let graph = b.graph();
    let is_needed = graph.needed(results);
    let mut gradients = Vec::new();
    for node in graph.nodes() {
        // A view would count its input's elements again, and a node without inputs is a constant.
        let computes_gradient =
            node.origin.phase == Phase::Backward && !node.op.is_view() && !node.inputs.is_empty();
        if !computes_gradient || (settings.only_matmuls_and_convs && !is_of_matmul_or_conv(node)) {
            continue;
        }
        for &output in &node.outputs {
            if is_needed[output.index()] && graph.ty(output).dtype == DType::F16 {
                gradients.push(b.val(output));
            }
        }
    }
    gradients
}

fn is_of_matmul_or_conv(node: &Node) -> bool {
    let op_type = node.origin.source.as_ref().and_then(|source| source.op_type.as_deref());
    matches!(op_type, Some("MatMul" | "Gemm" | "Conv" | "MultiConv"))
}

/// The number of elements of `gradients` that are near overflow, and the number of all, as a vector.
pub(super) fn histogram<'b>(
    settings: &AutomaticScaling,
    b: &'b Builder,
    gradients: &[Val<'b>],
) -> Result<Val<'b>> {
    ensure!(
        !gradients.is_empty(),
        Options,
        "automatic loss scaling needs gradients in half precision"
    );
    let is_valid = (0.0..=1.0).contains(&settings.edge)
        && (0.0..=1.0).contains(&settings.threshold)
        && settings.period > 0;
    ensure!(
        is_valid,
        Options,
        "automatic loss scaling needs an edge and a threshold from 0 to 1, and a period above 0"
    );

    let mut near_count = b.scalar(DType::F32, 0.0);
    let mut total = Dim::ZERO;
    for gradient in gradients {
        // As a negation, it also holds for NaN.
        let is_near = !gradient.widened().abs().less(settings.edge * LARGEST_F16);
        near_count = near_count + is_near.cast(DType::F32).sum_to(&[]);
        total = total + element_count(&gradient.shape());
    }
    let counts = [near_count, b.dim_value(total).cast(DType::F32)];
    Ok(b.concat(&counts.map(|count| count.unsqueeze(0)), 0))
}

/// The state of automatic loss scaling, which all replicas share.
pub(super) struct LossScaler<'r> {
    settings: &'r AutomaticScaling,
    /// The slot of what the optimiser's stated scale is multiplied by.
    pub factor_slot: usize,
    /// The slot of the histogram since the scale was last adjusted.
    pub histogram_slot: usize,
    /// The slot of the number of updates since then.
    updates_slot: usize,
}

impl<'r> LossScaler<'r> {
    pub fn declare(
        settings: &'r AutomaticScaling,
        state: &mut State<'_>,
        replicas: usize,
    ) -> Result<Self> {
        let scalar = TensorType::new(DType::F32, []);
        let one = Tensor::new(&[1_f32], &[])?;
        let factor_slot = state.add(names::LOSS_SCALE_FACTOR, scalar.clone(), Some(one));
        let histogram_slot = state.add("histogram", TensorType::known(DType::F32, &[2]), None);
        let updates_slot = state.add("updates", scalar, None);
        state.by_name.insert(names::LOSS_SCALE_FACTOR.into(), vec![factor_slot; replicas]);
        Ok(Self { settings, factor_slot, histogram_slot, updates_slot })
    }

    /// What the end of a step does to this state. `histogram` includes the last micro-batch, `scale`
    /// is the whole loss scale, and `is_finite` says whether the weights' gradients were.
    pub fn adjust<'b>(
        &self,
        state: &State<'b>,
        histogram: Val<'b>,
        scale: Val<'b>,
        is_finite: Val<'b>,
    ) -> Updates<'b> {
        let factor = state.read(self.factor_slot);
        let updates = state.read(self.updates_slot);

        // An overflow does not wait for the period's end.
        let is_due = (updates + 1.0).at_least(self.settings.period as f64) | !is_finite;
        let near_count = histogram.layer(0, 0);
        let allowed_count = histogram.layer(0, 1) * self.settings.threshold;
        let is_too_high = near_count.greater(allowed_count) | !is_finite;

        // The scale stays within what f16 holds, since it is the gradient of a loss in f16.
        let lowered = scale.greater(SMALLEST_NORMAL_F16).select(factor * 0.5, factor);
        let raised = (scale * 2.0).at_most(LARGEST_F16).select(factor * 2.0, factor);
        Updates::from([
            (self.factor_slot, is_due.select(is_too_high.select(lowered, raised), factor)),
            (self.histogram_slot, (!is_due).select(histogram, 0.0)),
            (self.updates_slot, (!is_due).select(updates + 1.0, 0.0)),
        ])
    }
}
