//! What training in half precision needs: stochastic rounding, and an automatic loss scale.

use whaam_ir::{
    Binary, Builder, DType, Dim, Op, Phase, Result, Val, ValueId, element_count, ensure,
};

use super::request::AutomaticScaling;

const LARGEST_HALF: f64 = 65_504.0;

/// `x`, which is in f32, as one of the two nearest f16, with chances that make their mean `x`.
pub(super) fn rounded_stochastically<'b>(x: Val<'b>, key: Val<'b>) -> Val<'b> {
    const DRAWS: f64 = (1 << 24) as f64;
    const EXPONENT: f64 = 0x7F80_0000 as f64;
    let counters = x.builder.iota(element_count(&x.shape())).reshape(&x.shape());
    let draw =
        key.binary(Binary::Philox, counters).binary(Binary::And, DRAWS - 1.0).cast(DType::F32)
            / DRAWS;
    let power = x
        .apply(Op::BitCast(DType::I32))
        .binary(Binary::And, EXPONENT)
        .apply(Op::BitCast(DType::F32));
    let spacing = (power / 1024.0).max(2_f64.powi(-24)).min(32.0);
    let (steps, below) = (x / spacing, (x / spacing).floor());
    (draw.less(steps - below).select(below + 1.0, below) * spacing).cast(DType::F16)
}

impl AutomaticScaling {
    /// The f16 values of the backward pass that `results` need.
    pub fn gradients<'b>(&self, b: &'b Builder, results: &[ValueId]) -> Vec<Val<'b>> {
        let (graph, is_needed) = (b.graph(), b.graph().needed(results));
        let nodes = graph.nodes().iter().filter(|node| {
            let op_type = node.origin.source.as_ref().and_then(|own| own.op_type.as_deref());
            let is_product = matches!(op_type, Some("MatMul" | "Gemm" | "Conv" | "MultiConv"));
            node.origin.phase == Phase::Backward
                && !node.op.is_view()
                && !node.inputs.is_empty()
                && (is_product || !self.only_products)
        });
        let values = nodes
            .flat_map(|node| &node.outputs)
            .filter(|&&own| is_needed[own.index()] && graph.ty(own).dtype == DType::F16);
        values.map(|&own| b.val(own)).collect()
    }

    /// The number of elements of `gradients` that are near overflow, and that of all.
    pub fn census<'b>(&self, b: &'b Builder, gradients: &[Val<'b>]) -> Result<Val<'b>> {
        ensure!(
            !gradients.is_empty(),
            Options,
            "automatic loss scaling needs gradients in half precision"
        );
        let is_valid = (0.0..=1.0).contains(&self.edge)
            && (0.0..=1.0).contains(&self.threshold)
            && self.period > 0;
        ensure!(
            is_valid,
            Options,
            "automatic loss scaling needs an edge and a threshold from 0 to 1, and a period above 0"
        );
        let near = |g: &Val<'b>| {
            (!g.widened().abs().less(self.edge * LARGEST_HALF)).cast(DType::F32).sum_to(&[])
        };
        let near =
            gradients.iter().map(near).fold(b.scalar(DType::F32, 0.0), |sum, term| sum + term);
        let all = gradients.iter().fold(Dim::ZERO, |sum, g| sum + element_count(&g.shape()));
        Ok(b.concat(&[near, b.dim_value(all).cast(DType::F32)].map(|own| own.unsqueeze(0)), 0))
    }

    /// The next factor, census and count of updates. An overflow halves the factor at once. The whole
    /// `scale` stays within what f16 holds.
    pub fn adjusted<'b>(
        &self,
        [factor, census, updates]: [Val<'b>; 3],
        scale: Val<'b>,
        is_finite: Val<'b>,
    ) -> [Val<'b>; 3] {
        let is_due = (updates + 1.0).at_least(self.period as f64) | !is_finite;
        let is_high = census.layer(0, 0).greater(census.layer(0, 1) * self.threshold) | !is_finite;
        let lower = scale.greater(2_f64.powi(-14)).select(factor * 0.5, factor);
        let higher = (scale * 2.0).at_most(LARGEST_HALF).select(factor * 2.0, factor);
        [
            is_due.select(is_high.select(lower, higher), factor),
            (!is_due).select(census, 0.0),
            (!is_due).select(updates + 1.0, 0.0),
        ]
    }
}
