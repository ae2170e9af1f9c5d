//! The ops of ONNX Runtime's domain `com.microsoft` that published files use.
//!
//! ONNX Runtime's optimisers and quantisers write them in place of standard ops. Each is lowered with
//! the parts of its standard relatives, so it gets the same kernels and gradients.

mod attention;
mod experts;
mod fused;
mod group_query;
mod qlinear;
mod quantized;
mod rotary;

use whaam_ir::Val;

use super::Operator;

pub(super) const TABLES: &[&[Operator]] = &[
    attention::OPERATORS,
    group_query::OPERATORS,
    rotary::OPERATORS,
    experts::OPERATORS,
    fused::OPERATORS,
    quantized::OPERATORS,
    qlinear::OPERATORS,
];

/// `x + term`, for a term that the node may leave out, such as a bias.
fn add_optional<'b>(x: Val<'b>, term: Option<Val<'b>>) -> Val<'b> {
    match term {
        Some(term) => x + term,
        None => x,
    }
}
