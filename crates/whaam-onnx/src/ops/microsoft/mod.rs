//! The ops of ONNX Runtime's domain `com.microsoft` that published files use.

mod attention;
mod fused;
mod quantized;

use super::Operator;

pub(super) const TABLES: &[&[Operator]] =
    &[attention::OPERATORS, fused::OPERATORS, quantized::OPERATORS];
